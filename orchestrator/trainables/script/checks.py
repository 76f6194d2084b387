"""What the driver can know about a command without running it."""

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import BadInput, suggest
from orchestrator.redact import MASK
from orchestrator.run.provenance import git_commit
from orchestrator.store.folders import FolderRecord
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.placeholders import check_placeholders, placeholders
from orchestrator.trainables.script.scripts import (
    changes_since,
    named_files,
    require_program,
    script_code,
)
from orchestrator.usercode.bundle import Code

_READS_PARAMS = re.compile(
    r"orchestrator\.params\b|from orchestrator import[^\n]*\bparams\b"
    r"|import orchestrator as (\w+)(?s:.*?)\b\1\.params\b"
)
_REPORTS_BY_ITSELF = re.compile(r"\b(import|from) +(orchestrator|\w*lightning|transformers|trl)\b")
_LISTED_CHANGES = 5


def check_script(config: ScriptConfig, known: dict[str, Any]) -> CheckedConfig:
    settings = config.trial
    words = config.words({})
    files = named_files(words, settings.directory)
    if (key := repr((config.command, files))) not in known:
        code = script_code(config.command, files, settings.directory)
        texts = [text for sources in code.modules.values() for text in sources.files.values()]
        source = "\n".join([*config.command, *texts])
        known[key] = code, bool(_READS_PARAMS.search(source)), _REPORTS_BY_ITSELF.search(source)
    code, reads_params, reports_by_itself = known[key]
    check_placeholders(config.command, config.params, reads_params)
    check_placeholders(settings.resume_with, config.params, reads_all=True)
    require_program(words, settings.directory)
    names = settings.metrics.keys() - {REPORTED_STEP}
    for metric, key in config.objective.keys_by_metric.items():
        if names and metric not in {*names, "epoch_seconds"} and not reports_by_itself:
            raise BadInput(f"{key}: no --metric is named '{metric}'. {suggest(metric, names)}")
    return CheckedConfig(config, warning=_about_seeds(config), code=code)


def require_resumable(config: ScriptConfig) -> None:
    words = config.words({}, resuming=True)
    if any(MASK in word and "://" in word for word in words):
        raise BadInput(
            "command: an address in it held credentials, which are never stored, so it cannot "
            "be run again. Pass them to the script in an environment variable."
        )
    require_program(words, config.trial.directory)


def changes_to(record: FolderRecord, code: Code) -> Iterator[str]:
    """A command runs the user's files themselves, so a resume can only say what has changed."""
    config, origin = ScriptConfig.parse(record.config), record.provenance
    changed = changes_since(code, config.words({})[0], origin.versions)
    if origin.git_commit and (commit := git_commit(code.directory)) != origin.git_commit:
        changed.append(f"the commit ({origin.git_commit[:8]}, now {(commit or 'none')[:8]})")
    if changed:
        named = ", ".join(changed[:_LISTED_CHANGES])
        if more := changed[_LISTED_CHANGES:]:
            named += f" and {len(more)} more"
        yield f"{named} changed after {record.id} began. The command runs with the changes."


def _about_seeds(config: ScriptConfig) -> str | None:
    sweep, default = config.sweep, ScriptConfig.model_fields["seed"].default
    if "seed" in placeholders(config.command):
        return None
    if sweep.seeds > 1 or sweep.confirm or config.seed != default:
        return (
            "The command has no {seed}, so the seed does not reach it. Unless it draws its own, "
            "trials that differ only in their seed will be the same."
        )
    return None
