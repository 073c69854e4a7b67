"""Exported programs and pickles that an earlier release stored still load and run."""

import re
import zipfile

import pytest
import torch
import transformers

import fusenorm
from saved import PICKLES, PROGRAMS, run
from support import assert_same_bits

PROGRAM_FILES = sorted(PROGRAMS.glob("*.pt2"))
PICKLE_FILES = sorted(PICKLES.parent.glob("pickles-*/*.pt"))


def name_of(file):
    return f"{file.parent.name}/{file.stem}"


def contents(file):
    with zipfile.ZipFile(file) as archive:
        return b"\n".join(name.encode() + archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize("file", PROGRAM_FILES, ids=lambda file: file.stem)
def test_an_exported_program_gives_what_it_gave(file):
    arguments, expected = torch.load(file.with_suffix(".pt"), weights_only=True)
    got, _ = run(torch.export.load(file).module(), arguments)
    for value, wanted in zip(got, expected, strict=True):
        if value.element_size() == 1:
            assert_same_bits(value, wanted)
        else:  # PyTorch's products and cosines differ between processors
            torch.testing.assert_close(value, wanted)


def test_an_exported_program_trains():
    arguments, expected = torch.load(PROGRAMS / "gradients.pt", weights_only=True)
    inputs = [tensor.requires_grad_() for tensor in arguments]
    outputs = torch.export.load(PROGRAMS / "functions.pt2").module()(*inputs)
    live = [y for y in torch.utils._pytree.tree_leaves(outputs) if y.requires_grad]
    torch.testing.assert_close(list(torch.autograd.grad(live, inputs, live)), expected)


def test_the_programs_use_every_operator():
    text = b"".join(map(contents, PROGRAM_FILES)).decode(errors="replace")
    used = {f"fusenorm::{name}" for name in re.findall(r"torch\.ops\.fusenorm\.(\w+)\.", text)}
    assert used == {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("fusenorm::")}


@pytest.mark.parametrize("file", PICKLE_FILES, ids=name_of)
def test_a_pickle_gives_what_it_gave_and_is_as_fused(file):
    if file.stem != "layers" and not transformers.__version__.startswith("5.17."):
        pytest.skip("transformers' own classes are pickled for one release of it, patched or not")
    for module, arguments, expected, fused in torch.load(file, weights_only=False).values():
        got, operations = run(module, arguments)
        torch.testing.assert_close(got, expected)
        assert set(operations) >= set(fused)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickled_patch_can_be_taken_back(version):
    file = PICKLES.parent / f"pickles-{version}/layers.pt"
    module, arguments, expected, _ = torch.load(file, weights_only=False)["patched"]
    fusenorm.unpatch(module)
    got, operations = run(module, arguments)
    torch.testing.assert_close(got, expected)
    assert not operations


@pytest.mark.parametrize("file", PROGRAM_FILES + PICKLE_FILES, ids=name_of)
def test_no_file_names_a_path(file):
    assert not re.search(rb"site-packages|/\w+\.py\b", contents(file))
