"""Finds a script's program and source files, for its checks and for its run's record of them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from orchestrator.errors import BadInput
from orchestrator.usercode.bundle import MAX_SOURCE_BYTES, Code, Sources, imported_by

_SOURCE_SUFFIXES = (
    *(".py", ".sh", ".bash", ".R", ".jl", ".pl", ".rb", ".js"),
    *(".yaml", ".yml", ".toml", ".gin"),
)
# Files of these types are as often data or results.
_CONFIG_FILE = re.compile(r"(?i).*(conf|cfg|settings|hparams).*\.json|.*\.(ini|cfg)")
# In a command, with the flag before it. A script's only argument counts too, as `Trainer`'s is.
_CONFIG_ARGUMENT = re.compile(
    r"(?i)(?!.*(out|save|result|best))"
    r"(-c |.*(?<![a-z])(arg|param|opt|hyp|recipe|deepspeed)).*\.json"
)
_HYDRA_FOLDER = re.compile(r"""config[_-](?:path|dir)\s*[= ]\s*["']?([\w./-]+)""")
_TARGET = re.compile(r"""(?:_target_|class_path)["']?\s*:\s*["']?(\w+)\.""")
_MOST_CONFIGS = 2000
# These have YAML files too.
_OUTPUT_FOLDERS = (
    "runs",
    "sweeps",
    "mlruns",
    "wandb",
    "lightning_logs",
    "multirun",
    "site-packages",
)
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_INTERPRETER = re.compile(rf"{_PYTHON.pattern}|(ba|z|da)?sh|Rscript|julia|perl|ruby|node")
_LIST_PACKAGES = (
    # Reading the names of their folders takes a tenth of the time that importlib.metadata does.
    "import glob, os, sys\n"
    "print('python', sys.version.split()[0])\n"
    "for folder in sys.path[1:]:\n"
    "    for path in glob.glob(os.path.join(glob.escape(folder), '*-*.*-info')):\n"
    "        print(*os.path.splitext(os.path.basename(path))[0].split('-')[:2])"
)


def require_program(words: Sequence[str], directory: str) -> None:
    if not os.path.isdir(directory):
        raise BadInput(f"trial.directory: {directory} is not a folder.")
    program = words[0]
    if _program(program, directory) is None:
        if Path(directory, program).is_file():
            advice = "It is not executable" if os.sep in program else f"Write ./{program}"
            advice += f", or name what runs it, as in: -- python {program}"
        elif " " in program:
            advice = "Leave out the quotes around the command: it runs without a shell."
        elif "=" in program:
            advice = f"The command runs without a shell, so write: -- env {program} ..."
        else:
            advice = "There is no such file." if os.sep in program else "It is not on the PATH."
        raise BadInput(f"command: the program '{program}' cannot be run. {advice}")
    script = words[1] if words[1:] and _INTERPRETER.fullmatch(Path(program).name) else ""
    if script.endswith(_SOURCE_SUFFIXES) and not Path(directory, script).exists():
        raise BadInput(f"command: there is no {script} in {directory}.")


def _program(name: str, directory: str) -> str | None:
    return shutil.which(os.path.join(directory, name) if os.sep in name else name)


def script_code(command: Sequence[str], files: Sequence[Path], directory: str) -> Code:
    """The source files that the command names, and those that they name or import in turn."""
    texts: dict[Path, str] = {}
    waiting = [*files, *_hydra_configs(" ".join(command), [Path(directory)])]
    seen, packages = set[Path](), set[str]()
    for path in waiting:
        if path in seen or (text := source_of(path)) is None:
            continue
        seen.add(path)
        texts[path], folders = text, [Path(directory), *dict.fromkeys(p.parent for p in files)]
        if path.suffix == ".py":
            waiting += _hydra_configs(text, [path.parent])
            imports = text
        else:
            imports = "".join(f"import {name}\n" for name in _TARGET.findall(text))
        for name, sources in imported_by(imports, [path.parent, *folders], packages).items():
            packages.add(name)
            waiting += (Path(sources.folder, file) for file in sources.files)
        words = [word for word in re.findall(r"[\w./-]+", text) if len(word) < 256]
        if path.suffix not in (".sh", ".bash"):
            words = [word for word in words if _is_source(word)]
        for folder in dict.fromkeys([directory, str(path.parent)]):
            # A shell script says $(dirname "$0")/train.py.
            waiting += named_files(["sh", *words, *(w.lstrip("/") for w in words)], folder)
    modules = {
        str(path): Sources(folder=str(path.parent), files={path.name: text})
        for path, text in texts.items()
    }
    return Code(directory=directory, targets=[shlex.join(command)], modules=modules)


