"""Linear maps that share an input and its gradient."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from fusenorm._patch.projections import project


def maps(device, dtype=torch.float64):
    torch.manual_seed(0)
    sizes = ((5, True), (3, False), (4, True))
    return [nn.Linear(6, size, bias, device, dtype) for size, bias in sizes]


def shares(results):
    return len({result.grad_fn for result in results}) == 1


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

    results = project(x, modules)
    assert shares(results)
    torch.testing.assert_close(derivatives(results), derivatives([module(x) for module in modules]))


def test_compiled_products_accumulate_too(device):
    torch.compiler.reset()
    modules = maps(device, torch.float32)
    compiled = torch.compile(project, fullgraph=True, dynamic=True)
    leaves = [p for module in modules for p in module.parameters()]

    def gradients(function, x):
        loss = sum(result.sin().sum() for result in function(x, modules))
        return torch.autograd.grad(loss, [x, *leaves])

    x = torch.randn(7, 2, 6, device=device, requires_grad=True)
    got, code = run_and_get_code(gradients, compiled, x)
    assert "fusenorm.sum_of_products" in code[-1]
    torch.testing.assert_close(got, gradients(lambda x, modules: [m(x) for m in modules], x))


def test_a_compiled_transform_gets_the_modules_themselves(device):
    torch.compiler.reset()
    modules, x = maps(device), torch.randn(7, 6, device=device, dtype=torch.float64)
    gradient = torch.func.grad(lambda x: sum(y.sin().sum() for y in project(x, modules)))
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), gradient(x))


def test_backward_inside_an_autocast_that_forward_was_outside(device):
    modules = maps(device, torch.float32)
    x = torch.randn(7, 6, device=device, requires_grad=True)
    loss = sum(result.sum() for result in project(x, modules))
    with torch.autocast(device, torch.bfloat16):
        loss.backward()
    expected = sum(module.weight.sum(0) for module in modules).expand_as(x)
    torch.testing.assert_close(x.grad, expected, atol=0.02, rtol=0)


def test_a_module_is_called_when_that_could_be_noticed(device):
    x = torch.randn(7, 6, device=device, dtype=torch.float64, requires_grad=True)
    hooked, replaced, wrapped = maps(device), maps(device), maps(device)
    hooked[1].register_forward_hook(lambda *_: x)
    replaced[1].forward = lambda x: x
    wrapped[1] = nn.Identity()
    for modules in (hooked, replaced, wrapped):
        assert project(x, modules)[1] is x
