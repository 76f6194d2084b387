start: 1.0
lr: 0.5
width: 512
