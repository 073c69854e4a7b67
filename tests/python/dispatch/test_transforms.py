"""Forward mode, `torch.func`, ONNX, and what changes between a compiled function's calls."""

import functools

import onnxruntime
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import fusenorm
import small_models
from fusenorm import nn
from fusenorm._torch import dynamo
from support import (
    DIFFERENTIABLE,
    INDICES,
    assert_same_bits,
    floats_of,
    outputs_and_gradients,
    randomised,
    sample_call,
    seeds_for,
    takes,
)

LAYERS = {
    "RMSNorm": lambda: nn.RMSNorm(16),
    "LayerNorm": lambda: nn.LayerNorm(16),
    "Linear": lambda: nn.Linear(16, 8),
    "LayerNormLinear": lambda: nn.LayerNormLinear(16, 8, parameters_split=["a", "b"]),
    "LayerNormMLP": lambda: nn.LayerNormMLP(16, 8, activation="swiglu"),
    "TransformerLayer": lambda: nn.TransformerLayer(
        16, 8, 2, hidden_dropout=0, attention_dropout=0
    ),
}


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def of_tensors(name, device, **options):
    call = sample_call(name, device)
    options |= {key: call.pop(key) for key in {*call} & INDICES}

    def function(*tensors):
        return floats_of(
            getattr(fusenorm, name)(**dict(zip(call, tensors, strict=True)), **options)
        )

    return function, tuple(call.values())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_jvp_through_an_exported_program(device, name):
    function, tensors = of_tensors(name, device)
    exported = torch.export.export(Wrapped(function), tensors).module()
    assert "fusenorm" in exported.code
    tangents = tuple(seeds_for(tensors))
    expected = torch.func.jvp(function, tensors, tangents)
    assert all(tangent.any() for tangent in pytree.tree_leaves(expected[1]))
    torch.testing.assert_close(torch.func.jvp(exported, tensors, tangents), expected)


def test_jvp_through_an_exported_write_is_an_error(device):
    x = torch.randn(3, 64, device=device)
    function = Wrapped(lambda x: fusenorm.rms_norm(x, out=torch.empty_like(x)))
    exported = torch.export.export(function, (x,)).module()
    with pytest.raises(NotImplementedError, match="norm_into has no forward-mode derivative"):
        torch.func.jvp(exported, (x,), (x,))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_dual_cotangent_carries_its_tangent(device, name):
    function, tensors = of_tensors(name, device)
    x = tensors[0].requires_grad_()
    y = pytree.tree_leaves(function(*tensors))[0]
    dy, tangent = seeds_for([y, y])
    (expected,) = torch.autograd.grad(y, x, tangent, retain_graph=True)
    with forward_ad.dual_level():
        (dx,) = torch.autograd.grad(y, x, forward_ad.make_dual(dy, tangent))
        torch.testing.assert_close(
            forward_ad.unpack_dual(dx).tangent, expected, rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize("name", LAYERS)
def test_layers_under_torch_func(device, name):
    layer, xs = randomised(LAYERS[name]()).to(device), torch.randn(3, 4, 2, 16, device=device)
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
    parameters = dict(layer.named_parameters())

    def loss(parameters, x):
        return torch.func.functional_call(layer, parameters, (x,)).square().sum()

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        close(torch.vmap(layer)(xs), torch.stack([layer(x) for x in xs]))
        each = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, xs)
        for index, x in enumerate(xs):
            expected = torch.autograd.grad(loss(parameters, x), list(parameters.values()))
            close(tuple(gradient[index] for gradient in each.values()), expected)
        close(
            torch.func.jvp(layer, (xs[0],), (xs[1],)),
            torch.autograd.functional.jvp(layer, xs[0], xs[1]),
        )
        close(torch.func.functionalize(layer)(xs[0]), layer(xs[0]))


@pytest.mark.filterwarnings("ignore:fp8_autocast")
def test_fp8_layers_refuse_forward_mode(device):
    layer, x = nn.Linear(128, 128, device=device), torch.randn(16, 128, device=device)
    with (
        fusenorm.fp8_autocast(),
        pytest.raises(RuntimeError, match="no derivatives in forward mode"),
    ):
        torch.func.jvp(layer, (x,), (x,))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_vmap_over_an_empty_batch(device, name):
    function, tensors = of_tensors(name, device)
    batches = [tensor.new_empty((0, *tensor.shape)).requires_grad_() for tensor in tensors]
    outputs = pytree.tree_leaves(torch.vmap(function)(*batches))
    assert [y.shape for y in outputs] == [
        (0, *y.shape) for y in pytree.tree_leaves(function(*tensors))
    ]
    assert torch.autograd.grad(outputs[0].sum(), batches[0])[0].shape == batches[0].shape


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_functionalize(device, name):
    function, tensors = of_tensors(name, device)
    assert_same_bits(torch.func.functionalize(function)(*tensors), function(*tensors))


