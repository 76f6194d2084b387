"""Peer B: one trial after another, logging to MLflow and saving each epoch."""

import sys

import mlflow
import torch

from peers import digits

if __name__ == "__main__":
    torch.set_num_threads(1)  # A second thread slows so small a network down.
    mlflow.set_tracking_uri(digits.STORE)
    mlflow.set_experiment("peer")
    train, val = digits.load()
    for number, rate in enumerate(digits.learning_rates(int(sys.argv[1]))):
        model = digits.network()
        optimiser = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
        with mlflow.start_run():
            mlflow.log_params({"lr": rate})
            for epoch in range(1, digits.EPOCHS + 1):
                mlflow.log_metrics(digits.run_epoch(model, optimiser, train, val), step=epoch)
                torch.save((model.state_dict(), optimiser.state_dict()), f"trial-{number}.pt")
