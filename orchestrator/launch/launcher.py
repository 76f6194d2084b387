"""Chooses between Ray and this process. Ray is imported and started only when it is needed."""

import math
import os
import re
import sys
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Self

from orchestrator.config.trial import ClusterConfig, TrialConfig
from orchestrator.errors import BadInput, WorkerLost
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.isolation import preloader, run_job
from orchestrator.launch.placement import Cards, Orders
from orchestrator.launch.queue.entries import Needs
from orchestrator.launch.resources import Allocation, Machine, choose_allocation, this_machine
from orchestrator.launch.sharing import SharedCards
from orchestrator.launch.slurm.commands import job_size
from orchestrator.launch.template import template_for
from orchestrator.launch.width import Width
from orchestrator.nvml import CardUse, use_of, visible_cards
from orchestrator.run.events import Job, WorkerResources
from orchestrator.trainables import trainable_of
from orchestrator.usercode.settings import set_environment

if TYPE_CHECKING:
    from orchestrator.launch.slurm.pool import Pool

_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}", re.ASCII)


class Launcher(ExitStack):
    """Leaving it ends the Ray session that it opened."""

    def __init__(self, config: TrialConfig) -> None:
        super().__init__()
        self._uses_ray = config.launcher != "local"
        self._connected = self._borrowed = False
        self._config = config
        self._on_slurm = config.launcher == "slurm"
        self._pool: Pool | None = None
        if self._on_slurm:  # A trial that fits no job is refused before one is submitted.
            choose_allocation(config, self.machines())

    def __enter__(self) -> Self:
        if self._on_slurm and not self._connected:
            from orchestrator.launch.slurm.pool import slurm_pool

            self._pool, self._connected = self.enter_context(slurm_pool(self._config)), True
        return self

    @property
    def joins_cluster(self) -> bool:
        if self._on_slurm:
            return True
        if not self._uses_ray:  # The trial stays here, but its workers go to the cluster.
            has_actors = self._config.resources.workers > 1 or self._config.actors
            return bool(has_actors and _address(self._config.cluster))
        ray = sys.modules.get("ray")
        return bool(_address(self._config.cluster) or (ray and ray.is_initialized()))

    def machines(self) -> list[Machine]:
        """Starts no Ray of its own, so that a request can be refused first."""
        if self._on_slurm:
            return [job_size(self._config)] * self._config.cluster.slurm.max_jobs
        if not self.joins_cluster:
            return [self._this_machine()]
        self._connect()
        from orchestrator.launch.node_checks import InstallationCheck, require_access
        from orchestrator.launch.session import cluster_machines

        InstallationCheck().check(wait=True)
        machines = cluster_machines()
        # Otherwise this process has started the only node.
        if _address(self._config.cluster) or len(machines) > 1:
            require_access(self._config)
        return machines

    def needs(self, allocation: Allocation) -> Needs:
        """What the work takes of this machine. On a cluster, Ray shares the machines out."""
        if self.joins_cluster:
            return Needs()
        machine, gpus = self._this_machine(), allocation.gpus * allocation.workers
        cpus = sum(allocation.actors) or allocation.cpus * allocation.workers
        each = 1 / int(1 / gpus + 1e-9) if 0 < gpus < 1 else gpus
        cards = math.ceil(allocation.slots * each - 1e-9)
        return Needs(
            cpus * allocation.slots,
            min(cards, int(machine.gpus)),
            min(math.ceil(gpus), int(machine.gpus)),
            machine.cpus,
            visible_cards(int(machine.gpus)),
            min(allocation.slots * gpus, 1) if cards == 1 else 1,
        )

    def watched_cards(self) -> dict[str, CardUse]:
        """Those that the driver hands out itself: this machine's, if NVML knows them."""
        if self.joins_cluster:
            return {}
        names = visible_cards(int(self._this_machine().gpus))
        if not (self._uses_ray or self._trains_in_new_processes):
            del names[1:]  # This process has started CUDA, and trains on its first card.
        uses = {name: use for name in names if (use := use_of(name))}
        return uses if len(uses) == len(names) else {}

    def run(self, dispatcher: Dispatcher, allocation: Allocation) -> None:
        # Ray alone packs several workers onto parts of cards.
        is_placed = allocation.gpus == 1 or (allocation.gpus and allocation.workers == 1)
        if is_placed and (uses := self.watched_cards()):
            cards = SharedCards(uses, allocation, self._trains_in_new_processes)
            dispatcher.cards = self.enter_context(cards)
        if not self._uses_ray:
            if allocation.actors or allocation.workers > 1:
                self._connect()
            self.callback(preloader.forget)
            while dispatcher.has_work():
                if allocation.lanes:
                    _run_lanes_here(Cards(dispatcher, allocation.lanes), allocation.resources)
                elif job := dispatcher.take():
                    _run_here(job, allocation.resources, dispatcher)
        elif dispatcher.has_work():
            config = self._config if self.joins_cluster else None
            self._connect()
            from orchestrator.launch.tune import run_on_tune

            run_on_tune(dispatcher, allocation, config, self._borrowed, self._pool)

    @property
    def _trains_in_new_processes(self) -> bool:
        return trainable_of(self._config).STARTS_PROCESS or self._config.resources.workers > 1

    def _this_machine(self) -> Machine:
        wants_gpu = bool(self._config.resources.gpus)
        return this_machine(trainable_of(self._config).NEEDS_PYTORCH, wants_gpu)

    def _connect(self) -> None:
        if not self._connected:
            from orchestrator.launch.session import ray_session

            template = partial(template_for, self._config.to_tree())
            session = ray_session(_address(self._config.cluster), self._this_machine, template)
            self._borrowed = self.enter_context(session)
            self._connected = True


def _run_here(job: Job, resources: WorkerResources, dispatcher: Dispatcher) -> None:
    variables = os.environ.copy()
    if job.cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(job.cards)
    try:
        with closing(run_job(job, resources)) as events:
            for event in events:
                dispatcher.report(event)
    except WorkerLost as error:
        dispatcher.lost(job, str(error))
    else:
        dispatcher.done(job)
    finally:
        if job.cards:
            set_environment(variables)


def _run_lanes_here(cards: Cards, resources: WorkerResources) -> None:
    from orchestrator.launch.lanes import Lanes

    width = Width()
    while card := cards.open():
        with Lanes(resources, width) as lanes:
            orders = Orders(card.jobs.copy())
            while card.jobs:
                lanes.take(orders)
                before, news = width.lanes, list(lanes.turn())
                is_due = news or width.lanes != before
                orders = cards.answer(card, news, width.lanes, 1) if is_due else Orders()


def _address(cluster: ClusterConfig) -> str | None:
    """HOST:PORT or `auto`. None stands for a Ray of the command's own."""
    inherited = os.environ.get("RAY_ADDRESS")
    from_config = cluster.address and not (cluster.address == "auto" and inherited)
    key, address = (
        ("cluster.address", cluster.address) if from_config else ("RAY_ADDRESS", inherited)
    )
    if not address or address == "local":
        return None
    if address == "auto" or _HOST_AND_PORT.fullmatch(address):
        return address
    # The address is not repeated, since one of another form may hold the token.
    fault = "it is not HOST:PORT, auto or local."
    if address.startswith(("ray://", "http://", "https://")):
        fault = (
            f"{address.partition(':')[0]}:// is not supported, because the command has to run on "
            "a node of the cluster. Run it there, or send it there with `ray job submit`."
        )
    raise BadInput(
        f"{key}: {fault} Give the address that `ray start --head` printed, such as 10.0.0.5:6379, "
        "or cluster.address=local to use no cluster."
    )
