"""Put RUN... side by side, with means, 95% intervals and differences from the first."""

import argparse
from pathlib import Path

from orchestrator.cli.call import Call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--by", metavar="KEY", help="a row for each value of a sweep's KEY, at its best settings")
    add("--metrics", default="", metavar="A,B", help="the columns")
    add("--format", choices=["markdown", "csv", "latex", "html"], help="default: by FILE's suffix")
    add("--output", type=Path, metavar="FILE", help="write the table there")
    add("--plot", type=Path, metavar="FILE", help="draw it, as .png, .pdf or .svg")


def run(call: Call) -> int:
    from orchestrator.api.comparing import comparison_of, write_files
    from orchestrator.cli.tables import print_table
    from orchestrator.sweeps.analysis.report.comparison_formats import FORMATS, table_of

    options, store = call.options, call.location().store()
    folders = [store.find_stored(reference) for reference in call.operands]
    comparison = comparison_of(folders, options.by, options.metrics)
    written = write_files(comparison, options.format, options.output, options.plot)
    if options.format and not (options.output or options.json):
        call.stdout.write(FORMATS[options.format](comparison))
        for note in comparison.notes if options.format == "csv" else ():
            call.warn(note)
    else:
        header, lines, notes = table_of(comparison)
        # A swept key or a metric may have the name of another column.
        header = [name + " " * header[:place].count(name) for place, name in enumerate(header)]
        print_table(call, [dict(zip(header, line, strict=True)) for line in lines])
        call.say("\n".join(["", *notes]))
    for path in written:
        call.warn(f"Wrote {path}")
    call.emit(comparison.to_json())
    return 0
