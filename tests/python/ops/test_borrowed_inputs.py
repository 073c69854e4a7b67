"""A result that holds the input of `quantize` remembers so, wherever it goes."""

import copy
import io

import pytest
import torch
from torch.utils import _pytree as pytree

import fusenorm
from fusenorm import Fp8, Int8
from support import assert_same_bits

SPEC = Fp8(32, keep_unquantized=True)


class Quantize(torch.nn.Module):
    def forward(self, x):
        return fusenorm.quantize(x, SPEC)


def exported(x):
    return torch.export.export(Quantize(), (x,))


def reloaded(x):
    file = io.BytesIO()
    torch.export.save(exported(x), file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def mapped(x, spec=SPEC):
    return pytree.tree_map(torch.Tensor.detach, fusenorm.quantize(x, spec))


WAYS = {
    "tree_map": mapped,
    "tree_map of INT8": lambda x: mapped(x, Int8(keep_unquantized=True)),
    "views, and again": lambda x: pytree.tree_map(lambda t: t[:], mapped(x)),
    "a shallow copy": lambda x: copy.copy(mapped(x)),
    "compiled": lambda x: torch.compile(mapped, fullgraph=True, backend="aot_eager")(x),
    "exported": lambda x: exported(x).module()(x),
    "exported and loaded": lambda x: reloaded(x).module()(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["quantize", "rms_norm"])
def test_out_never_overwrites_the_earlier_input(device, way, name):
    first, second = torch.randn(4, 64, device=device), torch.randn(4, 64, device=device)
    before, out, function = first.clone(), WAYS[way](first), getattr(fusenorm, name)
    assert function(second, quant=out.spec, out=out) is out
    assert_same_bits(out, function(second, quant=out.spec))
    assert_same_bits(first, before)


def test_a_result_s_own_buffer_is_still_reused_after_tree_map(device):
    x = torch.randn(4, 64, device=device)
    own = fusenorm.rms_norm(x, quant=SPEC)
    out = pytree.tree_map(torch.empty_like, own)
    buffer = out.unquantized
    assert fusenorm.rms_norm(x, quant=SPEC, out=out).unquantized is buffer
    assert pytree.tree_structure(own) == pytree.tree_structure(fusenorm.quantize(x, SPEC))
