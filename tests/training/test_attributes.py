"""What a user's loss or metric has gathered comes back from a checkpoint as what it was."""

import enum
from collections import Counter, OrderedDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.errors import BadInput
from orchestrator.tasks.attributes import Attributes
from orchestrator.usercode.serialising import pack, unpack

# The second stands for a GPU.
CPU, OTHER = torch.device("cpu"), torch.device("meta")


class Mode(enum.IntEnum):
    SUM = 1


class Slotted:
    __slots__ = ("__total",)

    def __init__(self):
        self.__total = 0

    def add(self, number):
        self.__total += number
        return self.__total


class Heir(Slotted):
    __slots__ = ("other",)


def resumed(make, update, before=CPU, after=CPU):
    first, second = make(), make()
    saved = Attributes(first, "metric", before)
    update(first)
    Attributes(second, "metric", after).restore(unpack(*pack(saved.state())))
    return second


def test_containers_and_numbers_keep_their_types():
    def make():
        return SimpleNamespace(cells=defaultdict(lambda: defaultdict(int)), mode=Mode.SUM)

    def update(metric):
        metric.cells[1][2] += 3
        metric.later = [Counter("aab"), (OrderedDict(a=np.float32(0.1)),), defaultdict(Counter)]

    metric, expected = resumed(make, update), make()
    update(expected)
    assert repr(metric.later) == repr(expected.later)
    assert (metric.cells[1][2], metric.cells[1][9], metric.cells[9][9]) == (3, 0, 0)
    assert metric.mode is Mode.SUM


def test_inherited_and_private_slots_are_saved():
    assert resumed(Heir, lambda metric: metric.add(2)).add(1) == 3


def test_a_dict_that_would_come_back_as_another_kind_is_refused():
    with pytest.raises(BadInput, match="'rows'"):
        resumed(lambda: SimpleNamespace(rows=[]), lambda m: m.rows.append(defaultdict(lambda: 1)))


def test_tensors_that_were_kept_off_the_gpu_stay_off_it():
    def make():
        return SimpleNamespace(scores=[], counts=torch.zeros(2))

    def update(metric):
        metric.scores.append(torch.ones(2))

    assert resumed(make, update, OTHER, OTHER).scores[0].device == CPU
    from_a_cpu = resumed(make, update, CPU, OTHER)
    assert (from_a_cpu.scores[0].device, from_a_cpu.counts.device) == (OTHER, CPU)
