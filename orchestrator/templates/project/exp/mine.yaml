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

# What `-m` searches, unless you give a space of your own.
sweep:
  suggested:
    search: auto
    budget_epochs: 100
    space:
      optim.lr: tag(log, interval(1e-3, 1))
      model.width: choice(16, 64, 256)
