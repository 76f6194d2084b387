"""Stop RUN, a run, one trial or a whole sweep, after its current epoch. Or unqueue it."""

from orchestrator.cli.call import Call


def run(call: Call) -> int:
    from orchestrator.api.stopping import stop

    (reference,) = call.take_operands("RUN")
    folder = call.location().store().find_stored(reference)
    if stopping := stop(folder):
        resume = call.command(folder.output_dir, "resume", folder.id)
        grace = folder.record().config["trial"].get("grace_seconds")
        limit = "" if grace is None else f", or in {grace:g} s (trial.grace_seconds)"
        if folder.outcome():
            call.say(f"{folder.id} is out of the queue. To put it back: {resume} --queue")
        else:
            call.say(f"{folder.id} stops after its current epoch{limit}. To go on later: {resume}")
    else:
        call.say(f"{folder.id} is not running. Its status is {folder.status()}.")
    call.emit({"run": folder.id, "stopping": stopping})
    return 0
