import sys

import gate
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Square(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels):
        return {"loss": (self.weight**2).sum(), "logits": labels}


class Gate(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        gate.begin(state.global_step + 1)


model, data = Square(), [{"labels": 0.0}]
arguments = TrainingArguments(
    "out",
    num_train_epochs=4,
    learning_rate=float(sys.argv[1]),
    optim="sgd",
    lr_scheduler_type="constant",
    max_grad_norm=0,
    eval_strategy="epoch",
    save_strategy="epoch",
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Gate()])
trainer.train()
trainer.evaluate(data, metric_key_prefix="test")
