"""SGLang's norms and gated activations, through its `HookRegistry`."""

import functools
import pkgutil
from typing import Any

from torch import Tensor

from fusenorm._engines import layers


def register() -> None:
    if layers.is_wanted():
        _register_once()


def _rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    fused_with_a_cast = getattr(layer, "_quant_linear", None) is not None
    if layer.variance_size_override or layer.override_orig_dtype or layer.fp32_residual:
        return None
    early, weight = layer.cast_x_before_out_mul, layer.weight
    if fused_with_a_cast or weight.device != x.device or (early and weight.dtype != x.dtype):
        return None
    return layers.norm(
        x, residual, weight, layer.variance_epsilon, False, round_before_weight=early
    )


def _gemma_rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    return layers.norm(x, residual, layer.weight, layer.variance_epsilon, False, weight_offset=1.0)


_LAYERS: dict[str, layers.Replacement] = {
    "layernorm.RMSNorm": _rms_norm,
    "layernorm.GemmaRMSNorm": _gemma_rms_norm,
    "activation.SiluAndMul": layers.silu_and_mul,
    "activation.GeluAndMul": layers.gelu_and_mul,
}


@functools.cache
def _register_once() -> None:
    if sum([_wrap(f"sglang.srt.layers.{path}", ours) for path, ours in _LAYERS.items()]):
        layers.announce("SGLang")


def _wrap(path: str, ours: layers.Replacement) -> bool:
    name, most = f"{path.rpartition('.')[2]} in SGLang", ours.__code__.co_argcount - 1

    def probe(_: None, layer: Any, *args: Any, **kwargs: Any) -> None:
        # A subclass has not finished its own `__init__` yet, and may compute something else.
        layer._fusenorm = type(layer) is kind and layers.agrees(layer, ours, name)

    def forward(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        rest = [*args[most:], *[value for key, value in kwargs.items() if key != "residual"]]
        known = layer._fusenorm and args and all([value is None for value in rest])  # noqa: C419
        residual = {"residual": kwargs["residual"]} if "residual" in kwargs else {}
        result = ours(layer, *args[:most], **residual) if known else None
        return original(layer, *args, **kwargs) if result is None else result

    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        kind = pkgutil.resolve_name(path)
        pkgutil.resolve_name(f"{path}.forward_cuda")
        HookRegistry.register(f"{path}.__init__", probe, HookType.AFTER)
        HookRegistry.register(f"{path}.forward_cuda", forward, HookType.AROUND)
    except (ImportError, AttributeError, TypeError):
        layers.warn(name)
        return False
    return True
