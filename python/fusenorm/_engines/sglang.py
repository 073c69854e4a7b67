"""SGLang's norms and gated activations, through its `HookRegistry`."""

import functools
import pkgutil
from collections.abc import Callable

from torch import Tensor

from fusenorm._engines import layers
from fusenorm._engines.layers import Layer, Result


def register() -> None:
    if layers.is_wanted():
        _register_once()


def _rms_norm(layer: Layer, x: Tensor, residual: Tensor | None = None) -> Result:
    fused_with_a_cast = getattr(layer, "_quant_linear", None) is not None
    if layer.variance_size_override or layer.override_orig_dtype or layer.fp32_residual:
        return None
    early, weight = layer.cast_x_before_out_mul, layer.weight
    if fused_with_a_cast or weight.device != x.device or (early and weight.dtype != x.dtype):
        return None
    return layers.norm(x, residual, weight, layer.variance_epsilon, early)


_LAYERS: dict[str, layers.Replacement] = {
    "layernorm.RMSNorm": _rms_norm,
    "layernorm.GemmaRMSNorm": layers.gemma_rms_norm,
    "activation.SiluAndMul": layers.silu_and_mul,
    "activation.GeluAndMul": layers.gelu_and_mul,
}


@functools.cache
def _register_once() -> None:
    if sum([_wrap(f"sglang.srt.layers.{path}", ours) for path, ours in _LAYERS.items()]):
        layers.announce("SGLang")


def _wrap(path: str, ours: layers.Replacement) -> bool:
    name, most = f"{path.rpartition('.')[2]} in SGLang", ours.__code__.co_argcount - 1

    def probe(_: None, layer: Layer, *args: object, **kwargs: object) -> None:
        layer._fusenorm = layers.agrees(layer, kind, ours, name)

    def forward(
        original: Callable[..., object], layer: Layer, *args: object, **kwargs: object
    ) -> object:
        # Deterministic inference promises SGLang's own bits, and may begin after a layer is built.
        if is_batch_invariant_mode_enabled():
            return original(layer, *args, **kwargs)
        rest = [*args[most:], *[value for key, value in kwargs.items() if key != "residual"]]
        known = layer._fusenorm and args and all([value is None for value in rest])  # noqa: C419
        residual = {"residual": kwargs["residual"]} if "residual" in kwargs else {}
        result = ours(layer, *args[:most], **residual) if known else None
        return original(layer, *args, **kwargs) if result is None else result

    try:
        from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        kind = pkgutil.resolve_name(path)
        pkgutil.resolve_name(f"{path}.forward_cuda")
        HookRegistry.register(f"{path}.__init__", probe, HookType.AFTER)
        HookRegistry.register(f"{path}.forward_cuda", forward, HookType.AROUND)
    except (ImportError, AttributeError, TypeError):
        layers.warn(name)
        return False
    return True
