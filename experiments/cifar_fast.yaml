# @package _global_
# For a GPU. docs/reference/training.md explains each part.
defaults:
  - override /data: cifar10
  - override /model: whitened_convnet
  - override /optim: muon
  - override /schedule: one_cycle

name: cifar_fast
data:
  # This leaves 24 whole batches, so that every step is replayed.
  val_fraction: 0.04
  augment: {flip: alternate, crop: 2}
model:
  views: 6
task:
  label_smoothing: 0.2
optim:
  lr: 0.24
  rescale: true
  sgd_lr: 1.7
  groups:
    - {match: "*.bias", lr_scale: 64, weight_decay: 3.7e-5}
    - {match: "7.weight", weight_decay: 2.4e-3}
schedule:
  start: 0.999
  peak_at: 0.001
train:
  epochs: 8
  batch_size: 2000
  eval_batch_size: 2000
objective:
  metric: val_err1
