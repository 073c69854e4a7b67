"""`fusenorm bench --losses`: the four losses, in time and memory, beside their peers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fusenorm
from fusenorm._bench import steps, timing
from fusenorm._bench.steps import GIB, Results

# Each takes the logits, or x and the weight; then the labels. It returns the loss, or a tuple
# that starts with the log-probabilities and the entropy.
_Functions = dict[str, Callable[..., Any]]
_NAMES = ("log_probs", "cross_entropy", "linear_cross_entropy", "linear_log_probs")
_SIZES = {"cuda": (8192, 151936, 2048), "cpu": (1024, 32000, 256)}  # tokens, classes, width


def _log_probs(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.float().log_softmax(-1)
    return logs.gather(-1, labels[:, None])[:, 0], -(logs.exp() * logs).sum(-1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels)


def _eager() -> _Functions:
    return {
        "log_probs": _log_probs,
        "cross_entropy": _cross_entropy,
        "linear_cross_entropy": lambda x, w, labels: _cross_entropy(x @ w.t(), labels),
        "linear_log_probs": lambda x, w, labels: _log_probs(x @ w.t(), labels),
    }


def _compiled() -> _Functions:
    return {n: torch.compile(f, dynamic=False, fullgraph=True) for n, f in _eager().items()}


def _aten() -> _Functions:
    """Without options, PyTorch's own linear loss holds the whole logits."""
    functions: _Functions = {"cross_entropy": functional.cross_entropy}
    if chunked := getattr(functional, "linear_cross_entropy", None):
        options = vars(torch.nn)["LinearCrossEntropyOptions"]()
        functions["linear_cross_entropy"] = functools.partial(chunked, options=options)
    return functions


def _trl() -> _Functions:
    from trl import kernels

    def linear(x: Tensor, weight: Tensor, labels: Tensor) -> Any:
        options = 1.0, 32768, None, 1.0, ("log_probs", "entropy")
        return kernels.ChunkedLogProbFunction.apply(x, weight, None, labels, *options, None, None)

    return {"linear_log_probs": linear, "log_probs": kernels.selective_log_softmax_and_entropy}


def _liger() -> _Functions:
    from liger_kernel import transformers as liger

    linear = liger.LigerFusedLinearCrossEntropyLoss()
    return {
        "cross_entropy": liger.LigerCrossEntropyLoss(),
        "linear_cross_entropy": lambda x, weight, labels: linear(weight, x, labels),
    }


# Liger comes last, since it may overwrite the logits.
_PEERS = {"eager": _eager, "aten": _aten, "compile": _compiled, "trl": _trl, "liger": _liger}


def _step(name: str, function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
    """The results, and for all but `log_probs` the gradients of the first."""
    with torch.set_grad_enabled(name != "log_probs"):
        result = function(*inputs)
    results = list(result[:2]) if isinstance(result, tuple) else [result]
    gradients = () if name == "log_probs" else torch.autograd.grad(results[0].mean(), inputs[:-1])
    return [*[tensor.detach() for tensor in results], *gradients]


def _floor(name: str, *inputs: Tensor) -> Callable[[], Any]:
    """A copy of as many bytes as the loss must move, or for a linear one its products alone."""
    if not name.startswith("linear"):
        logits = inputs[0].detach()
        half = logits[: len(logits) // 2]
        return lambda: (half.clone(), None if name == "log_probs" else logits.clone())
    x, weight = (tensor.detach() for tensor in inputs[:2])

    def products() -> Any:
        for _ in range(1 if name == "linear_cross_entropy" else 2):
            logits = x @ weight.t()
        return logits @ weight, logits.t() @ x

    return products


def _time(name: str, inputs: list[Tensor], peers: dict[str, _Functions]) -> Results:
    ours, device = getattr(fusenorm, name), inputs[0].device
    ways = {"fusenorm": ours} | {peer: has[name] for peer, has in peers.items() if name in has}
    candidates = {way: functools.partial(_step, name, f, *inputs) for way, f in ways.items()}
    timed = steps.agreeing(name, candidates, _step(name, _eager()[name], *inputs))
    times = steps.milliseconds(timed | {"floor": _floor(name, *inputs)}, device, 2)
    if name.startswith("linear"):
        x, weight, labels = inputs
        more = x.detach().repeat(10, 1).requires_grad_(), weight, labels.repeat(10)
        tenfold = {"fusenorm, ten times the tokens": functools.partial(_step, name, ours, *more)}
        times |= steps.milliseconds(tenfold, device, 1)
        timed |= tenfold
    peaks = {way: timing.peak_bytes(step, device) / GIB for way, step in timed.items()}
    return {f"{name}: {way}": {"ms": ms, "peak, GiB": peaks.get(way)} for way, ms in times.items()}


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    tokens, classes, width = _SIZES[device.type]
    x = torch.randn(tokens, width, device=device, dtype=dtype).requires_grad_()
    weight = (torch.randn(classes, width, device=device) / width**0.5).to(dtype).requires_grad_()
    labels = torch.randint(classes, (tokens,), device=device)
    functions = {name: make() for name, make in _PEERS.items() if name in peers}
    if device.type != "cuda":
        functions.get("trl", {}).pop("log_probs", None)  # a Triton kernel
    results: Results = {}
    for name in _NAMES:
        inputs = [x, weight] if "linear" in name else [(x @ weight.t()).detach().requires_grad_()]
        results |= _time(name, [*inputs, labels], functions)
    return (
        f"{tokens} tokens, {classes} classes, width {width}; all but log_probs with backward. The "
        "peak is beyond the inputs. The floor is a copy of the bytes, or the products alone"
    ), results
