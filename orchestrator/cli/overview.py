"""`--help` and `--cfg job`, as Hydra's users know them."""

from types import ModuleType

from orchestrator.cli.call import Call
from orchestrator.redact import redact

_USAGE = """\
Usage: orchestrator [VERB] [OPERANDS] [KEY=VALUE ...] [--FLAGS]

  orchestrator +exp=digits                        train
  orchestrator -m +exp=digits optim.lr=0.01,0.1   sweep
  orchestrator resume last train.epochs=20        go on
  orchestrator -m lr=0.01,0.1 -- python train.py --lr {lr}    sweep your own script
"""
_FLAGS = """\
  -m, --multirun      sweep
  --queue             start it when there is room, and return at once
  --json              print exactly one JSON value
  --config-dir DIR    your own configs, such as DIR/exp/NAME.yaml
  --cfg job           print the config and exit; --resolve fills in interpolations
  --metric NAME=PATTERN   read a metric from the output of the command after --
  VERB --help         a verb's own flags
"""


def print_config(call: Call, *extra_overrides: str) -> int:
    from orchestrator.config.composer import to_yaml
    from orchestrator.config.interpolation import resolve

    request = call.request(*extra_overrides)
    tree = request.tree() if call.options.multirun else request.single_tree()
    tree = redact(resolve(tree) if call.options.resolve else tree)
    if call.options.json:
        call.emit(tree)
    else:
        call.stdout.write(to_yaml(tree))
    return 0


def print_overview(call: Call, verbs: dict[str, ModuleType]) -> int:
    call.say(_USAGE)
    call.say("== Verbs ==", "bold")
    for name, module in verbs.items():
        call.say(f"  {name:<9} {(module.__doc__ or '').splitlines()[0]}")
    call.say("\n== Flags ==", "bold")
    call.say(_FLAGS)
    call.say("== Configuration groups ==", "bold")
    for group, options in call.request().composer.groups().items():
        if group != "builtin":
            call.say(f"  {'+exp' if group == 'exp' else group}: {', '.join(options)}")
    call.say("\n== Config ==", "bold")
    return print_config(call)
