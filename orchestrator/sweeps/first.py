"""`sweep.first`: the user's own guesses, read and checked against the space."""

from orchestrator.config.space import Dimension, Point, Space, label
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput, suggest
from orchestrator.sweeps.growth import require_composed
from orchestrator.sweeps.searchers.starts import completed
from orchestrator.trees import Tree


def by_swept_key(settings: SweepConfig, dimensions: list[Dimension]) -> list[Point]:
    """A guess may be written with dotted keys or nested."""
    keys = [dimension.key for dimension in dimensions]

    def values_in(tree: Tree, prefix: str) -> Point:
        point: Point = {}
        for name, value in tree.items():
            # A script's parameter may be written with the section that holds it.
            if (key := f"{prefix}{name}") in keys or (key := key.removeprefix("params.")) in keys:
                point[key] = value
            elif isinstance(value, dict):
                point |= values_in(value, f"{key}.")
            else:
                raise BadInput(f"sweep.first: the sweep does not vary {key}. {suggest(key, keys)}")
        return point

    return [values_in(guess, "") for guess in settings.first]


def first_points(settings: SweepConfig, space: Space) -> list[Point]:
    """As they will be trained."""
    for dimension in (dimension for dimension in space.dimensions if dimension.selects_files):
        values = [guess[dimension.key] for guess in settings.first if dimension.key in guess]
        require_composed(space, dimension.key, values)
    return list(completed(settings.first, space, settings.seed))


def values_outside(point: Point, space: Space) -> Point:
    present = (dimension for dimension in space.dimensions if dimension.key in point)
    return {d.key: point[d.key] for d in present if not d.holds(point[d.key])}


def outside_the_space(guesses: list[Point], space: Space) -> str | None:
    outside = [
        label({key: value})
        for guess in guesses
        for key, value in values_outside(guess, space).items()
    ]
    if not outside:
        return None
    return f"sweep.first: {', '.join(outside)} lies outside the space, and is trained all the same."
