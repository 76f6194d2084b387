# @package _global_
defaults:
  - override /data: cifar10
  - override /model: convnet
  - override /optim: nesterov
  - override /schedule: one_cycle

name: cifar
task:
  label_smoothing: 0.1
train:
  epochs: 10
  batch_size: 128
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 20
    space:
      optim.lr: tag(log, interval(3e-3, 0.5))
      optim.weight_decay: tag(log, interval(1e-5, 2e-2))
      train.batch_size: choice(32, 64, 128, 256)
