"""A back end for graphs on the CPU, which records operators and replays them on fixed buffers.

Like a CUDA graph, it skips all Python and keeps the memory that it saw. Between two turns it fills
all its memory with NaN, so a result that was not copied out, or an input that was not copied in,
shows at once.
"""

import contextlib
import threading
import types

import pytest
import torch
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusenorm._graphs import pools
from fusenorm._linear import products
from fusenorm._ops.attention import varlen
from fusenorm._ops.products import few_rows
from fusenorm._torch import internals


def _tensors(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class _Recorder(TorchDispatchMode):
    def __init__(self, scratch):
        super().__init__()
        self.steps, self._scratch = [], scratch

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        call = args, kwargs or {}
        result = operator(*args, **call[1])
        given = set(map(_address, _tensors(call)))
        new = [tensor for tensor in _tensors(result) if _address(tensor) not in given]
        self._scratch += [tensor.untyped_storage() for tensor in new]
        if (new and "empty" not in operator.name()) or operator._schema.is_mutable:
            fixed = pytree.tree_map_only(torch.Tensor, torch.detach, (call, result))
            self.steps.append((operator, *fixed))
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operator, (args, kwargs), buffers in self.steps:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                result = operator(*args, **kwargs)
            for buffer, value in zip(_tensors(buffers), _tensors(result), strict=True):
                if _address(buffer) != _address(value):
                    buffer.data.copy_(value)


class RecordingPool(pools.Pool):
    def __init__(self, device):
        self.generator, self._scratch = torch.default_generator, []
        self._lock = threading.RLock()

    def capture(self, work):
        with torch.random.fork_rng([]), _Recorder(self._scratch) as recorder:
            return recorder.replay, work()

    def buffer(self, like):
        with _disable_current_modes():
            # The CPU's mixers check their borders, and this capture really runs them.
            made = like.clone() if like.dtype == torch.int32 else torch.zeros_like(like)
        self._scratch.append(made.untyped_storage())
        return made

    def borrowed(self, tensor):
        return tensor.data

    @contextlib.contextmanager
    def turn(self):
        with self._lock:
            yield
            for storage in self._scratch:
                storage.fill_(0xFF)

    def seconds(self, replay):
        return 0.0

    def has_room(self, growth):
        return True


def _at_once(q, k, v, starts, reach, scale, rate):
    """Like the GPU's kernel, it reads the borders where they are."""
    places = torch.arange(len(q), dtype=starts.dtype)
    numbers = torch.bucketize(places, starts, right=True)
    sees = (numbers == numbers[:, None]) & reach.mask(len(q), q.device)
    heads = [x.transpose(0, 1)[None] for x in (q, k, v)]
    y = functional.scaled_dot_product_attention(*heads, sees, rate, scale=scale, enable_gqa=True)
    return y[0].transpose(0, 1)


@pytest.fixture
def graphs(device, monkeypatch):
    return enter(monkeypatch, device)


def enter(monkeypatch, device):
    """Every size pays, on the GPU or else on this back end. Returns the pool's class."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # or a capture would leave room for an earlier test
        monkeypatch.setattr(pools.CudaPool, "seconds", lambda *_: 0.0)
        return pools.CudaPool
    monkeypatch.setitem(pools.KINDS, "cpu", RecordingPool)
    monkeypatch.setattr(few_rows, "DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(pools, "_living", type(pools._living)())
    # As code of ours, since a layer that runs the user's code is held to other rules.
    monkeypatch.setattr(varlen, "_in_turn", types.FunctionType(_at_once.__code__, vars(varlen)))
    # A capture is no mode, so the linear layers must not take their way for one that watches.
    unaware = types.SimpleNamespace(**vars(internals) | {"is_observed": lambda: False})
    monkeypatch.setattr(products, "internals", unaware)
    return RecordingPool
