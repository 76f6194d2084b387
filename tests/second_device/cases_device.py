"""The simulated GPU goes wrong where a real one would, or the other cases would show nothing."""

import gc
import threading

import pytest
import torch

from tests.second_device import device, streams

pytestmark = pytest.mark.usefixtures("counts")


def ones(*shape):
    return torch.ones(*shape, device=device.NAME)


def captured(function, **options):
    graph = torch.sim.CUDAGraph()
    with torch.sim.graph(graph, stream=torch.sim.Stream(), **options):
        result = function()
    return graph, result


@pytest.fixture(autouse=True)
def left_usable():
    gc.collect()  # An earlier test's graph would spoil a capture during which it is freed.
    yield
    streams.set_stream(streams.Streams.default)
    streams.default_generator.graphsafe_set_state(streams.Generator())


def test_it_refuses_a_mix_up_and_counts_a_wait(counts):
    there = ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    assert (there.sum().item(), there.tolist(), len(there[there > 0])) == (2, [1, 1], 2)
    assert counts["waits"] == 3


def test_a_capture_executes_nothing_and_a_replay_no_python():
    total, calls = ones(1), []

    def step():
        calls.append(1)
        total.add_(len(calls))
        return total * 2

    graph, doubled = captured(step)
    assert total.item() == 1
    for _ in range(3):
        graph.replay()
    assert (calls, total.item(), doubled.item()) == ([1], 4, 8)


@pytest.mark.parametrize(
    "wait", [lambda x: x.item(), lambda x: x.cpu(), lambda x: x + torch.ones(1).to(x.device)]
)
def test_a_wait_spoils_a_capture_its_stream_and_its_generator(wait):
    there = ones(1)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: wait(there))
    assert streams.Streams.current is not streams.Streams.default
    with pytest.raises(RuntimeError, match="Offset increment"):
        torch.rand_like(there)


def test_a_graph_does_not_keep_its_inputs_alive():
    held = [ones(1)]
    graph, _ = captured(lambda: held[0] * 2)
    held.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_a_copy_is_not_there_until_its_stream_has_been_waited_for():
    host = torch.zeros(2).copy_(ones(2), non_blocking=True)
    assert host.tolist() == [0, 0]
    torch.sim.synchronize()
    assert host.tolist() == [1, 1]


def test_streams_interleave():
    value, orders = ones(1), set()
    doubling, _ = captured(lambda: [value.mul_(1.01) for _ in range(60)])
    adding, _ = captured(lambda: [value.add_(1) for _ in range(60)])
    for _ in range(5):
        value.fill_(1)
        for graph in (doubling, adding):
            with torch.sim.stream(graph.stream):
                graph.replay()
        torch.sim.synchronize()
        orders.add(value.item())
    assert len(orders) > 2


def test_another_thread_s_wait_fails_under_the_default_mode_of_capture():
    event, errors = torch.sim.Event(), []
    event.record()

    def wait():
        try:
            event.synchronize()
        except RuntimeError as error:
            errors.append(error)

    def meanwhile():
        thread = threading.Thread(target=wait)
        thread.start()
        thread.join()

    captured(meanwhile, capture_error_mode="thread_local")
    assert not errors
    with pytest.raises(RuntimeError, match="previous error"):
        captured(meanwhile)
    assert errors


def test_its_memory_has_a_limit(monkeypatch):
    monkeypatch.setattr(streams.Card, "total", streams.Card.used + 1000)
    ones(200)
    held = ones(200)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
