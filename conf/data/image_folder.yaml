name: image_folder
path: null
test_path: null
limit: null
