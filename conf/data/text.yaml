name: text
path: null
test_path: null
limit: null
