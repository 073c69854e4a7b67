"""Each library's way to run a case.

A contender takes a case and returns None if it lacks the operation, or else a function of the
case's tensors. That function returns y (for FP8, the data and the scales), then any new residual.
"""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fusenorm
from fusenorm._bench.cases import Case

Function = Callable[..., Any]
EPS = 1e-6


def ours(case: Case) -> Function:
    function: Function = getattr(fusenorm, case.operation)
    if case.group:
        quant = fusenorm.Fp8(None if case.has("fp8/row") else case.group)
        return lambda *tensors: function(*tensors, quant=quant)
    if case.operation == "layer_norm":
        return lambda *tensors: function(*tensors, EPS)
    return function


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    v = x.float()
    return (v * torch.rsqrt(v.square().mean(-1, keepdim=True) + EPS) * weight).to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    v = x.float() - x.float().mean(-1, keepdim=True)
    return (v * torch.rsqrt(v.square().mean(-1, keepdim=True) + EPS) * weight + bias).to(x.dtype)


def _silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _with_add(norm: Function) -> Function:
    def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, weight), total

    return add_norm


def _with_cast(function: Function, group: int | None) -> Function:
    def cast(*tensors: Tensor) -> tuple[Tensor, ...]:
        result = function(*tensors)
        y, *rest = result if isinstance(result, tuple) else (result,)
        groups = y.float().unflatten(-1, (-1, group))
        amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4)
        data = (groups * (448 / amax)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return data.flatten(-2), amax.squeeze(-1) / 448, *rest

    return cast if group else function


def eager(case: Case) -> Function:
    """The formulas, as model code writes them."""
    functions: dict[str, Function] = {
        "rms_norm": _rms_norm,
        "layer_norm": _layer_norm,
        "add_rms_norm": _with_add(_rms_norm),
        "quantize": lambda x: x,
        "silu_and_mul": _silu_and_mul,
    }
    return _with_cast(functions[case.operation], case.group)


def _aten(case: Case) -> Function | None:
    shape = (case.width,)

    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, shape, weight, EPS)

    functions: dict[str, Function] = {
        "rms_norm": rms_norm,
        "layer_norm": lambda x, weight, bias: functional.layer_norm(x, shape, weight, bias, EPS),
        "add_rms_norm": _with_add(rms_norm),
        "silu_and_mul": _silu_and_mul,
    }
    return None if case.group else functions[case.operation]


def _compiled(case: Case) -> Function:
    torch.compiler.reset()  # or it would give up after a few shapes
    return torch.compile(eager(case), dynamic=False, fullgraph=True)


def _with_wide_parameters(layer_norm: Function) -> Function:
    """For a LayerNorm that takes float32 parameters only. They are converted once."""
    wide = functools.cache(Tensor.float)
    return lambda x, weight, bias: layer_norm(x, wide(weight), wide(bias), EPS)


def _liger(case: Case) -> Function | None:
    from liger_kernel import ops

    # Its backward passes may overwrite the incoming gradient, which the check would then misread.
    functions: dict[str, Function] = {
        "rms_norm": lambda x, w: ops.LigerRMSNormFunction.apply(x, w, EPS, 0.0, "llama", False),
        "layer_norm": lambda x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, EPS),
        "add_rms_norm": lambda x, residual, w: ops.LigerFusedAddRMSNormFunction.apply(
            x, residual, w, EPS, 0.0, "llama", False
        ),
    }
    functions["silu_and_mul"] = ops.LigerFusedGateUpSiLUMulFunction.apply
    return None if case.group else functions.get(case.operation)


def _flash_attn(case: Case) -> Function | None:
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    functions: dict[str, Function] = {
        "rms_norm": lambda x, w: layer_norm_fn(x, w, None, eps=EPS, is_rms_norm=True),
        "layer_norm": lambda x, w, b: layer_norm_fn(x, w, b, eps=EPS),
        "add_rms_norm": lambda x, residual, w: layer_norm_fn(
            x, w, None, residual, eps=EPS, prenorm=True, is_rms_norm=True
        ),
    }
    # For wider rows its autotuner compiles for minutes.
    return None if case.group or case.width > 8192 else functions.get(case.operation)


def _quack(case: Case) -> Function | None:
    from quack.rmsnorm import layernorm_fwd, rmsnorm

    functions: dict[str, Function] = {
        "rms_norm": lambda x, w: rmsnorm(x, w, eps=EPS),
        "add_rms_norm": lambda x, residual, w: rmsnorm(x, w, None, residual, eps=EPS, prenorm=True),
    }
    if not case.has("backward"):
        functions["layer_norm"] = _with_wide_parameters(layernorm_fwd)
    return None if case.group else functions.get(case.operation)


def _flashinfer(case: Case) -> Function | None:
    import flashinfer

    def add(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        flashinfer.fused_add_rmsnorm(x, residual, weight, EPS)
        return x, residual

    def add_and_cast(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        data = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty((case.width // 128, -(-case.rows // 4) * 4), dtype=torch.float32)
        flashinfer.norm.fused_add_rmsnorm_fp8_block_quant(
            data, scales, torch.empty_like(x), x, residual, weight, EPS
        )
        return data, scales.t()[: case.rows], residual

    functions: dict[tuple[str, int | None], Function] = {
        ("rms_norm", None): lambda x, w: flashinfer.rmsnorm(x, w, EPS),
        ("layer_norm", None): _with_wide_parameters(flashinfer.norm.layernorm),
        ("add_rms_norm", None): add,
        ("add_rms_norm", 128): add_and_cast,
        ("silu_and_mul", None): flashinfer.silu_and_mul,
    }
    return None if case.has("backward") else functions.get((case.operation, case.group))


PEERS: dict[str, Callable[[Case], Function | None]] = {
    "eager": eager,
    "aten": _aten,
    "compile": _compiled,
    "liger": _liger,
    "flash-attn": _flash_attn,
    "quack": _quack,
    "trl": lambda _: None,  # it has losses only
    "flashinfer": _flashinfer,  # last, since its adds overwrite the inputs
}
_GPU_PACKAGES = {
    "liger": "liger-kernel",
    "flash-attn": "flash-attn",
    "quack": "quack-kernels",
    "flashinfer": "flashinfer-python",
}


def installed_peers(device: torch.device) -> dict[str, str]:
    """The version of each peer that can run on this device."""
    versions = dict.fromkeys(["eager", "aten", "compile"], str(torch.__version__))
    for name, package in (
        {"trl": "trl"} | (_GPU_PACKAGES if device.type == "cuda" else {})
    ).items():
        for distribution in importlib.metadata.distributions(name=package):
            versions[name] = distribution.version
    return versions
