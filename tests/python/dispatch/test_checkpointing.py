"""A checkpoint's recomputation follows its forward pass, whatever has changed in between."""

import contextlib
import threading

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusenorm
import small_models
from fusenorm import fp8_autocast, nn
from support import DIFFERENTIABLE, Recorder, assert_same_bits, randomised, sample_call, trainable

pytestmark = pytest.mark.filterwarnings("ignore:fp8_autocast")
each_kind = pytest.mark.parametrize("reentrant", [False, True])


def gradients(function, module, x, forward, backward):
    module.zero_grad()
    x = x.detach().requires_grad_()
    with forward:
        y = function(x)
    with backward:
        y.square().sum().backward()
    return [x.grad, *[p.grad for p in module.parameters()]]


@pytest.fixture
def layers(device):
    both = [nn.LayerNormMLP(128, 128, device=device, dtype=torch.bfloat16) for _ in range(2)]
    return randomised(torch.nn.Sequential(*both)), torch.randn(16, 128, device=device).bfloat16()


@each_kind
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", ["plain", "nested", "block inside", "compiled"])
def test_fp8_recomputation_follows_its_forward_pass(layers, reentrant, fp8, shape):
    module, x = layers
    torch.compiler.reset()
    last = (
        torch.compile(module[1], fullgraph=True, backend="aot_eager")
        if shape == "compiled"
        else module[1]
    )

    def region(x, wrapped):
        x = (
            checkpoint(module[0], x, use_reentrant=reentrant)
            if wrapped and shape == "nested"
            else module[0](x)
        )
        with fp8_autocast(not fp8) if shape == "block inside" else contextlib.nullcontext():
            return last(x)

    def checkpointed(x):
        return checkpoint(region, x, True, use_reentrant=reentrant)

    expected = gradients(
        lambda x: region(x, False), module, x, fp8_autocast(fp8), fp8_autocast(fp8)
    )
    outside = contextlib.nullcontext() if fp8 else fp8_autocast()
    assert_same_bits(gradients(checkpointed, module, x, fp8_autocast(fp8), outside), expected)


def uses_fp8(module, x):
    with fusenorm.trace() as calls:
        module(x)
    return "quantize_tiles" in [call.op for call in calls]


def test_blocks_that_overlap_on_two_threads_leave_fp8_off(layers):
    opened, closed, seen = threading.Event(), threading.Event(), []

    def other():
        with fp8_autocast():
            opened.set()
            closed.wait()
            seen.append(uses_fp8(*layers))

    thread = threading.Thread(target=other)
    with fp8_autocast():
        thread.start()
        opened.wait()
    with fp8_autocast(False):
        seen.append(uses_fp8(*layers))
        closed.set()
        thread.join()
    assert seen == [False, True]
    assert not uses_fp8(*layers)


def test_a_block_can_be_inside_a_compiled_function(layers):
    module, x = layers

    def function(x):
        with fp8_autocast():
            y = module[0](x)
        return module[1](y)

    torch.compiler.reset()
    assert_same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))
    assert not uses_fp8(module, x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("mode", [Recorder, BaseTorchFunctionMode])
def test_a_function_saves_the_same_tensors_under_a_mode(device, name, mode):
    function, call = getattr(fusenorm, name), sample_call(name, device, gradients=True)

    def loss():
        return sum(y.square().sum() for y in torch.utils._pytree.tree_leaves(function(**call)))

    expected = torch.autograd.grad(loss(), trainable(call))
    with mode():
        total = checkpoint(loss, use_reentrant=False)
    assert_same_bits(torch.autograd.grad(total, trainable(call)), expected)


@contextlib.contextmanager
def hooks_on(model):
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize(
    "watcher", [hooks_on, lambda _: Recorder(), lambda _: FlopCounterMode(display=False)]
)
def test_a_patched_model_can_be_watched_in_one_pass_only(device, watcher, in_forward):
    model, ids = small_models.build("qwen3", device).train(), small_models.tokens(device)
    fusenorm.patch(model)
    expected = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with watcher(model) if in_forward else contextlib.nullcontext():
        loss = model(ids, labels=ids).loss
    with contextlib.nullcontext() if in_forward else watcher(model):
        loss.backward()
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
