"""Wait until RUN has ended, and give its summary and its exit status."""

import time

from orchestrator.cli.call import Call


def run(call: Call) -> int:
    from orchestrator.api import queueing
    from orchestrator.api.results import result_of
    from orchestrator.cli.summary import summarise

    (reference,) = call.take_operands("RUN")
    folder = call.location().store().find_stored(reference)
    while not queueing.has_ended(folder):
        time.sleep(queueing.POLL_SECONDS)
    result, status = result_of(folder), None
    if failure := queueing.failure(folder):
        error, status = failure
        call.warn(f"error: {error}")
    elif result.status == "interrupted":
        status = 1
    return summarise(call, result, status)
