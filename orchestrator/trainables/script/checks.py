"""What the driver can know about a script without running it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.errors import BadInput, suggest
from orchestrator.redact import MASK
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.placeholders import (
    check_placeholders,
    config_files,
    mentions,
    placeholders,
    unplaced,
)
from orchestrator.trainables.script.scripts import (
    named_files,
    require_program,
    script_code,
    source_of,
)
from orchestrator.trainables.script.snapshot import stored_files
from orchestrator.trees import as_text

_READS_PARAMS = re.compile(
    r"orchestrator\.params\b|from orchestrator import[^\n]*\bparams\b"
    r"|import orchestrator as (\w+)(?s:.*?)\b\1\.params\b"
)
_REPORTS_BY_ITSELF = re.compile(r"\b(import|from) +(orchestrator|\w*lightning|transformers|trl)\b")


def check_script(config: ScriptConfig, known: dict[str, Any]) -> CheckedConfig:
    settings = config.trial
    words, files = config.words({}), sources_of(config)
    if (key := repr((config.command, files))) not in known:
        code = script_code(config.command, files, settings.directory)
        texts = stored_files(code, settings.directory)
        source = "\n".join([*config.command, *texts.values()])
        reads_params = bool(settings.wandb or _READS_PARAMS.search(source))
        known[key] = code, texts, reads_params, settings.wandb or _REPORTS_BY_ITSELF.search(source)
    code, texts, reads_params, reports_by_itself = known[key]
    check_placeholders(config.command, config.params, reads_params)
    check_placeholders(settings.resume_with, config.params, reads_all=True)
    if (program := repr(words[:2])) not in known:  # It may be removed while the sweep runs.
        require_program(words, settings.directory)
        known[program] = True
    trial_configs(config, {}, texts.get)
    names = settings.metrics.keys() - {REPORTED_STEP}
    for metric, key in config.objective.keys_by_metric.items():
        if names and metric not in {*names, "epoch_seconds"} and not reports_by_itself:
            raise BadInput(f"{key}: no --metric is named '{metric}'. {suggest(metric, names)}")
    return CheckedConfig(config, warning=_about_seeds(config), code=code)


def sources_of(config: ScriptConfig) -> list[Path]:
    """The files that the command itself names."""
    directory, words = config.trial.directory, [*config.command, *config.trial.resume_with]
    configs = [Path(os.path.abspath(Path(directory, name))) for name in config_files(words)]
    return [*named_files(config.words({}), directory), *configs]


def trial_configs(
    config: ScriptConfig, built_in: dict[str, str], text_of: Callable[[Path], str | None]
) -> dict[str, str]:
    """The text for each `{config:FILE}`. `text_of` gives a file as it was stored."""
    texts = {}
    for name in config_files([*config.command, *config.trial.resume_with]):
        path = Path(os.path.abspath(Path(config.trial.directory, name)))
        if (text := text_of(path) or source_of(path)) is None:
            fault = "is not UTF-8 text of at most 8 MiB" if path.is_file() else "is not there"
            raise BadInput(f"{{config:{name}}}: {path} {fault}.")
        texts[name] = text
    if not texts:
        return {}
    from orchestrator.trainables.script.config_files import with_values

    values = config.values(built_in)
    has_list = placeholders(config.command) & {"flags", "overrides"}
    own = {} if has_list else {name: values[name] for name in unplaced(config.command, values)}
    added = [name for name, spelling in config.as_typed.items() if "+" in spelling.prefix]
    typed = {
        name: spelling.words.get(as_text(own[name]), "")
        for name, spelling in config.as_typed.items()
        if type(own.get(name)) in (int, float)
    }
    return with_values(texts, own, added, typed)


def require_resumable(config: ScriptConfig) -> None:
    words = config.words({}, resuming=True)
    if any(MASK in word and "://" in word for word in words):
        raise BadInput(
            "command: an address in it held credentials, which are never stored, so it cannot "
            "be run again. Pass them to the script in an environment variable."
        )
    if not os.path.isdir(directory := config.trial.directory):
        raise BadInput(f"trial.directory: {directory} is not a folder.")


def _about_seeds(config: ScriptConfig) -> str | None:
    sweep, default = config.sweep, ScriptConfig.model_fields["seed"].default
    if mentions("seed", config.command, config.params):
        return None
    if sweep.seeds > 1 or sweep.confirm or config.seed != default:
        return (
            "The command has no {seed}, so the seed does not reach it. Unless it draws its own, "
            "trials that differ only in their seed will be the same."
        )
    return None
