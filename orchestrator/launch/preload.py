"""Does once what all isolated trials would repeat, in the process of which each is a fork.

That process is built in stages, each a fork of the one before: the user's modules, the libraries
that earlier trials went on to import, and the dataset. A stage is done again only when it, or one
before it, has changed. One that fails, or leaves a process that cannot be forked, is left to each
trial.

A fixed list of modules to preload is not enough. Short trials that read Fashion-MNIST took 280 ms
each in place of 75 without the dataset's stage. Those of a function that makes an optimiser took
700 ms in place of 57 without the libraries' stages, since PyTorch imports much on first use.
"""

import importlib
import os
import site
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits

from orchestrator.errors import OrchestratorError
from orchestrator.launch.forkserver import Died, ForkServer
from orchestrator.run.events import Assignment, WorkerResources
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.runs import RunFolder
from orchestrator.trainables import trainable_of
from orchestrator.trees import Tree
from orchestrator.usercode.bundle import Code, targets_in
from orchestrator.usercode.importing import activate, in_code_directory
from orchestrator.usercode.settings import import_targets, set_environment

# Libraries read these as they are imported.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# With it, `torch.cuda.is_available()` does not start CUDA, which no fork could then use.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_PROBE_SECONDS, _EXIT_SECONDS = 20, 2
_OURS = ("torch", "orchestrator")


@dataclass(frozen=True)
class _Stage:
    key: object
    # Returns whether it worked.
    action: Callable[[], bool] = field(compare=False)


@dataclass(frozen=True)
class Imports:
    """The libraries that a trial imported, and the environment variables that it changed."""

    modules: tuple[str, ...] = ()
    variables: tuple[tuple[str, str | None], ...] = ()


