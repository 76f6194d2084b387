"""All that this project does to Tune's private parts. tests/launch checks each."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.air.execution.resources.placement_group import PlacementGroupResourceManager
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.execution import class_cache


class Actors(RayActorManager):
    """Tune's keeper of actors. It also remembers why one failed, which no callback is told."""

    last_failure: Exception | None = None

    @property
    def any_placed(self) -> bool:
        return bool(self.num_live_actors)

    def missing_a_node(self) -> list[Any]:
        """The actors that lost a part of their placement group, which Ray has yet to replace."""
        return [
            actor
            for actor, held in self._live_actors_to_ray_actors_resources.values()
            if ray.util.placement_group_table(held.placement_group)["state"] != "CREATED"  # type: ignore[attr-defined]
        ]

    def _actor_start_failed(self, tracked_actor: Any, exception: Exception) -> None:
        self.last_failure = exception
        super()._actor_start_failed(tracked_actor, exception)

    def _actor_task_failed(self, tracked_actor_task: Any, exception: Exception) -> None:
        self.last_failure = exception
        # Tune would end all trials over any other error, such as that of Ray's memory monitor.
        if not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=str(exception))
        super()._actor_task_failed(tracked_actor_task, exception)


@contextmanager
def actors_of_tune(session_goes_on: bool) -> Iterator[Actors]:
    """For one `tune.run`, which after a Ctrl-C would leave its actors and their resources held."""
    actors = Actors(PlacementGroupResourceManager())
    # Tune would send the driver's AWS keys to the cluster, where they replace the nodes' own.
    passed_on = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    try:
        with (
            mock.patch("ray.tune.execution.tune_controller.RayActorManager", lambda **_: actors),
            mock.patch.object(class_cache, "ENV_VARS_TO_PROPAGATE", passed_on),
            # Tune would take SIGUSR1, Slurm's usual warning, and return as if all were done.
            mock.patch("ray.tune.tune._setup_signal_catching", threading.Event),
        ):
            yield actors
    finally:
        # The end of a session frees them too, and does not wait for a head that has died.
        if session_goes_on:
            actors.cleanup()  # type: ignore[no-untyped-call]
