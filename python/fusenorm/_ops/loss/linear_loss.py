"""The losses of a linear layer's logits, which exist for one chunk of tokens at a time.

A sum or a mean has one upstream gradient, so its gradients are computed with the loss and only
scaled later: three products. Any other call makes the logits again in backward: four. Both passes
cut the same chunks, so that the products round alike.

With few tokens the logits are smaller than the weight's gradient. A sum or a mean then keeps their
gradient, and leaves the two other products to backward. That changes no bit.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from typing_extensions import Self

from fusenorm._base import checks, streams
from fusenorm._dispatch.gradients import Gradients, by_formula, of_fields
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import (
    Added,
    Constant,
    Local,
    Named,
    Result,
    Role,
    Route,
    Rows,
    Statistics,
    Wanted,
)
from fusenorm._dispatch.routes import ByOperator, attach_history
from fusenorm._ops.loss import ranks as loss_ranks
from fusenorm._ops.loss.formulas import MEAN, NONE, OUTPUTS, LossCall
from fusenorm._ops.loss.kernels import Loss, LossAndGradient, LossGradients, incoming_of, upstream
from fusenorm._ops.moe.kernels import combine_into
from fusenorm._ops.products.sums import add_product
from fusenorm._torch import internals

_INPUTS = ("x", "weight", "bias")
# The most tokens in a chunk: this many, or as many as have this many logits. Each chunk reads and
# writes the weight's whole gradient, which a GPU's product hides only from 2048 tokens on.
_CHUNKS = {"cpu": (512, 1 << 24), "other": (2048, 1 << 28)}
# cuBLAS takes several times as long if the logits' rows are not aligned to 16 bytes, as with 50,257
# classes or after a token was added. From so many tokens on, a padded copy of the weight pays.
_PADS_FROM = {"cuda": 256}


def chunks(tokens: int, classes: int, device: torch.device, long: bool = False) -> list[slice]:
    """At least one, and all of about one size. `long` doubles the least."""
    least, logits = _CHUNKS.get(device.type, _CHUNKS["other"])
    least *= 1 + long
    count = max(1, -(-tokens // max(least, logits // classes // 128 * 128)))
    size = -(-tokens // (count * 128)) * 128
    return [slice(index * size, (index + 1) * size) for index in range(count)]


def _bits(names: Sequence[str]) -> int:
    return sum([1 << _INPUTS.index(name) for name in names])


def _names(bits: int) -> list[str]:
    return [name for place, name in enumerate(_INPUTS) if bits >> place & 1]


class _Head:
    """One pass over the chunks: their logits, and the sums of the wanted gradients.

    Attributes:
        kept: Without any `results`: what a later pass needs to find those sums.
    """

    def __init__(self, call: "_Linear", results: dict[str, Result], weight: Tensor) -> None:
        self._call, self._results = call, results
        tokens = call.labels.numel()
        self._x, self._labels = call.x.reshape(tokens, call.x.shape[-1]), call.labels.reshape(-1)
        self._classes, least = len(weight), _PADS_FROM.get(weight.device.type, math.inf)
        pads = tokens >= least and not internals.in_forward_mode()
        self._spare = -self._classes % (16 // call.dtype.itemsize) if pads else 0
        self._weight = self._padded(weight)
        self._bias = None if call.bias is None else self._padded(call.bias)
        self.chunks = chunks(tokens, self._classes, call.x.device, call.long_chunks)
        self._sums: Named = {"dx": results["dx"].empty(call.x)} if "dx" in results else {}
        self.kept: Named = {}

    def _padded(self, tensor: Tensor) -> Tensor:
        """In the products' dtype, with zeros for the spare classes."""
        if not self._spare:
            return tensor.to(self._call.dtype)
        shape = self._classes + self._spare, *tensor.shape[1:]
        padded = tensor.new_empty(shape, dtype=self._call.dtype)
        padded[: self._classes], padded[self._classes :] = tensor, 0
        return padded

    def forward(self, chunk: slice, count: Tensor | None, one: Tensor | None) -> Named:
        """The chunk's results. With `one`, the loss's gradient, it pulls that back or keeps it."""
        x, logits, fields = self._project(chunk)
        if one is None:
            kind = NONE if self._call.reduces() else self._call.kind
            return ByOperator().launch(Loss.like(self._call, kind=kind, **fields), {})
        found = LossAndGradient.like(self._call, count=count, dloss=one, **fields).run()
        if self._results:
            self.pull_back(chunk, logits, x)
        else:
            self.kept["dlogits"] = logits
            if self._weight.dtype != self._call.weight.dtype:
                self.kept["cast_weight"] = self._weight[: self._classes]
        return found

    def backward(self, chunk: slice, rows: Named) -> None:
        """`rows` are the chunk's statistics and upstream gradients."""
        x, logits, fields = self._project(chunk)
        call = LossGradients.like(self._call, **fields, **rows)
        place = {} if internals.in_forward_mode() else {"dlogits": fields["logits"]}
        dlogits = ByOperator().launch(call, place)["dlogits"]
        self.pull_back(chunk, logits if place else dlogits, x)

    def sums(self) -> Named:
        """Without the spare classes."""
        for name in self._sums.keys() - {"dx"} if self._spare else ():
            self._sums[name].resize_(self._results[name].shape)
        return self._sums

    def _rows(self, chunk: slice) -> Tensor:
        return self._x[chunk].to(self._call.dtype).contiguous()

    def _project(self, chunk: slice) -> tuple[Tensor, Tensor, Named]:
        """The chunk's x, its logits with the spare classes, and the fields of its loss."""
        logits = functional.linear(x := self._rows(chunk), self._weight, self._bias)
        real = logits
        if self._spare:  # which a NaN in x would fill
            real, logits[:, self._classes :] = logits[:, : self._classes], 0
        return x, logits, {"logits": real, "labels": self._labels[chunk]}

    def pull_back(self, chunk: slice, dlogits: Tensor, rows: Tensor | None = None) -> None:
        sums, first, x = self._sums, chunk.start == 0, self._rows(chunk) if rows is None else rows
        if "dbias" in self._results:
            sums["dbias"] = sums.get("dbias", 0) + dlogits.sum(0, dtype=torch.float32)
        steps: list[Callable[[], object]] = []
        if "dweight" in self._results:
            if first:
                whole = len(self.chunks) == 1 and self._results["dweight"].dtype == x.dtype
                dtype = x.dtype if whole else torch.float32
                sums["dweight"] = x.new_empty(self._weight.shape, dtype=dtype)
            steps.append(lambda: add_product(sums["dweight"], dlogits.t(), x, first))
        if "dx" in self._results:
            dx = sums["dx"].view(self._x.shape)[chunk]
            steps.append(lambda: _multiply(dx, dlogits, self._weight))
        if len(steps) == 2 and streams.may_overlap(len(x) * self._weight.numel(), x):
            with streams.aside(x.device, steps[0]):
                steps[1]()
        else:
            for step in steps:
                step()


