import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.pretrained.data.sequences import length_buckets


@given(st.lists(st.integers(1, 512), min_size=1, max_size=300), st.integers(1, 64))
def test_a_few_buckets_hold_every_sequence_and_none_is_wider_than_the_longest(lengths, together):
    buckets = length_buckets(np.array(lengths), together)
    assert buckets == sorted(set(buckets)) and len(buckets) <= 4 and buckets[-1] == max(lengths)


def test_a_long_tail_does_not_widen_the_usual_batch():
    lengths = np.r_[np.random.default_rng(0).integers(10, 40, 9990), [500] * 10]
    assert length_buckets(lengths, 32) == [40, 500]
