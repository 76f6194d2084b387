"""Every private name and setting of Ray that this project uses, each with its reason.

Names are looked up when they are needed, so that one which another Ray lacks gives a clear error.
"""

import importlib
import os
import pkgutil
import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError, RpcError

from orchestrator.errors import OrchestratorError

# pyproject.toml allows no other.
TESTED_RAY = "2.61"
_LOOPBACK_SETTINGS = {
    # Makes every Ray process bind to, and advertise, loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    # By default Ray lets every other process on the machine starve its workers.
    "RAY_worker_niceness": "0",
    # A worker starts in milliseconds, so none is kept in store.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # These feed only the dashboard.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Workers stay in the supervisor's process group, with whatever they start.
    "RAY_process_group_cleanup_enabled": "0",
}
_EAGER_SECONDS = 5
_AGENT_FLAG = "--dashboard_agent_command"
_PYTHON_FLAGS = ("--python_worker_command=", "--runtime_env_agent_command=")
_SCRIPT = re.compile(r""" ("[^"]*|\S*)/(workers/default_worker|agent/main)\.py""")
_AGENT_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN")


def _find(name: str, within: Any = None) -> Any:
    """`name` is `module:attribute`, or an attribute of `within`."""
    try:
        return pkgutil.resolve_name(name) if within is None else getattr(within, name)
    except (ImportError, AttributeError) as error:
        raise OrchestratorError(
            f"Ray {ray.__version__} lacks {name}, which orchestrator relies on ({error}). Install "
            f"the tested version with `pip install 'ray[tune]=={TESTED_RAY}.*'`, or use "
            "launcher=local."
        ) from None


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, _find(name, owner))
            setattr(owner, name, value)
        yield


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Also takes back the variables that Ray itself sets in the block, such as a token's."""
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _skip(*arguments: Any, **options: Any) -> None:
    pass


def _reread_settings() -> None:
    """Ray would keep the settings that it read at its import, and an earlier session's token."""
    _find("ray._raylet:Config.initialize")("")
    _find("ray._raylet:AuthenticationTokenLoader.instance")().reset_cache()


def renew_settings() -> None:
    """For a fork that has just been given the environment of one of a private Ray's processes."""
    _reread_settings()
    importlib.reload(_find("ray._private.ray_constants"))


def on_thread_limit(obey: Callable[[], None]) -> None:
    """Ray sets OMP_NUM_THREADS for a task or an actor, and of loaded libraries tells only some."""
    utils = _find("ray._private.utils")
    set_limit = _find("set_num_threads_env_vars_if_unset", utils)

    def set_and_obey() -> Any:
        if names := set_limit():
            obey()
        return names

    utils.set_num_threads_env_vars_if_unset = set_and_obey


def set_title(title: str) -> None:
    """What `ps` shows. Ray can set it later only if it was set before the environment changed."""
    _find("ray._raylet:setproctitle")(title)


@contextmanager
def starting(on_loopback: bool) -> Iterator[None]:
    """Surrounds `ray.init`. tests/test_isolation.py checks that nothing then leaves loopback."""
    _reread_settings()
    with ExitStack() as stack:
        # The driver has its own way to end on SIGTERM.
        stack.enter_context(_replaced(_find("ray._private.utils"), set_sigterm_handler=_skip))
        if on_loopback:
            stack.enter_context(_environment(_LOOPBACK_SETTINGS))
            stack.enter_context(
                _replaced(
                    _find("ray._private.ray_constants"),
                    ENABLE_RAY_CLUSTER=False,
                    # It would answer SIGTERM with a stack dump.
                    RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
                )
            )
        yield


@contextmanager
def _lean_node(popen: Callable[..., Any]) -> Iterator[None]:
    """Surrounds the start of a node, whose processes `popen` makes."""

    def lean_popen(command: list[str], **settings: Any) -> Any:
        return popen(_without_dashboard_agent(command), **settings)

    with (
        # One that was turned off for a cluster would let every user of this machine run code here.
        _environment({"RAY_AUTH_MODE": "token"}),
        # A node that is given another address still takes it.
        starting(on_loopback=True),
        _replaced(_find("ray._private.services"), ConsolePopen=lean_popen),
        # It imports the dashboard's libraries, only to see whether they are there.
        _replaced(_find("ray._private.utils"), get_dashboard_dependency_error=_skip),
    ):
        yield


