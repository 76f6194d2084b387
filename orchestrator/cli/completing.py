"""Answers the shell when Tab is pressed: verbs, flags, runs, config keys and experiments."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import argcomplete

from orchestrator.errors import OrchestratorError
from orchestrator.trees import flatten

_VERBS_THAT_TRAIN = ("train", "sweep", "check", "resume", "retrain", "eval")
_VERBS_WITHOUT_A_RUN = ("train", "sweep", "check", "init", "import", "sync", "completion")


def complete(verbs: list[str], parser_of: Callable[[str], argparse.ArgumentParser]) -> None:
    """Writes the candidates where the shell's script reads them, and ends the process."""
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    # The last is the word that is being typed, which may still be empty.
    *words, _ = f"{line}.".split()[1:]
    verb = next((word for word in words if word in verbs), None)

    def candidates(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        found = [] if verb or any("=" in word for word in words) else list(verbs)
        with suppress(OrchestratorError, OSError):  # The command will say what is wrong.
            found += _operands_and_keys(verb or "train", words, prefix, parsed_args.config_dir)
        return found

    parser = parser_of(verb or "train")
    for action in parser._actions:
        if action.dest == "words":
            vars(action)["completer"] = candidates
    argcomplete.autocomplete(parser, always_complete_options=False)


def _operands_and_keys(
    verb: str, words: list[str], prefix: str, folders: list[str]
) -> Iterator[str]:
    from orchestrator.api.request import Request

    choices = [word for word in words if word.startswith(("+exp=", "output_dir="))]
    request = Request(choices, [Path(folder).expanduser() for folder in folders])
    if verb not in _VERBS_WITHOUT_A_RUN or prefix.startswith("reload="):
        start = "reload=" * prefix.startswith("reload=")
        yield f"{start}last"
        for folder in request.store().top_level():
            yield from (start + folder.id, start + folder.record().config["name"])
    if verb not in _VERBS_THAT_TRAIN:
        yield "output_dir="
        return
    for group, options in request.composer.groups().items():
        key = "+exp=" if group == "exp" else f"{group}="
        if group != "builtin":
            yield from (key + option for option in options) if prefix.startswith(key) else [key]
    if "=" not in prefix:
        yield from (f"{key}=" for key in flatten(request.tree()))
