"""The `objective` section."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal

from pydantic import Field, field_validator, model_serializer, model_validator

from orchestrator.config import directions
from orchestrator.config.directions import Direction
from orchestrator.config.requirements import Requirement, parse_requirement
from orchestrator.errors import BadInput
from orchestrator.schema import Config

# How many the model has. It counts as a metric, and is the same in every epoch.
PARAMETERS = "parameters"
Mode = Literal["auto", "max", "min"]
# Ranking asks for the sign once for every comparison.
_by_name = lru_cache(directions.by_name)


class Objective(Config):
    """Chooses a run's best epoch, and a sweep's best trial.

    `metric` and `mode` may be written as lists. They then hold the first, which does the choosing.
    """

    metric: str = "neg_loss"
    mode: Mode = "auto"
    # Which of a trial's reports is its score.
    at: Literal["best", "last"] = Field(default="best", exclude_if=lambda at: at == "best")
    others: dict[str, Mode] = Field(default={}, exclude=True)
    require: list[str] = Field(default=[], exclude_if=lambda given: not given)
    # What the user's metrics say of themselves, kept so that reading a run imports none of them.
    declared: dict[str, Direction] = Field(default={}, exclude_if=lambda found: not found)

    @model_validator(mode="before")
    @classmethod
    def _set_others_apart(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        metrics, modes = given.get("metric", "neg_loss"), given.get("mode", "auto")
        if not isinstance(metrics, list) and not isinstance(modes, list):
            return given
        metrics = metrics if isinstance(metrics, list) else [metrics]
        modes = modes if isinstance(modes, list) else [modes] * len(metrics)
        if not metrics or len(set(map(str, metrics))) < len(metrics) or len(modes) != len(metrics):
            raise ValueError(
                "give different metrics, and either one mode or one for each of them. Found "
                f"metric={metrics} and mode={modes}."
            )
        others = dict(zip(map(str, metrics[1:]), modes[1:], strict=True))
        return given | {"metric": metrics[0], "mode": modes[0], "others": others}

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        if not self.others:
            return dump(self)
        modes = [self.mode, *self.others.values()]
        mode = modes if len(set(modes)) > 1 else self.mode
        return dump(self) | {"metric": [self.metric, *self.others], "mode": mode}

    @field_validator("require", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        """Hydra's grammar has no bare `<`, so the command line gives the text as it was typed."""
        if isinstance(given, str):
            return [text for part in given.strip("[]").split(",") if (text := part.strip(" '\""))]
        return [] if given is None else given

    @field_validator("require")
    @classmethod
    def _are_requirements(cls, texts: list[str]) -> list[str]:
        for text in texts:
            parse_requirement(text)
        return texts

    @property
    def each(self) -> list["Objective"]:
        """One for each metric."""
        if not self.others:
            return [self]
        modes = {self.metric: self.mode, **self.others}
        return [
            self.model_copy(update={"metric": metric, "mode": mode, "others": {}})
            for metric, mode in modes.items()
        ]

    @property
    def of_epochs(self) -> "Objective":
        """The one that chooses a run's best epoch, which the size of its model cannot."""
        return next((part for part in self.each if part.metric != PARAMETERS), None) or Objective()

    @property
    def requirements(self) -> list[Requirement]:
        return list(map(parse_requirement, self.require))

    @property
    def keys_by_metric(self) -> dict[str, str]:
        """Every metric that it reads, with the key that names it."""
        required = {part.metric: "objective.require" for part in self.requirements}
        return required | dict.fromkeys([self.metric, *self.others], "objective.metric")

    def unmet(self, metrics: Mapping[str, Any]) -> list[str]:
        return [text for text in self.require if not parse_requirement(text).is_met_by(metrics)]

    def known_direction(self, metric: str) -> Direction | None:
        """Of any metric, whatever `mode` says."""
        return self.declared.get(metric) or _by_name(metric)

    @property
    def direction(self) -> Direction:
        if self.mode != "auto":
            return self.mode
        if known := self.known_direction(self.metric):
            return known
        raise BadInput(
            f"objective.mode: nothing says whether a higher or a lower {self.metric} is better. "
            "Give objective.mode=min or objective.mode=max, or a list of them for several metrics."
        )

    def refuse_test_data(self) -> None:
        for metric, key in self.keys_by_metric.items():
            if directions.is_of_test_data(metric):
                raise BadInput(f"{key}: test data never chooses. Use a val_* metric, not {metric}.")

    def require_sound(self) -> None:
        """For a new run, once its metrics have said which way is better."""
        self.refuse_test_data()
        self.describe()

    @property
    def sign(self) -> int:
        return 1 if self.direction == "max" else -1

    def describe(self) -> str:
        return " and ".join(f"{part.direction}imising {part.metric}" for part in self.each)

    def warning(self) -> str | None:
        """What to tell the user before training, if `mode` goes against the metric's name."""
        if self.others:
            return " ".join(filter(None, (part.warning() for part in self.each))) or None
        known = self.known_direction(self.metric)
        if known and known != self.direction:
            return (
                f"WARNING: objective.mode={self.mode} is {self.describe()}, although "
                f"{'higher' if known == 'max' else 'lower'} is usually better for it."
            )
        return None

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Higher is better. A metric that was not finite is the worst."""
        value = metrics.get(self.metric)
        return float("-inf") if value is None else self.sign * float(value)
