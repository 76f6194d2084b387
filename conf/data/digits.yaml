name: digits
path: null
limit: null
