"""PEFT's plain LoRA layer, as a product with adapters. Anything else runs PEFT's own code."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, ModuleDict

from fusenorm._base import internals
from fusenorm._base.checkpoints import as_in_forward
from fusenorm._patch import forward, probe, products
from fusenorm._patch.products import Adapter, Product
from fusenorm._patch.report import Finding, Mismatch

_HOME = "peft.tuners.lora.layer"
_verdicts: dict[Any, bool] = {}  # by the class's `forward`
_patches: dict[Any, "LoraPatch"] = {}


class LoraPatch(forward.Leaf):
    def fused(self, module: Any, /, *inputs: Any) -> Any:
        (x,) = inputs
        if not isinstance(x, Tensor) or x.is_nested or internals.is_dynamo_compiling():
            return None
        product = None if as_in_forward(internals.needs_modules()) else _product(module)
        results = [] if product is None else products.multiply(x, [product])
        return results[0] if results else None


def is_candidate(module: Any) -> bool:
    return type(module).__module__.startswith("peft.tuners.") and hasattr(module, "base_layer")


def examine(module: Any) -> Finding:
    if not _is_plain_kind(module):
        raise Mismatch("only plain LoRA over torch.nn.Linear is fused: this runs PEFT's own code")
    kind = type(module)
    patch = _patches.setdefault(kind.forward, LoraPatch(kind, 1))
    if _product(module) is None:
        cause = (
            "merged or disabled, a variant such as DoRA, or has a bias, hooks or a quantised base"
        )
        return Finding(patch, left=f"it runs PEFT's own code while it is {cause}")
    return Finding(patch, "LoRA in the base layer's product")


def product_of(layer: Any) -> Product | None:
    """For a caller that would skip the layer's call."""
    if not _is_plain_kind(layer):
        return None
    if "forward" in layer.__dict__:
        return None if forward.bypassable(layer) is None else _product(layer)
    return None if forward.has_hooks(layer) else _product(layer)


def _product(layer: Any) -> Product | None:
    base = layer.base_layer
    if layer.disable_adapters or layer.merged or not _verdicts.get(type(layer).forward, False):
        return None
    if not products.is_linear(base) or not products.is_ordinary(base.weight):
        return None
    adapters = []
    for name in layer.active_adapters:
        if name not in layer.lora_A:
            continue
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        if name in layer.lora_variant or not (products.is_linear(down) and products.is_linear(up)):
            return None
        scale = layer.scaling[name]
        if down.bias is not None or up.bias is not None or type(scale) not in (int, float):
            return None
        if type(dropout) not in (Dropout, Identity) or forward.has_hooks(dropout):
            return None
        drops = type(dropout) is Dropout and dropout.training and dropout.p > 0
        adapters.append(Adapter(down.weight, up.weight, scale, dropout if drops else None))
    return Product(base.weight, base.bias, tuple(adapters))


def _is_plain_kind(layer: Any) -> bool:
    function = getattr(type(layer), "forward", None)
    if function not in _verdicts:
        if getattr(function, "__module__", None) != _HOME or internals.is_dynamo_compiling():
            return False
        # A wrapper takes on the name of what it wraps, but not its globals.
        own = getattr(function, "__globals__", {}).get("__name__") == _HOME
        _verdicts[function] = own and function.__qualname__ == "Linear.forward" and _probed(layer)  # type: ignore[index, union-attr]
    return _verdicts[function]


def _probed(layer: Any) -> bool:
    """Whether this release of PEFT computes `base(x) + up(down(dropout(x))) * scale`."""
    with probe.isolated(), contextlib.suppress(Mismatch):
        absent = {name: torch.nn.Module() for name, _ in layer.named_children()}
        twin = probe.twin(layer, torch.float32, True, absent)
        base, down, up, x = (
            Linear(8, 6),
            Linear(8, 2, False),
            Linear(2, 6, False),
            probe.random("x", (3, 8)),
        )
        parts = {"lora_A": down, "lora_B": up, "lora_dropout": torch.nn.Tanh()}
        twin._modules.update({name: ModuleDict({"a": part}) for name, part in parts.items()})
        twin._modules["base_layer"] = base
        vars(twin).update(scaling={"a": 1.5}, lora_variant={}, merged_adapters=[])
        vars(twin).update(_active_adapter=["a"], _disable_adapters=False)
        return probe.agree(probe.run_original(twin, x), base(x) + up(down(x.tanh())) * 1.5)
    return False
