# @package _global_
defaults:
  - override /data: hub_text
  - override /model: hub
  - override /task: auto
  - override /optim: adamw
  - override /schedule: linear

name: finetune_text
model:
  lora:
    rank: 8
optim:
  lr: 1e-3
schedule:
  warmup_fraction: 0.1
train:
  epochs: 3
  batch_size: 32
  eval_batch_size: 64
  clip_norm: 1.0
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 12
    space:
      optim.lr: tag(log, interval(2e-4, 5e-3))
      model.lora.rank: choice(4, 8, 16, 32)
