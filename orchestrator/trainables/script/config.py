"""The config of a run whose trial is a script."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from orchestrator.config.trial import ResourcesConfig, TrialConfig, TrialSettings
from orchestrator.schema import Config, NonNegative, Text
from orchestrator.store.runs import BOOKKEEPING
from orchestrator.trainables.script.placeholders import Spelling, expanded, filled
from orchestrator.trees import Tree, as_text, assign

# The metric that numbers a script's reports.
REPORTED_STEP = "step"


def _words(given: Any) -> Any:
    """One string is split as a shell would. YAML reads 5 as a number, and {lr} as a mapping."""
    if isinstance(given, str):
        return shlex.split(given)
    if not isinstance(given, list):
        return given
    return [
        f"{{{next(iter(word))}}}"
        if isinstance(word, dict) and [*word.values()] == [None]
        else as_text(word)
        for word in given
    ]


Words = Annotated[list[str], BeforeValidator(_words)]


class WandbSweep(Config):
    # The parameters that the file nests, whose dotted names `wandb.config` nests again.
    nested: list[str] = []


class ScriptSettings(TrialSettings):
    # For each metric, the regular expression whose first group is its value in a line of output.
    metrics: dict[str, str] = {}
    resume_with: Words = []
    # Where the command runs.
    directory: Text
    # Whether a Python script's Lightning, Transformers, Hydra and MLflow take part by themselves.
    hooks: bool = True
    # What counts when a step is reported again with another value.
    repeated_steps: Literal["fail", "mean", "last"] = "fail"
    # The longest that a stopped script may take to finish a save.
    grace_seconds: NonNegative = 60
    # Whether a sweep goes on when its trials overwrite the same model outside their folders.
    shared_files: bool = False
    # Set by --wandb. The script's calls of that library then reach its trial, and nothing else.
    wandb: WandbSweep | None = None

    @field_validator("metrics")
    @classmethod
    def _patterns_give_a_value(cls, metrics: dict[str, str]) -> dict[str, str]:
        for name, pattern in metrics.items():
            if name in BOOKKEEPING or not re.fullmatch(r"\w[\w./-]{0,200}", name):
                raise ValueError(
                    f"--metric {name}=... needs another name: letters, digits, _ . / and -, and "
                    f"none of {', '.join(BOOKKEEPING)}. The name {REPORTED_STEP} numbers the "
                    "reports."
                )
            try:
                groups = re.compile(pattern).groups
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"--metric {name}={pattern} is no regular expression: {error}."
                ) from None
            if not groups:
                raise ValueError(
                    f"--metric {name}={pattern} has no group. Put parentheses around the value, "
                    r"as in 'val_loss=valid loss +(\S+)'."
                )
        return metrics


class ScriptResources(ResourcesConfig):
    @field_validator("gpus")
    @classmethod
    def _whole_or_fraction(cls, gpus: Any) -> Any:
        if isinstance(gpus, float) and gpus > 1 and not gpus.is_integer():
            raise ValueError(f"give a part of one GPU or a whole number, found {gpus:g}.")
        return gpus


class ScriptConfig(TrialConfig):
    command: Words = Field(min_length=1)
    # Flat, so that `model` and `model.lr` can both be given.
    params: dict[str, Any] = {}
    as_typed: dict[str, Spelling] = {}
    trial: ScriptSettings
    resources: ScriptResources = Field(default_factory=ScriptResources)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.reload or self.eval_only or self.checkpoint.every_minutes:
            raise ValueError("A command keeps its own checkpoints, which these keys cannot reach.")
        if self.resources.workers > 1:
            raise ValueError(
                "resources.workers: a command starts its own workers, as torchrun does. Give it "
                "more with resources.cpus and resources.gpus."
            )
        if self.trial.wandb and not self.trial.hooks:
            raise ValueError("trial.hooks: only a hook keeps a W&B sweep's script offline.")
        if "\0" in "".join(self.words({}, resuming=True)):
            raise ValueError("command: a word cannot hold a NUL character.")
        return self

    def words(self, built_in: dict[str, str], resuming: bool = False) -> list[str]:
        """`built_in` has the values for `{dir}`, `{port}`, `{params}` and `{config:FILE}`."""
        words = self.command + self.trial.resume_with if resuming else self.command
        built_in = {"seed": str(self.seed), **built_in}
        params = self.wandb_config(built_in) if self.trial.wandb else None
        return expanded(words, self.params, self.as_typed, built_in, params)

    def values(self, built_in: dict[str, str]) -> dict[str, Any]:
        """The parameters, with the placeholders in them filled."""
        return dict(filled(self.params, {"seed": str(self.seed), **built_in}))

    def wandb_config(self, built_in: dict[str, str]) -> Tree:
        assert self.trial.wandb is not None
        tree: Tree = {}
        for name, value in self.values(built_in).items():
            if name.partition(".")[0] in self.trial.wandb.nested:
                assign(tree, name, value)
            else:
                tree[name] = value
        return tree

    @property
    def subject(self) -> str:
        return f"`{shlex.join(self.command)[:200]}`"
