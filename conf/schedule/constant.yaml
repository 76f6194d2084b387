name: constant
warmup_epochs: 0
