name: plateau
warmup_epochs: 0
gamma: 0.5
patience: 2
final: 0.0
