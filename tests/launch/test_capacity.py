import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.api.request import Request
from orchestrator.api.training import validated
from orchestrator.config.trial import ClusterConfig, ResourcesConfig
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.launch.monitor import Capacity
from orchestrator.launch.resources import Allocation, Machine, choose_allocation, this_machine

HEAD, NODE = Machine(0, 0, in_cluster=True), Machine(4, 1, in_cluster=True)
HALF_A_CARD = Allocation(1, 0.5, slots=2, most_slots=7)


@pytest.fixture(scope="module")
def config():
    return validated(Request([]).tree())


@given(
    sizes=st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2)), min_size=1, max_size=4),
    cpus=st.sampled_from([None, 0.5, 1, 3]),
    gpus=st.sampled_from([None, 0, 0.3, 0.5, 1]),
    workers=st.integers(1, 3),
    autoscales=st.booleans(),
)
def test_a_grant_can_be_placed_and_a_refusal_cannot(config, sizes, cpus, gpus, workers, autoscales):
    def places(cpus, gpus):
        count = 0
        for free, cards in sizes:
            for card in [1.0] * cards if gpus else [1e9]:
                while free >= cpus and card >= gpus:
                    free, card, count = free - cpus, card - gpus, count + 1
        return count // workers

    asked = ResourcesConfig(cpus=cpus, gpus=gpus, workers=workers)
    cluster = ClusterConfig(autoscales=autoscales)
    config = config.model_copy(update={"resources": asked, "cluster": cluster})
    machines = [Machine(*size, in_cluster=True) for size in sizes]
    default_gpus = any(cores and cards for cores, cards in sizes)
    at_most = places(cpus or 1, default_gpus if gpus is None else gpus)
    if autoscales and gpus is None and not any(cores for cores, _ in sizes):
        with pytest.raises(BadInput, match=r"^resources\.gpus: no worker is up"):
            choose_allocation(config, machines, jobs=5)
    elif at_most or autoscales:
        allocation = choose_allocation(config, machines, jobs=5)
        assert allocation.slots == max(min(at_most, 5), 1)
        assert not at_most or places(allocation.cpus, allocation.gpus) >= allocation.slots
    else:
        with pytest.raises(BadInput, match=r"^resources\.\w+: .* there is only \d CPU"):
            choose_allocation(config, machines, jobs=5)


def test_an_autoscaler_without_workers_has_to_be_told_about_gpus(config):
    changes = {"resources": ResourcesConfig(gpus="auto"), "cluster": ClusterConfig(autoscales=True)}
    with pytest.raises(BadInput, match=r"^resources\.gpus: no worker is up"):
        choose_allocation(config.model_copy(update=changes), [HEAD])


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_container_has_the_cpus_of_its_quota(files, cpus, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("orchestrator.launch.resources._CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert this_machine(for_pytorch=False).cpus == cpus


def test_this_machine_alone_never_grows(cli):
    message = cli.refused("cluster.autoscales=true", "resources.cpus=9999")
    assert "there is only" in message and "autoscales" not in message


def test_the_wait_for_nodes_is_bounded_and_starts_afresh():
    said = []
    capacity = Capacity(HALF_A_CARD, ClusterConfig(wait_minutes=1), said.append)
    for machines, now in ([HEAD], 0), ([HEAD], 59), ([HEAD, NODE], 60), ([HEAD], 61), ([HEAD], 120):
        capacity.update(machines, placed=False, now=now)
    assert ["Waiting" in text for text in said] == [True, False, True]
    with pytest.raises(OrchestratorError, match="wait_minutes=1"):
        capacity.update([HEAD], placed=False, now=121)


def test_an_autoscaler_is_waited_for_and_shown_more_trials_than_fit():
    capacity = Capacity(HALF_A_CARD, ClusterConfig(autoscales=True), print)
    slots = []
    for day, nodes in enumerate([0, 0, 1, 2, 3]):
        capacity.update([HEAD, *[NODE] * nodes], placed=bool(nodes), now=day * 86400)
        slots.append(capacity.slots)
    assert slots == [1, 1, 3, 6, 7]


def test_a_busy_cluster_is_waited_for_with_one_notice():
    said = []
    capacity = Capacity(HALF_A_CARD, ClusterConfig(wait_minutes=0), said.append)
    for now in (0, 1, 1000, 2000):
        capacity.update([NODE], placed=False, now=now)
    assert len(said) == 1 and "busy" in said[0]
