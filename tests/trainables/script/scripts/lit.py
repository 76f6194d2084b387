import sys

import gate
import lightning
import torch
from torch.utils.data import DataLoader


class Square(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.weight = lr, torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        gate.begin(self.current_epoch + 1)
        return self.weight**2

    def validation_step(self, batch):
        self.log("val_loss", self.weight**2)

    def test_step(self, batch):
        self.log("test_loss", 2 * self.weight**2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


model, data = Square(float(sys.argv[1])), DataLoader(torch.zeros(1))
trainer = lightning.Trainer(max_epochs=4, accelerator="cpu")
trainer.fit(model, data, data)
trainer.test(model, data)
