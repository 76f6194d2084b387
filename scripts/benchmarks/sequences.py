"""Training speed of `+exp=char_rnn` against bare PyTorch loops, in tokens per second.

Reads text/shakespeare.txt from the folder in ORCHESTRATOR_TEST_DATA. Our side is the engine that
a worker runs, with its batching, schedule and metrics. The peers get ready-made batches.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from orchestrator.api.request import Request
from orchestrator.api.training import check
from orchestrator.trainables.builtin.build import build_setup
from orchestrator.training.hardware import claim

STEPS = 8


class PlainLoop(nn.Module):
    """The cell of model=step_lstm, a step at a time."""

    def __init__(self, nip, nop, **_):
        super().__init__()
        self.from_x, self.from_h = nn.Linear(nip, 4 * nop), nn.Linear(nop, 4 * nop, bias=False)

    def projected(self, x):
        return map(self.from_x, x.unbind(1))

    def forward(self, x, state):
        h, c = state or [x.new_zeros(len(x), self.from_h.in_features)] * 2
        outputs = []
        for from_x in self.projected(x):
            i, f, g, o = (from_x + self.from_h(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1), (h, c)


class TunedLoop(PlainLoop):
    def projected(self, x):
        return self.from_x(x.transpose(0, 1)).unbind()


def our_epoch(checked, device):
    engine = checked.config.engine.build(build_setup(checked.config, checked.dataset, device))
    return lambda: list(engine.train_epoch(1))


def peer_epoch(cell_class, checked, device):
    config, (first, *_, last) = checked.config, checked.network.module
    embedding = nn.Embedding(*first.weight.shape)
    cell = cell_class(first.embedding_dim, last.in_features, batch_first=True)
    head = nn.Sequential(
        nn.Dropout(config.model.layers[-2].ratio), nn.Linear(last.in_features, last.out_features)
    )
    weights = list(nn.ModuleList([embedding, cell, head]).parameters())
    optimiser = config.optim.build(weights, device)
    batches = list(checked.dataset.train.train_batches(config.train.batch_size, 0, device))

    def epoch():
        state = None
        for inputs, targets in batches:
            outputs, state = cell(embedding(inputs), state)
            state = tuple(part.detach() for part in state)
            F.cross_entropy(head(outputs).flatten(0, 1), targets.flatten()).backward()
            nn.utils.clip_grad_norm_(weights, config.train.clip_norm)
            optimiser.step()
            optimiser.zero_grad()

    return epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    if "ORCHESTRATOR_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    text = Path(os.environ["ORCHESTRATOR_TEST_DATA"], "text", "shakespeare.txt")
    clock = time.process_time if options.cpu_time else time.perf_counter
    device = claim(options.threads, gpu=False)
    base = ["+exp=char_rnn", f"data.path='{text}'"]
    full = check(Request(base)).config
    windows = STEPS * full.train.batch_size
    tokens = windows * full.data.window

    print("| Ours | Peer | Ours, tokens/s | Peer, tokens/s | Ratio |\n|---|---|---|---|---|")
    for model, peer, cell_class in [
        ("lstm", "`nn.LSTM`", nn.LSTM),
        ("step_lstm", "A Python loop", PlainLoop),
        ("step_lstm", "A Python loop, with the input projected once", TunedLoop),
    ]:
        checked = check(Request([*base, f"model={model}", f"data.limit={windows}"]))
        sides = [our_epoch(checked, device), peer_epoch(cell_class, checked, device)]
        speeds = [[], []]
        for round_ in range(options.rounds + 1):
            for side in (round_ % 2, 1 - round_ % 2):
                began = clock()
                sides[side]()
                speeds[side].append(tokens / (clock() - began))
        # The first round warms up.
        ours, theirs = (statistics.median(side[1:]) for side in speeds)
        print(f"| `model={model}` | {peer} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
