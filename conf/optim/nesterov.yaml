name: sgd
lr: 0.1
momentum: 0.9
weight_decay: 1.0e-3
nesterov: true
