"""Two small networks that really train, in place of stored curves. No search was tuned on them."""

import math

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes, load_digits
from torch import nn

from orchestrator.config.space import Dimension

from .tasks import EPOCHS, space_of

SHARED = [
    Dimension(key="lr", low=1e-4, high=1, log=True),
    Dimension(key="weight_decay", low=1e-6, high=0.3, log=True),
    Dimension(key="width", low=8, high=256, log=True, integer=True),
    Dimension(key="dropout", low=0, high=0.7),
]


class Trained:
    """Half of the rows validate. `digits` has SGD with a cosine schedule, and `diabetes` AdamW."""

    def __init__(self, name: str) -> None:
        self.name, self.seed, self._has_classes = name, 0, name == "digits"
        x, y = (load_digits if self._has_classes else load_diabetes)(return_X_y=True)
        y = torch.tensor(y if self._has_classes else (y[:, None] - y.mean()) / y.std())
        self._x = torch.tensor((x - x.mean()) / x.std()).float()
        self._y = y if self._has_classes else y.float()
        momentum = Dimension(key="momentum", low=0, high=0.98)
        self.dimensions = [*SHARED, momentum]
        self.space = space_of(self.dimensions)

    def losses(self, params, used):
        torch.manual_seed(0)
        width, rate, decay = params["width"], params["lr"], params["weight_decay"]
        model = nn.Sequential(
            *(nn.Linear(self._x.shape[1], width), nn.ReLU(), nn.Dropout(params["dropout"])),
            nn.Linear(width, 10 if self._has_classes else 1),
        )
        if self._has_classes:
            optimiser = torch.optim.SGD(model.parameters(), rate, params["momentum"], 0, decay)
        else:
            betas = (params["momentum"], 0.999)
            optimiser = torch.optim.AdamW(model.parameters(), rate, betas, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
        loss_of = F.cross_entropy if self._has_classes else F.mse_loss
        for epoch in range(EPOCHS):
            torch.manual_seed(epoch)  # So that a pause changes nothing.
            for rows in (2 * torch.randperm(len(self._x) // 2)).split(128):
                optimiser.zero_grad()
                loss_of(model.train()(self._x[rows]), self._y[rows]).backward()
                optimiser.step()
            if self._has_classes:
                schedule.step()
            with torch.no_grad():
                loss = loss_of(model.eval()(self._x[1::2]), self._y[1::2]).item()
            yield loss if math.isfinite(loss) else math.nan

    def seconds(self, params):
        return 1.0

    def regret(self, loss):
        """The best possible is not known, so this is the loss itself, times 100."""
        return 100 * float(loss)
