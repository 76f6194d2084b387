name: gated
model:
  layers:
    - {type: flatten}
    - {_target_: parts.Gate, width: 32}
    - {type: dropout, ratio: 0.1}
    - {type: fc, nop: auto}
task:
  loss: {_target_: parts.focal_loss, gamma: 2}
  metrics:
    confidence: {_target_: parts.confidence}
optim: {_target_: torch.optim.RMSprop, lr: 3e-3, momentum: 0.5}
schedule: {_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.9}
train: {epochs: 3}
