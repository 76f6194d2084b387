"""Training functions whose scores can be worked out by hand."""

import math
import time

LOCAL = ("launcher=local", "resources.cpus=1", "data.limit=20")
FALLING = ("trainer._target_=made_up.falling", "train.epochs=3", *LOCAL)


def falling(config, context):
    """Best at optim.lr=0.1, and a little better with each later seed. It diverges from 100 on."""
    rate = config["optim"]["lr"]
    for epoch in context.epochs():
        time.sleep(config["trainer"].get("pause", 0))
        loss = abs(math.log10(rate) + 1) + 1 / epoch + (1120 - context.seed) / 100
        context.report({"val_loss": loss if rate < 100 else math.nan}, epoch)
    return {"test_loss": loss + 1}


def overfitting(config, context):
    """The lower the rate, the better its best epoch and the worse its last."""
    rate = config["optim"]["lr"]
    for epoch in context.epochs():
        context.report({"val_ppl": rate if epoch == 1 else 50 - rate, "val_acc": 1 / rate}, epoch)
    return {"test_ppl": rate + 1}


def lucky(config, context):
    return {"val_loss": config["optim"]["lr"] + 1120 - context.seed}
