"""The training of `+exp=digits` as a plain PyTorch script, which saves each epoch."""

import torch

from peers import digits

if __name__ == "__main__":
    torch.set_num_threads(1)
    train, val = digits.load()
    model = digits.network()
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(10):
        print(digits.run_epoch(model, optimiser, train, val))
        torch.save((model.state_dict(), optimiser.state_dict()), "last.pt")
