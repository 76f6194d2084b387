name: hub_language
path: null
test_path: null
max_length: null
limit: null
model: null
