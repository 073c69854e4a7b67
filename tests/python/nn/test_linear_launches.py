"""Which matmuls LoRA adapters need, counted by the profiler, which changes nothing that runs."""

import collections
import gc
import weakref

import pytest
import torch
from torch.nn import Parameter, functional
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm._linear import products
from fusenorm._linear.products import Adapter, Product

TOKENS, WIDTH, INNER, RANK = 10, 256, 320, 2


class Block:
    """Two layers of one input, and a third after them."""

    def __init__(self, device, dropout=0.0, rank=RANK):
        def layer(features, width):
            shapes = (features, width), (rank, width), (features, rank)
            weight, down, up = (torch.randn(s, device=device).double() / 16 for s in shapes)
            return Product(weight, None, (Adapter(Parameter(down), Parameter(up), 2.0, dropout),))

        self.layers = [layer(INNER, WIDTH), layer(INNER, WIDTH), layer(WIDTH, INNER)]
        self.x = torch.randn(TOKENS, WIDTH, device=device).double().requires_grad_()
        self.leaves = [self.x, *[t for layer in self.layers for t in layer.adapters[0][:2]]]

    def fused(self, x):
        gate, up = products.multiply(x, self.layers[:2])
        return x + products.multiply(gate * up, self.layers[2:])[0]

    def stock(self, x):
        def apply(x, layer):
            down, up, scale, rate = layer.adapters[0]
            return x @ layer.weight.t() + functional.dropout(x, rate) @ down.t() @ up.t() * scale

        return x + apply(apply(x, self.layers[0]) * apply(x, self.layers[1]), self.layers[2])

    def loss(self, function, checkpointed):
        torch.manual_seed(1)
        y = checkpoint(function, self.x, use_reentrant=False) if checkpointed else function(self.x)
        return y.sin().sum()


def backward_matmuls(block, checkpointed):
    """By their sizes m, k and n. The gradients must be those of plain PyTorch."""
    with fusenorm.trace() as calls:
        loss = block.loss(block.fused, checkpointed)
    assert [(call.op, len(call.shapes)) for call in calls] == [("lora", 3), ("lora", 2)]
    only_host = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=only_host, record_shapes=True) as profile:
        got = torch.autograd.grad(loss, block.leaves)
    expected = torch.autograd.grad(block.loss(block.stock, False), block.leaves)
    torch.testing.assert_close(got, expected)
    found = collections.Counter()
    for event in profile.events():
        if event.name in ("aten::mm", "aten::addmm", "aten::addmm_"):
            left, right = event.input_shapes[event.name != "aten::mm" :][:2]
            found[(*left, right[1])] += 1
    return found


def test_adapters_of_one_input_share_two_matmuls_of_the_backward_pass(device):
    found = backward_matmuls(Block(device), False)
    assert found[2 * RANK, TOKENS, WIDTH] == found[TOKENS, 2 * RANK, WIDTH] == 1
    assert found.total() == 3 + 3 + 3 + 2 + 2


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_checkpoint_repeats_neither_its_last_layer_nor_the_first_half_of_adapters(
    device, dropout
):
    block = Block(device, dropout)
    repeated = backward_matmuls(block, True) - backward_matmuls(block, False)
    assert repeated == {(TOKENS, WIDTH, INNER): 2, (TOKENS, RANK, INNER): 2}


def test_a_checkpoint_keeps_nothing_of_adapters_of_a_large_rank(device):
    block = Block(device, rank=16)
    repeated = backward_matmuls(block, True) - backward_matmuls(block, False)
    assert repeated[TOKENS, WIDTH, 32] == repeated[TOKENS, INNER, 16] == 1


def test_a_recomputation_that_does_not_stop_early_has_every_result(device):
    block, seen = Block(device), []

    def noted(x):
        seen.append(block.fused(x))
        return seen[-1]

    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        block.loss(noted, True).backward()
    first, second = seen
    assert torch.equal(first, second)


def test_a_recomputation_reads_adapters_that_have_changed_since(device):
    block = Block(device)
    losses = [block.loss(function, True) for function in (block.fused, block.stock)]
    with torch.no_grad():
        for leaf in block.leaves[1:]:
            leaf.mul_(2)
    torch.testing.assert_close(*(torch.autograd.grad(loss, block.leaves) for loss in losses))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_loss_that_is_kept_holds_no_activation(device, dropout, checkpointed, monkeypatch):
    block, made = Block(device, dropout), []

    def noting(function):
        def run(*arguments, **options):
            result = function(*arguments, **options)
            tensors = result if isinstance(result, tuple) else [result]
            made.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
            return result

        return run

    for name in ("native_dropout", "addmm", "cat"):
        monkeypatch.setattr(torch, name, noting(getattr(torch, name)))
    gc.disable()
    try:
        loss = block.loss(block.fused, checkpointed)
        loss.backward()
        assert made
        assert [reference for reference in made if reference() is not None] == []
    finally:
        gc.enable()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_replayed_step_has_the_current_adapters_and_new_masks(dropout):
    block, graph, stream = Block("cuda", dropout), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def gradients(function):
        # The checkpoint leaves the generator alone, so it serves only the step without dropout.
        options = {"use_reentrant": False, "preserve_rng_state": False}
        y = function(block.x) if dropout else checkpoint(function, block.x, **options)
        return torch.autograd.grad(y.sin().sum(), block.leaves)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        gradients(block.fused)
    with torch.cuda.graph(graph, stream=stream):
        got = gradients(block.fused)
    for seed in (1, 2):
        block.leaves[1].data.mul_(2)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(got, gradients(block.stock))
