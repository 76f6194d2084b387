# @package _global_
defaults:
  - override /data: text
  - override /model: lstm
  - override /task: language_model
  - override /optim: adamw
  - override /schedule: cosine

name: char_rnn
task:
  reset_every: 16
optim:
  lr: 8.0e-3
  weight_decay: 0.1
schedule:
  warmup_epochs: 0.2
train:
  epochs: 5
  batch_size: 32
  eval_batch_size: 32
  clip_norm: 1.0
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 12
    space:
      optim.lr: tag(log, interval(1e-3, 2e-2))
      optim.weight_decay: tag(log, interval(1e-3, 0.3))
      train.batch_size: choice(16, 32, 64)
