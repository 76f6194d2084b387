start: 3.0
lr: 0.5
depth: 12
