import pytest

from orchestrator.config.space import Dimension, Space
from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.rounding import shortened


@pytest.mark.parametrize(
    ("low", "high", "value", "taken", "short"),
    [
        (1e-6, 1e-2, 6.26363682e-05, None, 6.264e-05),
        (0.999, 0.9999, 0.999123456, None, 0.9991235),
        (0, 1, 0.123456, 0.1235, 0.12346),
        (0, 0.12345, 0.1234499, None, 0.1234),
        (-1, 1, 0.0, None, 0.0),
    ],
)
def test_a_drawn_value_has_few_digits_unless_it_needs_more(low, high, value, taken, short):
    space = Space([Dimension(key="x", low=low, high=high)], None)
    point = shortened({"x": value}, space, SweepConfig(digits=4), lambda p: p["x"] != taken)
    assert point == {"x": short}


def test_a_sweep_trains_the_short_values_and_keeps_typed_ones(cli, without_charts):
    space = ("x=tag(log,interval(1e-6,1e-2))", "sweep.trials=3", "sweep.first=[{x:0.00123456}]")
    words = ("-m", "--json", "launcher=local", *space, "--metric", "loss=(.+)", "--", "echo", "{x}")
    typed, *drawn = (trial["metrics"]["loss"] for trial in cli(*words).json["trials"])
    assert typed == 0.00123456
    assert [float(f"{value:.4g}") for value in drawn] == drawn