def start_node(temp_dir: str, popen: Callable[..., Any], **options: Any) -> None:
    """As `ray start --address` does, which has fixed ports and refuses to stay on loopback."""
    parameters = _find("ray._private.parameter:RayParams")(temp_dir=temp_dir, **options)
    # Ray's memory monitor goes by the whole machine, and would blame a trial for other people's.
    with _lean_node(popen), _environment({"RAY_memory_monitor_refresh_ms": "0"}):
        _find("ray._private.node:Node")(parameters, shutdown_at_exit=False, spawn_reaper=False)


def init_local(
    temp_dir: str,
    popen: Callable[..., Any],
    host: str | None = None,
    token: str | None = None,
    **options: Any,
) -> None:
    """Starts a Ray of one node. Others can join it at `host`, with `token`."""
    node = _find("ray._private.node:Node")
    start_raylet, module = _find("start_raylet", node), _find("ray._private.node")
    wait_for_port = _find("wait_for_persisted_port", module)

    def start_raylet_and_import_tune(self: Any, *arguments: Any, **settings: Any) -> None:
        start_raylet(self, *arguments, **settings)
        # The raylet takes a second to come up, which Ray would spend asleep.
        importlib.import_module("ray.tune")
        # Ray itself looks only once a second. It takes over if this is not enough.
        head, deadline = _find("get_gcs_client", self)(), time.monotonic() + _EAGER_SECONDS
        with suppress(RpcError):
            while not head.get_all_node_info(_EAGER_SECONDS) and time.monotonic() < deadline:
                time.sleep(0.005)

    # Ray would write one into the home folder, which may be read-only.
    if not (token or os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}):
        token = secrets.token_hex(32)
    with (
        _environment({"RAY_AUTH_TOKEN": token} if token else {}),
        _lean_node(popen),
        # It would report each node that leaves as a crash.
        _replaced(
            _find("ray._private.worker"), **({"listen_error_messages": _skip} if host else {})
        ),
        # Ray would sleep for a tenth of a second at each of these.
        _replaced(
            module,
            wait_for_persisted_port=partial(wait_for_port, poll_interval_ms=5),
            time=SimpleNamespace(**vars(time) | {"sleep": _sleep_unless_brief}),
        ),
        _replaced(
            node,
            start_raylet=start_raylet_and_import_tune,
            # It calls the cloud metadata address, even with usage statistics off.
            start_api_server=_skip,
            # The autoscaler has nothing to do on one machine.
            start_monitor=_skip,
        ),
    ):
        ray.init("local", _temp_dir=temp_dir, _node_ip_address=host, **options)


def _sleep_unless_brief(seconds: float) -> None:
    """The long sleeps add up to a time limit, so they stay."""
    time.sleep(seconds if seconds > 0.1 else seconds / 20)


def through_stub(command: list[str], stub: list[str]) -> list[str]:
    """Puts `stub` before the script of each Python program that the command is or will start."""

    def changed(word: str) -> str:
        if not word.startswith(_PYTHON_FLAGS):
            return word
        return _SCRIPT.sub(lambda found: f" {subprocess.list2cmdline(stub)}{found[0]}", word, 1)

    if command[:2] == [sys.executable, "-u"]:
        return [sys.executable, *stub, *command[2:]]
    return list(map(changed, command))


def _without_dashboard_agent(command: list[str]) -> list[str]:
    """It takes over a second to start, and has no dashboard to serve.

    A raylet waits for its ports, where -1 means none, and insists on a process in its place.
    """
    flags = {flag: value for flag, _, value in (word.partition("=") for word in command)}
    if _AGENT_FLAG not in flags:
        return command
    for port in _AGENT_PORTS:
        name = _find(f"ray._raylet:{port}_PORT_NAME")
        _find("ray._raylet:persist_port")(flags["--session_dir"], flags["--node_id"], name, -1)
    idle = f"{_AGENT_FLAG}=/bin/sh -c 'exec cat'"
    return [idle if word.startswith(f"{_AGENT_FLAG}=") else word for word in command]


def local_clusters() -> tuple[set[str], str | None]:
    """The addresses of the Rays that run on this machine, and of the one that was started last."""
    running = _find("ray._private.services:find_gcs_addresses")
    running.cache_clear()
    return running(), _find("ray._private.services:find_bootstrap_address")(None)


