"""A script of the user's: any program, in any environment. Each of its reports is an epoch."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.run.runner import Runner
from orchestrator.run.stored import StoredRun
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.folders import Folder
from orchestrator.store.lookup import Stored
from orchestrator.store.paths import AnyPath
from orchestrator.store.runs import FILES, EpochLine
from orchestrator.trainables import TRAINABLES
from orchestrator.trainables.interface import CheckedConfig, Show, Trainable
from orchestrator.trainables.script.checks import check_script, require_resumable
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.resuming import directory_now, take_up_code
from orchestrator.trainables.script.scripts import packages_of
from orchestrator.trees import Tree, as_text
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.trust import trusted_code

if TYPE_CHECKING:
    from orchestrator.config.composer import Composer

_LISTED_COMMANDS = 100


@TRAINABLES.register("command")
class Script(Trainable):
    NOUN = "a command"
    TAKES_ANY_KEY = STARTS_PROCESS = FAILS_FAST = READS_OUTPUT = True

    def config_class(self) -> type[ScriptConfig]:
        return ScriptConfig

    def runner_class(self) -> type[Runner]:
        from orchestrator.trainables.script.runner import ScriptRunner

        return ScriptRunner

    def is_asked_for(self, given: Sequence[str | Tree], config_dirs: Sequence[Path]) -> bool:
        from orchestrator.trainables.script.composer import names_command

        return names_command(given, config_dirs)

    def composer(self, config_dirs: Sequence[Path]) -> "Composer":
        from orchestrator.trainables.script.composer import ScriptComposer

        return ScriptComposer(config_dirs)

    def check(
        self, config: ScriptConfig, start: Checkpoint | None, memo: dict[str, Any] | None = None
    ) -> CheckedConfig:
        return check_script(config, {} if memo is None else memo)

    def describe(self, checked: Any, configs: Callable[[], Sequence[Any]], show: Show) -> Tree:
        """Paths and `{port}` stay, since no trial has a folder yet."""
        commands = [config.words({}) for config in configs()]
        for words in commands[:_LISTED_COMMANDS]:
            show(shlex.join(words))
        if unlisted := commands[_LISTED_COMMANDS:]:
            show(f"... and {len(unlisted):,} more, which --json lists.")
        return super().describe(checked, configs, show) | {"commands": commands}

    def versions(self, config: ScriptConfig, code: Code | None) -> dict[str, str] | None:
        return packages_of(config.words({})[0], code) if code else None

    def starts_untrained(self, first: EpochLine) -> bool | None:
        return first.get(REPORTED_STEP) == 0 or None

    def check_resume(self, run: StoredRun, config: ScriptConfig) -> Iterable[str]:
        require_resumable(config)
        return ()

    def resume_code(self, folder: Stored, update: bool) -> Iterator[str]:
        return take_up_code(folder, self.stored_code(folder, folder.record().config), update)

    def moved_settings(self, folder: Stored) -> Tree:
        return {"trial": {"directory": directory_now(folder)}}

    def stored_code(self, folder: Folder, config: Tree) -> Code:
        words = shlex.join(map(str, config["command"]))
        return trusted_code(folder.owner.path, config, folder.code(), self.NOUN, [words])

    def why_no_model(self, path: AnyPath) -> str:
        return (
            f"Run {path.name} is a command, and only that can read the models that it saved. Those "
            f"that it wrote to {{dir}} are in {path / FILES}."
        )

    def facts(self, config: Tree) -> dict[str, str]:
        words = config["command"]
        return {"Program": shlex.join(words) if isinstance(words, list) else as_text(words)}
