"""Peer C: Lightning with its MLflow logger and a checkpoint per epoch."""

import sys

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import MLFlowLogger
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from peers import digits


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = digits.network()

    def training_step(self, batch: digits.Data) -> Tensor:
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: digits.Data) -> None:
        scores = self.network(batch[0])
        loss = F.cross_entropy(scores, batch[1])
        error = 100 * (scores.argmax(1) != batch[1]).float().mean()
        self.log_dict({"val_loss": loss, "neg_loss": -loss, "val_err1": error})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams["lr"], momentum=0.9)


if __name__ == "__main__":
    torch.set_num_threads(1)
    train, val = (TensorDataset(*data) for data in digits.load())
    for rate in digits.learning_rates(int(sys.argv[1])):
        lightning.Trainer(
            max_epochs=digits.EPOCHS,
            logger=MLFlowLogger("peer", tracking_uri=digits.STORE),
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        ).fit(Classifier(rate), DataLoader(train, digits.BATCH_SIZE, True), DataLoader(val, 256))
