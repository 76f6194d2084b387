"""Checks that the nodes of a cluster have the same orchestrator as the driver."""

from collections.abc import Callable
from functools import cache

from orchestrator.errors import BadInput
from orchestrator.launch.survey import Survey

_PATIENCE_SECONDS = 60
# The ids of the nodes that have passed, for this process's later commands.
_approved: set[str] = set()


def _describer() -> Callable[[], str]:
    """Ray sends a nested function as code, so it runs where this package is missing."""

    def describe() -> str:
        import hashlib
        import importlib
        from pathlib import Path

        try:
            orchestrator = importlib.import_module("orchestrator")
        except ImportError:
            return "no orchestrator"
        # Two commits can carry the same version number.
        root = Path(getattr(orchestrator, "__file__", None) or "/missing/__init__.py").parent
        digest = hashlib.sha256()
        for path in sorted(root.rglob("[!.]*.py")):
            digest.update(path.read_bytes())
        version = getattr(orchestrator, "__version__", "of no version")
        return f"orchestrator {version} (sources {digest.hexdigest()[:8]})"

    return describe


@cache
def _ours() -> str:
    return _describer()()


class Installations:
    def __init__(self) -> None:
        self._survey = Survey(_describer())

    def check(self, wait: bool) -> None:
        """Asks the nodes that are new, and raises if an answer has come that differs."""
        faults = []
        for answer in self._survey.answers(_PATIENCE_SECONDS * wait, skip=_approved):
            if answer.value == _ours():
                _approved.add(answer.node_id)
            else:
                theirs = answer.value or f"an orchestrator that raises {answer.error!r}"
                faults.append(f"node {answer.node_name} has {theirs}")
        if faults:
            more = f", and {len(faults) - 5} more differ" * (len(faults) > 5)
            raise BadInput(
                f"cluster: {'; '.join(sorted(faults)[:5])}{more}, but this command is {_ours()}. "
                "Install the same on every node, in the Python that runs `ray start`."
            )
