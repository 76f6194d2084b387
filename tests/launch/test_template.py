"""A private Ray's workers are forks of one process, which has their libraries imported."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil

from orchestrator.launch import stub
from orchestrator.launch.ray_private import through_stub
from tests.support import is_alive, saved_epochs, wait_until

SWEEP = ("-m", "+exp=digits", "data.limit=200", "optim.lr=0.01,0.1", "resources.cpus=1")
COUNT_IMPORTS = """
import os, sys
class Count:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "ray") and "mlflow" not in sys.modules:
            with open(os.environ["IMPORTS"], "a") as imports:
                print(name, os.getpid(), file=imports)
sys.meta_path.insert(0, Count())
"""
LOOKS_AROUND = """
import os, signal, sys, numpy, threadpoolctl
def train(config, context):
    pools = threadpoolctl.threadpool_info()
    blas = max(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")
    waits = os.system("exit 3") >> 8
    return {"val_loss": config["optim"]["lr"], "blas": blas, "status": waits}
"""
PARSES_ITS_ARGUMENTS = """
import argparse, resource, sys
def train(config, context):
    from orchestrator.launch import interpreter
    argparse.ArgumentParser().parse_args()
    return {
        "val_loss": config["optim"]["lr"],
        "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "is_command": int(interpreter.is_the_command),
        "has_main": int(hasattr(sys.modules["__main__"], "__file__")),
    }
"""
STARTS_ACTORS = """
import os, ray, tempfile
kept = []
def train(config, context):
    kept.append(tempfile.TemporaryDirectory(prefix="scratch", dir=os.getcwd()))
    @ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")
    class Sampler:
        def draw(self):
            import numpy, threadpoolctl, torch
            pools = threadpoolctl.threadpool_info()
            blas = max(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")
            return numpy.random.rand(), torch.rand(1).item(), blas
    samplers = [Sampler.remote(), Sampler.remote()]
    numpy, torch, blas = zip(*ray.get([sampler.draw.remote() for sampler in samplers]))
    return {"val_loss": 1, "numpy": len(set(numpy)), "torch": len(set(torch)), "blas": max(blas)}
"""
INTERRUPTED_SPLIT = """
import os
from orchestrator.launch.forkserver import ForkServer
def interrupt(*arguments):
    raise KeyboardInterrupt
os.setpgid = interrupt
try:
    ForkServer.split()
finally:
    print("unwound", flush=True)
"""


def test_pytorch_and_ray_are_imported_once_even_for_isolated_trials(shell, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(COUNT_IMPORTS)
    (tmp_path / "job.py").write_text(LOOKS_AROUND)
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths, "IMPORTS": str(tmp_path / "imports")}

    sweep = shell.ok(*SWEEP, "--config-dir", ".", "trainer._target_=job.train", env=variables)

    def imported():
        importers = set((tmp_path / "imports").read_text().splitlines())
        (tmp_path / "imports").unlink()
        return sorted(line.split()[0] for line in importers)

    assert imported() == ["ray", "torch"]
    shell.ok("resume", "last", "train.epochs=11", env=variables)
    assert imported() == ["ray", "torch"]
    found = {(t["metrics"]["blas"], t["metrics"]["status"]) for t in sweep["trials"]}
    assert found == {(1, 3)}


def test_workers_start_by_themselves_once_the_template_is_dead(shell, tmp_path):
    driver = shell.start(*SWEEP, "train.epochs=150", "sweep.fuse=off", "--json")
    wait_until(lambda: saved_epochs(tmp_path / "outputs"), driver)
    family = driver.children(recursive=True)
    (template,) = [p for p in driver.children() if "template" in " ".join(p.cmdline())]
    workers = [p for p in template.children() if "JobWorker" in " ".join(p.cmdline())]
    assert workers
    for process in (template, *workers):
        process.kill()

    done = shell.finish(driver)

    assert done.status == 0, done.err
    assert [trial["epochs"] for trial in done.json["trials"]] == [150, 150]
    assert not [process for process in family if is_alive(process)]


def test_a_refusal_leaves_no_process(shell, tmp_path):
    message = shell.refused("+exp=table", "data.path=missing.csv")
    assert "missing.csv" in message
    here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
    assert not [process for process in here if is_alive(process)]
    assert not (tmp_path / "outputs").exists()


def test_a_path_with_spaces_stays_one_word():
    worker = "/my env/ray/_private/workers/default_worker.py"
    words = ["/my env/python", "/my env/setup_worker.py", worker, "--port=1"]
    command = ["raylet", f"--python_worker_command={subprocess.list2cmdline(words)}"]
    words[2:2] = added = ["-I", "/a b/stub.py", "/tmp/forks"]
    expected = f"--python_worker_command={subprocess.list2cmdline(words)}"
    assert through_stub(command, added) == ["raylet", expected]


def test_without_a_template_the_stub_is_the_script(tmp_path):
    (script := tmp_path / "script.py").write_text("import psutil, sys; print(sys.argv[1:])")
    words = [sys.executable, "-I", "-S", stub.__file__, tmp_path / "none", script, "a b"]
    assert subprocess.check_output(words, text=True, cwd=Path("/")) == "['a b']\n"


def test_an_isolated_trial_has_nothing_of_the_commands(shell, tmp_path):
    (tmp_path / "job.py").write_text(PARSES_ITS_ARGUMENTS)

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    words = (*SWEEP, "--config-dir", ".", "trainer._target_=job.train", "--json")
    done = shell.finish(shell.start(*words, preexec_fn=few_files))

    assert done.status == 0, done.err
    for trial in done.json["trials"]:
        assert trial["metrics"]["files"] >= min(hard, 4096)
        assert trial["metrics"]["is_command"] == trial["metrics"]["has_main"] == 0


def test_the_users_actors_are_as_fresh_processes_and_a_worker_tidies_up(shell, tmp_path):
    (tmp_path / "job.py").write_text(STARTS_ACTORS)

    run = shell.ok(*SWEEP[1:3], SWEEP[-1], "--config-dir", ".", "trainer._target_=job.train")

    assert [run["metrics"][name] for name in ("numpy", "torch", "blas")] == [2, 2, 1]
    assert not list(tmp_path.glob("scratch*"))


def test_a_sweep_refuses_a_cluster_that_is_no_mapping(shell):
    assert "cluster: should be a mapping" in shell.refused(*SWEEP, "cluster=foo")


def test_an_interrupted_split_does_not_unwind_the_caller():
    printed = subprocess.check_output([sys.executable, "-c", INTERRUPTED_SPLIT], text=True)
    assert printed == "unwound\n"


def test_a_driver_without_standard_input_is_not_forked(shell, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys\ndef train(config, context):\n    return {'val_loss': sys.stdin.isatty() + 1}"
    )
    words = (*SWEEP[1:3], "--config-dir", ".", "trainer._target_=job.train")
    done = shell(*words, preexec_fn=lambda: os.close(0))
    assert done.status == 0, done.err