def has_local_node(address: str, timeout: float) -> bool:
    """Whether this machine is part of that cluster. A wrong token raises at once."""
    tokens = _find("ray._private.authentication.authentication_token_setup")
    _find("ensure_token_if_auth_enabled", tokens)(create_token_if_missing=False)
    nodes = _find("ray._raylet:GcsClient")(address=address).get_all_node_info(timeout=timeout)
    return bool({node.hex() for node in nodes} & _find("ray._private.services:find_node_ids")())


class TuneActors:
    """Tune's actor manager. It also remembers why an actor failed, which no callback is told."""

    def __init__(self) -> None:
        groups = _find("ray.air.execution.resources.placement_group:PlacementGroupResourceManager")
        self.manager = _find("ray.air.execution._internal.actor_manager:RayActorManager")(groups())
        # Between two trials, Tune keeps an actor here for the next one.
        self.spares = _find("ray.tune.utils.object_cache:_ObjectCache")(may_keep_one=True)
        self.last_failure: Exception | None = None
        self._placed = _find("_live_actors_to_ray_actors_resources", self.manager)
        start_failed = _find("_actor_start_failed", self.manager)
        task_failed = _find("_actor_task_failed", self.manager)

        def on_start_failure(tracked_actor: Any, exception: Exception) -> None:
            self.last_failure = exception
            start_failed(tracked_actor, exception)

        def on_task_failure(tracked_actor_task: Any, exception: Exception) -> None:
            self.last_failure = exception
            # Tune would end all trials over any other error, such as that of Ray's memory monitor.
            if not isinstance(exception, RayActorError | RayTaskError):
                exception = RayActorError(error_msg=str(exception))
            task_failed(tracked_actor_task, exception)

        self.manager._actor_start_failed = on_start_failure
        self.manager._actor_task_failed = on_task_failure

    @property
    def any_placed(self) -> bool:
        return bool(self._placed)

    @property
    def in_demand(self) -> int:
        """How many have a trial, whether or not they have been placed."""
        return int(self.manager.num_pending_actors + len(self._at_work()))

    def busy_nodes(self) -> set[str]:
        tables = (ray.util.placement_group_table(held.placement_group) for held in self._at_work())
        return {node for table in tables for node in table["bundles_to_node_id"].values()}

    def _at_work(self) -> list[Any]:
        spares = [
            actor for kept in _find("_cached_objects", self.spares).values() for actor in kept
        ]
        return [held for actor, (_, held) in self._placed.items() if actor not in spares]

    def keep_a_spare(self, keep: bool) -> None:
        self.spares._may_keep_one = keep

    def missing_a_node(self) -> list[Any]:
        """The actors that lost a part of their placement group, which Ray has yet to replace."""
        return [
            actor
            for actor, held in self._placed.values()
            if ray.util.placement_group_table(held.placement_group)["state"] != "CREATED"
        ]


@contextmanager
def tune_patched(
    settings: dict[str, str], session_goes_on: bool, is_private: bool = False
) -> Iterator[TuneActors]:
    """For one `tune.run`, which after a Ctrl-C would leave its actors and their resources held."""
    actors, cache = TuneActors(), _find("ray.tune.execution.class_cache")
    # Tune would send the driver's AWS keys to the cluster, where they replace the nodes' own.
    sent = {name for name in _find("ENV_VARS_TO_PROPAGATE", cache) if not name.startswith("AWS_")}
    # A private Ray's workers inherit this process's, and import Ray twice if they are sent any.
    sent, defaults = (set(), {}) if is_private else (sent, _find("DEFAULT_ENV_VARS", cache))
    controller = _find("ray.tune.execution.tune_controller")
    try:
        with (
            _environment(settings),
            _replaced(controller, RayActorManager=lambda **_: actors.manager),
            _replaced(controller, _ObjectCache=lambda **_: actors.spares),
            _replaced(cache, ENV_VARS_TO_PROPAGATE=sent, DEFAULT_ENV_VARS=defaults),
            # Tune would take SIGUSR1, Slurm's usual warning, and return as if all were done.
            _replaced(_find("ray.tune.tune"), _setup_signal_catching=threading.Event),
            # For usage statistics, it would import MLflow and every other installed tracker.
            _replaced(_find("ray.air._internal.usage"), tag_callbacks=_skip),
        ):
            yield actors
    finally:
        # The end of a session frees them too, and does not wait for a head that has died.
        if session_goes_on:
            actors.manager.cleanup()
