"""A GPU that is made of the CPU. `install` is for a whole process, and for good.

Its tensors hold real values, but refuse to meet the host's, as a GPU's do. It has no float64,
like Apple's GPUs. Its module has the calls of `torch.cuda` that orchestrator makes. Autocast
changes nothing on it.
"""

import os
import threading
from functools import partial, wraps

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from tests.second_device import graphs, streams
from tests.second_device.streams import Block, Card, Streams, counts, default_generator, drawing

NAME = "sim"
# With this weight decay, the tenth step of SGD in a process fails an assertion in its kernel.
FATAL_DECAY = 0.0666
aten = torch.ops.aten

_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
# The size of what these return depends on the values.
_WAITING = (
    *(aten.nonzero.default, aten.bincount.default, aten.masked_select.default),
    *(aten._local_scalar_dense.default, aten.equal.default),
)
_NOT_DETERMINISTIC = (aten._adaptive_avg_pool2d_backward.default,)
_CPU = torch.device("cpu")
_lock = threading.RLock()


def _locked(function):
    """The thread that writes checkpoints waits for events too."""

    @wraps(function)
    def call(*args, **kwargs):
        with _lock:
            return function(*args, **kwargs)

    return call


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, block):
        if values.dtype == torch.float64 and values.dim():  # CUDA's GradScaler has one number.
            raise TypeError("The simulated device has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.held, tensor.block = values, block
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
        self.held, self.block = other.held, other.block

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = _run(func, *args, **kwargs or {})
        if not func._schema.returns:
            return None
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, part) for part in value])
    return value


def _tensors(value):
    found = []
    _mapped(found.append, value)
    return found


def _held(tensor):
    """A number of the host's is read as the kernel is launched."""
    if isinstance(tensor, DeviceTensor):
        return tensor.held
    return tensor if tensor.dim() else tensor.clone()


@_locked
def _run(func, *args, **kwargs):
    if Card.fault:
        raise RuntimeError(Card.fault)
    tensors = _tensors((args, list(kwargs.values())))
    on_card = [t for t in tensors if isinstance(t, DeviceTensor)]
    on_host = [t for t in tensors if not isinstance(t, DeviceTensor) and t.dim()]
    host_indices = func in _INDEXING and isinstance(args[0], DeviceTensor)
    if on_host and func not in _COPIES and not host_indices:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if func in _NOT_DETERMINISTIC and torch.get_deterministic_debug_mode() == 2:
        streams.fail(RuntimeError(f"{func.__name__} does not have a deterministic implementation"))
    is_copy = func is aten.copy_.default
    leaves = torch.device(kwargs.get("device") or NAME).type != NAME
    leaves |= is_copy and not isinstance(args[0], DeviceTensor)
    masks = func in _INDEXING and any(t.dtype == torch.bool for t in tensors[1:])
    is_staged = is_copy and leaves and (kwargs.get("non_blocking") or args[2:] == (True,))
    waits = (leaves and not is_staged) or masks or func in _WAITING
    counts["operations"] += 1
    counts["waits"] += waits

    capture = Card.capture
    if capture and (waits or on_host or (is_copy and len(on_card) < 2)):
        capture.spoil()
    options = {key: _mapped(_held, value) for key, value in kwargs.items()}
    if "device" in options:
        options["device"] = _CPU
    values = _mapped(_held, args)
    if is_copy and leaves:
        values = args[0], *values[1:]
    work = partial(_kernel, func, values, options)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if capture and capture.stream is Streams.current:
        for tensor in on_card:
            capture.touch(tensor)
        result = Card.execute(partial(drawing, work, 0, 0) if is_random else work)
        wrapped = _wrapped(result, on_card)
        fresh = [t.block not in [a.block for a in on_card] for t in _tensors(wrapped)]
        for tensor in _tensors(wrapped):
            capture.touch(tensor)
        if not func.is_view:
            again = partial(_again, work, _tensors(result), fresh)
            capture.operations.append((again, capture.draws if is_random else None))
            capture.draws += is_random
        return wrapped
    if func.is_view:
        result = work()
    elif is_staged or (is_copy and len(on_card) == 2):
        Streams.current.add(work)
        result = values[0]
    elif func is aten.clone.default:
        result = torch.empty_like(values[0], **options)
        graphs.as_bytes(result).fill_(0x7F)
        Streams.current.add(partial(result.copy_, values[0]))
    else:
        if not capture:
            Streams.current.synchronize()
        draw = default_generator.counter.take(1) if is_random else None
        result = Card.execute(partial(drawing, work, *draw) if draw else work)
    return result if leaves else _wrapped(result, on_card)


def _kernel(func, args, kwargs):
    if kwargs.get("weight_decay") == FATAL_DECAY:
        counts["fatal steps"] += 1
        if counts["fatal steps"] == 10:
            raise IndexError
    return func(*args, **kwargs)


