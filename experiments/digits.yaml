# @package _global_
name: digits
sweep:
  suggested:
    search: auto
    scheduler: promote
    trials: 24
    space:
      optim.lr: tag(log, interval(1e-3, 0.3))
      optim.weight_decay: choice(0.0, 1e-5, 1e-4, 1e-3, 1e-2)
      model.layers.1.nop: choice(32, 64, 128, 256)
