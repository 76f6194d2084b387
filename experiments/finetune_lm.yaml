# @package _global_
defaults:
  - override /data: hub_language
  - override /model: hub
  - override /task: causal_lm
  - override /optim: adamw
  - override /schedule: linear

name: finetune_lm
model:
  lora:
    rank: 8
optim:
  lr: 1e-3
schedule:
  warmup_fraction: 0.1
train:
  epochs: 1
  batch_size: 4
  eval_batch_size: 4
  clip_norm: 1.0
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 12
    space:
      optim.lr: tag(log, interval(1e-4, 3e-3))
      model.lora.rank: choice(4, 8, 16, 32)
