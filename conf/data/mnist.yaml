name: mnist
path: null
download: true
limit: null
