"""`fusenorm bench --experts`: a block of experts, and each kernel in it, beside their peers."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench.functions import Function, Kernel, compare, compare_kernels
from fusenorm._bench.steps import Results

# tokens, choices, experts, width, an expert's inner width
_SIZES = {"cuda": (8192, 8, 128, 2048, 768), "cpu": (1024, 4, 16, 1024, 384)}
_DECODING = (1, 4, 16, 64)
_GPT_OSS: dict[str, Any] = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}


def stock_experts(sizes: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Any:
    """transformers' Qwen3 experts, on grouped products."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    _, _, experts, width, inner = sizes
    given = {"num_experts": experts, "hidden_size": width, "moe_intermediate_size": inner}
    config = Qwen3MoeConfig.from_dict(given, experts_implementation="grouped_mm")
    with device:
        module = Qwen3MoeExperts(config).to(dtype)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return module


def _liger(module: Any, *inputs: Tensor) -> Any:
    from liger_kernel.transformers import swiglu

    return swiglu.LigerExperts.forward(module, *inputs)


def _choices(x: Tensor) -> tuple[Tensor, Tensor]:
    _, choices, experts, *_ = _SIZES[x.device.type]
    weights, ids = torch.randn(len(x), experts, device=x.device).softmax(-1).topk(choices)
    return ids, weights.to(x.dtype).requires_grad_()


def _products(module: Any, x: Tensor, ids: Tensor) -> Callable[[], Any]:
    routing = fusenorm.moe_route(ids, len(module.down_proj))
    rows = fusenorm.moe_permute(x.detach(), routing)
    inner = rows.new_zeros(len(rows), module.down_proj.shape[2]).normal_()
    product = functools.partial(torch.nn.functional.grouped_mm, offs=routing.offsets)

    def products() -> None:
        for left, weight in (
            (rows, module.gate_up_proj.detach()),
            (inner, module.down_proj.detach()),
        ):
            y = product(left, weight.mT)
            product(y, weight)
            product(y.t(), left)

    return products


def _block(module: Any, x: Tensor, peers: list[str], trains: bool) -> Results:
    ids, weights = _choices(x)
    matrices = {"gate_up": module.gate_up_proj, "down": module.down_proj}
    ways: dict[str, Function] = {"stock": module}
    if "compile" in peers:
        torch.compiler.reset()
        ways["compile"] = torch.compile(module, dynamic=False)
    if "liger" in peers:
        ways["liger"] = functools.partial(_liger, module)
    ways["fusenorm"] = functools.partial(fusenorm.moe_experts, **matrices)
    functions: dict[str, Function] = {
        n: functools.partial(f, x, ids, weights) for n, f in ways.items()
    }
    if not trains:
        return compare(f"decoding {len(x)}", functions, None, [x], None)
    floor = _products(module, x, ids)
    return compare(
        "moe_experts+backward",
        functions,
        floor,
        [x, weights, *matrices.values()],
        torch.randn_like(x),
    )


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _kernels(x: Tensor, peers: list[str]) -> Results:
    ids, weights = _choices(x)
    _, choices, experts, *_ = _SIZES[x.device.type]
    routing = fusenorm.moe_route(ids, experts)
    places, owners = routing.rows.long(), routing.rows.flatten().argsort() // choices
    y = fusenorm.moe_permute(x.detach(), routing).normal_().requires_grad_()
    cases = {
        "moe_permute": Kernel(
            lambda x: fusenorm.moe_permute(x, routing),
            lambda x: x[owners],
            [x],
            x.nbytes + y.nbytes,
            x.nbytes + y.nbytes,
        ),
        "moe_combine": Kernel(
            lambda y, weights: fusenorm.moe_combine(y, routing, weights),
            lambda y, weights: (y[places] * weights[..., None]).sum(1),
            [y, weights],
            x.nbytes + y.nbytes,
            x.nbytes + 2 * y.nbytes,
        ),
        "gpt-oss's activation": Kernel(
            functools.partial(fusenorm.silu_and_mul, **_GPT_OSS),
            _gpt_oss,
            [y],
            3 * y.nbytes // 2,
            5 * y.nbytes // 2,
        ),
    }
    return compare_kernels(cases, peers)


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    if not importlib.util.find_spec("transformers"):
        raise ValueError("--experts needs transformers: pip install transformers")
    tokens, choices, experts, width, inner = _SIZES[device.type]
    module = stock_experts(_SIZES[device.type], device, dtype)
    x = torch.randn(tokens, width, device=device, dtype=dtype).requires_grad_()
    results = _block(module, x, peers, trains=True)
    for count in _DECODING:
        results |= _block(module, x.detach()[:count], peers, trains=False)
    return (
        f"{tokens} tokens {width} wide choose {choices} of {experts} experts {inner} wide. The "
        "peak is beyond the inputs. The floor is the products alone, or a copy of the bytes"
    ), results | _kernels(x, peers)