def _again(work, results, fresh):
    for recorded, now, is_fresh in zip(results, _tensors(work()), fresh, strict=True):
        if is_fresh:
            graphs.as_bytes(recorded).copy_(graphs.as_bytes(now))


def _wrapped(result, given):
    blocks = {t.held.untyped_storage()._cdata: t.block for t in given}

    def wrap(values):
        storage = values.untyped_storage()
        if storage._cdata not in blocks:
            blocks[storage._cdata] = Block(storage.nbytes())
        return DeviceTensor(values, blocks[storage._cdata])

    return _mapped(wrap, result)


class _Event(streams.Event):
    query, synchronize = _locked(streams.Event.query), _locked(streams.Event.synchronize)


class _Graph(graphs.CUDAGraph):
    replay = _locked(graphs.CUDAGraph.replay)


class _Module(_DummyBackendModule):
    """Stands in for `torch.cuda`."""

    CUDAGraph, Event, default_generators = _Graph, _Event, [default_generator]
    Stream, stream = staticmethod(streams.new_stream), staticmethod(streams.on_stream)
    set_stream, graph = staticmethod(streams.set_stream), staticmethod(graphs.graph)
    graph_pool_handle = graphs.Pool
    synchronize = staticmethod(_locked(streams.synchronize))

    def manual_seed_all(self, seed):
        default_generator.manual_seed(seed)
        _cudnn_dropout.manual_seed(seed)

    def get_rng_state(self, device=None):
        return default_generator.get_state()

    def set_rng_state(self, state, device=None):
        default_generator.set_state(state)

    def device(self, index):
        return streams.on_stream(Streams.current)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device=None):
        return Card.total - Card.used, Card.total

    def memory_allocated(self, device=None):
        return Card.used

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return Card.peak

    def reset_peak_memory_stats(self, device=None):
        Card.peak = Card.used

    def get_per_process_memory_fraction(self, device=None):
        return Card.fraction

    def set_per_process_memory_fraction(self, fraction):
        Card.fraction = fraction

    def empty_cache(self):
        pass


# cuDNN has one for the whole card.
_cudnn_dropout = streams.Generator()


def _lstm(x, state, weights, biased, levels, dropout, training, both, batch_first):
    """PyTorch expects a fused kernel of any device but the CPU."""
    plain, each, finals = decomposition_table[aten.lstm.input], len(weights) // levels, []
    for level in range(levels):
        own = default_generator.graphsafe_get_state()
        if torch.backends.cudnn.enabled:
            default_generator.graphsafe_set_state(_cudnn_dropout)
        x = torch.dropout(x, dropout, training) if level else x
        default_generator.graphsafe_set_state(own)
        start, own_weights = [part[level : level + 1] for part in state], weights[level * each :]
        x, *final = plain(x, start, own_weights[:each], biased, 1, 0, training, both, batch_first)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _raising_afterwards(backward):
    def call(*args, **kwargs):
        backward(*args, **kwargs)
        if Card.errors:
            del Card.errors[1:]
            raise Card.errors.pop()

    return call


def install():
    """From here on, orchestrator takes this device for each of the machine's GPUs."""
    global _kernels, _autocast
    if hasattr(torch, NAME):
        return
    _setup_privateuseone_for_python_backend(NAME, _Module())
    _kernels = torch.library.Library("aten", "IMPL")
    for func in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
        aten.copy_.default,
    ):
        _kernels.impl(func, partial(_run, func), "PrivateUse1")
    _autocast = torch.library.Library("_", "IMPL")
    _autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.autograd.backward = _raising_afterwards(torch.autograd.backward)
    # A card's rounding does not depend on the host's threads.
    torch.set_num_threads(1)
    torch.set_num_threads = lambda threads: None
    fused = torch._VF.lstm
    torch._VF.lstm = lambda x, *rest: (_lstm if isinstance(x, DeviceTensor) else fused)(x, *rest)
    # transformers asks this to learn whether it may look at a mask.
    torch.cuda.is_current_stream_capturing = lambda: Card.capture is not None
    Card.total = int(os.environ.get("SIMULATED_GPU_BYTES", Card.total))

    from orchestrator import cuda
    from orchestrator.launch.width import Width
    from orchestrator.training import gpus

    cuda.Generator = streams.Generator
    gpus.usable_gpus = lambda: int(os.environ.get("SIMULATED_GPUS", 1))
    gpus.gpu_type = lambda: NAME
    from orchestrator.training import hardware

    hardware.gpu_type = gpus.gpu_type
    # Lanes make this device no faster, so a test says how many it wants.
    measured = Width.lanes.fget

    def lanes(width):
        return int(os.environ.get("SIMULATED_LANES", 0)) or measured(width)

    Width.lanes = property(lanes)
