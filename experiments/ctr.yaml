# @package _global_
defaults:
  - override /data: clicks
  - override /model: slot_tower
  - override /task: click
  - override /optim: adamw

name: ctr
optim:
  weight_decay: 0.0
train:
  epochs: 3
  batch_size: 128
  eval_batch_size: 4096
