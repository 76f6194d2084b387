name: fashion_mnist
path: null
download: true
limit: null
