from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.augment import Augment
from orchestrator.data.in_memory import ArraySplit
from orchestrator.data.own.splits import IndexedSplit, StreamSplit
from orchestrator.data.shards import Shard
from orchestrator.data.text.token_stream import TokenStream

CPU = torch.device("cpu")


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def splits(count):
    # Large enough that an epoch takes several blocks.
    images = np.random.default_rng(0).integers(0, 255, (count, 160, 160, 3), np.uint8)
    rows, examples = np.arange(count), [(torch.tensor([n / 2]), n) for n in range(count)]
    yield ArraySplit(images, rows, rows, augment=Augment(flip=True, crop=2, cutout=3))
    yield IndexedSplit(examples, 0, rows)
    yield StreamSplit(Stream(examples), 0, None)
    yield TokenStream(np.arange(count * 3 + 29), np.arange(count * 3 + 29), window=3)


@given(*(st.integers(1, most) for most in (24, 9, 5, 2)), st.integers(0, 4))
def test_the_workers_read_each_example_once(count, batch_size, workers, fewest, skipped):
    shards = [Shard(rank, workers, fewest) for rank in range(workers)]
    for split in splits(count):
        readers = [
            split.train_batches(batch_size, 3, CPU, replace(shard, skipped=skipped))
            for shard in shards
        ]
        whole = list(split.train_batches(batch_size, 3, CPU))
        assert [batch.size for batch in whole] == split.sizes(batch_size)
        for batch in whole[skipped:]:
            parts = [next(r) for r, p in zip(readers, shards, strict=True) if p.count(batch.size)]
            assert min(part.size for part in parts) >= min(fewest, batch.size)
            torch.testing.assert_close([*map(torch.cat, zip(*parts, strict=True))], [*batch])
        assert not [batch for reader in readers for batch in reader]

        def targets(*shard, split=split):
            batches = split.eval_batches(batch_size, CPU, *shard)
            return [target for batch in batches for target in batch.targets.flatten().tolist()]

        assert sorted(t for shard in shards for t in targets(shard)) == sorted(targets())
