# @package _global_
name: mine

data:
  _target_: my_data.Spirals
  size: 3000
  workers: 0

model:
  _target_: my_model.Net
  classes: auto
  width: 64

optim:
  lr: 0.1

train:
  epochs: 10
  batch_size: 64
