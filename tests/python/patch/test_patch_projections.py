"""Linear maps that share an input and its gradient."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import fusenorm


class Three(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.q, self.k, self.v = modules

    def forward(self, x):
        return self.q(x), self.k(x), self.v(x)


def patched(modules):
    model = Three(modules)
    assert fusenorm.patch(model).patched == {"": "one input gradient for q, k and v"}
    return model


def maps(device, dtype=torch.float64):
    torch.manual_seed(0)
    sizes = ((5, True), (3, False), (4, True))
    return [nn.Linear(6, size, bias, device, dtype) for size, bias in sizes]


def shares(results):
    return len({result.grad_fn.siblings for result in results} - {None}) == 1


@pytest.mark.parametrize("frozen", [(), (1,), (0, 1, 2)])
@pytest.mark.parametrize("used", [(0, 1, 2), (2,)])
def test_first_and_second_derivatives_are_the_modules_own(device, frozen, used):
    modules = maps(device)
    for index in frozen:
        modules[index].weight.requires_grad_(False)
    x = torch.randn(7, 2, 6, device=device, dtype=torch.float64).transpose(0, 1).requires_grad_()
    leaves = [x, *(p for module in modules for p in module.parameters() if p.requires_grad)]

    def derivatives(results):
        loss = sum(results[index].sin().sum() for index in used)
        first = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
        norm = sum(gradient.square().sum() for gradient in first if gradient is not None)
        return results, first, torch.autograd.grad(norm, leaves, allow_unused=True)

    results = patched(modules)(x)
    assert shares(results)
    torch.testing.assert_close(derivatives(results), derivatives([module(x) for module in modules]))


def test_compiled_products_accumulate_too(device):
    torch.compiler.reset()
    modules = maps(device, torch.float32)
    compiled = torch.compile(patched(modules), fullgraph=True, dynamic=True)
    leaves = [p for module in modules for p in module.parameters()]

    def gradients(function, x):
        loss = sum(result.sin().sum() for result in function(x))
        return torch.autograd.grad(loss, [x, *leaves])

    x = torch.randn(7, 2, 6, device=device, requires_grad=True)
    got, code = run_and_get_code(gradients, compiled, x)
    assert "fusenorm.sum_of_products" in code[-1]
    torch.testing.assert_close(got, gradients(Three(modules), x))


def test_a_compiled_transform_gets_the_modules_themselves(device):
    torch.compiler.reset()
    modules, x = maps(device), torch.randn(7, 6, device=device, dtype=torch.float64)
    model = patched(modules)
    gradient = torch.func.grad(lambda x: sum(y.sin().sum() for y in model(x)))
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), gradient(x))


def test_backward_inside_an_autocast_that_forward_was_outside(device):
    modules = maps(device, torch.float32)
    x = torch.randn(7, 6, device=device, requires_grad=True)
    loss = sum(result.sum() for result in patched(modules)(x))
    with torch.autocast(device, torch.bfloat16):
        loss.backward()
    expected = sum(module.weight.sum(0) for module in modules).expand_as(x)
    torch.testing.assert_close(x.grad, expected, atol=0.02, rtol=0)


def test_a_module_is_called_when_that_could_be_noticed(device):
    x = torch.randn(7, 6, device=device, dtype=torch.float64, requires_grad=True)
    hooked, replaced, wrapped = (patched(maps(device)) for _ in range(3))
    hooked.k.register_forward_hook(lambda *_: x)
    replaced.k.forward = lambda x: x
    wrapped.k = nn.Identity()
    for model in (hooked, replaced, wrapped):
        assert model(x)[1] is x
        assert torch.no_grad()(model)(x)[1] is x


def test_a_result_may_be_changed_in_place(device):
    modules, x = maps(device), torch.randn(7, 2, 6, device=device).double().requires_grad_()

    def gradient(model):
        return torch.autograd.grad(sum(y.clamp_(-0.5, 0.5).sum() for y in model(x)), x)

    torch.testing.assert_close(gradient(patched(modules)), gradient(Three(modules)))


def test_autocast_gives_float32_gradients_to_float32_weights(device):
    modules = maps(device, torch.float32)
    x = torch.randn(7, 6, device=device, requires_grad=True)
    leaves = [x, *(p for module in modules for p in module.parameters())]

    def gradients(model):
        with torch.autocast(device, torch.bfloat16):
            results = model(x)
        return results, torch.autograd.grad(sum(y.float().sin().sum() for y in results), leaves)

    torch.testing.assert_close(
        gradients(patched(modules)), gradients(Three(modules)), atol=0.03, rtol=0.02
    )
