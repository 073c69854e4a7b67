"""vLLM's norms and gated activations, through `CustomOp.register_oot`."""

import importlib
from typing import Any

from torch import Tensor

import fusenorm
from fusenorm._engines import layers, vllm_provider


def register() -> None:
    """vLLM may call this more than once in a process."""
    vllm_provider.register()
    if layers.is_wanted() and sum([_replace(*place, ours) for place, ours in _LAYERS.items()]):
        layers.announce("vLLM")


def _rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight = layer.weight if layer.has_weight else None
    if not vllm_provider.supports_rms_norm(x, weight, 0, layer.variance_size_override):
        return None
    early = weight is not None and weight.dtype == x.dtype
    return layers.norm(
        x, residual, weight, layer.variance_epsilon, False, round_before_weight=early
    )


def _gemma_rms_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    return layers.norm(x, residual, layer.weight, layer.variance_epsilon, False, weight_offset=1.0)


def _clamped(layer: Any, x: Tensor) -> Any:
    options = {"limit": layer.swiglu_limit, "alpha": layer.alpha, "up_offset": layer.beta}
    return fusenorm.silu_and_mul(x, **options) if layers.takes(x) else None


def _gpt_oss(layer: Any, x: Tensor) -> Any:
    options = {"limit": layer.limit, "alpha": layer.alpha, "up_offset": 1.0, "interleaved": True}
    return fusenorm.silu_and_mul(x, **options) if layers.takes(x) else None


_LAYERS: dict[tuple[str, str], layers.Replacement] = {
    ("layernorm", "RMSNorm"): _rms_norm,
    ("layernorm", "GemmaRMSNorm"): _gemma_rms_norm,
    ("activation", "SiluAndMul"): layers.silu_and_mul,
    ("activation", "GeluAndMul"): layers.gelu_and_mul,
    ("activation", "SiluAndMulWithClamp"): _clamped,
    ("activation", "SwigluOAIAndMul"): _gpt_oss,
}


def _replace(module: str, name: str, ours: layers.Replacement) -> bool:
    try:
        from vllm.model_executor import custom_op

        base = getattr(importlib.import_module(f"vllm.model_executor.layers.{module}"), name)
        if name not in custom_op.op_registry_oot:  # or it is ours already, or a platform's
            kind = custom_op.CustomOp.register_oot(_subclass(base, ours), name=name)
            kind.name = base.name  # by which users switch it, and vLLM logs it
        return bool(custom_op.op_registry_oot[name].__module__ == __name__)
    except (ImportError, AttributeError, TypeError):
        layers.warn(f"{name} in vLLM")
        return False


def _subclass(base: Any, ours: layers.Replacement) -> type:
    most = ours.__code__.co_argcount - 1

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        self._fusenorm = layers.agrees(self, ours, f"{base.__name__} in vLLM")

    # Not `forward_cuda`, which vLLM passes over when it compiles a model.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        known = self._fusenorm and 0 < len(args) <= most and not kwargs.keys() - {"residual"}
        result = ours(self, *args, **kwargs) if known else None
        return base.forward(self, *args, **kwargs) if result is None else result

    members = {"__init__": initialise, "forward": forward, "__module__": __name__}
    return type(base.__name__, (base,), members)
