"""The options `quant` and `out`, which every family handles alike."""

import torch
from torch import Tensor

from fusenorm import _checks, _torch
from fusenorm._fp8 import DATA_DTYPES, Fp8, Quantized, check_fixed_scale, settings
from fusenorm._kernels.results import Tensors
from fusenorm._native import fp8 as native
from fusenorm._scales import scale_layout

Out = Tensor | Quantized | None
Named = dict[str, Tensor | None]


def check_quantized(name: str, quantized: Quantized, like: Tensor | None = None) -> None:
    """That its parts fit its spec and each other, and lie on the device of `like`."""
    data, spec = quantized.data, quantized.spec
    if not isinstance(spec, Fp8):
        raise _checks.wrong_type(f"{name}.spec", "an Fp8", spec)
    device = None if like is None else like.device
    _checks.tensor(f"{name}.data", data, dtypes=(DATA_DTYPES[spec.format],), device=device)
    if spec.scale is not None:
        check_fixed_scale(f"{name}.scale", quantized.scale, data.device)
        return
    shape, dtype, _ = scale_layout(data.shape, spec.group, spec.layout)
    _checks.tensor(
        f"{name}.scale", quantized.scale, dtypes=(dtype,), shape=shape, device=data.device
    )


def check(
    quant: Fp8 | None,
    out: Out,
    x: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    inputs: Named,
) -> Named:
    """For a result of this shape and dtype. Returns the caller's tensors that will be written."""
    if quant is None:
        if out is not None:
            _checks.tensor("out", out, dtypes=(dtype,), shape=shape, device=x.device)
        return {"out": out}  # type: ignore[dict-item]
    if not isinstance(quant, Fp8):
        raise _checks.wrong_type("quant", "an Fp8", quant)
    if quant.scale is not None:
        check_fixed_scale("quant.scale", quant.scale, x.device)
        _checks.no_gradient("quant", {"quant.scale": quant.scale}, "detach it")
    if not quant.keep_unquantized:
        _checks.no_gradient("quant", inputs, "detach it, or set keep_unquantized=True")
    if out is None:
        return {}

    if not isinstance(out, Quantized):
        raise _checks.wrong_type("out", "a Quantized, since quant is given", out)
    check_quantized("out", out, x)
    if settings(out.spec) != settings(quant):
        raise _checks.wrong_value("out.spec", quant, out.spec)
    if out.data.shape != shape:
        raise _checks.wrong_value("out.data", f"shape {list(shape)}", list(out.data.shape))
    written: Named = {"out.data": out.data}
    if quant.scale is None:
        _check_scale_memory(out)
        written["out.scale"] = out.scale
    if quant.keep_unquantized:
        plain = written["out.unquantized"] = out.unquantized
        _checks.tensor("out.unquantized", plain, dtypes=(dtype,), shape=shape, device=x.device)
    return written


def _check_scale_memory(out: Quantized) -> None:
    layout = scale_layout(out.data.shape, out.spec.group, out.spec.layout)
    if _torch.is_dynamo_compiling() or not _torch.is_plain(out.scale) or layout.holds(out.scale):
        return
    strides = "dense strides" if layout.pitch is None else f"strides (1, {layout.pitch})"
    expected = f"{strides} and room for the padding of layout {out.spec.layout!r}"
    raise _checks.wrong_value("out.scale", expected, f"strides {out.scale.stride()}")


def given(out: Out) -> Tensors:
    """The caller's tensors for the plain result, the FP8 data and the scales."""
    if not isinstance(out, Quantized):
        return out, None, None
    plain = out.unquantized if out.spec.keep_unquantized else None
    return plain, out.data, out.scale if out.spec.scale is None else None


def assemble(quant: Fp8 | None, out: Out, outputs: Tensors) -> Out:
    """The result, from the plain result, the FP8 data and the scales."""
    plain, data, scale = outputs
    if quant is None:
        return plain
    if not isinstance(out, Quantized):
        return Quantized(data, scale if quant.scale is None else quant.scale, quant, plain)  # type: ignore[arg-type]
    if quant.scale is not None and out.scale is not quant.scale:
        out.scale.copy_(quant.scale.reshape(out.scale.shape))
    return out


def native_outputs(y: Tensor, quant: Fp8 | None) -> Tensors:
    if quant is None:
        return y, None, None
    return y if quant.keep_unquantized else None, *native.quantize(y, quant)


def deliver(quant: Fp8 | None, out: Out, computed: Tensors) -> Out:
    """As `assemble`, for outputs that have yet to be copied to `out`."""
    if out is None:
        return assemble(quant, None, computed)
    targets, sources = list(given(out)), list(computed)
    if isinstance(out, Quantized) and targets[2] is not None and sources[2] is not None:
        layout = scale_layout(out.data.shape, out.spec.group, out.spec.layout)
        targets[2], sources[2] = layout.buffer_of(targets[2]), layout.buffer_of(sources[2])
    for target, source in zip(targets, sources, strict=True):
        if target is not None and source is not None:
            target.copy_(source)
    return assemble(quant, out, given(out))
