"""PEFT's plain LoRA layer, as a product with adapters. Anything else runs PEFT's own code."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, ModuleDict

from fusenorm._linear import products
from fusenorm._linear.products import Adapter, Product
from fusenorm._patch import forward, probe, wrappers
from fusenorm._patch.calling import has_hooks, parameter
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._torch import internals
from fusenorm._torch.checkpoints import as_in_forward

_HOME = "peft.tuners.lora.layer"
_patches: dict[Any, Any] = {}  # by the class's `forward`; None if that is not plain LoRA


class LoraPatch(forward.Leaf):
    def fused(self, module: Any, /, *inputs: Any) -> Any:
        (x,) = inputs
        if not isinstance(x, Tensor) or x.is_nested or internals.is_dynamo_compiling():
            return None
        product = None if as_in_forward(internals.needs_modules()) else _own_product(module)
        results = [] if product is None else products.multiply(x, [product])
        return results[0] if results else None


def is_candidate(module: Any) -> bool:
    return type(module).__module__.startswith("peft.tuners.") and hasattr(module, "base_layer")


def examine(module: Any) -> Finding:
    if not _is_plain_kind(module):
        raise Mismatch("only plain LoRA over torch.nn.Linear is fused: this runs PEFT's own code")
    patch = _patches[type(module).forward]
    if _own_product(module) is None:
        cause = (
            "merged or disabled, a variant such as DoRA, or has a bias, hooks or a quantised base"
        )
        return Finding(patch, left=f"it runs PEFT's own code while it is {cause}")
    return Finding(patch, "LoRA in the base layer's product")


def product_of(layer: Any, skipped: list[Any]) -> Product | None:
    """For a caller that would not call the layer. Adds the children that it would then skip."""
    if not _is_plain_kind(layer):
        return None
    method = layer.__dict__.get("forward")
    if (
        method is not None
        and wrappers.function_of(method) is not _patches[type(layer).forward].forward
    ):
        return None
    return _product(layer, skipped)


def _product(layer: Any, skipped: list[Any]) -> Product | None:
    parts = layer._modules
    base = parts["base_layer"]
    if layer.disable_adapters or layer.merged or not products.is_linear(base):
        return None
    skipped.append(base)
    adapters = []
    for name in layer.active_adapters:
        down = parts["lora_A"]._modules.get(name)
        if down is None:
            continue
        up, dropout = parts["lora_B"]._modules[name], parts["lora_dropout"]._modules[name]
        if name in layer.lora_variant or not (products.is_linear(down) and products.is_linear(up)):
            return None
        if parameter(down, "bias") is not None or parameter(up, "bias") is not None:
            return None
        scale, kind = layer.scaling[name], type(dropout)
        if type(scale) not in (int, float) or kind not in (Dropout, Identity):
            return None
        skipped += down, up, dropout
        drops = kind is Dropout and dropout.training and dropout.p > 0
        weights = parameter(down, "weight"), parameter(up, "weight")
        adapters.append(Adapter(*weights, scale, dropout if drops else None))
    return Product(parameter(base, "weight"), parameter(base, "bias"), tuple(adapters))


def _own_product(layer: Any) -> Product | None:
    """For the layer's own `forward`, around which its hooks run."""
    skipped: list[Any] = []
    product = _product(layer, skipped) if _is_plain_kind(layer) else None
    if product is None or type(product.weight) not in products.ORDINARY:
        return None
    return None if has_hooks(*skipped) else product


def _is_plain_kind(layer: Any) -> bool:
    function: Any = getattr(type(layer), "forward", None)
    if function not in _patches:
        if getattr(function, "__module__", None) != _HOME or internals.is_dynamo_compiling():
            return False
        # A wrapper takes on the name of what it wraps, but not its globals.
        own = getattr(function, "__globals__", {}).get("__name__") == _HOME
        plain = own and function.__qualname__ == "Linear.forward" and _probed(layer)
        _patches[function] = LoraPatch(type(layer), 1) if plain else None
    return _patches[function] is not None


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
