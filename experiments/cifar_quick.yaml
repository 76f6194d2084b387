# @package _global_
# Most parts of cifar_fast, at a size for a CPU.
defaults:
  - override /data: cifar10
  - override /model: quick_convnet
  - override /optim: muon
  - override /schedule: one_cycle

name: cifar_quick
data:
  val_fraction: 0.04
  # So short a training does not overfit, and shifts only slow it down.
  augment: {flip: alternate, crop: 0}
model:
  views: 2
task:
  label_smoothing: 0.1
optim:
  lr: 0.12
  rescale: true
  sgd_lr: 0.4
  groups:
    - {match: "*.bias", lr_scale: 16}
schedule:
  start: 0.999
  peak_at: 0.001
train:
  epochs: 4
  batch_size: 250
objective:
  metric: val_err1
