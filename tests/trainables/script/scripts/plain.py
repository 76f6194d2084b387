import argparse
import json
from pathlib import Path

import gate

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--save", type=Path)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

done, weight = json.loads(args.save.read_text()) if args.resume else (0, 1.0)
for epoch in range(done + 1, 5):
    gate.begin(epoch)
    weight -= args.lr * 2 * weight
    print(f"| end of epoch {epoch:3d} | valid loss {weight**2:.8f} |")
    args.save.write_text(json.dumps([epoch, weight]))
print(f"| End of training | test loss {2 * weight**2:.8f}")
