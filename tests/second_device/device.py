"""A second device that is made of the CPU. `install` is for a whole process, and for good.

Its tensors hold real values, but refuse to meet the host's, as a GPU's do. It has no float64,
like Apple's GPUs. It knows nothing of autocast, cuDNN or CUDA's generator.
"""

from collections import Counter

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "sim"
aten = torch.ops.aten
# `operations` on the device, and `waits` of the host for it.
counts = Counter()

_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
# The size of what these return depends on the values.
_WAITING = (aten.nonzero.default, aten.bincount.default, aten.masked_select.default)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return return_and_correct_aliasing(
            func, args, kwargs or {}, _run(func, *args, **kwargs or {})
        )


def _run(func, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_host = [t for t in tensors if not isinstance(t, DeviceTensor) and t.dim()]
    host_indices = func in _INDEXING and isinstance(args[0], DeviceTensor)
    if on_host and func not in _COPIES and not host_indices:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    leaves = torch.device(kwargs.get("device") or NAME).type != NAME
    leaves |= func is aten.copy_.default and not isinstance(args[0], DeviceTensor)
    masks = func in _INDEXING and any(t.dtype == torch.bool for t in tensors[1:])
    args, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.held, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    result = func(*args, **kwargs)
    counts["operations"] += 1
    counts["waits"] += leaves or masks or func in _WAITING or isinstance(result, int | float)
    return result if leaves else tree_map_only(torch.Tensor, DeviceTensor, result)


def install():
    """From here on, orchestrator takes this device for the machine's one GPU."""
    global _kernels
    _setup_privateuseone_for_python_backend(NAME)
    _kernels = torch.library.Library("aten", "IMPL")
    for func in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
        aten.copy_.default,
    ):
        _kernels.impl(func, lambda *a, func=func, **k: _run(func, *a, **k), "PrivateUse1")

    # PyTorch expects a fused kernel of any device but the CPU.
    fused, plain = torch._VF.lstm, decomposition_table[aten.lstm.input]
    torch._VF.lstm = lambda x, *rest: (plain if isinstance(x, DeviceTensor) else fused)(x, *rest)

    from orchestrator.training import gpus, hardware

    gpus.gpu_type = hardware.gpu_type = lambda: NAME
