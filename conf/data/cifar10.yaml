name: cifar10
path: null
download: true
limit: null
augment:
  flip: true
  crop: 2
