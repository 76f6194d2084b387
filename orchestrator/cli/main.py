"""`orchestrator [VERB] [OPERANDS] [OVERRIDES] [--FLAGS] [-- COMMAND]`."""

import argparse
import importlib
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NoReturn, TextIO

from orchestrator import __version__
from orchestrator.cli import verbs
from orchestrator.cli.call import Call
from orchestrator.errors import BadInput, OrchestratorError, UserCodeError, suggest
from orchestrator.interrupts import install_handlers, last_signal
from orchestrator.launch.interpreter import become_the_command, exit_quickly
from orchestrator.redact import redact_text

_OVERRIDE = re.compile(r"[+~]{0,2}[\w.@\-/]+=.*|~[\w.]+", re.DOTALL)
_SHARED_FLAGS_WITH_VALUES = ("--config-dir", "-cd", "--cfg", "-c", "--metric", "--wandb")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def verb_modules() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(verbs.__path__)]
    return {n.rstrip("_"): importlib.import_module(f"{verbs.__name__}.{n}") for n in names}


def _split_command(argv: list[str]) -> tuple[list[str], list[str] | None]:
    """The words after `--` run a script, unless they are all overrides."""
    own, words = list[str](), iter(argv)
    for word in words:
        if word == "--":
            rest = list(words)
            if rest and all(map(_OVERRIDE.fullmatch, rest)):
                return [*own, *rest], None
            return own, rest
        # Its value is a flag of the script's, which argparse would take for one of ours.
        own.append(f"{word}={next(words, '')}" if word == "--resume-with" else word)
    return own, None


def _split_verb(argv: list[str], known: list[str]) -> tuple[str | None, list[str]]:
    """The verb is the first word, not counting flags."""
    for position, word in enumerate(argv):
        if word.startswith("-") or (position and argv[position - 1] in _SHARED_FLAGS_WITH_VALUES):
            continue
        if word in known:
            return word, argv[:position] + argv[position + 1 :]
        if not _OVERRIDE.fullmatch(word):
            is_program = shutil.which(word) or os.path.isfile(word)
            hint = "A command to run goes after `--`." if is_program else suggest(word, known)
            raise BadInput(f"'{word}' is no verb, and no KEY=VALUE. {hint}")
    return None, argv


def _parser(verb: str, module: ModuleType) -> argparse.ArgumentParser:
    parser = _Parser(f"orchestrator {verb}", description=module.__doc__, allow_abbrev=False)
    parser.add_argument("words", nargs="*", metavar="OPERAND | KEY=VALUE")
    parser.add_argument("--json", action="store_true", help="print exactly one JSON value")
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        metavar="DIR",
        help="your own configs, such as DIR/exp/NAME.yaml",
    )
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="run the Python code that a run or checkpoint from elsewhere names",
    )
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    return parser


def _is_override(word: str) -> bool:
    # A folder's name may hold '=' too.
    return bool(_OVERRIDE.fullmatch(word)) and not os.path.isdir(word)


def _refuse_addresses(options: argparse.Namespace) -> None:
    """`Path` makes s3://bucket a local folder named "s3:"."""
    for name, value in vars(options).items():
        if isinstance(value, Path) and re.match(r"\w+:/", str(value)):
            raise BadInput(f"--{name.replace('_', '-')}: it takes a local path, not an address.")


def _run(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"orchestrator {__version__}")
        return 0
    modules = verb_modules()
    if "_ARGCOMPLETE" in os.environ:  # The shell asks, since Tab was pressed.
        from orchestrator.cli.completing import complete

        complete(list(modules), lambda verb: _parser(verb, modules[verb]))
    own, program = _split_command(argv)
    given, rest = _split_verb(own, list(modules))
    wants_overview = given is None and bool({"-h", "--help"} & set(rest))
    verb = given or "train"
    rest = [word for word in rest if not (wants_overview and word in ("-h", "--help"))]
    if program is not None and verb not in ("train", "sweep", "check"):
        rest, program = [*rest, "--", *program], None
    options = _parser(verb, modules[verb]).parse_intermixed_args(rest)
    _refuse_addresses(options)
    operands = [word for word in options.words if not _is_override(word)]
    overrides = [word for word in options.words if _is_override(word)]
    with _standard_output(reserved=options.json) as stdout:
        call = Call(verb, options, operands, overrides, argv, stdout, program)
        if wants_overview:
            from orchestrator.cli.overview import print_overview

            return print_overview(call, modules)
        from orchestrator.usercode.trust import code_session

        with code_session(call.config_dirs, options.trust_code):
            return int(modules[verb].run(call))


@contextmanager
def _standard_output(reserved: bool) -> Iterator[TextIO]:
    """When reserved, whatever a library or a child process prints goes to standard error."""
    if not reserved:
        yield sys.stdout
        return
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as real:
        os.dup2(2, 1)
        try:
            yield real
        finally:
            sys.stdout.flush()
            os.dup2(real.fileno(), 1)


def main(argv: list[str]) -> int:
    try:
        return _run(argv)
    except BrokenPipeError:
        return 128 + 13
    except (OrchestratorError, OSError) as error:
        if isinstance(error, UserCodeError):
            print(redact_text(error.traceback), file=sys.stderr)
        print(f"error: {redact_text(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 128 + last_signal()


def entry_point() -> NoReturn:
    install_handlers()
    become_the_command()
    exit_quickly(main(sys.argv[1:]))
