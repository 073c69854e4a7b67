"""A linear layer for each expert, on permuted rows. The products are PyTorch's."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusenorm._base import checks
from fusenorm._dispatch import routes
from fusenorm._dispatch.operators import fields, kernel, runner
from fusenorm._dispatch.record import Call, Named, Result, Role, Route, Wanted
from fusenorm._ops.shared.indices import Indices, running_counts
from fusenorm._torch import internals

MOST_GROUPS = 1024  # PyTorch's grouped products take fewer
_FEW_ROWS = 16  # so few gather their experts' weights sooner than the host learns the offsets
_FREE_ROWS = 512  # a GPU multiplies so many in about the time that it takes to read the weights


def oriented(weight: Tensor) -> tuple[Tensor, int]:
    """A transposed view is undone. Its gradient is then laid out as its parameter is."""
    transposed = weight.stride(-2) == 1 and weight.stride(-1) != 1
    return weight.mT if transposed else weight, int(transposed)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, clears: bool, route: Route
) -> Tensor:
    """`weight` is `[experts, outputs, inputs]`. See `GroupedLinear` for `clears`."""
    matrices, transposed = oriented(weight)
    call = GroupedLinear(
        x=x, weight=matrices, bias=bias, offsets=offsets, transposed=transposed, clears=clears
    )
    if isinstance(route, routes.ByFormula):  # compiled, it could not look at the offsets
        return routes.ByFormula().launch(call, {})["y"]
    if internals.is_observed() or torch.is_grad_enabled():
        return route.launch(call, {})["y"]
    plain = internals.is_plain(x) and internals.is_plain(weight)
    return (call.compute() if plain else route.launch(call, {}))["y"]  # decoding counts each step


@functools.cache
def _has_one_kernel(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _is_grouped(left: Tensor, right: Tensor, offsets: Tensor) -> bool:
    """Whether PyTorch has one kernel for the product, which leaves the offsets on the GPU."""
    if not (left.is_cuda and left.dtype == torch.bfloat16 and _has_one_kernel(left.device)):
        return False
    fits = len(offsets) < MOST_GROUPS and right.shape[-1] % 8 == 0
    return fits and _is_aligned(left) and _is_aligned(right)


def _is_aligned(matrices: Tensor) -> bool:
    *outer, down, across = matrices.stride()
    rows, columns = matrices.shape[-2:]
    pitch, least = (across, rows) if down == 1 and across >= rows else (down, columns)
    aligned = all(step % 8 == 0 for step in (*outer, pitch)) and matrices.data_ptr() % 16 == 0
    return aligned and 1 in (down, across) and pitch >= least and matrices.numel() > 0


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def spans(offsets: Tensor) -> list[slice]:
    ends = offsets.tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def experts_of_rows(offsets: Tensor, count: int) -> Tensor:
    """The rows after the last expert's count as its own."""
    return running_counts(offsets[:-1], count)


def of_experts(tensor: Tensor, experts: Tensor) -> Tensor:
    """`tensor[experts]` in the tensor's own layout, with a gradient that repeats its bits."""
    matrices, transposed = oriented(tensor)
    chosen = matrices[experts] if tensor.is_cuda else matrices.index_select(0, experts)
    return chosen.mT if transposed else chosen


def few_in_use(offsets: Tensor, count: int) -> tuple[Tensor, Tensor] | None:
    """The experts of the `count` rows and their offsets, if they are at most half of all."""
    most = offsets.shape[0] // 2
    if not offsets.is_cuda and _may_look(offsets):
        used = [expert for expert, span in enumerate(spans(offsets)) if span.start != span.stop]
        experts = offsets.new_tensor(used or [0])
        return (experts, offsets[experts]) if len(used) <= most else None
    if internals.is_dtensor(offsets) or not checks.always_within(count, 1, most):
        return None
    # The host must not wait for the offsets, so each row counts as an expert of its own.
    ends = torch.arange(1, count + 1, dtype=offsets.dtype, device=offsets.device)
    return experts_of_rows(offsets, count), ends.minimum(offsets[-1:])


def _used(offsets: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=offsets.device) < offsets[-1]


def _only(rows: Tensor, kept: Tensor) -> Tensor:
    return rows.masked_fill(~kept[:, None], 0)


def _may_look(offsets: Tensor) -> bool:
    """Whether the host can read the offsets now, on whichever device they are."""
    if internals.is_observed() or type(offsets) is not Tensor:
        return False
    return not (offsets.is_meta or _is_capturing(offsets))


