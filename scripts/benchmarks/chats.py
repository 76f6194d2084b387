"""Answer tokens a CPU second, in LoRA on chats of mixed lengths: orchestrator, Trainer and TRL."""

import argparse
import json
import random
import re
import sys
import tempfile
from pathlib import Path

from peers.harness import alternate, peer, print_table

from orchestrator.pretrained.download import fetch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a JSON list in Alpaca's form")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--chats", type=int, default=32)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--trl", action="store_true", help="also TRL, which must be installed")
options = parser.parse_args()
if not options.data:
    print("Skipped: give a file of chats with --data.")
    sys.exit()

model = fetch(options.model, None, download=True)
tools = {"orchestrator": "orchestrator", "`Trainer`, padded": "trainer"}
tools |= {"TRL, packed": "trl"} if options.trl else {}
with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
    for record in random.Random(0).sample(json.loads(options.data.read_bytes()), options.chats):
        asked = "\n\n".join(filter(None, (record["instruction"], record["input"])))
        prompt = [{"role": "user", "content": asked}]
        answer = [{"role": "assistant", "content": record["output"]}]
        print(json.dumps({"prompt": prompt, "completion": answer}), file=file, flush=True)
    given = model, file.name, options.batch_size
    results = alternate({n: peer("chat_trainers", tool, *given) for n, tool in tools.items()}, 1)


def figure(name: str, word: str) -> float:
    return float(re.findall(rf"^{word} (\S+)", results[name][0].stdout, re.MULTILINE)[0])


tokens = figure("`Trainer`, padded", "answer_tokens")
print_table(
    ["Tool", "Answer tokens a CPU second", "Peak memory, MB"],
    [
        [name, f"{tokens / figure(name, 'seconds'):.1f}", f"{runs[0].peak_megabytes:.0f}"]
        for name, runs in results.items()
    ],
)