def test_functionalize_with_out(device):
    x = torch.randn(3, 64, device=device)
    expected = fusenorm.rms_norm(x)
    torch.func.functionalize(lambda x: fusenorm.rms_norm(x, out=x))(x)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_enable_grad_inside_inference_mode(device, name):
    layer = randomised(LAYERS[name]()).to(device)
    with torch.inference_mode():
        x = torch.randn(4, 2, 16, device=device)
        expected = layer(x)
        with torch.enable_grad():
            y = layer(x)
    assert y.grad_fn is None
    torch.testing.assert_close(y, expected)


CHANGING = [
    (name, option)
    for name in DIFFERENTIABLE
    for option in ("eps", "x_scale", "limit", "temperature")
    if takes(name, option)
]


@pytest.mark.parametrize(("name", "option"), CHANGING)
@pytest.mark.parametrize("dynamic", [None, True])
@torch._dynamo.config.patch(recompile_limit=2)  # a third would raise
def test_a_changing_float_compiles_twice_in_all(device, name, option, dynamic, monkeypatch):
    monkeypatch.setattr(dynamo, "_first_seen", {})
    torch.compiler.reset()
    function, call = getattr(fusenorm, name), sample_call(name, device, gradients=True)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for value in (0.5, 0.25, 0.75, 1.5, 1.0):
        arguments = call | {option: value}
        assert_same_bits(
            outputs_and_gradients(compiled, arguments), outputs_and_gradients(function, arguments)
        )


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_changing_floats_under_inductor(device, mode):
    def function(x, residual, scale, eps):
        total = fusenorm.add_rms_norm(x, residual, eps=eps, x_scale=scale)[1]
        return fusenorm.rms_norm(total, out_scale=scale)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, mode=mode)
    x, residual = torch.randn(2, 3, 64, device=device)
    with torch._dynamo.config.patch(recompile_limit=8 if mode else 2):
        for value in (0.5, 0.25, 0.75, 1.5, 1.5, 1.5, 2.5):
            call = {"x": x.requires_grad_(), "residual": residual, "scale": value, "eps": value / 8}
            torch.testing.assert_close(
                outputs_and_gradients(compiled, call), outputs_and_gradients(function, call)
            )


def test_an_eps_that_never_changes_stays_a_constant(device, monkeypatch):
    monkeypatch.setattr(dynamo, "_first_seen", {})
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    layer = torch.compile(nn.RMSNorm(64, device=device), backend=counter, dynamic=True)
    layer(torch.randn(3, 64, device=device))
    assert "stack" not in counter.graphs[0].code


def test_rope_on_a_number_of_tokens_that_depends_on_data(device):
    def function(keep, q, k, q_weight, k_weight, cos, sin):
        rows = keep.nonzero()[:, 0]
        return fusenorm.qk_norm_rope(q[rows], k[rows], q_weight, k_weight, cos[rows], sin[rows])

    torch.compiler.reset()
    call, counter = (
        sample_call("qk_norm_rope", device, gradients=True),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for count in (4, 1, 0, 6):
        arguments = call | {"keep": torch.arange(6, device=device) < count}
        assert_same_bits(
            outputs_and_gradients(compiled, arguments), outputs_and_gradients(function, arguments)
        )
    assert counter.frame_count == 1


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def through_onnx(module, x, **nodes):
    model = torch.onnx.export(module.eval(), (x,), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    kinds = [node.op_type for node in model.graph.node]
    assert {kind: kinds.count(kind) for kind in nodes} == nodes
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return torch.from_numpy(session.run(None, {model.graph.input[0].name: x.numpy()})[0])


@pytest.mark.parametrize("name", LAYERS)
def test_onnx_gets_a_layer_s_formula(name):
    layer, x = randomised(LAYERS[name]()), torch.randn(4, 2, 16)
    torch.testing.assert_close(through_onnx(layer, x), layer(x), rtol=1e-4, atol=1e-4)


def test_onnx_gets_the_roundings_of_float16():
    layer = randomised(nn.RMSNorm(16, round_before_weight=True)).half()
    x = torch.randn(4, 16).half()
    torch.testing.assert_close(through_onnx(layer, x), layer(x))


def test_onnx_keeps_a_patched_encoder_s_layer_norms():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=97, num_hidden_layers=1, **sizes)
    model = Logits(randomised(transformers.BertForMaskedLM(config)))
    ids = small_models.tokens("cpu")
    expected = model.eval()(ids)
    assert "residual add in LayerNorm" in str(fusenorm.patch(model).patched)
    got = through_onnx(model, ids, LayerNormalization=4, ReduceMean=0)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_onnx_gets_a_patched_model_s_formulas():
    model, ids = Logits(small_models.build("qwen3", "cpu")), small_models.tokens("cpu")
    fusenorm.patch(model)
    torch.testing.assert_close(through_onnx(model, ids), model(ids), rtol=1e-4, atol=1e-4)
    with fusenorm.trace() as calls:
        model(ids)
    assert {call.backend for call in calls} == {"cpu"}
