"""Free the checkpoints that nobody needs, in RUN or in the whole store. Scores stay."""

from rich.filesize import decimal

from orchestrator.cli.call import Call
from orchestrator.cli.confirming import add_yes, confirmed

add_arguments = add_yes


def run(call: Call) -> int:
    from orchestrator.api.removing import collect, find_garbage
    from orchestrator.cli.tables import print_table
    from orchestrator.store.files import size_of
    from orchestrator.store.lookup import Store, stored_at

    store = call.location().store()
    if operands := call.take_operands("RUN", optional=True):
        folders = [stored_at(store.find_stored(operands[0]).owner.path)]
        store = Store(folders[0].output_dir or store.path)
    else:
        folders = store.top_level()
    found = find_garbage(store, folders, call.warn)
    sizes = {path: size_of([path]) for garbage in found for path in garbage.paths}
    rows = []
    for garbage in found:
        whole = sum(path.name == "checkpoints" for path in garbage.paths)
        older = len(garbage.paths) - whole
        parts = [f"all checkpoints of the {whole} worst trial(s)"] if whole else []
        parts += [f"{older} older checkpoint(s)"] if older else []
        rows.append(
            {
                "run": garbage.folder.id if garbage.folder else "",
                "what goes": ", ".join(parts) if garbage.folder else "what an earlier rm left",
                "size": decimal(sum(sizes[path] for path in garbage.paths)),
            }
        )
    gone = []
    if not found:
        call.say("There is nothing to free.")
    else:
        print_table(call, rows)
        if confirmed(call, f"Free {decimal(sum(sizes.values()))}?"):
            gone = [path for garbage in found for path in collect(garbage, store)]
            call.say(f"Freed {decimal(sum(map(sizes.__getitem__, gone)))}.")
    call.emit({"removed": list(map(str, gone)), "bytes": sum(sizes[path] for path in gone)})
    return 0
