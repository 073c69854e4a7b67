"""Strategies and comparisons that the tests share."""

import contextlib
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import contract
import fusenorm

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OPS = [name for name, op in vars(fusenorm.ops).items() if isinstance(op, fusenorm.ops.Op)]
LOSSES = ["cross_entropy", "log_probs", "linear_cross_entropy", "linear_log_probs"]
MOE = ["moe_route", "moe_permute", "moe_combine", "moe_experts"]
MIXERS = ["causal_conv1d", "gated_delta_rule", "gated_scan"]
# The others are loops around PyTorch's products.
ONE_KERNEL = [name for name in OPS if not name.startswith("linear_") and name != "moe_experts"]
INDICES = {"labels", "expert_ids", "num_experts", "routing"}
NORMS = ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm", "l2_norm"]

dtypes = st.sampled_from(DTYPES)
widths = st.one_of(
    st.integers(1, 70),
    st.integers(1, 160).map(lambda vectors: 8 * vectors),
    st.sampled_from([769, 3420, 4096, 7168, 8200, 20000]),
)


@st.composite
def shapes(draw):
    width = draw(widths)
    leading = draw(st.lists(st.integers(1, 5), max_size=4 if width < 500 else 1))
    return (*leading, width)


@st.composite
def tensors(draw, shape, dtype, device, writable=False):
    """Random values, laid out in one of the ways that views are."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    kinds = ["dense"] * 4 + ["gaps", "odd gaps", "offset", "transposed", "every other"]
    kind = draw(st.sampled_from(kinds + ([] if writable else ["expanded"])))

    def random(*sizes):
        return torch.randn(sizes, generator=generator).to(device, dtype)

    if kind in ("gaps", "odd gaps"):
        room = [size + 1 for size in shape[:-1]] + [shape[-1] + (8 if kind == "gaps" else 3)]
        return random(*room)[tuple(slice(size) for size in shape)]
    if kind == "offset":
        return random(1 + int(np.prod(shape)))[1:].view(shape)
    if kind == "transposed":
        return random(*shape[::-1]).permute(*reversed(range(len(shape))))
    if kind == "every other":
        return random(*shape, 2)[..., 0]
    return random(shape[-1]).expand(shape) if kind == "expanded" else random(*shape)


@st.composite
def norm_calls(draw, device, names=tuple(NORMS), writable=False):
    """A function's name and its keyword arguments."""
    name, shape, dtype = draw(st.sampled_from(names)), draw(shapes()), draw(dtypes)
    usually_dtype = st.sampled_from([dtype] * 4 + DTYPES)

    def rows(dtype):
        return tensors(shape, dtype, device, writable)

    call = {"x": draw(rows(dtype)), "eps": draw(st.sampled_from([1e-6, 1e-5, 0.1]))}
    if name == "l2_norm":
        return name, call
    column = usually_dtype.flatmap(lambda dtype: tensors(shape[-1:], dtype, device))
    optional = {
        "weight": column,
        "bias": column,
        "weight_offset": st.just(1.0),
        "round_before_weight": st.just(True),
        "out_scale": st.just(1.5),
        "out_dtype": usually_dtype,
    }
    if "add" in name:
        call["residual"] = draw(rows(draw(st.sampled_from([dtype, dtype, torch.float32]))))
        optional["round_sum"] = st.just(False)
    call |= draw(st.sampled_from([{}, {}, {"x_scale": -2.3333}, {"x2": None}]))
    if "x2" in call:
        call["x2"] = draw(rows(dtype))
    return name, call | draw(st.fixed_dictionaries({}, optional=optional))