def _by_spans(x: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """One split and one unbind, since the gradient of each slice would be as large as the whole."""
    sizes = [span.stop - span.start for span in spans(offsets)]
    *parts, rest = x.split([*sizes, len(x) - sum(sizes)])
    # The first expert's product keeps the result in the graph when no expert has a row.
    pairs = enumerate(zip(parts, matrices, strict=True))
    products = [part @ matrix for expert, (part, matrix) in pairs if sizes[expert] or expert == 0]
    return torch.cat([*products, products[0].new_zeros(len(rest), matrices.shape[2])])


def _by_tiles(x: Tensor, matrices: Tensor, experts: Tensor) -> Tensor:
    """One batched matmul, whose shapes do not depend on the routing.

    Each expert's rows are padded to whole tiles. A tile is a little more than an even share of the
    rows, so there are at most two for each expert. Tracers would specialise on a tile of one row.
    """
    count, total = x.shape[0], matrices.shape[0]
    size, tiles = count // total + 2, torch.sym_min(count, 2 * total)
    ends = running_counts(experts, total)
    starts = functional.pad(ends[:-1], (1, 0))
    own_tiles = (ends - starts + (size - 1)) // size
    tile_ends = own_tiles.cumsum(0)
    places = (
        torch.arange(count, device=x.device) + ((tile_ends - own_tiles) * size - starts)[experts]
    )
    tile, row = places // size, places % size
    padded = x.new_zeros(tiles, size, x.shape[1]).index_put((tile, row), x)
    return padded.bmm(of_experts(matrices, experts_of_rows(tile_ends, tiles)))[tile, row]


@fields
class AddBias(Call):
    """It runs in place, and only within `GroupedLinear`."""

    name = "moe_add_bias"
    outputs = writable = ("y",)

    rows: Tensor
    bias: Tensor | None
    offsets: Indices

    def results(self) -> dict[str, Result]:
        return {"y": Result(Role.WHOLE, self.rows.shape, self.rows.dtype, False)}


_add_bias = runner(AddBias)


@kernel
class GroupedLinear(Call):
    name = "moe_linear"
    outputs = ("y",)
    composed = True

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    offsets: Indices
    transposed: int  # whether the weight is `[experts, inputs, outputs]`
    # Whether the rows that no expert has become zeros, in y and in x's gradient. Else they may hold
    # anything, which is harmless where no row affects another or a parameter.
    clears: bool

    def _matrices(self) -> Tensor:
        return self.weight if self.transposed else self.weight.mT

    def results(self) -> dict[str, Result]:
        width = self.weight.shape[2 if self.transposed else 1]
        return {"y": Result(Role.WHOLE, (self.x.shape[0], width), self.x.dtype)}

    def formula(self) -> Named:
        x, matrices = self.x, self._matrices()
        experts, used = experts_of_rows(self.offsets, x.shape[0]), _used(self.offsets, x.shape[0])
        if _may_look(self.offsets) and not (x.is_cuda and len(x) <= _FEW_ROWS):
            y = _by_spans(x, matrices, self.offsets)
        elif internals.is_observed() or len(x) > max(len(matrices), _FREE_ROWS):
            y = _by_tiles(_only(x, used), matrices, experts)
        elif len(x) <= max(len(matrices), _FEW_ROWS):
            y = (_only(x, used)[:, None] @ matrices[experts])[:, 0]
        else:  # in a CUDA graph, where a copy of the weights would cost more
            y = x.new_zeros(x.shape[0], matrices.shape[2])
            for expert, matrix in enumerate(matrices.unbind()):
                owned = used & (experts == expert)
                y = y + _only(_only(x, owned) @ matrix, owned)
        return {"y": _only(y if self.bias is None else y + self.bias[experts], used)}

    def compute(self) -> Named:
        x, matrices = self.x.contiguous(), self._matrices()
        if _is_grouped(x, matrices, self.offsets):
            y = functional.grouped_mm(x, matrices, offs=self.offsets)
        elif x.is_cuda and (len(x) <= _FEW_ROWS or _is_capturing(x)):
            return self.formula()
        else:
            y = self.results()["y"].empty(x)
            for expert, span in enumerate(spans(self.offsets)):
                if span.start != span.stop:
                    torch.mm(x[span], matrices[expert], out=y[span])
        return {"y": self.finished(y)}

    def finished(self, y: Tensor) -> Tensor:
        if self.clears or self.bias is not None:
            _add_bias(y, self.bias, self.offsets, y)
        return y

    def kept(self) -> Sequence[str]:
        return "weight", "offsets", *["x"] * internals.needs_gradient([self.weight])

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        def outer(left: Tensor, right: Tensor) -> Tensor:
            call = GroupedOuter(left=left, right=right, offsets=self.offsets)
            return route.launch(call, {})["y"]

        dy, found = incoming["y"], {}
        if "x" in wanted:
            call = self.replaced(x=dy, bias=None, transposed=1 - self.transposed)
            found["x"] = route.launch(call, {})["y"]
        if "weight" in wanted:
            found["weight"] = outer(self.x, dy) if self.transposed else outer(dy, self.x)
        if "bias" in wanted:  # a product sums in a fixed order, and takes no fewer than 8 columns
            found["bias"] = outer(dy, dy.new_ones(dy.shape[0], 8))[..., 0]
        return found


@kernel
class GroupedOuter(Call):
    """For each expert, `left.T @ right` of its rows."""

    name = "moe_outer"
    outputs = ("y",)
    composed = True

    left: Tensor
    right: Tensor
    offsets: Indices

    def results(self) -> dict[str, Result]:
        shape = self.offsets.shape[0], self.left.shape[1], self.right.shape[1]
        return {"y": Result(Role.WHOLE, shape, self.left.dtype)}

    def formula(self) -> Named:
        count = self.left.shape[0]
        experts, used = experts_of_rows(self.offsets, count), _used(self.offsets, count)
        owned = [used & (experts == expert) for expert in range(self.offsets.shape[0])]
        return {"y": torch.stack([_only(self.left, o).t() @ _only(self.right, o) for o in owned])}

    def compute(self) -> Named:
        left, right = self.left.contiguous(), self.right.contiguous()
        if _is_grouped(left.t(), right, self.offsets):
            return {"y": functional.grouped_mm(left.t(), right, offs=self.offsets)}
        if _is_capturing(left):
            return self.formula()
        y = self.results()["y"].empty(left)
        for target, span in zip(y, spans(self.offsets), strict=True):
            torch.mm(left[span].t(), right[span], out=target)
        return {"y": y}

    def kept(self) -> Sequence[str]:
        return "left", "right", "offsets"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        left = GroupedLinear.like(
            self, x=self.right, weight=incoming["y"], bias=None, transposed=0, clears=True
        )
        calls = {"left": left, "right": left.replaced(x=self.left, transposed=1)}
        return {name: route.launch(calls[name], {})["y"] for name in wanted}
