"""The experts' work follows the rows plus the experts, and only the weights in use are cast."""

import functools

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import exact
import fusenorm
from fusenorm._dispatch.routes import ByOperator
from fusenorm._ops.moe.functions import Experts
from support import assert_near, outputs_and_gradients


def block(ids, experts, device, biases=True, transposed=False):
    shapes = {"x": (len(ids), 16), "weights": ids.shape}
    shapes |= {"gate_up": (experts, 16, 16), "down": (experts, 16, 8)}
    shapes |= {"gate_up_bias": (experts, 16), "down_bias": (experts, 16)} if biases else {}
    call = {name: torch.randn(shape, device=device) / 2 for name, shape in shapes.items()}
    for name in ("gate_up", "down") * transposed:
        call[name] = call[name].mT.contiguous().mT
    return {n: t.requires_grad_() for n, t in call.items()} | {"expert_ids": ids.to(device)}


def assert_right(function, call, allowed):
    got = outputs_and_gradients(function, call)
    expected = outputs_and_gradients(exact.moe_experts, exact.widened(call))
    assert_near(dict(enumerate(got)), dict(enumerate(expected)), allowed)
    return got


class Written(TorchDispatchMode):
    """Counts the elements that operators make, as a tracer would see them."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.elements += sum(
                t.numel() for t in pytree.tree_leaves(result) if torch.is_tensor(t)
            )
        return result


def profiled(function):
    activities = [torch.profiler.ProfilerActivity.CPU]
    options = {"profile_memory": True, "record_shapes": True}
    with torch.profiler.profile(activities=activities, **options) as profile:
        function()
    return profile.events()


def allocated(step):
    events = profiled(step)
    return sum(max(e.self_cpu_memory_usage, 0) + max(e.self_device_memory_usage, 0) for e in events)


def written(step):
    with Written() as mode:
        step()
    return mode.elements


NATIVE = functools.partial(fusenorm.moe_experts, backend="native")


@pytest.mark.parametrize("cost", [allocated, written])
def test_more_experts_do_not_multiply_native_s_work(device, cost):
    def of(experts):
        call = block(torch.randint(experts, (2048, 2)), experts, device)
        return cost(lambda: outputs_and_gradients(NATIVE, call))

    of(2)  # cuBLAS allocates its workspaces in a first call
    assert of(64) < 1.2 * of(2)


@pytest.mark.parametrize("kind", ["even", "one expert", "few rows", "skipped", "none", "no rows"])
@pytest.mark.parametrize("traced", [False, True])
def test_native_with_any_routing(device, kind, traced):
    ids = {
        "even": torch.randint(6, (50, 2)),
        "one expert": torch.full((50, 2), 3),
        "few rows": torch.tensor([[5, 0]]),
        "skipped": torch.randint(-4, 9, (50, 2)),
        "none": torch.full((9, 2), -1),
        "no rows": torch.zeros(0, 2, dtype=torch.int64),
    }[kind]

    def observed(**call):
        with Written():
            return NATIVE(**call)

    call, function = block(ids, 6, device), observed if traced else NATIVE
    if kind in ("none", "no rows"):
        assert not any(tensor.any() for tensor in outputs_and_gradients(function, call))
    else:
        assert_right(function, call, 1e-5)


def test_native_is_exported_for_any_token_count(device):
    class Block(torch.nn.Module):
        def forward(self, x, expert_ids, weights, gate_up, down):
            with torch.autocast(device, torch.bfloat16):
                return NATIVE(x, expert_ids, weights, gate_up, down)

    small, large = (block(torch.randint(16, (n, 2)), 16, device, False) for n in (3, 70))
    tokens = {0: torch.export.Dim("tokens", min=2)}
    shapes = {name: None if name in ("gate_up", "down") else tokens for name in small}
    program = torch.export.export(Block(), (), small, dynamic_shapes=shapes).module()
    assert_near({0: program(**large)}, {0: exact.moe_experts(**exact.widened(large))}, 2e-2)


@pytest.mark.parametrize("backend", [None, "native"])
@pytest.mark.parametrize("trains", [False, True])
def test_one_token_casts_only_its_own_experts(device, backend, trains):
    call = block(torch.tensor([[40, 7]]), 64, device)
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(trains):
        events = profiled(lambda: fusenorm.moe_experts(**call, backend=backend))
    casts = [event.input_shapes[0] for event in events if event.name == "aten::_to_copy"]
    assert [2, 16, 16] in casts
    assert all(torch.Size(shape).numel() <= 2 * 16 * 16 for shape in casts)


@pytest.mark.parametrize("ids", [[[9, 2]], [[9, -1], [9, 2], [15, 9]], [[9, 2]] * 40])
@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("way", ["eager", "native", "observed"])
def test_few_experts_under_autocast(device, ids, biases, way):
    def function(**call):
        with torch.autocast(device, torch.bfloat16):
            if way != "observed":
                return fusenorm.moe_experts(**call, backend=None if way == "eager" else way)
            with Written():  # the offsets stay unread, as on a GPU
                return fusenorm.moe_experts(**call)

    call = block(torch.tensor(ids), 16, device, biases, transposed=not biases)
    _, _, _, *parameters = assert_right(function, call, 2e-2)
    assert not any(gradient[[0, 1, 8, 14]].any() for gradient in parameters)


def test_one_token_under_autocast_compiles(device):
    torch.compiler.reset()
    compiled = torch.compile(fusenorm.moe_experts, fullgraph=True, backend="aot_eager")

    def function(**call):
        with torch.autocast(device, torch.bfloat16):
            return compiled(**call)

    assert_right(function, block(torch.tensor([[9, 2]]), 16, device, biases=False), 2e-2)


def test_what_follows_the_experts_is_told_their_own_numbers(device):
    def finish(rows, experts):
        seen.append(experts.tolist())
        return rows

    seen, call = [], block(torch.tensor([[9, 2]]), 16, device)
    with torch.autocast(device, torch.bfloat16):
        Experts(**call, activation=fusenorm.silu_and_mul, finish=finish).execute(ByOperator())
    assert seen == [[2, 9]]
