"""Bring MLflow up to date with the run folders."""

from orchestrator.cli.call import Call


def run(call: Call) -> int:
    from orchestrator.api.syncing import sync

    call.take_operands()
    request = call.location()
    target = request.target()
    count = sync(request.store(), target, call.warn, everything=True)
    call.say(f"{target.uri} is up to date with {count} run(s) and sweep(s).")
    call.emit({"synced": count})
    return 0
