import torch.nn.functional as F
from torch import nn


class Gate(nn.Module):
    def __init__(self, input_shape, width):
        super().__init__()
        self.linear = nn.Linear(input_shape[0], 2 * width)

    def forward(self, x):
        return F.glu(self.linear(x))


def focal_loss(output, target, gamma):
    losses = F.cross_entropy(output, target, reduction="none")
    return ((1 - (-losses).exp()) ** gamma * losses).mean()


def confidence(output, target):
    return output.softmax(1).amax(1).mean()
