"""A user's program for the first release. The tests run it with that release's code, in a folder
that has its data, and compare what it prints and stores with today's."""

import importlib
import inspect
import io
import json
import os
import re
import shutil
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np

import orchestrator
from orchestrator.cli.main import main

SHARED = "--config-dir . launcher=local resources.cpus=1 train.epochs=2"
DIGITS = "+exp=digits data.limit=100"
COMMANDS = {
    "digits": "+exp=digits",
    "conv": f"{DIGITS} optim=adamw train.ema=0.9 data.augment={{flip:true,crop:1}} model.layers="
    "[{type:conv,nop:4,kw:3},{type:spatialbn},{type:dropout,ratio:0.2},{type:global_avgp},"
    "{type:fc,nop:auto}]",
    "autoencoder": "+exp=autoencoder data.limit=100",
    "table": "+exp=table data.path=rows.csv data.label=price model=table_mlp model.layers.0.nop=8",
    "text": "+exp=char_rnn data.path=words.txt data.window=8 train.batch_size=2 "
    "model.layers.0.nop=4 model.layers.1.nop=4",
    "clicks": "+exp=ctr data.path=clicks.csv model=logistic",
    "own-model": "+exp=gated data.limit=100",
    "own-function": "+exp=gan",
    "grid": f"-m {DIGITS} optim.lr=0.01,0.1 sweep.seeds=2",
    "asha": f"-m {DIGITS} optim.lr=interval(0.01,0.3) sweep.search=tpe sweep.scheduler=asha "
    "sweep.trials=4 sweep.max_concurrent=1",
    "pbt": f"-m {DIGITS} optim.lr=interval(0.01,0.3) sweep.scheduler=pbt sweep.trials=4 "
    "sweep.pbt.every=1 sweep.max_concurrent=1",
}
# What extends each of them.
LONGER = dict.fromkeys(COMMANDS, "train.epochs=3") | {"asha": "sweep.trials=5"}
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


def train_all(run):
    """`run` takes a command's words, and returns its JSON."""
    return {name: run(*text.split(), *SHARED.split()) for name, text in COMMANDS.items()}


def read_all(run, made):
    def words(text):
        return re.sub(r"\{([\w-]+)\}", lambda name: made[name[1]]["dir"], text).split()

    return {name: run(*words(text)) for name, text in READERS.items()}


def resume_all(run, made):
    return {name: run("resume", made[name]["dir"], LONGER[name]) for name in made}


def configs(run):
    return {name: run(f"+exp={name}", "--cfg", "job") for name in EXPERIMENTS.split()}


def _run(*words):
    with open("result.json", "w") as file:
        os.dup2(file.fileno(), 1)
        assert main([*words, "--json"]) == 0, words
    return json.loads(Path("result.json").read_text())


def _record():
    """Leaves `outputs` as it was before the resumes, and `resumed` as it was after them."""
    tracker = mock.MagicMock()
    tracker.return_value.__exit__.return_value = False
    # MLflow takes longer to start than these take to train. Logging the model uses the real one.
    with mock.patch("orchestrator.api.driver.Tracker", tracker):
        made = train_all(_run)
        record = {"made": made, "read": read_all(_run, made), "configs": configs(_run)}
        record["model"] = orchestrator.log_model(made["conv"]["dir"])
        record["outputs"] = orchestrator.predict(made["conv"]["dir"], IMAGES).tolist()
        shutil.copytree("outputs", "before")
        record["resumed"] = resume_all(_run, made)
    Path("outputs").rename("resumed")
    Path("before").rename("outputs")
    return record | offered()


if __name__ == "__main__":
    assert Path(orchestrator.__file__).is_relative_to(sys.argv[1])
    Path("record.json").write_text(json.dumps(_record()))
