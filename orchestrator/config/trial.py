"""What the config of every trainable has. Nothing here needs PyTorch."""

import json
import math
import os
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from orchestrator.config.model import ready_made_key, section_class
from orchestrator.config.objective import Objective
from orchestrator.config.slurm import SlurmConfig
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.schema import Config, Count, Natural, NonNegative, Positive, Processes, Text
from orchestrator.store.tags import checked_tags
from orchestrator.trees import Tree, flatten

_SURROGATE = re.compile("[\ud800-\udfff]")


class CheckpointConfig(Config):
    # Besides the best. The one before the last is what a resume falls back on.
    keep_last: Count = 2
    # The reports between two saves. A pause, an end and a new best are saved in any case.
    every: Count = 1
    # Also saves inside an epoch, this often.
    every_minutes: Positive | None = None

    @model_validator(mode="after")
    def _one_pace(self) -> Self:
        if self.every > 1 and self.every_minutes:
            raise ValueError(
                "every skips saves, and every_minutes adds some inside an epoch. Set one of them."
            )
        return self


class TrialSettings(Config):
    # Past it, the trial is ended and fails.
    max_minutes: Positive | None = None
    # A sweep's trial that runs the user's Python gets a process of its own.
    isolate: bool = True

    def seconds_left(self, history: list[dict[str, Any]]) -> float:
        """The epochs from before a pause or a resume count too."""
        used: float = sum(line.get("epoch_seconds") or 0 for line in history)
        return 60 * (self.max_minutes or math.inf) - used

    @property
    def out_of_time(self) -> str:
        return f"It was ended after trial.max_minutes={self.max_minutes:g}"


class ResourcesConfig(Config):
    cpus: Positive | None = None
    gpus: NonNegative | Literal["auto"] | None = None
    workers: Processes = 1

    @field_validator("gpus")
    @classmethod
    def _whole_or_fraction(cls, gpus: Any) -> Any:
        if isinstance(gpus, int | float) and gpus > 1:
            raise ValueError(f"a worker trains on at most one GPU, found {gpus:g}.")
        return gpus


class ClusterConfig(Config):
    address: str | None = None
    # How often in a row a trial goes on after its worker died, without a new checkpoint.
    max_restarts: Natural = 3
    # A request that no node meets now waits for one that does.
    autoscales: bool = False
    # Otherwise, how long to wait once the nodes that remain can hold no trial.
    wait_minutes: NonNegative = 5
    slurm: SlurmConfig = Field(default_factory=SlurmConfig, exclude_if=lambda s: s == SlurmConfig())


class TrackingConfig(Config):
    uri: str | None = None
    experiment: Text = Field(default="orchestrator", min_length=1, max_length=250)
    # Sends the uncommitted changes to a server too.
    diff: bool = Field(default=False, exclude_if=lambda diff: not diff)


class TrialConfig(Config):
    # What the run is called in MLflow; an experiment sets its own name.
    name: Text = "run"
    tags: list[Text] = Field(default=[], exclude_if=lambda tags: not tags)
    seed: int = 1111
    output_dir: Text = "outputs"
    launcher: Literal["ray", "local", "slurm"] = "ray"
    reload: Text | None = None
    eval_only: bool = False
    # The user's own values, for interpolations.
    vars: dict[str, Any] = {}

    objective: Objective = Field(default_factory=Objective)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    trial: TrialSettings = Field(default_factory=TrialSettings)
    resources: ResourcesConfig = Field(default_factory=ResourcesConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)
    sweep: SweepConfig = Field(default_factory=SweepConfig)

    @model_validator(mode="before")
    @classmethod
    def _is_unicode(cls, tree: Any) -> Any:
        """Python reads bytes of another encoding, as in an old folder's name, as surrogates."""
        if not _is_utf8(tree):
            key, value = next(item for item in flatten(tree).items() if not _is_utf8(item))
            raise ValueError(f"{key}: {value!a} is not UTF-8, so it cannot be stored.")
        return tree

    @field_validator("tags", mode="before")
    @classmethod
    def _one_tag_needs_no_list(cls, given: Any) -> Any:
        return given if isinstance(given, list) else [given]

    @field_validator("tags")
    @classmethod
    def _tags_are_words(cls, tags: list[str]) -> list[str]:
        try:
            return checked_tags(tags)
        except BadInput as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _slurm_joins_no_cluster(self) -> Self:
        joins = self.cluster.autoscales or self.cluster.address not in (None, "local")
        if self.launcher == "slurm" and joins:
            raise ValueError(
                "launcher=slurm starts a Ray of its own, and adds the nodes itself. Set "
                "cluster.address=null and cluster.autoscales=false."
            )
        return self

    @property
    def subject(self) -> str:
        """What it trains on or by, in a few words."""
        raise NotImplementedError

    @property
    def epochs(self) -> int | None:
        """How many a run has in all, if that is known before it ends."""
        return None

    @property
    def steps(self) -> int | None:
        """Its length, if that is given in updates of the weights. `epochs` then counts reports."""
        return None

    @property
    def validates(self) -> bool:
        """Otherwise no epoch has a score, and the last one counts as the best."""
        return True

    @property
    def patience(self) -> int | None:
        return None

    @property
    def actors(self) -> list[float]:
        """The CPUs of each Ray actor that the trial starts."""
        return []


def _is_utf8(value: Any) -> bool:
    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return text.isascii() or not _SURROGATE.search(text)


def is_path_key(key: str) -> bool:
    """Of the `data` section."""
    return key.split("_")[-1] == "path"


def with_absolute_paths(tree: Tree, base: str) -> Tree:
    """Relative paths mean what they meant in `base`, in a worker and after a resume too."""

    def absolute(section: Any, is_path: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {
            key: os.path.abspath(os.path.join(base, os.path.expanduser(str(value))))
            if is_path(str(key)) and type(value) in (str, int) and "://" not in str(value)
            else value
            for key, value in section.items()
        }

    anchored: Tree = absolute(tree, lambda key: key == "output_dir")
    if "data" in tree:
        anchored["data"] = absolute(tree["data"], is_path_key)
    model: Any = tree.get("model")
    if (named := ready_made_key(model)) and section_class(model).names_path(model[named], base):
        anchored["model"] = absolute(model, lambda key: key == named)
    return anchored
