"""A fusion that computes something early or late gives what the code gives in its own order."""

import contextlib

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import fusenorm
from comparing import WIDTH, assert_alike, loss_of, sample, step
from own_models import RMSNorm
from small_models import build, counts, tokens

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


# Linear layers that only seem to share an input.


class Linears(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))


class Shares(Linears):
    def forward(self, x):
        return self.a(x), self.b(x)


class Recurs(Linears):
    def forward(self, h):
        outputs = []
        for turn in range(4):
            new = self.a(h)
            if turn % 2 == 0:
                h = new
            outputs.append(self.b(h))
        return outputs


class RecursInAWhile(Linears):
    def forward(self, h):
        outputs = []
        while len(outputs) < 3:
            new = self.a(h)
            for _ in outputs:
                h = new.tanh()
            outputs.append(self.b(h))
        return outputs


class RebindsInAClosure(Linears):
    def forward(self, h):
        def advance():
            nonlocal h
            h = h.tanh()

        first = self.a(h)
        advance()
        return first, self.b(h)


class WritesThroughAnAlias(Linears):
    def forward(self, x):
        whole = x * 1
        h = whole[:, 1:]
        first = self.a(h).detach()
        whole.mul_(2)
        return first, self.b(h)


class WritesThroughAnAttribute(Linears):
    def forward(self, x):
        self.state = x * 1
        h = self.state
        first = self.a(h).detach()
        self.decay()
        return first, self.b(h)

    def decay(self):
        self.state.mul_(0.5)


class WritesAWeight(Linears):
    def forward(self, x):
        first = self.a(x)
        with torch.no_grad():
            self.b.weight.mul_(0.5)
        return first, self.b(x)


class WritesAWeightsData(Linears):
    def forward(self, x):
        first = self.a(x)
        self.b.weight.data.clamp_(-0.1, 0.1)
        return first, self.b(x)


class SwapsALayer(Linears):
    def forward(self, x):
        first = self.a(x)
        self.b, self.c = self.c, self.b
        return first, self.b(x)


class TurnsGradientsOff(Linears):
    def forward(self, x):
        first = self.a(x)
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        second = self.b(x)
        torch.set_grad_enabled(before)
        return first, second


class ReturnsEarly(Linears):
    def __init__(self):
        super().__init__()
        self.b = nn.Linear(WIDTH + 1, WIDTH)  # for the calls that go on

    def forward(self, x):
        q = self.a(x)
        if x.shape[-1] == WIDTH:
            return q
        kv = self.b(x)
        return q + kv


class Continues(ReturnsEarly):
    def forward(self, x):
        outputs = []
        for turn in range(2):
            outputs.append(self.a(x))
            if turn < 2:
                continue
            outputs.append(self.b(x))
        return outputs


class Raises(ReturnsEarly):
    def forward(self, x):
        try:
            q = self.a(x)
            self.check(q)
            kv = self.b(x)
        except LookupError:
            return q
        return q + kv

    def check(self, q):
        raise LookupError


class LeavesOneOut(Linears):
    def forward(self, x):
        q = self.a(x)
        if q.dim() == 3:
            return q
        return q + self.b(x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "kind",
    [
        Recurs,
        RecursInAWhile,
        RebindsInAClosure,
        WritesThroughAnAlias,
        WritesThroughAnAttribute,
        WritesAWeight,
        WritesAWeightsData,
        SwapsALayer,
        TurnsGradientsOff,
        ReturnsEarly,
        Continues,
        Raises,
        LeavesOneOut,
    ],
)
def test_each_linear_layer_reads_what_it_would_at_its_own_line(device, kind, mode):
    assert_alike(kind, mode()(lambda model: step(model, sample(device))), device)


def test_a_layer_that_is_not_reached_has_no_part_in_the_backward_pass(device):
    def use(model):
        fired = []
        model.b.weight.register_hook(lambda gradient: fired.append("hook"))
        model.b.weight.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))
        return step(model, sample(device)), fired

    assert_alike(LeavesOneOut, use, device)


def test_layers_that_do_share_an_input_are_fused(device):
    assert_alike(Shares, lambda model: step(model, sample(device)), device)
    assert "a and b" in fusenorm.patch(Shares()).patched[""]


