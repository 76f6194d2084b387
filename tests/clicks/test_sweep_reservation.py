from orchestrator.api.request import Request
from orchestrator.sweeps.design import design_sweep


def test_a_sweep_reserves_for_its_largest_engine(everything):
    engines = ["engine=paramserver", "engine.worker_cpus=0.5", "engine.workers=1,2"]
    design = design_sweep(Request([*everything[2:], *engines], [everything[1]]))
    assert design.config.engine.workers == 2