def _hydra_configs(text: str, folders: Sequence[Path]) -> list[Path]:
    roots = (os.path.abspath(f / name) for name in _HYDRA_FOLDER.findall(text) for f in folders)
    found: list[Path] = []
    for root in roots:
        for folder, below, names in islice(os.walk(root), _MOST_CONFIGS):
            below[:] = [name for name in below if name[0] != "." and name not in _OUTPUT_FOLDERS]
            found += (Path(folder, name) for name in names if name.endswith((".yaml", ".yml")))
    return found[:_MOST_CONFIGS]


def named_files(words: Sequence[str], directory: str) -> list[Path]:
    files = []
    for before, word in zip(["", *words], words, strict=False):
        names, flag = [word.rpartition("=")[2]], before if before.startswith("-") else ""
        if before == "-m":
            names = [f"{word.replace('.', '/')}{end}.py" for end in ("", "/__main__")]
        for name in names:
            is_program = not before and os.sep in name
            path = os.path.abspath(os.path.join(directory, name))
            is_only = before.endswith(".py") and name == words[-1]
            is_config = (is_only and name.endswith(".json")) or _CONFIG_ARGUMENT.fullmatch(
                f"{flag} {word}".strip()
            )
            if (is_program or is_config or _is_source(name, flag + word)) and os.path.isfile(path):
                files.append(Path(path))
    return files


def _is_source(name: str, context: str = "") -> bool:
    """`context` ends with the name, and may have a flag before it."""
    return name.endswith(_SOURCE_SUFFIXES) or bool(_CONFIG_FILE.fullmatch(context or name))


def source_of(path: Path) -> str | None:
    """None for what is no text, such as a compiled program."""
    try:
        return path.read_text("utf-8-sig") if path.stat().st_size <= MAX_SOURCE_BYTES else None
    except (UnicodeError, OSError):
        return None


def packages_of(program: str, code: Code) -> dict[str, str]:
    """The versions in the environment of a script's Python, which need not be this one."""
    python = _program(program, code.directory)
    if python and not _PYTHON.fullmatch(Path(python).name):
        # torchrun names its Python in its first line. A shell script would use the PATH's.
        first = (source_of(Path(python)) or "").partition("\n")[0].removeprefix("#!")
        named = [word for word in first.split() if _PYTHON.fullmatch(Path(word).name)]
        runs_python = any(name.endswith(".py") for s in code.modules.values() for name in s.files)
        names = named or (["python", "python3"] if runs_python else [])
        python = next(filter(None, (_program(name, code.directory) for name in names)), None)
    if python is None:
        return {}
    try:
        listing = subprocess.run(
            [python, "-c", _LIST_PACKAGES], capture_output=True, text=True, timeout=60, cwd="/"
        ).stdout
    except (OSError, subprocess.TimeoutExpired):  # The command will meet the same, and say so.
        return {}
    # Of two with one name, Python imports the first.
    pairs = (line.partition(" ")[::2] for line in reversed(listing.splitlines()))
    return dict(sorted(dict(pairs).items()))


def changed_packages(code: Code, program: str, versions: dict[str, str]) -> list[str]:
    now = packages_of(program, code)
    moved = [name for name, old in versions.items() if now and now.get(name) != old]
    return [f"{name} ({versions[name]}, now {now.get(name, 'gone')})" for name in moved]
