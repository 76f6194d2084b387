optim.lr: choice(0.01, 0.1)