# A norm that is computed ahead, with the add before it.


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(Layer() for _ in range(3)), nn.LayerNorm(WIDTH)
        self.kept = []

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class AddsToARow(Stack):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index == 1:
                x[1] += torch.arange(WIDTH, device=x.device)
        return self.norm(x)


class AddsToEachRow(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x[1] += 1
        return self.norm(x)


class AssignsAColumn(Stack):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            if index:
                x[..., 0] = 3
            x = layer(x)
        return self.norm(x)


class WritesTheData(Stack):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index < 3:
                x.data[..., 0] = 3
        return self.norm(x)


class WritesTheNextWeight(Stack):
    def forward(self, x):
        for layer in self.layers:
            with torch.no_grad():
                layer.norm.weight.mul_(0.5)
            x = layer(x)
        return self.norm(x)


class WritesTheNextWeightsData(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        self.norm.weight.data.mul_(0.5)
        return self.norm(x)


class SetsTheNextEps(Stack):
    def forward(self, x):
        for layer in self.layers:
            layer.norm.eps = 0.5
            x = layer(x)
            layer.norm.eps = 1e-5
        return self.norm(x)


class FreezesALayer(Stack):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            with torch.no_grad() if index == 1 else contextlib.nullcontext():
                x = layer(x)
        return self.norm(x)


class KeepsItsResult(Layer):
    def forward(self, x):
        self.last = x + self.linear(self.norm(x))
        return self.last


class WritesWhatALayerKept(Stack):
    def __init__(self):
        super().__init__()
        self.layers[0] = KeepsItsResult()

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index == 0:
                layer.last[..., 0] = 3
        return self.norm(x)


class WritesItsInput(Layer):
    def forward(self, x):
        x[..., 0] = 3
        return x + self.linear(self.norm(x))


class HasALayerThatWrites(Stack):
    def __init__(self):
        super().__init__()
        self.layers[1] = WritesItsInput()


class WritesAWeightAfterTheSum(Layer):
    def forward(self, x):
        total = x + self.linear(x)
        self.norm.weight.data.mul_(0.5)
        return self.norm(total)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "kind",
    [
        AddsToARow,
        AddsToEachRow,
        AssignsAColumn,
        WritesTheData,
        WritesTheNextWeight,
        WritesTheNextWeightsData,
        SetsTheNextEps,
        FreezesALayer,
        WritesWhatALayerKept,
        HasALayerThatWrites,
        WritesAWeightAfterTheSum,
    ],
)
def test_a_norm_reads_what_it_would_at_its_own_line(device, kind, mode):
    assert_alike(kind, mode()(lambda model: step(model, sample(device))), device)


@pytest.mark.parametrize("mode", MODES)
def test_a_loop_that_does_nothing_else_has_every_add_fused(device, mode):
    ran = assert_alike(Stack, mode()(lambda model: step(model, sample(device))), device)
    assert ran == {"layer_norm": 1, "add_layer_norm": 3}


class Sum(Layer):
    def __init__(self):
        super().__init__()
        self.kept = []

    def forward(self, x):
        total = x + self.linear(x)
        return total + self.norm(total).sin()


class KeptBefore(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        self.kept.append(total)
        return total + self.norm(total).sin()


class KeptAfter(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        y = self.norm(total)
        self.kept.append(total)
        return total + y.sin()


class KeptInAnAttribute(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        y = self.norm(total)
        self.kept = [total]
        return total + y.sin()


class KeptBetweenLayers(Stack):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index < 2:
                self.kept += [x]
        return self.norm(x)


class KeptAfterTheLastNorm(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        y = self.norm(x)
        self.kept.append(x)
        return y


class KeepsItsInput(Layer):
    def forward(self, x):
        y = self.linear(self.norm(x))
        self.kept.append(x)
        return x + y


class KeptByTheNextLayer(Stack):
    def __init__(self):
        super().__init__()
        self.layers[1] = KeepsItsInput()
        self.layers[1].kept = self.kept


def retain(loss, kept):
    for tensor in kept:
        tensor.retain_grad()
    loss.backward()


def negate(loss, kept):
    seen = []
    for tensor in kept:
        tensor.register_hook(lambda gradient: seen.append(gradient) or -gradient)
    loss.backward()
    return seen


@pytest.mark.parametrize("ask", [retain, negate, torch.autograd.grad])
@pytest.mark.parametrize(
    "kind",
    [
        KeptBefore,
        KeptAfter,
        KeptInAnAttribute,
        KeptBetweenLayers,
        KeptAfterTheLastNorm,
        KeptByTheNextLayer,
    ],
)
def test_a_residual_sum_that_is_kept_has_its_whole_gradient(device, kind, ask):
    assert_alike(kind, lambda model: ask(loss_of(model(sample(device))), model.kept), device)


class Returned(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        return self.norm(total), total


@pytest.mark.parametrize("ask", [retain, negate, torch.autograd.grad])
def test_a_residual_sum_that_is_returned_has_its_whole_gradient(device, ask):
    def use(model):
        y, total = model(sample(device))
        return ask(loss_of(y, total), [total]), total

    assert_alike(Returned, use, device)


class RetainsBefore(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        total.retain_grad()
        return total + self.norm(total).sin(), total


class RetainsAfter(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        y = self.norm(total)
        total.retain_grad()
        return total + y.sin(), total


class HooksAfter(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        y = self.norm(total)
        total.register_hook(torch.neg)
        return total + y.sin()


class Differentiates(Sum):
    def forward(self, x):
        total = x + self.linear(x)
        y = self.norm(total)
        return y + torch.autograd.grad(y.sin().sum(), total, create_graph=True)[0]


@pytest.mark.parametrize("kind", [RetainsBefore, RetainsAfter, HooksAfter, Differentiates])
def test_the_model_s_own_code_may_ask_for_a_sum_s_gradient(device, kind):
    assert_alike(kind, lambda model: step(model, sample(device)), device)


def test_a_sum_that_nobody_keeps_is_fused(device):
    ran = assert_alike(Sum, lambda model: step(model, sample(device)), device)
    assert ran == {"add_layer_norm": 1}


# An input that is changed in place afterwards.


class GatedNorm(RMSNorm):
    def forward(self, x, gate):
        wide = x.float() * functional.silu(gate.float())
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Gates(Linears):
    def __init__(self):
        super().__init__()
        self.gated, self.norm = GatedNorm(WIDTH), RMSNorm(WIDTH)

    def forward(self, x):
        return x + self.gated(self.a(x), self.b(x))


class AddsToTheInput(Gates):
    def forward(self, x):
        gate, x = self.a(x), self.b(x)
        x += self.gated(x, gate)
        return x


class AddsToTheGate(Gates):
    def forward(self, x):
        gate, x = self.a(x), self.b(x)
        gate += self.gated(x, gate)
        return gate


class AddsToANormsInput(Gates):
    def forward(self, x):
        x = self.a(x)
        x += self.b(self.norm(x))
        return x


class AddsToTheSum(Gates):
    def forward(self, x):
        total = x + self.a(x)
        total += self.b(self.norm(total))
        return total


class ReusesTheGate(Gates):
    def forward(self, x):
        gate, up = self.a(x), self.b(x)
        y = self.c((functional.silu(gate.float()) * up.float()).to(x.dtype))
        return clear(gate).add_(y)


def clear(x):
    return x.zero_()


@pytest.mark.parametrize(
    "kind", [AddsToTheInput, AddsToTheGate, AddsToANormsInput, AddsToTheSum, ReusesTheGate]
)
def test_an_input_of_which_the_code_keeps_a_float32_copy_may_change(device, kind):
    x = sample(device, torch.bfloat16)
    assert_alike(kind, lambda model: step(model, x), device, torch.bfloat16)


class Normalises(Gates):
    def forward(self, x, gate):
        return self.c(self.norm(x)) + self.gated(x, gate)


@pytest.mark.parametrize("name", ["", "gated"])
def test_the_caller_may_change_such_an_input_too(device, name):
    def use(model):
        leaf = sample(device, torch.bfloat16).requires_grad_()
        x, gate = leaf * 1, leaf.flip(0)
        y = model.get_submodule(name)(x, gate)
        x.zero_(), gate.zero_()
        loss_of(y).backward()
        return y, leaf

    assert assert_alike(Normalises, use, device, torch.bfloat16)["gated_rms_norm"] == 1


# Autocast that changes inside `forward`.


class Routes(Linears):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        h = self.norm(x)
        return self.a(h), self.b(h)


class InFloat32(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 4)

    def forward(self, h):
        with torch.autocast(h.device.type, enabled=False):
            return self.linear(h)


class RoutesInline(Routes):
    def forward(self, x):
        h = self.norm(x)
        with torch.autocast(x.device.type, enabled=False):
            scores = self.a(h)
        return scores, self.b(h)


class RoutesInAChild(Routes):
    def __init__(self):
        super().__init__()
        self.router = InFloat32()

    def forward(self, x):
        return self.router(self.norm(x))


class RoutesAfterASum(RoutesInAChild):
    def forward(self, x):
        return self.router(self.norm(x + self.a(x)))


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 4)

    @torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False)
    def forward(self, h):
        return self.linear(h)


class RoutesInADecoratedChild(RoutesInAChild):
    def __init__(self):
        super().__init__()
        self.router = Decorated()


class RoutesInFloat16(Routes):
    def forward(self, x):
        h = self.norm(x)
        with torch.autocast(x.device.type, torch.float16):
            return self.a(h), self.b(h)


class SwitchesBetweenTwo(Routes):
    def forward(self, x):
        first, before = self.a(x), torch.is_autocast_enabled(x.device.type)
        torch.set_autocast_enabled(x.device.type, False)
        second = self.b(x)
        torch.set_autocast_enabled(x.device.type, before)
        return first, second


class HasALayerInFloat32(Stack):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=index != 1):
                x = layer(x)
        return self.norm(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    "kind",
    [
        Routes,
        RoutesInline,
        RoutesInAChild,
        RoutesAfterASum,
        RoutesInADecoratedChild,
        RoutesInFloat16,
        SwitchesBetweenTwo,
        HasALayerInFloat32,
    ],
)
def test_each_layer_runs_under_the_autocast_of_its_own_line(device, kind, mode):
    def use(model):
        with mode():
            return step(torch.autocast(device, torch.bfloat16)(model), sample(device))

    ran = assert_alike(kind, use, device, rounding=torch.bfloat16)
    assert kind is SwitchesBetweenTwo or ran["layer_norm"] + ran["add_layer_norm"]


@pytest.mark.parametrize("kind", [RoutesInline, RoutesInAChild, RoutesInADecoratedChild])
def test_a_float32_router_loses_no_bits_to_autocast(device, kind):
    def use(model):
        with torch.autocast(device, torch.bfloat16):
            scores = model(sample(device))
        return scores[0]

    assert assert_alike(kind, use, device)["layer_norm"] == 1


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize("modes", [(True, False), (False, True)], ids=["train first", "eval first"])
def test_one_cache_serves_both_modes_under_autocast(device, architecture, kind, modes):
    if kind == "static" and transformers.__version__.startswith("5.17."):
        pytest.skip("this release's static cache refuses the stock model's keys under autocast")

    def use(model):
        cache = transformers.DynamicCache(config=model.config)
        if kind == "static":
            cache = transformers.StaticCache(config=model.config, max_cache_len=18)
        found = []
        for training in modes:
            with torch.no_grad(), torch.autocast(device, torch.bfloat16):
                output = model.train(training)(tokens(device), past_key_values=cache)
            layer = cache.layers[0]
            found.append((output.logits, layer.keys.dtype, layer.values.dtype))
        return found

    ran = assert_alike(lambda: build(architecture, "cpu"), use, device, rounding=torch.bfloat16)
    assert ran["rope"] + ran["qk_norm_rope"] == 4


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_t5_s_norms_are_fused_with_float32_inputs_and_float16_weights(device, mode):
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4, "num_layers": 2}
    config = transformers.T5Config(vocab_size=97, feed_forward_proj="gated-gelu", **sizes)
    model = transformers.T5EncoderModel(config).to(device, torch.float16).eval()
    for block in model.encoder.block:  # as `from_pretrained` leaves them
        block.layer[1].DenseReluDense.wo.float()
    expected = model(tokens(device)).last_hidden_state
    fusenorm.patch(model)
    with mode():
        ran = counts(model, tokens(device))
        got = model(tokens(device)).last_hidden_state
    assert ran["rms_norm"] == 5
    torch.testing.assert_close(got, expected, rtol=5e-3, atol=5e-3)
