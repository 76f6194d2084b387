"""How many lanes a card gets, given made-up speeds and sizes."""

import random

import pytest

from orchestrator.launch.width import Width

GIB = 1 << 30
# Steps a second of all lanes together, as measured on an H100.
CONVNET = {1: 1894, 4: 3601, 8: 4144, 16: 4255}
MINILM = {1: 519, 4: 842, 8: 907, 16: 912}
LEVEL = dict.fromkeys((1, 4, 8, 16), 400)


def widths(speeds, each=GIB // 5, seconds=60, seed=0):
    """At each turn. The trials are of two kinds, one three times as slow, in a mix that drifts."""
    width, now, seen, draw = Width(), 0.0, [], random.Random(seed)
    while now < seconds:
        lanes = width.lanes
        kind = 3 if draw.random() < 0.2 + 0.6 * (now % 7 < 3) else 1
        taken = 16 * kind / speeds[lanes] * draw.uniform(0.9, 1.1)
        now += taken
        width.note_memory(lanes, lanes * each, 80 * GIB - lanes * each, 80 * GIB)
        width.note_steps(lanes, kind, 16, taken * lanes, now)
        seen.append(lanes)
    return seen


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("speeds", [CONVNET, MINILM])
def test_it_comes_close_to_the_best_speed(speeds, seed):
    seen = widths(speeds, seed=seed)
    assert len(seen) / sum(1 / speeds[lanes] for lanes in seen) > 0.93 * max(speeds.values())


def test_lanes_that_gain_nothing_are_given_up():
    seen = widths(LEVEL, seconds=300)
    assert max(seen) == 4 and seen.count(1) > len(seen) / 2


def test_a_trial_that_takes_much_memory_stays_alone():
    assert set(widths(CONVNET, each=11 * GIB)) == {1}


def test_only_what_fits_with_room_to_spare_is_added():
    width = Width()
    width.note_memory(1, GIB, 4 * GIB, 80 * GIB)
    for now in range(40):
        width.note_steps(width.lanes, "kind", 16, 1, now)
    assert width.lanes == 3
    width.note_crowding(3)
    assert width.lanes == 2
