"""A user's program for an earlier release. The tests run it with that release's code, in a folder
that has its data, and compare what it prints and stores with today's."""

import importlib
import inspect
import io
import itertools
import json
import os
import re
import shutil
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import orchestrator
from orchestrator.cli.main import main

FIRST, SECOND = "0c55718", "ea8300d"
SHARED = "--config-dir . launcher=local resources.cpus=1"
DIGITS = "+exp=digits data.limit=100"
TABLE = "+exp=table data.path=rows.csv data.label=price model.layers.0.nop=8"
RATES = f"-m {DIGITS} optim.lr=interval(0.01,0.3) sweep.max_concurrent=1"
_FIRST_COMMANDS = {
    "digits": "+exp=digits",
    "conv": f"{DIGITS} optim=adamw train.ema=0.9 data.augment={{flip:true,crop:1}} model.layers="
    "[{type:conv,nop:4,kw:3},{type:spatialbn},{type:dropout,ratio:0.2},{type:global_avgp},"
    "{type:fc,nop:auto}]",
    "autoencoder": "+exp=autoencoder data.limit=100",
    "table": f"{TABLE} model=table_mlp",
    "text": "+exp=char_rnn data.path=words.txt data.window=8 train.batch_size=2 "
    "model.layers.0.nop=4 model.layers.1.nop=4",
    "clicks": "+exp=ctr data.path=clicks.csv model=logistic",
    "own-model": "+exp=gated data.limit=100",
    "own-function": "+exp=gan",
    "grid": f"-m {DIGITS} optim.lr=0.01,0.1 sweep.seeds=2",
    "asha": f"{RATES} sweep.search=tpe sweep.scheduler=asha sweep.trials=4",
    "pbt": f"{RATES} sweep.scheduler=pbt sweep.trials=4 sweep.pbt.every=1",
}
_PROMOTE = f"{RATES} sweep.scheduler=promote sweep.promote.grace_epochs=1 train.epochs=3"
COMMANDS = {
    FIRST: _FIRST_COMMANDS,
    SECOND: _FIRST_COMMANDS
    | {
        "table": TABLE,
        "folds": f"-m {TABLE} optim.lr=0.01,0.1 sweep.folds=2",
        "steps": f"{DIGITS} train.steps=4",
        "patience": f"-m {DIGITS} optim.lr=0,0.1 train.epochs=4 train.patience=1",
        "budget": f"{_PROMOTE} sweep.budget_epochs=9",
        "target": f"{RATES} sweep.trials=2 objective.metric=val_loss sweep.target=9",
        "script": "-m rate=3,1,2 sweep.scheduler=asha sweep.max_concurrent=1 "
        "--metric val_loss=loss.(.+) -- sh falling.sh {rate}",
    },
}
SCRIPT = 'for epoch in 3 2 1; do echo "loss $epoch$1"; done'
# Each is cut short, by Ctrl-C or by `stop`, before so many checkpoints have been saved.
CUT_SHORT = {
    FIRST: {},
    SECOND: {
        "paused": (f"{_PROMOTE} sweep.trials=4", "interrupt", 4),
        "stopped": (f"{RATES} sweep.trials=3 sweep.fuse=off", "stop", 3),
        "evolving": (f"{_FIRST_COMMANDS['pbt']} train.epochs=3", "interrupt", 7),
        "mid-epoch": (
            f"{_FIRST_COMMANDS['conv']} train.batch_size=30 checkpoint.every_minutes=1e-9",
            "interrupt",
            8,
        ),
    },
}
# What extends each of them, where that is not a third epoch.
LONGER = dict.fromkeys(CUT_SHORT[SECOND], "") | {
    "asha": "sweep.trials=5",
    "steps": "train.steps=6",
    "patience": "train.patience=2",
    "budget": "sweep.budget_epochs=15",
    "target": "sweep.target=0",
    "script": "rate=3,1,2,0",
}
# These read the results of the commands above.
READERS = {
    "check": f"check {DIGITS}",
    "check-sweep": f"check -m {DIGITS} optim.lr=0.01,0.1",
    "eval": "eval {conv}",
    "runs": "runs {grid}",
    "diff": "diff {digits} {own-model}",
    "predict": "predict {table} --input rows.csv --output predicted.csv",
    "sample": "sample {text}",
    "export": "export {conv} --output exported --fold-bn",
}
VERBS = "train sweep check resume eval predict runs report ui sample export import diff init sync"
EXPERIMENTS = "digits cifar cifar_resnet autoencoder table char_rnn ctr"
MODULES = {
    "orchestrator.surgery.batch_norm": "fold_batch_norms freeze_batch_norms",
    "orchestrator.surgery.classes": "ClassMap",
    "orchestrator.surgery.wrappers": "unwrap unwrap_state_dict",
    "orchestrator.cli.main": "entry_point",
}
IMAGES = np.linspace(0, 16, 3 * 64, dtype=np.float32).reshape(3, 1, 8, 8)


