name: clicks
path: null
test_path: null
label: null
limit: null
