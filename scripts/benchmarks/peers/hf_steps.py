"""The steps a second of Hugging Face's Trainer with peft, in bf16 on a GPU.

It times one epoch with its validation and save, after a warm-up. Usage: CSV MODEL BATCH_SIZE
"""

import csv
import math
import sys
import time

import torch
import transformers
from peft import LoraConfig, get_peft_model

path, name, batch_size = sys.argv[1], sys.argv[2], int(sys.argv[3])
with open(path, newline="", encoding="utf-8") as file:
    rows = list(csv.DictReader(file))
classes = sorted({row["category"] for row in rows})
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
examples = [
    dict(tokenizer(row["text"], truncation=True, max_length=256))
    | {"label": classes.index(row["category"])}
    for row in rows
]
val, train = examples[::10], [example for n, example in enumerate(examples) if n % 10]
timed = math.ceil(len(train) / batch_size)
steps, on_gpu = timed + math.ceil(timed / 10), torch.cuda.is_available()


class Clock(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == steps - timed:
            self.began = time.perf_counter()


model = transformers.AutoModelForSequenceClassification.from_pretrained(
    name, num_labels=len(classes)
)
transformers.Trainer(
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)),
    transformers.TrainingArguments(
        "trainer",
        max_steps=steps,
        eval_strategy="steps",
        eval_steps=steps,
        save_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=64,
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=train,
    eval_dataset=val,
    processing_class=tokenizer,
    callbacks=[clock := Clock()],
).train()
print(timed / (time.perf_counter() - clock.began))
