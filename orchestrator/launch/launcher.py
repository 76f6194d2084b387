"""Chooses between Ray and this process. Ray is imported and started only when it is needed."""

import sys
from contextlib import ExitStack

from orchestrator.config.trial import TrialConfig
from orchestrator.launch.address import chosen_address
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.resources import Grant, Machine, this_machine
from orchestrator.trial.worker import work


class Launcher(ExitStack):
    """Leaving it ends the Ray session that it opened."""

    def __init__(self, config: TrialConfig) -> None:
        super().__init__()
        self._uses_ray = config.launcher == "ray"
        self._connected = self._borrowed = False
        self._config = config

    @property
    def _address(self) -> str | None:
        return chosen_address(self._config.cluster)

    @property
    def joins_cluster(self) -> bool:
        if not self._uses_ray:  # The trial stays here, but its workers go to the cluster.
            has_actors = self._config.resources.workers > 1 or self._config.actors
            return bool(has_actors and self._address)
        ray = sys.modules.get("ray")
        return bool(self._address or (ray and ray.is_initialized()))

    def machines(self) -> list[Machine]:
        """Starts no Ray of its own, so that a request can be refused first."""
        if not self.joins_cluster:
            return [this_machine()]
        self._connect()
        from orchestrator.launch.node_checks import InstallationCheck, require_access
        from orchestrator.launch.session import cluster_machines

        InstallationCheck().check(wait=True)
        machines = cluster_machines()
        # Otherwise this process has started the only node.
        if self._address or len(machines) > 1:
            require_access(self._config)
        return machines

    def run(self, dispatcher: Dispatcher, grant: Grant) -> None:
        if not self._uses_ray:
            if grant.actors or grant.workers > 1:
                self._connect()
            while job := dispatcher.take():
                for event in work(job, grant.share):
                    dispatcher.report(event)
                dispatcher.done(job)
        elif dispatcher.has_work():
            config = self._config if self.joins_cluster else None
            self._connect()
            from orchestrator.launch.tune import run_on_tune

            run_on_tune(dispatcher, grant, config, self._borrowed)

    def _connect(self) -> None:
        if not self._connected:
            from orchestrator.launch.session import ray_session

            self._borrowed = self.enter_context(ray_session(self._address))
            self._connected = True