def _multiply(target: Tensor, left: Tensor, right: Tensor) -> None:
    if target.dtype == left.dtype:
        torch.mm(left, right, out=target)
    else:
        target.copy_(left @ right)


def _gradient_results(call: "_Linear", ahead: bool) -> dict[str, Result]:
    results = {}
    for name in _names(call.wanted):
        tensor, role = getattr(call, name), Role.ROWS if name == "x" else Role.SUM
        dtype = torch.float32 if ahead and name != "x" else tensor.dtype
        results[f"d{name}"] = Result(role, tensor.shape, dtype, not ahead)
    return results


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Chunked(LossCall):
    long_chunks: Added[bool] = False


@kernel
class LinearLoss(_Chunked):
    name = "linear_loss"
    outputs = (*OUTPUTS, "dx", "dweight", "dbias")
    composed = True

    x: Rows
    weight: Tensor
    labels: Constant[Rows]
    bias: Tensor | None
    wanted: int = 0  # the gradients to compute ahead: a bit for each of x, weight and bias
    dtype: torch.dtype = None  # type: ignore[assignment]  # of the products
    converts: Local[bool] = False  # the weight and the bias to that, even without autocast

    def classes(self) -> int:
        return self.weight.shape[0]

    def check(self) -> None:
        x, weight = self.x, self.weight
        checks.tensor("x", x)
        autocast = internals.is_autocast(x)
        self.dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
        dtypes = checks.FLOAT_DTYPES if autocast or self.converts else (x.dtype,)
        checks.tensor("weight", weight, dtypes=dtypes, device=x.device)
        if weight.dim() != 2 or weight.shape[1] != x.shape[-1] or weight.shape[0] == 0:
            expected = f"shape [classes, {x.shape[-1]}] with at least one class"
            raise checks.wrong_value("weight", expected, list(weight.shape))
        if self.bias is not None:
            checks.tensor("bias", self.bias, dtypes=dtypes, shape=weight.shape[:1], device=x.device)
        self.check_options(self.labels)

    def results(self) -> dict[str, Result]:
        return self.loss_results() | _gradient_results(self, ahead=True)

    def prepared(self) -> Self:
        """In float16, a gradient that lacks the loss's scale would underflow."""
        inputs = [self.x, self.weight, self.bias]
        if not self.reduces() or self.dtype == torch.float16:
            return self
        if not internals.is_plain_training(inputs):
            return self
        needed = [n for n, t in zip(_INPUTS, inputs, strict=True) if internals.needs_gradient([t])]
        return self.replaced(wanted=_bits(needed))

    def execute(self, route: Route) -> object:
        if not (isinstance(route, ByOperator) and self._keeps_logits()):
            return loss_ranks.execute(self, route)
        call = self.prepared()
        with torch.no_grad(), internals.without_autocast():
            found = call._computed(_Head(call, {}, self.weight))
        attach_history(call, found)
        return self.returned(found)

    def _keeps_logits(self) -> bool:
        """Whether they, with any cast of the weight, are no larger than its gradient in float32."""
        if self.process_group is not None or not self.reduces():
            return False
        tensors = self.tensors().values()
        if not all(map(internals.is_plain, tensors)) or internals.needs_modules():
            return False
        tokens, (classes, width) = self.labels.numel(), self.weight.shape
        rows = tokens + width * (self.weight.dtype != self.dtype)
        return (
            tokens > 0
            and rows * self.dtype.itemsize <= 4 * width
            and "weight" in _names(self.prepared().wanted)
            and len(chunks(tokens, classes, self.x.device, self.long_chunks)) == 1
        )

    def formula(self) -> Named:
        def of(x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None) -> Named:
            bias = None if bias is None else bias.to(self.dtype)
            logits = functional.linear(x.to(self.dtype), weight.to(self.dtype), bias)
            return self.token_formula(logits, labels)

        eager = internals.is_plain(self.x) and not internals.is_observed()
        sizes = self.labels.numel(), self.classes()
        parts = chunks(*sizes, self.x.device, self.long_chunks) if eager else []
        if len(parts) < 2:
            return self.reduced(of(self.x, self.labels, self.weight, self.bias), self.labels)
        x, labels = self.x.flatten(0, -2), self.labels.reshape(-1)
        wide = self.weight.float(), None if self.bias is None else self.bias.float()
        found = [
            checkpoint(of, x[part], labels[part], *wide, use_reentrant=False) for part in parts
        ]
        return self.reduced(self._joined(found), self.labels)

    def compute(self) -> Named:
        return self._computed(_Head(self, self.results(), self.weight))

    def _computed(self, head: _Head) -> Named:
        count = {"count": self.count_of(self.labels)} if self.kind == MEAN else {}
        one = self.x.new_ones((), dtype=torch.float32) if self.wanted else None
        found = self._joined(
            [head.forward(chunk, count.get("count"), one) for chunk in head.chunks]
        )
        return found | self.reduced(found, self.labels) | count | head.sums() | head.kept

    def _joined(self, parts: list[Named]) -> Named:
        whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        tokens = self.labels.shape
        return {name: internals.reshaped(t, (*tokens, *t.shape[1:])) for name, t in whole.items()}

    def kept(self) -> Sequence[str]:
        ahead = "dx", "dweight", "dbias", "dlogits", "cast_weight"
        return *_INPUTS, "labels", "statistics", "count", *ahead

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        if not torch.is_grad_enabled():  # a second derivative needs gradients that have a history
            if "dlogits" in kept:
                with internals.without_autocast():
                    head = _Head(self, self.results(), kept.get("cast_weight", self.weight))
                    head.pull_back(head.chunks[0], kept["dlogits"])
                kept = head.sums()
            if all(f"d{name}" in kept for name in wanted):
                return {n: _scaled(kept[f"d{n}"], incoming["loss"], wanted[n]) for n in wanted}
        fields = upstream(kept, incoming)
        call = LinearLossGradients.like(self, wanted=_bits(list(wanted)), **fields)
        return of_fields(route.launch(call, {}))


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Without a float32 copy; and in its own place, if no other backward pass can follow."""
    factor = factor.reshape(1)  # a scalar would be rounded to the gradient's dtype
    if internals.is_observed() or not (internals.is_plain(gradient) and internals.is_plain(factor)):
        return (gradient * factor).to(dtype)
    reused = gradient.dtype == dtype and not internals.keeps_graph()
    target = gradient if reused else torch.empty_like(gradient, dtype=dtype)
    if reused or gradient.dim() != 2 or gradient.numel() == 0:
        return torch.mul(gradient, factor, out=target)
    # PyTorch's product with a broadcast is not vectorised. A weighted gather of each row is.
    own = torch.arange(len(gradient) + 1, dtype=torch.int32, device=gradient.device)
    combine_into(gradient, own[:-1, None], own[-1:], factor.repeat(len(gradient), 1), target)
    return target


@kernel
class LinearLossGradients(_Chunked, Gradients):
    name = "linear_loss_backward"
    outputs = ("dx", "dweight", "dbias")
    composed = True

    x: Rows
    weight: Tensor
    labels: Constant[Rows]
    bias: Tensor | None
    statistics: Statistics
    count: Constant[Tensor | None]
    dloss: Rows | None  # a scalar, for a sum or a mean
    dlog_prob: Rows | None
    dentropy: Rows | None
    dlogsumexp: Rows | None
    dmean_logit: Rows | None
    wanted: int
    dtype: torch.dtype

    def results(self) -> dict[str, Result]:
        return _gradient_results(self, ahead=False)

    def formula(self) -> Named:
        return by_formula(LinearLoss.like(self), incoming_of(self))

    def compute(self) -> Named:
        results, roles, tensors = self.results(), self.roles(), self.tensors()
        head, leading = _Head(self, results, self.weight), self.labels.dim()
        rows = {
            name: tensor.reshape(self.labels.numel(), *tensor.shape[leading:])
            for name, tensor in tensors.items()
            if roles[name] is Role.ROWS and name not in ("x", "labels")
        }
        for chunk in head.chunks:
            head.backward(chunk, {name: tensor[chunk] for name, tensor in rows.items()})
        return {name: total.to(results[name].dtype) for name, total in head.sums().items()}


_Linear = LinearLoss | LinearLossGradients
