"""Lanes as a Tune trial: it holds a card, and the driver sends it jobs while it has any."""

import pickle
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from orchestrator.errors import WorkerLost
from orchestrator.launch.monitor import Monitor
from orchestrator.launch.placement import Card, Cards, JobOver, News, Orders
from orchestrator.launch.tune_workers import REPORT_SECONDS, TuneWorker, Workers
from orchestrator.launch.width import Width
from orchestrator.run.events import WorkerResources, awaits_decision

if TYPE_CHECKING:
    from orchestrator.launch.lanes import Lanes

_UNWINDING_SECONDS = 10


class LanesWorker(TuneWorker):
    """The lanes have a thread of their own, so that they go on while the driver is asked."""

    # What it has learnt holds for the process's next Tune trial too.
    _width = Width()

    def begin(self, order: Any) -> None:
        from orchestrator.launch.lanes import Lanes  # Only a worker needs PyTorch.

        jobs, resources = order
        open_lanes = partial(Lanes, resources, self._width)
        self._orders: queue.SimpleQueue[Orders | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._is_urgent, self._error = threading.Event(), list[BaseException]()
        self._orders.put(Orders(jobs))
        self._thread = threading.Thread(target=self._train, args=[open_lanes], daemon=True)
        self._thread.start()

    def _train(self, open_lanes: Callable[[], "Lanes"]) -> None:
        try:
            with open_lanes() as lanes:
                while True:
                    while not self._orders.empty():
                        if (orders := self._orders.get()) is None:
                            return
                        lanes.take(orders)
                    width = self._width.lanes
                    for number, item in lanes.turn():
                        self._news.put((number, item))
                        if awaits_decision(item) or isinstance(item, JobOver):
                            self._is_urgent.set()
                    if self._width.lanes > width:
                        self._is_urgent.set()
        except BaseException as error:
            self._error.append(error)
        finally:
            self._is_urgent.set()

    def take(self, orders: bytes | None) -> None:
        """The driver calls it, between two of Tune's calls of `step`. None ends the work."""
        self._orders.put(pickle.loads(orders) if orders else None)
        if orders is None:
            self._thread.join(_UNWINDING_SECONDS)

    def step(self) -> dict[str, Any]:
        if is_alive := self._thread.is_alive() and not self._error:
            self._is_urgent.wait(REPORT_SECONDS)
        self._is_urgent.clear()
        news = [self._news.get() for _ in range(self._news.qsize())]
        if self._error and not (news or is_alive):
            raise WorkerLost(str(self._error[0])) from self._error[0]
        report = news, self._width.lanes, ray.get_runtime_context().current_actor
        return {"news": pickle.dumps(report), "done": not (is_alive or self._error)}

    def cleanup(self) -> None:
        self.take(None)
        super().cleanup()


class LanesWorkers(Workers):
    WORKER = LanesWorker

    def __init__(self, cards: Cards, resources: WorkerResources, monitor: Monitor) -> None:
        self._cards, self._resources, self._monitor = cards, resources, monitor
        self._by_trial: dict[str, Card] = {}

    def order(self, trial_id: str) -> Any:
        if len(self._by_trial) >= self._monitor.slots or not (card := self._cards.open()):
            return None
        self._by_trial[trial_id] = card
        return card.jobs, self._resources

    def cards_of(self, trial_id: str) -> tuple[str, ...]:
        return self._by_trial[trial_id].names

    def hear(self, trial_id: str, news: Any) -> None:
        if (card := self._by_trial.get(trial_id)) is None:
            return
        told, width, actor = news
        orders = self._cards.answer(card, told, width, self._monitor.slots)
        if not card.jobs:
            del self._by_trial[trial_id]
            actor.take.remote(None)
        elif orders.jobs or orders.go_on:
            actor.take.remote(pickle.dumps(orders))

    def lose(self, trial_id: str) -> None:
        self._monitor.require_startable()
        if card := self._by_trial.pop(trial_id, None):
            for job in self._cards.lose(card):
                self._monitor.failed(job)
