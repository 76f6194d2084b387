"""Print what RUN, a queued command or one trial, has printed."""

import argparse

from orchestrator.cli.call import Call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--follow", action="store_true", help="go on until it has ended")


def run(call: Call) -> int:
    from orchestrator.api.logs import printed
    from orchestrator.run.output import CONTROL_CHARACTERS, plain

    (reference,) = call.take_operands("RUN")
    folder = call.location().store().find_stored(reference)
    parts, is_empty = [], True
    for text in printed(folder, call.options.follow):
        is_empty = False
        if call.options.json:
            parts.append(text)
        else:
            lines = plain(text).replace("\r\n", "\n").split("\r")
            call.stdout.write("\r".join(CONTROL_CHARACTERS.sub("?", line) for line in lines))
            call.stdout.flush()
    if is_empty and folder.is_queued():
        call.warn(f"{folder.id} has printed nothing yet.")
    elif is_empty:
        call.warn(f"{folder.id} has no log. Queued commands, scripts and functions keep one.")
    call.emit({"run": folder.id, "log": "".join(parts)})
    return 0
