"""The entries of `objective.require`, such as `parameters<20000`."""

import operator
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(
    r"\s*([^<>=]*[^<>=\s])\s*([<>]=?)\s*([-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?)\s*", re.I
)


class Requirement(NamedTuple):
    metric: str
    comparison: str
    bound: float

    def is_met_by(self, metrics: Mapping[str, Any]) -> bool:
        """A metric that is missing, or was not finite, meets none."""
        value = metrics.get(self.metric)
        return value is not None and bool(_COMPARISONS[self.comparison](value, self.bound))


@lru_cache
def parse_requirement(text: str) -> Requirement:
    if (found := _FORM.fullmatch(text)) is None:
        raise ValueError(
            f"'{text:.80}' is no requirement. Write a metric, one of < <= > >= and a number, in "
            "quotes that keep it from the shell: \"objective.require=['parameters<20000']\"."
        )
    return Requirement(found[1], found[2], float(found[3]))
