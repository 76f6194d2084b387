name: linear
warmup_epochs: 0
final: 0.0
