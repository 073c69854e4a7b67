"""Programs and files made with an earlier release keep working. CONTRIBUTING.md has the rules."""

import pytest
import torch
from torch.utils import _pytree as pytree

import fusenorm
import promises
from support import assert_same_bits, bits


def digest_of_the_kernels(name, call, spec):
    if spec is None:
        return promises.digest(
            bits(t).numpy() for t in pytree.tree_leaves(getattr(fusenorm, name)(**call))
        )
    result = getattr(fusenorm, name)(**call, quant=spec)
    padded = torch.empty(0, dtype=torch.uint8, device=result.data.device).set_(
        result.scale.untyped_storage()
    )
    return promises.digest([bits(result.data).numpy(), bits(padded).numpy()])


def test_the_kernels_reproduce_the_stored_digests(kernels):
    got = {
        label: digest_of_the_kernels(*case)
        for label, case in promises.seeded_calls(kernels.device).items()
    }
    assert got == promises.read("digests.json")


def test_the_public_signatures_are_the_stored_ones():
    assert promises.signatures() == promises.read("signatures.json")


@pytest.mark.parametrize("name", promises.MODULES)
def test_a_state_dict_stored_in_format_1_loads_whole(device, name):
    stored = torch.load(promises.STORED / "modules-format-1.pt", device, weights_only=True)[name]
    module = promises.MODULES[name]().to(device).eval()
    module.load_state_dict(stored["state"])
    assert_same_bits(dict(module.state_dict()), dict(stored["state"]))
    torch.testing.assert_close(module(stored["x"]), stored["y"])


def test_every_module_has_a_stored_state_dict():
    assert {name.split(",")[0] for name in promises.MODULES} == set(fusenorm.nn.__all__)
