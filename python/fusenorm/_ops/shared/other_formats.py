"""The INT8 and FP4 casts in plain PyTorch."""

import math

import torch
from torch import Tensor

from fusenorm._base import formats
from fusenorm._base.formats import Int8, MxFp4, NvFp4, Quantized
from fusenorm._ops.shared.fp8_formulas import capped, largest, spread, swizzled, unswizzled
from fusenorm._ops.shared.rounding import widened

_CARRIES = {"ceil": 0x3FFFFF, "floor": 0, "even": 0x200000}  # into a float's exponent


def quantize(y: Tensor, spec: Int8 | NvFp4 | MxFp4) -> tuple[Tensor, Tensor]:
    values = widened(y)
    amax = largest(values, spec.group)
    finite = amax.isfinite()
    if isinstance(spec, Int8):
        tops = torch.full_like(amax, 127)  # PyTorch divides with a number by way of a reciprocal
        scale, multiplier = torch.where(finite, amax / tops, math.nan), tops / amax
    elif isinstance(spec, NvFp4):
        overall = capped(spec.global_scale.detach().reshape(()))
        narrow = (amax * (overall * (1 / 6))).clamp(-448, 448).to(torch.float8_e4m3fn)
        scale = torch.where(finite, narrow.view(torch.uint8), 0x7F)
        multiplier = (narrow.float() * overall.reciprocal()).reciprocal()
    else:
        exponent = ((amax.view(torch.int32) + _CARRIES[spec.rule]) >> 23).clamp(min=2) - 2
        scale = torch.where(finite, exponent, 255).to(torch.uint8)
        multiplier = ((254 - exponent) << 23).view(torch.float32)
    multiplier = torch.where(finite, capped(multiplier), math.nan)
    scaled = values * spread(multiplier, spec.group, y.shape[-1])
    scaled = torch.where(scaled.isnan(), 0, scaled)
    if isinstance(spec, Int8):
        return scaled.round().to(torch.int8).contiguous(), scale.contiguous()

    size = scaled.abs()
    codes = scaled.signbit().to(torch.uint8) * 8
    for code, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes = codes + (size >= tie if code % 2 else size > tie)
    data = (codes[..., ::2] + 16 * codes[..., 1::2]).contiguous().view(torch.float4_e2m1fn_x2)
    if spec.layout == "mx":
        scale = swizzled(scale.reshape(math.prod(y.shape[:-1]), scale.shape[-1]))
    dtype = torch.float8_e4m3fn if isinstance(spec, NvFp4) else torch.float8_e8m0fnu
    return data, scale.contiguous().view(dtype)


def dequantize(quantized: Quantized, dtype: torch.dtype) -> Tensor:
    data, scale, spec = quantized.data, quantized.scale, quantized.spec
    if isinstance(spec, Int8):
        return (data.float() * spread(scale, spec.group, data.shape[-1])).to(dtype)
    pairs = data.view(torch.uint8).int()
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    steps = codes & 7
    size = torch.where(steps < 4, steps / 2, torch.where(steps < 7, steps - 2.0, 6.0))
    groups = codes.shape[-1] // (spec.group or 1)
    if spec.layout == "mx":
        scale = unswizzled(scale, math.prod(data.shape[:-1]), groups)
    scales = spread(scale.float().reshape(*data.shape[:-1], groups), spec.group, codes.shape[-1])
    y = torch.where(codes < 8, size, -size) * scales
    overall = formats.global_scale_of(spec)
    return (y if overall is None else y * capped(overall).reshape(()).reciprocal()).to(dtype)
