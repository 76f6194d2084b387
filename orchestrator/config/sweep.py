"""The `sweep` section."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from orchestrator.config.space import MAX_GRID_POINTS
from orchestrator.schema import Config, Count, Natural, NonNegative, Positive, Text

# The keys that say how much a sweep may spend.
SPENDING_KEYS = ("trials", "budget_epochs", "max_minutes")
# So many tell any two floats apart.
ALL_DIGITS = 17


class AshaConfig(Config):
    grace_epochs: Count = 1
    reduction: int = Field(default=3, ge=2)


class PromoteConfig(Config):
    # The first rung. A new sweep sizes it to the budget.
    grace_epochs: Count | None = None
    reduction: int = Field(default=3, ge=2)


class PbtConfig(Config):
    every: Count = 2
    quantile: float = Field(default=0.25, gt=0, le=0.5)
    resample: float = Field(default=0.25, ge=0, le=1)


class SweepConfig(Config):
    space: dict[str, Any] = {}
    # The sweep to run when neither the command line nor `space` gives a space.
    suggested: dict[str, Any] | None = None
    # Names that the modules of sweeps/searchers and sweeps/schedulers register. The user's own
    # searcher is a mapping with a `_target_`.
    search: str | dict[str, Any] | None = None
    scheduler: str | None = None
    trials: Count | None = None
    budget_epochs: Count | None = None
    max_minutes: Positive | None = None
    target: float | None = None
    first: list[dict[str, Any]] = []
    baseline: bool = True
    warm_start: list[Text] = []
    seed: int = 0
    # The significant digits of a drawn value. A new sweep takes 4; stored ones without it keep all.
    digits: int | None = Field(default=None, ge=1, le=ALL_DIGITS)
    seeds: Count = Field(default=1, le=MAX_GRID_POINTS)
    folds: int | None = Field(default=None, ge=2, le=1000)
    confirm: Natural = 0
    confirm_seeds: Count = Field(default=3, le=MAX_GRID_POINTS)
    max_concurrent: Count | None = None
    skip_invalid: bool = False
    fuse: Literal["auto", "off"] = "auto"
    max_disk_gb: NonNegative = 10.0
    keep_top: Count = 5
    asha: AshaConfig = Field(default_factory=AshaConfig)
    promote: PromoteConfig = Field(default_factory=PromoteConfig)
    pbt: PbtConfig = Field(default_factory=PbtConfig)

    @field_validator("fuse", mode="before")
    @classmethod
    def _yaml_reads_off_as_false(cls, given: Any) -> Any:
        return "off" if given is False else given

    @field_validator("first", "warm_start", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return given if isinstance(given, list) else [] if given is None else [given]

    @model_validator(mode="after")
    def _repeats_are_within_the_limit(self) -> Self:
        if (seeds := max(self.seeds, self.confirm_seeds)) * (self.folds or 1) > MAX_GRID_POINTS:
            raise ValueError(
                f"{seeds:,} seeds times sweep.folds={self.folds} is past the limit of "
                f"{MAX_GRID_POINTS:,} trials for one configuration."
            )
        return self

    @property
    def repeats(self) -> int:
        """How many trials each configuration has."""
        return self.seeds * (self.folds or 1)

    @property
    def confirmations(self) -> int:
        """How many trials rerun the leaders."""
        return self.confirm * self.confirm_seeds * (self.folds or 1)
