"""docs/numerics.md and docs/fp8.md in NumPy, bit for bit. It shares no code with fusenorm."""

import math

import numpy as np
import torch

F32 = np.float32
FORMATS = {"e4m3": (4, 3, 0x7E), "e5m2": (5, 2, 0x7B)}  # exponent, mantissa, largest code


def array(tensor):
    return tensor.detach().cpu().float().numpy()


def as_tensor(values, dtype):
    return torch.from_numpy(np.array(values)).to(dtype)


def rounded(values, dtype):
    return array(as_tensor(values, dtype))


def tree_sum(terms):
    missing = 2 ** math.ceil(math.log2(terms.shape[-1])) - terms.shape[-1]
    terms = np.concatenate([terms, np.full((*terms.shape[:-1], missing), -0.0, F32)], -1)
    while terms.shape[-1] > 1:
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms


@np.errstate(all="ignore")
def norm(name, x, eps, residual=None, weight=None, bias=None, x2=None, x_scale=None, **options):
    """y, and the new residual or None."""
    v, width, new_residual = array(x), F32(x.shape[-1]), None
    if x2 is not None:
        v = rounded(v + array(x2), x.dtype)
    if x_scale is not None:
        v = rounded(v * F32(x_scale), x.dtype)
    if residual is not None:
        v = (v * array(options["gate"]) if "gate" in options else v) + array(residual)
        new_residual = as_tensor(v, residual.dtype)
        if options.get("round_sum", True):
            v = array(new_residual)
    if "layer" in name:
        v = v - tree_sum(v) / width
    total = tree_sum(v * v)
    y = v * (F32(1) / np.sqrt((total if name == "l2_norm" else total / width) + F32(eps)))
    if options.get("round_before_weight"):
        y = rounded(y, x.dtype)
    if weight is not None:
        offset = options.get("weight_offset")
        y = y * (array(weight) + F32(offset) if offset else array(weight))
    if bias is not None:
        y = y + array(bias)
    if "scale" in options:
        y = y * (F32(1) + array(options["scale"]))
    if "shift" in options:
        y = y + array(options["shift"])
    y = y * F32(options.get("out_scale", 1))
    return as_tensor(y, options.get("out_dtype") or x.dtype), new_residual


def qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps, interleaved=False, **options):
    cos, sin = array(cos)[..., None, :], array(sin)[..., None, :]
    columns = np.arange(cos.shape[-1])
    partners = columns ^ 1 if interleaved else np.roll(columns, len(columns) // 2)
    signs = np.where(columns < partners, F32(-1), F32(1))
    results = []
    for x, weight in ((q, q_weight), (k, k_weight)):
        n = array(norm("rms_norm", x, eps, weight=weight, **options)[0])
        n[..., columns] = n[..., columns] * cos + signs * n[..., partners] * sin
        results.append(as_tensor(n, x.dtype))
    return results


def fp8_values(format):
    """The value of every finite code without a sign, in order."""
    exponent_bits, mantissa_bits, largest = FORMATS[format]
    exponent, mantissa = np.divmod(np.arange(largest + 1), 2**mantissa_bits)
    significand = mantissa / 2**mantissa_bits + (exponent > 0)
    return significand * 2.0 ** (np.maximum(exponent, 1) + 1 - 2 ** (exponent_bits - 1))


def fp8_codes(values, format):
    return nearest_codes(values, fp8_values(format), 128)


@np.errstate(all="ignore")
def quantize(y, spec):
    """The data's bytes, and the scales as a float32 [rows, groups] or None for a fixed scale."""
    values = array(y).reshape(-1, y.shape[-1])
    if spec.scale is not None:
        codes = fp8_codes(values * (F32(1) / F32(spec.scale.item())), spec.format)
        return np.where(np.isfinite(values), codes, 0x7F).reshape(y.shape), None
    top, size = F32(fp8_values(spec.format)[-1]), spec.group or y.shape[-1]
    data, scales = [], []
    for start in range(0, y.shape[-1], size):
        group = values[:, start : start + size]
        finite = np.isfinite(group).all(1, keepdims=True)
        amax = np.maximum(np.abs(group).max(1, keepdims=True), F32(spec.min_amax))
        scale, scaled = amax / top, group * (top / amax)
        if spec.power_of_two:
            fraction, exponent = np.frexp(scale)
            scale = np.where(fraction == 0.5, scale, np.ldexp(F32(1), exponent))
            scaled = group / scale
        data.append(np.where(finite, fp8_codes(scaled, spec.format), 0x7F))
        scales.append(np.where(finite, scale, F32("nan")))
    return np.concatenate(data, 1).reshape(y.shape), np.concatenate(scales, 1)


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nearest_codes(values, table, sign):
    ties = (table[:-1] + table[1:]) / 2
    size = np.abs(values).astype(np.float64)
    below, above = np.searchsorted(ties, size, "left"), np.searchsorted(ties, size, "right")
    return (np.where(below % 2 == 0, below, above) + sign * np.signbit(values)).astype(np.uint8)


@np.errstate(all="ignore")
def quantize_int8(y, group):
    """The data, and the scales as `[..., groups]`."""
    data, scales, size = [], [], group or y.shape[-1]
    for start in range(0, y.shape[-1], size):
        values = array(y)[..., start : start + size]
        amax = np.abs(values).max(-1, keepdims=True)
        scaled = np.rint(values * np.minimum(F32(127) / amax, np.finfo(F32).max))
        data.append(np.where(np.isfinite(amax), scaled, 0).astype(np.int8))
        scales.append(np.where(np.isfinite(amax), amax / F32(127), F32("nan")))
    return np.concatenate(data, -1), np.concatenate(scales, -1)


@np.errstate(all="ignore")
def quantize_fp4(y, rule, global_scale=None):
    """The data's bytes, and the scales' as `[rows, blocks]`. Without a rule it is NVFP4."""
    blocks = array(y).reshape(-1, y.shape[-1] // (32 if rule else 16), 32 if rule else 16)
    amax = np.abs(blocks).max(-1, keepdims=True)
    finite = np.isfinite(amax)
    amax = np.where(finite, amax, F32(0))
    if rule is None:
        g = F32(global_scale)
        scales = fp8_codes(amax * (g * F32(1 / 6)), "e4m3")
        step = fp8_values("e4m3")[scales].astype(F32) * (F32(1) / g)
        scaled = blocks * np.minimum(F32(1) / step, np.finfo(F32).max)
    else:
        fraction, exponent = np.frexp(amax.astype(np.float64))  # the fraction is from 0.5 up to 1
        rises = {"ceil": fraction > 0.75, "floor": False, "even": fraction >= 0.875}[rule]
        exponent = np.where(amax == 0, -127, np.clip(exponent - 3 + rises, -127, 127))
        scales, scaled = exponent + 127, blocks / 2.0**exponent
    codes = np.where(finite, nearest_codes(scaled, E2M1, 8), 0).reshape(*y.shape[:-1], -1)
    scales = np.where(finite, scales, 255 if rule else 0x7F)[..., 0].astype(np.uint8)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8), scales


def lay_out(scales, layout):
    """The whole buffer, padding included: float32 values, or bytes for the exponent layouts."""
    rows, groups = scales.shape
    rows4, words = -(-rows // 4) * 4, -(-groups // 4)
    m, g = np.indices(scales.shape)
    size, place = {
        "row": (rows * groups, m * groups + g),
        "column": (rows * groups, g * rows + m),
        "column_aligned": (rows4 * groups, g * rows4 + m),
        "packed_ue8m0": (4 * rows4 * words, 4 * ((g // 4) * rows4 + m) + g % 4),
        "mx": (
            512 * -(-rows // 128) * words,
            512 * ((m // 128) * words + g // 4) + 16 * (m % 32) + 4 * ((m % 128) // 32) + g % 4,
        ),
    }[layout]
    if layout in ("packed_ue8m0", "mx"):
        buffer = np.zeros(size, np.uint8)
        buffer[place] = np.where(np.isnan(scales), 255, np.frexp(scales)[1] + 126)
    else:
        buffer = np.ones(size, F32)
        buffer[place] = scales
    return buffer
