name: arrays
path: null
test_path: null
limit: null