class Preloader:
    def __init__(self) -> None:
        self._root: ForkServer | None = None
        self._root_key: object = None
        self._spare: ForkServer | None = None
        # The process is None where the stage was left out.
        self._chain: list[tuple[_Stage, ForkServer | None]] = []
        self._ours: dict[str, None] = {}
        self._theirs: dict[str, None] = {}
        self._variables: dict[str, str | None] = {}

    def fork(
        self, run: Assignment, code: Code, resources: WorkerResources, seconds: float
    ) -> ForkServer:
        """Raises TimeoutError if a stage takes longer than `seconds`."""
        process = self._started_root(run.config)
        for depth, stage in enumerate(self._stages(run, code)):
            if [earlier for earlier, _ in self._chain[depth : depth + 1]] != [stage]:
                self._cut(depth)
                self._chain.append((stage, _after(stage, process, resources, seconds)))
            process = self._chain[depth][1] or process
        return process.fork()

    def keep_a_fork(self) -> None:
        """Of a process that has imported PyTorch, and used nothing yet. It becomes the root."""
        self._spare = ForkServer.split()

    def learn(self, imports: Imports) -> None:
        for name in imports.modules:
            (self._ours if name.partition(".")[0] in _OURS else self._theirs)[name] = None
        if imports.modules:
            self._variables |= imports.variables

    def forget(self) -> None:
        """Keeps the first process, which has nothing of the user's, for a later command."""
        self._cut(0)
        self._theirs, self._variables = {}, {}

    def close(self) -> None:
        self.forget()
        if self._root:
            self._root.end(0)
            self._root = None

    def _started_root(self, config: Tree) -> ForkServer:
        key = [os.environ.get(name) for name in (*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES")]
        if self._root is None or not self._root.is_idle or key != self._root_key:
            self.close()
            self._root, self._spare = self._spare or ForkServer.spawn(), None
            self._root_key = key
            self._root.call(_import_runner, config, os.environ.copy())
        if not self._chain:
            self._root.call(_import_libraries, list(self._ours), {})
        return self._root

    def _stages(self, run: Assignment, code: Code) -> list[_Stage]:
        config, place = run.config, (os.environ.copy(), os.getcwd(), sys.path.copy())
        stages = [
            _Stage(place, partial(_move, *place)),
            _Stage((code.digest, targets_in(config)), partial(_import_code, code, config)),
        ]
        # A library may read a variable as it is imported, such as Keras does its backend.
        for names, variables in ((self._ours, {}), (self._theirs, self._variables)):
            if names:
                stages.append(_Stage(len(names), partial(_import_libraries, [*names], variables)))
        data = [config.get(key) for key in ("data", "reload", "eval_only")]
        return [*stages, _Stage(data, partial(_load_data, config, *_data_source(run), code))]

    def _cut(self, depth: int) -> None:
        while len(self._chain) > depth:
            if process := self._chain.pop()[1]:
                process.end(_EXIT_SECONDS)


def _data_source(run: Assignment) -> tuple[Checkpoint | None, str | None]:
    """Read here, since a process that has connected to S3 cannot be forked."""
    folder: RunFolder = run.folder
    with suppress(OrchestratorError, OSError):  # The trial meets it again, and reports it.
        start = Checkpoint.open(folder.start_path) if run.config.get("reload") else None
        return start, folder.record().data_fingerprint
    return None, None


def _after(
    stage: _Stage, parent: ForkServer, resources: WorkerResources, seconds: float
) -> ForkServer | None:
    process, is_kept = parent.fork(), False
    try:
        with suppress(Died):  # So will the trial, which says how.
            worked = process.call(stage.action, deadline=time.monotonic() + seconds)
            is_kept = worked and process.call(_is_alone) and _forks_work(process, resources)
    finally:
        if not is_kept:
            process.end(_EXIT_SECONDS)
    return process if is_kept else None


def _forks_work(process: ForkServer, resources: WorkerResources) -> bool:
    probe = process.fork()
    try:
        return probe.call(_can_train, resources, deadline=time.monotonic() + _PROBE_SECONDS)
    except TimeoutError:  # OpenMP waits for threads that the fork does not have.
        return False
    finally:
        probe.end(0)


# What follows runs in the fork servers.


def _import_runner(config: Tree, variables: dict[str, str]) -> None:
    import torch

    set_environment(variables)
    obey_thread_variable()
    trainable_of(config).runner_class()
    torch.set_num_threads(1)  # So OpenMP starts no threads.


def obey_thread_variable() -> None:
    """For a fork, whose NumPy was imported before it was known how many cores it may use."""
    threads = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal():
        threadpool_limits(int(threads), "blas")


def _move(variables: dict[str, str], directory: str, path: list[str]) -> bool:
    set_environment(variables | {_ASK_NVML: "1"})
    os.chdir(directory)
    sys.path[:] = path
    return True


def _import_code(code: Code, config: Tree) -> bool:
    activate(code)
    import_targets(config)
    return True


def _import_libraries(names: list[str], variables: dict[str, str | None]) -> bool:
    """Has worked only if the libraries themselves set those `variables`."""
    for name in names:
        # Some import only in a certain order. A trial that needs one sees any error itself.
        with suppress(Exception):
            importlib.import_module(name)
    return all(os.environ.get(name) == value for name, value in variables.items())


def _load_data(config: Tree, start: Checkpoint | None, fingerprint: str | None, code: Code) -> bool:
    try:
        with in_code_directory():
            trainable_of(config).runner_class().preload(config, start, fingerprint, code.to_tree())
    except (Exception, SystemExit):  # The trial meets it again, and records it.
        return False
    return True


def _is_alone() -> bool:
    """A fork would lack the other threads, and trials would share the child processes."""
    # tqdm's thread only redraws bars that have stalled.
    threads = [thread for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"]
    return len(threads) == 1 and not psutil.Process().children()


def _can_train(resources: WorkerResources) -> bool:
    import torch

    os.environ.pop(_ASK_NVML, None)
    torch.set_num_threads(resources.threads)
    try:
        device = "cuda" if resources.gpus and torch.cuda.device_count() else "cpu"
        with torch.enable_grad():
            torch.ones(1 << 17, requires_grad=True).to(device).exp().sum().backward()
    except RuntimeError:  # CUDA, or autograd's threads, were started before the fork.
        return False
    return True


def begin_trial() -> Callable[[], Imports]:
    """Returns a function that says what the trial has imported by then."""
    os.environ.pop(_ASK_NVML, None)
    modules, variables = set(sys.modules), os.environ.copy()

    def imports() -> Imports:
        libraries = (
            sysconfig.get_path("stdlib"),
            *site.getsitepackages(),
            site.getusersitepackages(),
            str(Path(__file__).parents[1]),
        )
        new = [(n, m) for n, m in sys.modules.copy().items() if n not in modules]
        origins = {n: getattr(getattr(m, "__spec__", None), "origin", None) for n, m in new}
        changed = {name for name, _ in variables.items() ^ os.environ.items()}
        return Imports(
            tuple(name for name, file in origins.items() if str(file).startswith(libraries)),
            tuple((name, os.environ.get(name)) for name in changed),
        )

    return imports
