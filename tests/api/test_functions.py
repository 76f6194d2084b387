import random
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import orchestrator
from tests.support import QUICK, ROOT, mlflow_client

pytestmark = pytest.mark.usefixtures("without_charts")


def test_the_documented_example_runs_and_its_mlflow_model_predicts_the_same(tracked_cli):
    code = "".join(
        re.findall(
            r"```python\n(.*?)```", (ROOT / "docs/reference/python-api.md").read_text(), re.S
        )
    )
    code = code.replace('"+exp=digits"', '"+exp=digits", "launcher=local", "resources.cpus=1"')
    exec(code.replace("evaluate(sweep)", "evaluate(sweep, 'resources.cpus=1')"), names := {})
    run, sweep, model = names["run"], names["sweep"], names["model"]
    assert list(run.to_dataframe().index) == [1, 2, 3, 4]
    assert run.to_dataframe().val_loss[run.best_epoch] == run.metrics["val_loss"]
    frame = sweep.to_dataframe()
    assert (frame.index[0], list(frame["optim.lr"])) == (sweep.best.run, [0.1, 0.01])
    images = np.random.default_rng(0).uniform(0, 16, (7, 1, 8, 8)).astype(np.float32)
    np.testing.assert_array_equal(model.predict(images), orchestrator.predict(sweep, images))
    assert model.metadata.get_input_schema().inputs[0].shape == (-1, 1, 8, 8)
    outputs = mlflow_client(Path("outputs").absolute()).get_run(sweep.best.mlflow_run).outputs
    assert [output.model_id for output in outputs.model_outputs] == [model.metadata.model_id]


def test_a_table_model_with_own_code_predicts_the_same_through_mlflow(cli):
    import mlflow

    frame = pd.DataFrame(
        {"age": range(60), "size": [1.5, None, 3] * 20, "kind": ["a", "b", None] * 20}
    )
    frame.assign(price=frame.age * 2.5).to_csv("t.csv", index=False)
    Path("twice.py").write_text(
        "import torch\nclass Twice(torch.nn.Linear):\n  def forward(self, x):\n"
        "    import factor\n    return super().forward(x) * factor.N"
    )
    Path("factor.py").write_text("N = 2")
    layers = [{"type": "fc", "nop": 3}, {"_target_": "twice.Twice", "_args_": [3, 1]}]
    run = orchestrator.train(
        "+exp=table",
        *QUICK[1:],
        {"data.path": Path("t.csv"), "data.label": "price", "model.layers": layers},
    )
    expected, uri = orchestrator.predict(run, frame), orchestrator.log_model(run)
    Path("twice.py").unlink()
    Path("factor.py").unlink()
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(uri).predict(frame), expected)


def test_calls_leave_the_process_as_it_was(cli):
    def state():
        generators = (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )
        imports = list(sys.path), list(sys.meta_path), Path.cwd()
        return generators, imports, torch.get_num_threads(), signal.getsignal(signal.SIGINT)

    own = {"model.layers.2": {"_target_": torch.nn.Tanh}, "optim.lr": np.float64(0.1)}
    first = orchestrator.train(*QUICK, own)
    torch.set_num_threads(2)
    before = state()
    with torch.no_grad():
        second = orchestrator.train(*QUICK, own)
    model = orchestrator.load_model(second)
    assert state() == before
    assert first.metrics["test_loss"] == second.metrics["test_loss"]
    assert isinstance(model[2], torch.nn.Tanh)
    assert not model.training


def test_errors_are_exceptions(cli):
    with pytest.raises(orchestrator.BadInput, match=r"Did you mean optim\.lr"):
        orchestrator.train(*QUICK, {"optim.lrr": 1})
    with pytest.raises(orchestrator.BadInput, match="plain values"):
        orchestrator.train(*QUICK, {"model": torch.nn.ReLU()})
    Path("job.py").write_text("def run(config, context):\n    return 1 / 0")
    with pytest.raises(orchestrator.RunFailed, match="return 1 / 0") as caught:
        orchestrator.train(*QUICK, "trainer._target_=job.run")
    assert caught.value.result.status == "failed"


def test_an_interrupted_function_stops_and_can_be_resumed(cli):
    Path("job.py").write_text(
        "import signal, threading, time\n"
        "def run(config, context):\n"
        "    fresh = context.restore() is None\n"
        "    for epoch in context.epochs():\n"
        "        if fresh and epoch == 2:\n"
        "            time.sleep(0.2)\n"
        "            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)\n"
        "            while True: time.sleep(0.01)\n"
        "        context.report({'val_loss': 1 / epoch}, epoch)\n"
    )
    others = set(threading.enumerate())
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            orchestrator.train(*QUICK, "trainer._target_=job.run")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert "trainer" not in [thread.name for thread in set(threading.enumerate()) - others]
    assert orchestrator.resume("last").epochs == 3
