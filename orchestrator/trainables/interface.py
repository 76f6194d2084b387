"""What the rest of the product knows of a thing that can be trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from orchestrator.config.trial import TrialConfig
from orchestrator.run.code import activate_for_resume
from orchestrator.run.runner import Runner
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import Folder
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import EpochLine
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code, targets_in
from orchestrator.usercode.trust import trusted_code, vouch_for

if TYPE_CHECKING:
    from orchestrator.config.composer import Composer

# Prints a text, or a table given by its rows.
Show: TypeAlias = Callable[[str | list[Tree]], None]


@dataclass(frozen=True)
class CheckedConfig:
    """A config that can run, with what its check has found."""

    config: TrialConfig
    start: Checkpoint | None = None
    # Of the data.
    fingerprint: str = "none"
    # Lists the weights, if it takes only some of those of `start`.
    partial_reload: str | None = None
    warning: str | None = field(default=None, kw_only=True)
    # Source files to keep with the run, if they are not those that a `_target_` names.
    code: Code | None = field(default=None, kw_only=True)

    @property
    def parameters(self) -> int | None:
        """How many the model has, if the product builds it."""
        return None


@dataclass(frozen=True)
class Basis:
    """What a run's scores were measured on, and how. Each tree has values by their config keys."""

    fingerprint: str
    # These choose the held-out examples.
    split: Tree
    # These say where the examples come from.
    source: Tree
    # These change the fingerprint, but not the examples or what is predicted of them.
    preparation: Tree
    # What defines each metric, by its name without `val_` or `test_`.
    measures: dict[str, Tree]


class Trainable(ABC):
    """Declares what it can do, so that nothing else has to ask which one it is.

    It needs a config class and a runner. Every command imports its module, so whatever is slow to
    import, such as PyTorch, is imported inside the methods.
    """

    # What messages call it.
    NOUN: ClassVar[str]
    # Each epoch leaves a checkpoint, at which it can pause. Otherwise metrics.jsonl alone says
    # how far a run has come, and epochs may be reported again after an interruption.
    SAVES_CHECKPOINTS: ClassVar[bool] = False
    # It can pause after any epoch, whatever the user's code does.
    ALWAYS_PAUSES: ClassVar[bool] = False
    # The product builds its model, and so can evaluate, export and predict with it.
    HAS_MODEL: ClassVar[bool] = False
    # It gets only the GPUs that the installed PyTorch can use.
    NEEDS_PYTORCH: ClassVar[bool] = False
    # Its data can be cut into folds.
    CAN_FOLD: ClassVar[bool] = False
    # Config, code and the data's fingerprint decide its result, so a later sweep can reuse it.
    IS_REUSABLE: ClassVar[bool] = False
    # `name` and `vars` reach it too, so points that differ only there are different.
    READS_ANY_KEY: ClassVar[bool] = False
    # Any key that is typed can be a parameter of its own, even another trainable's section.
    TAKES_ANY_KEY: ClassVar[bool] = False
    # It starts a process for each trial and minds trial.max_minutes, so it needs no isolation.
    STARTS_PROCESS: ClassVar[bool] = False
    # To end the process with status 0 after a report is to finish.
    MAY_EXIT: ClassVar[bool] = False
    # A sweep gives up if its first trials fail alike, since `check` cannot try it.
    FAILS_FAST: ClassVar[bool] = False
    # Its reports can be read from its output, and a single run shows that output as it is.
    READS_OUTPUT: ClassVar[bool] = False
    # It sends `Progress` and prints nothing, so a terminal can show a bar.
    SHOWS_PROGRESS: ClassVar[bool] = False

    def __init__(self, key: str) -> None:
        # The section of the config that chooses it, by which it is registered.
        self.key = key

    @abstractmethod
    def config_class(self) -> type[TrialConfig]: ...

    @abstractmethod
    def runner_class(self) -> type[Runner]: ...

    def import_libraries(self, config: Tree) -> None:
        """Those that every worker will need, and none of the user's. `config` may be invalid."""
        self.runner_class()

    # Before a run, in the driver.

    def is_asked_for(self, given: Sequence[str | Tree], config_dirs: Sequence[Path]) -> bool:
        """Whether its `composer` is the one for these overrides."""
        heads = (h for i in given for h in ([i.partition("=")[0]] if isinstance(i, str) else i))
        return any(head.lstrip("+").split(".")[0] == self.key for head in heads)

    def composer(self, config_dirs: Sequence[Path]) -> "Composer":
        from orchestrator.config.bare_composer import BareComposer

        return BareComposer(self.key, config_dirs)

    def check(
        self, config: Any, start: Checkpoint | None, memo: dict[str, Any] | None = None
    ) -> CheckedConfig:
        """Refuses what cannot run. A sweep's points share a `memo`."""
        return CheckedConfig(config, start)

    def describe(self, checked: Any, configs: Callable[[], Sequence[Any]], show: Show) -> Tree:
        """What the verb `check` prints, and its JSON. `configs` gives those that train first."""
        return {"parameters": None, "output_shape": None}

    def versions(self, config: Any, code: Code | None) -> dict[str, str] | None:
        """Those of the packages that it runs with, unless they are this process's."""
        return None

    # In a sweep.

    def stacking_obstacle(self, checked: Any) -> str | None:
        """Why a trial trains alone, if it must. Any other needs a `stacked_runner_class`."""
        return "only the built-in loop can be stacked"

    def stacked_runner_class(self) -> type[Runner]:
        raise NotImplementedError

    def shares_process(self, config: Any) -> bool:
        """Whether it can take turns with other trials in one process, each on a stream of a GPU."""
        return False

    def state_layout(self, checked: Any) -> object:
        """Equal for trials that can go on from each other's checkpoints."""
        return checked.config.epochs, checked.config.steps

    def starts_untrained(self, first: EpochLine) -> bool | None:
        """Whether the first report is of the model as it began. None if that is not known."""
        return False

    # With a stored run.

    def check_resume(self, run: StoredRun, config: Any) -> Iterable[str]:
        """Refuses a run that cannot go on, and says what will differ if it does."""
        return ()

    def resume_code(self, folder: Stored, update: bool) -> Iterator[str]:
        """Takes up the code that a run or a sweep goes on with, and says what has changed."""
        if (code := activate_for_resume(folder, folder.record().config, update)) is None:
            return
        if code.to_tree() != folder.code():
            vouch_for(folder.owner.path, code)
            folder.keep_code(code.to_tree())
        if edited := code.edited_files():
            yield (
                f"{', '.join(map(str, edited[:5]))} changed after {folder.id} began. It goes on "
                "with its own copy; --update-code takes up the changes."
            )

    def moved_settings(self, folder: Stored) -> Tree:
        """Those of a stored config that are different where its folder lies now."""
        return {}

    def stored_code(self, folder: Folder, config: Tree) -> Code | None:
        """The user's code that a stored config runs. Refuses code from elsewhere."""
        if not targets_in(config):
            return None
        return trusted_code(folder.owner.path, config, folder.code())

    def saved_state(self, checkpoint: Checkpoint) -> Any:
        """What `orchestrator.load_state` returns."""
        return checkpoint.weights()

    def why_no_model(self, path: AnyPath) -> str:
        """Without HAS_MODEL. `path` is a checkpoint, or the run if it saves none."""
        return f"{path} is {self.NOUN}, which has no model that orchestrator can load."

    def basis(self, run: StoredRun) -> Basis | None:
        """None if it loads its data by itself."""
        return None

    def facts(self, config: Tree) -> dict[str, str]:
        """What was trained and on what, for the head of a sweep's report."""
        return {"Trainable": self.key}
