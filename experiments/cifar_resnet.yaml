# @package _global_
# For a GPU. docs/reference/performance.md says what has been measured.
defaults:
  - cifar
  - override /model: resnet18

name: cifar_resnet
data:
  val_fraction: 0.04
  augment: {crop: 4, cutout: 7}
optim:
  weight_decay: 5.0e-4
train:
  epochs: 60
