"""One pass of LoRA over some chats, in this process. Usage: TOOL MODEL CHATS BATCH_SIZE

It prints the CPU seconds of the training alone. TOOL is orchestrator, trainer or trl.
"""

import json
import sys
import time
from pathlib import Path

import torch

tool, name, path, batch_size = *sys.argv[1:4], int(sys.argv[4])
torch.set_num_threads(1)


def ours():
    import orchestrator.training.trainer as training
    from orchestrator.cli.main import main

    train_epoch = training.Trainer.train_epoch

    def timed(*arguments):
        began = time.process_time()
        metrics = yield from train_epoch(*arguments)
        print(f"\nseconds {time.process_time() - began}")
        return metrics

    training.Trainer.train_epoch = timed
    Path("one.jsonl").write_text(json.dumps({"prompt": "Hello.", "answer": "Hello."}))
    words = ["+exp=finetune_lm", f"model.hub={name}", f"data.path={path}", "launcher=local"]
    words += ["data.val_path=one.jsonl", "data.max_length=1024", "resources.cpus=1"]
    sys.exit(main([*words, f"train.batch_size={batch_size}"]))


def theirs():
    import transformers
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    settings = {"num_train_epochs": 1, "learning_rate": 1e-3, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": batch_size, "report_to": [], "use_cpu": True}

    def tokenised(record):
        apply = tokenizer.apply_chat_template
        asked = len(apply(record["prompt"], add_generation_prompt=True)["input_ids"])
        ids = apply(record["prompt"] + record["completion"])["input_ids"]
        return {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}

    rows = list(map(tokenised, records))
    print(f"answer_tokens {sum(label >= 0 for row in rows for label in row['labels'])}")
    if tool == "trl":
        from trl import SFTConfig, SFTTrainer

        # One row a step, which holds about as many tokens as the others' batches do.
        settings |= {"per_device_train_batch_size": 1, "max_length": 1024}
        config = SFTConfig(
            "trainer", packing=True, bf16=False, gradient_checkpointing=False, **settings
        )
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(records))
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        config = transformers.TrainingArguments("trainer", **settings)
        trainer = transformers.Trainer(model, config, collator, Dataset.from_list(rows))
    began = time.process_time()
    trainer.train()
    print(f"\nseconds {time.process_time() - began}")


ours() if tool == "orchestrator" else theirs()
