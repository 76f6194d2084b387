import torch
from torch import distributed, nn

from orchestrator.surgery.wrappers import unwrap, unwrap_state_dict


def test_wrappers_come_off_at_any_depth(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = nn.Linear(2, 3), nn.Linear(3, 1)
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        inner = nn.Sequential(nn.DataParallel(first), torch.compile(second, backend="eager"))
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner), backend="eager")
        bare = unwrap(wrapped)
    finally:
        distributed.destroy_process_group()
    assert [type(module) for module in bare.modules()] == [nn.Sequential, nn.Linear, nn.Linear]
    assert bare[0] is not first and isinstance(inner[0], nn.DataParallel)
    expected = nn.Sequential(first, second).state_dict()
    torch.testing.assert_close(bare.state_dict(), expected)
    torch.testing.assert_close(unwrap_state_dict(wrapped.state_dict()), expected)


def test_a_layer_that_is_merely_called_module_keeps_its_name():
    names = ["module.weight", "head.weight", "scale.module"]
    assert list(unwrap_state_dict(dict.fromkeys(names))) == names
