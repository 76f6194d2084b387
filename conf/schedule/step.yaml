name: step
warmup_epochs: 0
every: 10
gamma: 0.1
