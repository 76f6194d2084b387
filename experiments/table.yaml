# @package _global_
defaults:
  - override /data: table
  - override /model: table_binned
  - override /task: auto
  - override /optim: adamw
  - override /schedule: cosine

name: table
optim:
  lr: 3e-3
train:
  epochs: 30
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 24
    space:
      optim.lr: tag(log, interval(3e-4, 3e-2))
      optim.weight_decay: tag(log, interval(1e-4, 1))
      model.layers.0.nop: choice(64, 128, 256, 512)
      model.layers.2.ratio: interval(0, 0.5)
