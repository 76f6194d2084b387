"""Puts actors in what was reserved for their trial. Ray would wait for ever for anything more."""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.errors import BadInput


def actor_options(needs: list[float]) -> list[dict[str, Any]]:
    """For each actor, given its CPUs."""
    refusal = BadInput(
        f"engine: its processes need {sum(needs):g} CPU(s), which were not reserved for this run. "
        "Lower engine.workers, or give all trials of a sweep the same engine."
    )
    # Asking Ray anything would start one with its defaults, which reach outside this machine.
    if not ray.is_initialized():
        raise refusal
    group = ray.util.get_current_placement_group()
    if group is None:
        if sum(needs) > ray.cluster_resources().get("CPU", 0) + 1e-9:
            raise refusal
        return [{"num_cpus": cpus} for cpus in needs]
    free = [bundle.get("CPU", 0) for bundle in group.bundle_specs]
    free[0] -= ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    options = []
    for number, cpus in enumerate(needs):
        fitting = [bundle for bundle, room in enumerate(free) if room + 1e-9 >= cpus]
        if not fitting:
            raise refusal
        # Servers that take no CPU are spread over the workers' machines.
        bundle = fitting[0 if cpus else number % len(fitting)]
        free[bundle] -= cpus
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        options.append({"num_cpus": cpus, "scheduling_strategy": strategy})
    return options