def printed(*words):
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        assert main(list(words)) == 0
    return text.getvalue()


def offered():
    """The flags, functions and config keys, as the product itself lists them."""
    modules = MODULES | {"orchestrator": " ".join(orchestrator.__all__)}
    return {
        "flags": {
            verb: sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", _usage(verb))))
            for verb in VERBS.split()
        },
        "python": {
            f"{module}.{name}": _members(getattr(importlib.import_module(module), name))
            for module, names in modules.items()
            for name in names.split()
        },
    }


def _usage(verb):
    return printed(verb, "--help").partition("\n\n")[0]


def _members(item):
    """A function's parameters with their defaults; a class's public attributes."""
    if inspect.isclass(item):
        names = {*dir(item), *getattr(item, "__dataclass_fields__", ())}
        return dict.fromkeys(sorted(name for name in names if not name.startswith("_")), "")
    return {
        name: f"{p.kind.name} {position * (p.kind < p.VAR_POSITIONAL)} "
        f"{getattr(p.default, '__name__', p.default)}"
        for position, (name, p) in enumerate(inspect.signature(item).parameters.items())
    }


def words_of(command):
    has_length = re.search(r"train\.(epochs|steps)=| -- ", command)
    return [*SHARED.split(), *([] if has_length else ["train.epochs=2"]), *command.split()]


def train_all(run, release, *for_sweeps):
    """`run` takes a command's words, and returns its JSON."""

    def words(text):
        return words_of(" ".join([*for_sweeps, text]) if text.startswith("-m") else text)

    return {name: run(*words(text)) for name, text in COMMANDS[release].items()}


def read_all(run, made):
    def words(text):
        return re.sub(r"\{([\w-]+)\}", lambda name: made[name[1]]["dir"], text).split()

    return {name: run(*words(text)) for name, text in READERS.items()}


def resume_all(run, made):
    return {
        name: run("resume", result["dir"], *LONGER.get(name, "train.epochs=3").split())
        for name, result in made.items()
    }


def configs(run, **added):
    """`added` has more words for some experiments."""
    return {
        name: run(f"+exp={name}", *added.get(name, ()), "--cfg", "job")
        for name in EXPERIMENTS.split()
    }


def run_with(cli, *words, status=0):
    """--json comes before a script's own words."""
    end = words.index("--") if "--" in words else len(words)
    found, result = cli(*words[:end], "--json", *words[end:])
    assert found == status, (words, result)
    return json.loads(result)


def _cli(*words):
    with open("result.json", "w") as file:
        os.dup2(file.fileno(), 1)
        return main(list(words)), Path("result.json").read_text()


def _cut_short(command, how, saves):
    from orchestrator.api.stopping import stop
    from orchestrator.store.checkpoints import Checkpoint
    from orchestrator.store.lookup import Store

    save, count = Checkpoint.save, itertools.count(1)

    def counted(*arguments):
        if next(count) == saves:
            if how == "interrupt":
                raise KeyboardInterrupt
            assert stop(Store.at("outputs").find_stored("last"))
        return save(*arguments)

    with mock.patch.object(Checkpoint, "save", counted):
        return run_with(_cli, *words_of(command), status=130 if how == "interrupt" else 0)


def _record(release):
    """Leaves `outputs` as it was before the resumes, and `resumed` as it was after them."""
    tracker, run = mock.MagicMock(), partial(run_with, _cli)
    tracker.return_value.__exit__.return_value = False
    user = {FIRST: "driver", SECOND: "training"}[release]
    # MLflow takes longer to start than these take to train. Logging the model uses the real one.
    with ExitStack() as stack:
        stack.enter_context(mock.patch(f"orchestrator.api.{user}.Tracker", tracker))
        if release != FIRST:
            early = "orchestrator.cli.summary.writer_started_early"
            stack.enter_context(mock.patch(early, nullcontext))
        made = train_all(run, release)
        record = {"made": made, "read": read_all(run, made), "configs": configs(run)}
        record["cut short"] = {name: _cut_short(*how) for name, how in CUT_SHORT[release].items()}
        record["model"] = orchestrator.log_model(made["conv"]["dir"])
        record["outputs"] = orchestrator.predict(made["conv"]["dir"], IMAGES).tolist()
        shutil.copytree("outputs", "before")
        record["resumed"] = resume_all(run, made | record["cut short"])
    Path("outputs").rename("resumed")
    Path("before").rename("outputs")
    return record | offered()


if __name__ == "__main__":
    assert Path(orchestrator.__file__).is_relative_to(sys.argv[1])
    Path("record.json").write_text(json.dumps(_record(sys.argv[2])))
