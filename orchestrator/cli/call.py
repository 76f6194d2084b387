"""One invocation of a verb: what was typed, and where its output goes."""

import argparse
import json
import os
import shlex
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console

from orchestrator.cli.command_flags import command_values
from orchestrator.errors import BadInput
from orchestrator.redact import redact, redact_text

if TYPE_CHECKING:
    from orchestrator.api.request import Request
    from orchestrator.store.checkpoints import Checkpoint
    from orchestrator.store.paths import AnyPath


def plain_console(file: TextIO) -> Console:
    """Never reads users' text as markup, and never wraps lines that go to a file."""
    width = None if file.isatty() else 10_000
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


@dataclass
class Call:
    verb: str
    options: argparse.Namespace
    operands: list[str]
    overrides: list[str]
    argv: list[str]
    # The real standard output. Under --json, everything else has been sent to standard error.
    stdout: TextIO
    # The words after `--`.
    program: list[str] | None = None

    @cached_property
    def console(self) -> Console:
        return plain_console(sys.stderr if self.options.json else self.stdout)

    @property
    def config_dirs(self) -> list[Path]:
        return [Path(folder).expanduser() for folder in self.options.config_dir]

    def say(self, text: str = "", style: str | None = None) -> None:
        self.console.print(redact_text(text), style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        print(redact_text(text), file=sys.stderr, flush=True)

    def emit(self, value: Any, masked: bool = True) -> None:
        """The one JSON value, if it was asked for."""
        if self.options.json:
            text = json.dumps(redact(value) if masked else value)
            finite = json.loads(text, parse_constant=lambda name: None)
            print(json.dumps(finite, indent=2), file=self.stdout, flush=True)

    def request(self, *extra_overrides: str) -> "Request":
        from orchestrator.api.request import Request

        values = command_values(self.program, self.options)
        overrides: list[str | dict[str, Any]] = [*values, *self.overrides, *extra_overrides]
        request = Request(overrides, self.config_dirs, ["orchestrator", *self.argv])
        if values and not request.trainable.READS_OUTPUT:
            raise BadInput(
                "--metric and --resume-with are for a command, which goes last, as in: "
                "-- python train.py --lr {lr}. Otherwise, objective.metric names the objective."
            )
        return request

    def take_operands(self, *names: str, optional: bool = False) -> list[str]:
        if len(self.operands) > len(names):
            raise BadInput(
                f"'{self.operands[len(names)]}' is neither an operand of `{self.verb}` nor an "
                "override, which is written KEY=VALUE with no spaces."
            )
        if len(self.operands) < len(names) and not optional:
            raise BadInput(
                f"Usage: orchestrator {self.verb} {' '.join(names)}. RUN is an id, a name, a "
                "folder or 'last'; `orchestrator runs` lists the ids."
            )
        return self.operands

    def location(self) -> "Request":
        """For verbs that read a store, and take no override but where it is."""
        request = self.request()
        request.require_only_location(self.verb)
        return request

    def find_model(self, reference: str) -> "Checkpoint":
        return self.request().model(reference, self.verb)

    def command(self, output_dir: "AnyPath | None", *words: str) -> str:
        """A command line that finds the same store again."""
        program = os.environ.get("ORCHESTRATOR_COMMAND") or (
            "python -m orchestrator" if sys.argv[0].endswith("__main__.py") else "orchestrator"
        )
        if output_dir is not None and output_dir != Path("outputs").absolute():
            words = (*words, f"output_dir={output_dir}")
        return f"{program} {shlex.join(words)}"