@st.composite
def activation_calls(draw, device):
    name = draw(st.sampled_from(["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "bias_gelu"]))
    shape, dtype = draw(shapes()), draw(dtypes)
    call = {"x": draw(tensors(shape, dtype, device))}
    if name == "bias_gelu":
        extra = {"bias": dtypes.flatmap(lambda dtype: tensors(shape[-1:], dtype, device))}
    else:
        extra = {"limit": st.just(0.75), "up_offset": st.sampled_from([0.0, 1.0])}
        extra |= {"alpha": st.sampled_from([1.0, 1.702])} if name == "silu_and_mul" else {}
        if draw(st.booleans()):
            call["up"] = draw(tensors(shape, dtype, device))
        else:
            call["x"] = draw(tensors((*shape[:-1], 2 * shape[-1]), dtype, device))
            extra["interleaved"] = st.booleans()
    return name, call | draw(st.fixed_dictionaries({}, optional=extra))


@st.composite
def fp8_specs(draw, device):
    format = draw(st.sampled_from(["e4m3", "e5m2"]))
    layout = draw(st.sampled_from(["row", "column", "column_aligned", "packed_ue8m0", "mx", None]))
    options = {"format": format, "keep_unquantized": draw(st.booleans())}
    if layout is None:
        return fusenorm.Fp8(scale=torch.tensor([0.003], device=device), **options)
    return fusenorm.Fp8(
        32 if layout == "mx" else draw(st.sampled_from([32, 64, 128, None])),
        layout=layout,
        power_of_two=layout in ("packed_ue8m0", "mx") or draw(st.booleans()),
        min_amax=draw(st.sampled_from([1e-4, 1e-30, 2.0])),
        **options,
    )


def sample_call(name, device, dtype=torch.float32, rows=(6,), width=64, gradients=False):
    """Arguments for any operation, made from the names of its positional parameters."""

    def random(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    makers = {
        **dict.fromkeys(
            ["x", "logits", "residual", "up", "gate", "cos", "sin"], lambda: random(*rows, width)
        ),
        **dict.fromkeys(["weight", "bias", "q_weight", "k_weight"], lambda: random(width)),
        "k": lambda: random(*rows, 2, width),
        "q": lambda: (
            fusenorm.quantize(random(*rows, width), fusenorm.Fp8(32))
            if name == "dequantize"
            else random(*rows, 4, width)
        ),
    }
    if name in LOSSES:
        classes = 40 if "linear" in name else width
        makers |= {
            "weight": lambda: random(classes, width) / max(width, 1) ** 0.5,
            "bias": lambda: random(classes),
            "labels": lambda: torch.randint(max(classes, 1), rows, device=device),
        }
    if name in MOE:
        ids = torch.randint(3, (*rows, 2), device=device)
        makers |= {
            "expert_ids": lambda: ids,
            "num_experts": lambda: 3,
            "routing": lambda: fusenorm.moe_route(ids, 3),
            "y": lambda: random(ids.numel(), width),
            "weights": lambda: random(*ids.shape),
            "gate_up": lambda: random(3, 16, width) / max(width, 1) ** 0.5,
            "down": lambda: random(3, width, 8) / 3,
        }
    if name in MIXERS:  # the first of the rows are the batch, and any others the tokens
        tokens, head = (rows[0], int(np.prod(rows[1:])) if rows[1:] else 2), min(width, 64)
        makers |= {
            "x": lambda: random(*tokens, width),
            "weight": lambda: random(width, 3),
            **dict.fromkeys("qk", lambda: random(*tokens, 1, head) / 8),
            "v": lambda: random(*tokens, 2, head),
            "g": lambda: -random(*tokens, 2).abs(),
            "beta": lambda: random(*tokens, 2).sigmoid(),
        }
    parameters = inspect.signature(getattr(fusenorm, name)).parameters
    call = {
        p.name: makers[p.name]()
        for p in parameters.values()
        if p.kind != p.KEYWORD_ONLY and (p.name in makers or p.default is p.empty)
    }
    if gradients and is_differentiable(name):
        for tensor in trainable(call):
            tensor.requires_grad_()
    return call


def trainable(call):
    return [tensor for key, tensor in call.items() if key not in ("cos", "sin", *INDICES)]


def floats_of(result):
    """Its tensors, without an argmax."""
    return [tensor for tensor in pytree.tree_leaves(result) if tensor.is_floating_point()]


def has_rows(key, tensor):
    return key in INDICES or (tensor.dim() > 1 and key not in ("weight", "gate_up", "down"))


def is_differentiable(name):
    return name not in ("quantize", "dequantize", "moe_route")


DIFFERENTIABLE = list(filter(is_differentiable, OPS))


def takes(name, parameter):
    return parameter in inspect.signature(getattr(fusenorm, name)).parameters


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fusenorm":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def copies():
    """List PyTorch's copies, without a mode, which would change the route."""
    made = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield made
    made += [event.name for event in profile.events() if event.name == "aten::copy_"]


@contextlib.contextmanager
def python_run():
    """List the functions of the package that this thread enters."""
    entered, package = [], str(Path(fusenorm.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            entered.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield entered
    finally:
        sys.setprofile(None)


def outputs_and_gradients(function, call):
    """Every output, then the inputs' gradients for fixed random output gradients."""
    outputs = pytree.tree_leaves(function(**call))
    inputs = [t for t in call.values() if isinstance(t, torch.Tensor) and t.requires_grad]
    live = [output for output in outputs if output.requires_grad]
    if not inputs:
        return outputs
    return [*outputs, *torch.autograd.grad(live, inputs, seeds_for(live))]


def seeds_for(outputs):
    """Multiples of 1/16, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randint(-32, 33, output.shape, generator=generator, device="cpu") / 16).to(output)
        for output in outputs
    ]


@torch.no_grad()
def randomised(module):
    """Weights of a size that keeps activations near 1, and no parameter left at a neutral value."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def module_results(module, x, *arguments, parameters=None):
    """By name: the output, and the gradients of x and of every parameter."""
    inputs = {"x": x.detach().requires_grad_(), **(parameters or dict(module.named_parameters()))}
    y = module(inputs["x"], *arguments)
    gradients = torch.autograd.grad(y, list(inputs.values()), seeds_for([y]))
    return {"y": y.detach(), **dict(zip(inputs, gradients, strict=True))}


def exportable_operators():
    """All but those of a decoding step, of FP8 and of eager experts, which no tracer meets."""
    names = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("fusenorm::")}
    return {
        name
        for name in names
        if not re.search("decode_attention|_step|scale_heads|few_rows|fp8_|moe_routed_linear", name)
    }


def assert_near(got, expected, allowed):
    """Each tensor's error, as a share of its norm. One that is only noise counts by the others'."""
    assert got.keys() == expected.keys()
    floor = 0.1 * np.median(
        [tensor.detach().double().norm().item() for tensor in expected.values()]
    )
    for key, wanted in expected.items():
        assert got[key].shape == wanted.shape
        error = (got[key].detach().cpu().double() - wanted.detach().cpu().double()).norm()
        assert error <= allowed * max(wanted.detach().double().norm().item(), floor), key


def bits(tensor):
    tensor = tensor.detach()
    if tensor.dtype in DTYPES:
        tensor = torch.where(tensor.isnan(), torch.nan, tensor)  # a NaN's payload is free
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds[tensor.element_size()]).cpu()


def assert_same_bits(got, expected):
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        different = (bits(a) != bits(b)).nonzero()
        if len(different):
            first = tuple(different[0].tolist())
            raise AssertionError(f"{len(different)} differ; at {first}: {a[first]} != {b[first]}")


def assert_as_repeatable(name, got, expected):
    """PyTorch's products round by their shapes, and by whether a factor comes before or after."""
    (assert_same_bits if name in ONE_KERNEL else torch.testing.assert_close)(got, expected)


def assert_rounded(got, exact, slack):
    """`got` is `exact` rounded to its dtype, give or take `slack` for the float32 arithmetic."""
    info = torch.finfo(got.dtype)
    allowed = info.eps * exact.abs().clamp(min=info.tiny) + slack
    assert got.shape == exact.shape
    assert ((got.detach().cpu().double() - exact).abs() <= allowed).all()


def assert_quantized(got, y, spec):
    """`got` holds exactly the contract's bytes for the plain result y, padding included."""
    data, scales = contract.quantize(y, spec)
    assert got.data.dtype == {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[spec.format]
    np.testing.assert_array_equal(bits(got.data).numpy(), data)
    assert (got.unquantized is not None) == spec.keep_unquantized
    if spec.keep_unquantized:
        assert_same_bits(got.unquantized, y)
    if scales is None:
        assert got.scale is spec.scale
        return
    expected = contract.lay_out(scales, spec.layout)
    buffer = got.scale.as_strided((expected.nbytes // got.scale.element_size(),), (1,))
    np.testing.assert_array_equal(bits(buffer).numpy().view(expected.dtype), expected)
