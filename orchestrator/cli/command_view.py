"""What is shown of a command: the words that would run, and its output while it does."""

import shlex
from collections.abc import Sequence
from typing import Any

from orchestrator.cli.call import Call
from orchestrator.config.command import CommandConfig
from orchestrator.config.trial import TrialConfig
from orchestrator.run.events import Event, Output

_LISTED_COMMANDS = 100


class CommandView:
    """For a single run, which looks as the command itself would."""

    def __init__(self, call: Call) -> None:
        self._file = call.console.file

    def show(self, event: Event) -> None:
        if isinstance(event, Output) and event.text:
            encoding = getattr(self._file, "encoding", None) or "utf-8"
            self._file.write(event.text.encode(encoding, "replace").decode(encoding))
            self._file.flush()


def describe_commands(call: Call, configs: Sequence[TrialConfig]) -> dict[str, Any]:
    """`{dir}` and `{params}` stay, since no trial has a folder yet."""
    commands = [config.words({}) for config in configs if isinstance(config, CommandConfig)]
    for words in commands[:_LISTED_COMMANDS]:
        call.say(shlex.join(words))
    if unlisted := commands[_LISTED_COMMANDS:]:
        call.say(f"... and {len(unlisted):,} more, which --json lists.")
    return {"parameters": None, "output_shape": None, "commands": commands}
