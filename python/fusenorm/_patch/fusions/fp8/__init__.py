"""A linear layer that `fp8=True` has chosen. Whoever calls it, its products run in FP8."""

from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.steering import note, thread
from fusenorm._linear import few, products
from fusenorm._linear.products import Product
from fusenorm._ops.products.fp8 import MULTIPLE
from fusenorm._ops.products.grouped_fp8 import fits
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import is_dense, own_tensors, shape_of
from fusenorm._patch.runtime import state
from fusenorm._patch.runtime.guards import parameter
from fusenorm._patch.runtime.state import IN_FP8, MARK, Finding, Leaf, Settings
from fusenorm._torch import internals
from fusenorm._torch.checkpoints import as_in_forward

FUSED = "fp8_linear, but in 16 bits if it is compiled or exported"
_LEFT = "it does not run in FP8, since"
_TRACED = f"{_LEFT} it is compiled, exported or under a transform"
_UNCOVERED = f"{_LEFT} its input or its weight is no plain tensor of a dtype that we take"


class Grouped:
    """The offer of a patch for experts, which asks `takes_experts` on each call."""


class Fp8Patch(Leaf):
    def fused(self, module: Module, /, *inputs: object) -> Tensor | None:
        (x,) = inputs
        if _is_traced(module):
            return None
        product = _product(module) if type(module).forward is self.original else None
        if product and isinstance(x, Tensor) and not x.is_nested:
            for y in products.multiply(x, [product]):
                state.ran_fused(module)
                return y
        state.ran_unfused(module, _UNCOVERED, warns=True)
        return None


def _is_traced(module: Module) -> bool:
    if internals.is_dynamo_compiling():
        state.warn_of_fallback(type(module).__name__, _TRACED)
        return True
    if traced := as_in_forward(internals.needs_modules()):
        state.ran_unfused(module, _TRACED, warns=True)
    return traced


def takes_experts(module: Module, x: Tensor, matrices: list[Tensor]) -> bool:
    """Whether this call of experts that share those tensors is to run in FP8."""
    if IN_FP8 not in module.__dict__ or not all(fits(weight.shape) for weight in matrices):
        return False
    if _is_traced(module) or few.thread.is_on or not x.numel():
        return False
    if thread.priorities or x.device.type not in ("cpu", "cuda"):
        state.ran_unfused(module, f"{_LEFT} another back end was chosen for it", warns=True)
        return False
    for weight in matrices:
        note("fp8_linear", x.device.type, x, weight)
    return True


def product_of(layer: Module, x: object) -> Product | None:
    """For a caller that would not call the layer. x is its input, if that is known."""
    fields = layer.__dict__
    record = fields.get(MARK)
    if record is None or type(record.patch) is not Fp8Patch:
        return None
    if internals.is_dynamo_compiling() or type(layer).forward is not products.LINEAR:
        return None
    product = _product(layer) if state.bound_to(fields.get("forward")) is record else None
    if product and x is not None:
        state.ran_fused(layer)
    return product


def _product(layer: Module) -> Product | None:
    weight = parameter(layer, "weight")
    if type(weight) not in products.ORDINARY or weight.dtype not in FLOAT_DTYPES:
        return None
    taken = weight.dim() == 2 and fits(weight.shape)
    return Product(weight, parameter(layer, "bias"), (), None, True) if taken else None


def _odd_sizes(shape: tuple[int, ...]) -> str:
    return f"{_LEFT} its sizes {list(shape[-2:])} are not multiples of {MULTIPLE}"


def claims(module: Module) -> bool:
    return IN_FP8 in module.__dict__ and is_dense(module) and not module._modules


def replace(module: Module) -> Finding:
    if type(module).forward is not products.LINEAR:
        raise Mismatch(f"{_LEFT} its forward is not that of torch.nn.Linear")
    if not fits(shape := shape_of(parameter(module, "weight"))):
        raise Mismatch(_odd_sizes(shape))
    return Finding(Fp8Patch(type(module), 1), FUSED)


def describe(module: Module, finding: Finding, _: Settings) -> Finding:
    if IN_FP8 not in module.__dict__ or _LEFT in finding.left:
        return finding
    if state.offer(finding.patch, Grouped) is not None:
        shapes = [shape for shape in map(shape_of, own_tensors(module).values()) if shape[2:]]
        odd = [shape for shape in shapes if not fits(shape)]
        return finding.adding(left=_odd_sizes(odd[0])) if odd else finding.adding(FUSED)
    if not isinstance(finding.patch, Fp8Patch):
        return finding.adding(left=f"{_LEFT} it does not run as a plain torch.nn.Linear")
    weight = parameter(module, "weight")
    # FSDP2 gathers its shards for each call.
    if _product(module) is None and not internals.is_dtensor(weight):
        return Finding(finding.patch, left=_UNCOVERED)
    return finding
