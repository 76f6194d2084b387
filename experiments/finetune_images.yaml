# @package _global_
defaults:
  - override /data: hub_images
  - override /model: hub
  - override /task: classification
  - override /optim: adamw
  - override /schedule: linear

name: finetune_images
data:
  augment:
    flip: true
optim:
  lr: 1e-4
schedule:
  warmup_fraction: 0.1
train:
  epochs: 3
  batch_size: 16
  eval_batch_size: 32
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 12
    space:
      optim.lr: tag(log, interval(1e-5, 1e-3))
