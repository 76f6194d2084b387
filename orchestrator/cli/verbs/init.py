"""Write a small working project, with its own model and data, into DIR."""

import argparse
import shlex
from pathlib import Path

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput

_TEMPLATE = Path(__file__).resolve().parents[2] / "templates" / "project"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(call: Call) -> int:
    if len(call.operands) != 1 or call.overrides:
        raise BadInput("Usage: orchestrator init DIR")
    folder = Path(call.operands[0]).expanduser()
    sources = sorted([*_TEMPLATE.rglob("*.py"), *_TEMPLATE.rglob("*.yaml")])
    files = {folder / source.relative_to(_TEMPLATE): source for source in sources}
    if taken := [str(path) for path in files if path.exists() or path.is_symlink()]:
        raise BadInput(f"{', '.join(taken)}: already there. Choose another folder.")
    try:
        for path, source in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source.read_bytes())
    except OSError as error:
        raise BadInput(f"{folder} cannot be written to ({error.strerror}).") from None
    words = ("--config-dir", ".", "+exp=mine")
    call.say(f"Wrote {', '.join(map(str, files))}\n")
    call.say(f"  cd {shlex.quote(str(folder))}")
    call.say(f"  {call.command(None, *words)}")
    call.say(f"  {call.command(None, '-m', *words, 'sweep.search=auto')}")
    call.emit({"dir": str(folder.absolute()), "files": [str(path.absolute()) for path in files]})
    return 0
