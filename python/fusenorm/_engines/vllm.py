"""vLLM's norms and gated activations, by wrapping those classes' `forward`."""

import functools
import importlib
from typing import Any

from torch import Tensor

import fusenorm
from fusenorm._engines import layers, vllm_provider
from fusenorm._engines.layers import Layer, Result


def register() -> None:
    """vLLM may call this more than once in a process."""
    vllm_provider.register()
    _enter_cache_key()
    if layers.is_wanted() and sum([_wrap(*place, ours) for place, ours in _LAYERS.items()]):
        layers.announce("vLLM")


def _rms_norm(layer: Layer, x: Tensor, residual: Tensor | None = None) -> Result:
    weight = layer.weight if layer.has_weight else None
    if not vllm_provider.supports_rms_norm(x, weight, 0, layer.variance_size_override):
        return None
    early = weight is not None and weight.dtype == x.dtype
    return layers.norm(x, residual, weight, layer.variance_epsilon, early)


def _clamped(layer: Layer, x: Tensor) -> Result:
    options = {"limit": layer.swiglu_limit, "alpha": layer.alpha, "up_offset": layer.beta}
    return fusenorm.silu_and_mul(x, **options) if layers.takes(x) else None


def _gpt_oss(layer: Layer, x: Tensor) -> Result:
    options = {"limit": layer.limit, "alpha": layer.alpha, "up_offset": 1.0, "interleaved": True}
    return fusenorm.silu_and_mul(x, **options) if layers.takes(x) else None


_LAYERS: dict[tuple[str, str], layers.Replacement] = {
    ("layernorm", "RMSNorm"): _rms_norm,
    ("layernorm", "GemmaRMSNorm"): layers.gemma_rms_norm,
    ("activation", "SiluAndMul"): layers.silu_and_mul,
    ("activation", "GeluAndMul"): layers.gelu_and_mul,
    ("activation", "SiluAndMulWithClamp"): _clamped,
    ("activation", "SwigluOAIAndMul"): _gpt_oss,
}


def _enter_cache_key() -> None:
    """vLLM hashes its table of environment variables into the key of its compile cache."""
    try:
        from vllm import envs

        envs.environment_variables["FUSENORM_LAYERS"] = lambda: (
            f"{layers.is_wanted()}, with fusenorm {fusenorm.__version__}"
        )
    except (ImportError, AttributeError, TypeError):
        layers.warn("compile cache in vLLM")


def _wrap(module: str, name: str, ours: layers.Replacement) -> bool:
    try:
        from vllm.model_executor import custom_op

        kind = getattr(importlib.import_module(f"vllm.model_executor.layers.{module}"), name)
        if name in custom_op.op_registry_oot:  # a platform has replaced it
            return False
        if "_fusenorm" not in vars(kind):
            _install(kind, ours)
    except (ImportError, AttributeError, TypeError):
        layers.warn(f"{name} in vLLM")
        return False
    return True


def _install(kind: Any, ours: layers.Replacement) -> None:
    """The class itself changes, since vLLM tests `type(norm) is RMSNorm` before some fusions."""
    most, own_init, own_forward = ours.__code__.co_argcount - 1, kind.__init__, kind.forward

    @functools.wraps(own_init)
    def initialise(self: Layer, *args: object, **kwargs: object) -> None:
        own_init(self, *args, **kwargs)
        self._fusenorm = layers.agrees(self, kind, ours, f"{kind.__name__} in vLLM")

    # Not `forward_cuda`, which vLLM passes over when it compiles a model.
    def forward(self: Layer, *args: object, **kwargs: object) -> object:
        known = self._fusenorm and 0 < len(args) <= most and not kwargs.keys() - {"residual"}
        result = ours(self, *args, **kwargs) if known else None
        return own_forward(self, *args, **kwargs) if result is None else result

    kind.__init__, kind.forward, kind._fusenorm = initialise, forward, False
