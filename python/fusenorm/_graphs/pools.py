"""Where graphs are recorded and have their memory. The tests add a back end for the CPU."""

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusenorm._graphs import Refusal
from fusenorm._torch import internals

_Result = TypeVar("_Result")
Replay = Callable[[], None]
_SPARE = 0.1  # of the card's memory


class Pool(abc.ABC):
    """All the graphs of one device. It lives as long as any of them."""

    generator: torch.Generator
    is_broken = False  # after a capture has failed, no other may use this one

    @abc.abstractmethod
    def capture(self, work: Callable[[], _Result]) -> tuple[Replay, _Result]:
        """The result's tensors get their values in a replay, and keep them until the next."""

    @abc.abstractmethod
    def buffer(self, like: Tensor) -> Tensor:
        """During a capture: memory that no replay initialises."""

    @abc.abstractmethod
    def borrowed(self, tensor: Tensor) -> Tensor:
        """The same memory, which later captures may use too."""

    @abc.abstractmethod
    def turn(self) -> contextlib.AbstractContextManager[object]:
        """The sole use of the memory, from copying the inputs in to copying the results out."""

    @abc.abstractmethod
    def seconds(self, replay: Replay) -> float:
        """How long the device takes for it."""

    @abc.abstractmethod
    def has_room(self, growth: float) -> bool:
        """Whether the job would fit beside the pool, if its peak grew by that factor."""


class _Home:
    """A device's one stream for captures, and a pool for cuBLAS's workspaces that never dies.

    PyTorch keeps a workspace for each stream and thread. In a pool that comes and goes, one would
    be lost each time. Outside any pool, other code could free it under a graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream, self.id = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.graph: Replay | None = None  # which keeps the pool alive


_homes: dict[torch.device, _Home] = {}


class CudaPool(Pool):
    def __init__(self, device: torch.device) -> None:
        # Another allocator would really free the memory that the graphs borrow.
        if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved(device):
            raise Refusal("graphs need PyTorch's caching allocator")
        self._device, self._lock = device, threading.RLock()
        self.generator = generator_of(device)
        self._id = torch.cuda.graph_pool_handle()
        self._home = _homes.get(device) or _homes.setdefault(device, _Home(device))
        self._latest = torch.accelerator.current_stream(device)
        self._first, _ = self.capture(self._multiply)  # the pool dies with its last graph

    def _multiply(self) -> None:
        x = torch.empty(16, 16, dtype=torch.float16, device=self._device)
        torch.addmm(x[0], x @ x, x)

    def capture(self, work: Callable[[], _Result]) -> tuple[Replay, _Result]:
        home = self._home
        # A new thread gets its context from the first, and cannot make the second in a capture.
        home.stream.query()
        torch.cuda.current_blas_handle()
        with torch.cuda.stream(home.stream), self.turn():
            with torch.inference_mode(False):  # the generator's tensors last as long as a graph
                home.graph, _ = self._record(home.id, self._multiply)
            return self._record(self._id, work)

    def _record(self, pool: Any, work: Callable[[], _Result]) -> tuple[Replay, _Result]:
        graph = torch.cuda.CUDAGraph()
        # In the stricter modes, a pinning thread or the garbage collector would end it.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            result = work()
        finally:
            self._end(graph, pool)
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # PyTorch leaves its allocator and its generator as they were during the capture.
            self.is_broken = True
            _homes.pop(self._device, None)
            with contextlib.suppress(RuntimeError):
                internals.leave_pool(self._device.index, pool)
            fresh = torch.cuda.CUDAGraph()
            fresh.capture_begin(capture_error_mode="relaxed")
            torch.zeros(1, device=self._device)
            fresh.capture_end()
            raise

    def buffer(self, like: Tensor) -> Tensor:
        """`empty` would fill it in the deterministic mode."""
        dense = torch.empty_like(like, device="meta")
        return _view(torch.UntypedStorage(dense.nbytes, device=self._device), dense, 0)

    def borrowed(self, tensor: Tensor) -> Tensor:
        own = tensor.untyped_storage()
        storage = internals.storage_at(own.data_ptr(), tensor.device, own.nbytes())
        return _view(storage, tensor, int(tensor.storage_offset()))

    def turn(self) -> "CudaPool":
        return self

    def __enter__(self) -> None:
        self._lock.acquire()
        stream = torch.accelerator.current_stream(self._device.index)
        if stream != self._latest:
            stream.wait_stream(self._latest)
            self._latest = stream

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def seconds(self, replay: Replay) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()  # the first one uploads the graph
        start.record()
        replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def has_room(self, growth: float) -> bool:
        free, total = torch.cuda.mem_get_info(self._device)
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        reserved, peak = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]["peak"]
        fits: bool = free + reserved["current"] - growth * peak > _SPARE * total
        if fits and free < _SPARE * total:  # a capture cannot release cached blocks itself
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self._device)[0] > _SPARE * total / 2
        return fits


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


def _view(storage: torch.UntypedStorage, like: Tensor, offset: int) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, offset, like.shape, like.stride())


# By the type of device.
KINDS: dict[str, Callable[[torch.device], Pool]] = {}
if internals.storage_at and internals.leave_pool:
    KINDS["cuda"] = CudaPool
_living: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()


def living(device: torch.device) -> Pool | None:
    return _living.get(device)


def release(device: torch.device) -> None:
    """After a trial. PyTorch would keep a dead pool's memory until the card is full."""
    if device.type == "cuda" and living(device) is None:
        torch.cuda.empty_cache()


def pool_for(device: torch.device) -> Pool:
    pool = living(device)
    if pool is None or pool.is_broken:
        pool = _living[device] = KINDS[device.type](device)
    return pool
