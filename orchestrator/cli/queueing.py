"""`--queue`, and the other end of it: the command that the queue starts."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput, OrchestratorError

if TYPE_CHECKING:
    from orchestrator.api.results import RunResult, SweepResult
    from orchestrator.api.training import Listener


def add_queue_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--queue", action="store_true", help="print the id and return; it starts when there is room"
    )


def queue(call: Call, action: Callable[["Listener"], "RunResult | SweepResult"]) -> int:
    """Standard output gets only the id."""
    from orchestrator.api.queueing import submit
    from orchestrator.run.events import Notice
    from orchestrator.store.lookup import stored_at

    def tell(event: object) -> None:
        if isinstance(event, Notice):
            call.warn(event.text)

    result = submit(action, tell, ["--trust-code"] if call.options.trust_code else [])
    folder = stored_at(result.dir)
    if result.status == "queued":
        call.warn(
            f"Queued. To follow it: {call.command(folder.output_dir, 'logs', folder.id, '-f')}"
        )
    if not call.options.json:
        call.say(folder.id)
    call.emit(result.to_json())
    return 0


def run_queued(call: Call, reference: str, resume: Callable[[], int]) -> int:
    """After a signal it stays in the queue, which starts it again."""
    from orchestrator.api.queueing import leave_queue, take_turn

    folder = call.location().store().find_stored(reference)
    try:
        status = resume() if take_turn(folder) else 0
    except (OrchestratorError, OSError) as error:
        leave_queue(folder, str(error), 2 if isinstance(error, BadInput) else 1)
        raise
    if status < 128:
        is_cut_short = status and folder.outcome() is None
        leave_queue(folder, "it was cut short. `logs` says why." if is_cut_short else None, status)
    return status
