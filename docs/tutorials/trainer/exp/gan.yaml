name: gan
trainer: {_target_: gan.train, width: 16}
objective: {metric: distance, mode: min}
optim: {lr: 3e-3}
train: {epochs: 3}
