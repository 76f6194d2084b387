name: muon
lr: 0.05
momentum: 0.6
weight_decay: 0.0
sgd_lr: 0.05
