name: hub_images
path: null
test_path: null
limit: null
model: null
