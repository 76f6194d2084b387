"""Hugging Face's Trainer with peft, as its manual has it. Usage: FOLDER MODEL STEPS EVERY RATES"""

import sys

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sklearn.metrics import f1_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

folder, name, steps, every = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
rates = [float(rate) for rate in sys.argv[5].split(",")]
tokenizer = AutoTokenizer.from_pretrained(name)
tables = {split: pd.read_csv(f"{folder}/{split}.csv") for split in ("train", "test")}
classes = sorted(set(tables["train"].category))


def tokenised(table):
    rows = Dataset.from_dict({"text": table.text, "label": table.category.map(classes.index)})
    return rows.map(lambda b: tokenizer(b["text"], truncation=True, max_length=256), batched=True)


def new_model():
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))


def macro_f1(result):
    return {"f1": f1_score(result.label_ids, result.predictions.argmax(1), average="macro")}


parts = tokenised(tables["train"]).train_test_split(test_size=0.02, seed=0)
trainer = Trainer(
    model_init=new_model,
    args=TrainingArguments(
        "trainer",
        max_steps=steps,
        eval_strategy="steps",
        eval_steps=every,
        save_steps=every,
        load_best_model_at_end=True,
        learning_rate=rates[0],
        warmup_steps=steps // 10,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=parts["train"],
    eval_dataset=parts["test"],
    processing_class=tokenizer,
    compute_metrics=macro_f1,
)
if len(rates) == 1:
    trainer.train()
    print(trainer.evaluate(tokenised(tables["test"])))
else:
    import optuna

    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
        n_trials=len(rates),
        backend="optuna",
        sampler=optuna.samplers.GridSampler({"learning_rate": rates}),
        pruner=optuna.pruners.NopPruner(),
    )
