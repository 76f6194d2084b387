"""How an epoch is cut into batches, and a batch into the rows that each worker reads."""

from dataclasses import dataclass


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """A lone last example joins the batch before it, since batch norm cannot train on one."""
    full, rest = divmod(count, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + [rest] * bool(rest)


@dataclass(frozen=True)
class Shard:
    """What one worker reads of a split. A batch in which it has no rows is left out."""

    rank: int = 0
    workers: int = 1
    # The last workers sit a batch out, so that none gets fewer rows than this.
    fewest_rows: int = 1
    # The batches that were trained on before a resume.
    skipped: int = 0
    # Which pass over the data this is, if the reader counts them.
    epoch: int | None = None
    # Sequences are padded to one of a few lengths, since each length needs a CUDA graph.
    bucketed: bool = False
    # Several sequences may share a row, since the model keeps them apart.
    packed: bool = False

    def rows(self, size: int, start: int = 0) -> slice:
        """Of a batch of `size` examples that begins at `start`. The first worker has the most."""
        busy = max(min(self.workers, size // self.fewest_rows), 1)
        each, extra = divmod(size, busy)
        ranks = min(self.rank, busy), min(self.rank + 1, busy)
        return slice(*(start + rank * each + min(rank, extra) for rank in ranks))

    def count(self, size: int) -> int:
        rows = self.rows(size)
        return int(rows.stop - rows.start)


WHOLE = Shard()
