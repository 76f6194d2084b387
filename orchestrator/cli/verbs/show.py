"""Show RUN's config, scores, curve, checkpoints, code, packages and log."""

from orchestrator.cli.call import Call


def run(call: Call) -> int:
    from orchestrator.api.describing import describe
    from orchestrator.cli.details import print_details

    (reference,) = call.take_operands("RUN")
    found = describe(call.location().store().find_stored(reference))
    if call.options.json:
        call.emit(found)
    else:
        print_details(call, found)
    return 0
