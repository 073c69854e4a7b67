"""PyTorch's private names are all in `_torch`, and fusenorm runs without any one of them."""

import ast
import subprocess
import sys
from pathlib import Path

import fusenorm

PACKAGE = Path(fusenorm.__file__).parent
EXEMPT = ["_torch"]
# Documented or as good as public, or members of Python's named tuples.
ALLOWED = {
    *("_modules", "_parameters", "_buffers", "_apply", "_load_from_state_dict", "_version"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_compiled_call_impl", "_replicate_for_data_parallel"),
    # Python's own, and those of transformers and diffusers.
    *(
        "_getframe",
        "_attn_implementation",
        "_fn_refs",
        "_experts_implementation",
        "_apply_gate",
        "_apply_post_expert_norm",
    ),
    *("_fields", "_replace", "_asdict", "_make"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_by(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
        return node.id if isinstance(node, ast.Name) else node.attr
    return None


def foreign_names(tree, own):
    """Private parts of what is imported from PyTorch, and private attributes that are not ours."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from filter(is_private, path if path[0] == "torch" else [])
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_ours = node.attr in own and not ast.unparse(node).startswith("torch.")
            yield from [] if is_ours else [node.attr]


def test_no_other_folder_names_anything_private_of_pytorch_s():
    trees = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
    trees = {f: tree for f, tree in trees.items() if f.relative_to(PACKAGE).parts[0] not in EXEMPT}
    own = ALLOWED | {defined_by(node) for tree in trees.values() for node in ast.walk(tree)}
    assert [(str(f), name) for f, tree in trees.items() for name in foreign_names(tree, own)] == []
    sample = "import torch._a; from torch.utils import _b; torch._C.f(); x._is_view(); x._version"
    assert list(foreign_names(ast.parse(sample), own)) == ["_a", "_b", "_is_view", "_C"]


# Each name is hidden while a fork of this process imports fusenorm. PyTorch itself still needs it.
WITHOUT_EACH = """
import os, pkgutil, sys, warnings, torch, torch.utils._device

def run(path):
    holder, _, name = path.rpartition(".")
    holder = pkgutil.resolve_name(holder)
    hidden = vars(holder).pop(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fusenorm
    said = [str(warning.message) for warning in caught if "fusenorm" in str(warning.message)]
    assert len(said) == 1 and path in said[0], said
    setattr(holder, name, hidden)
    from fusenorm._linear.products import Adapter, Product, multiply

    x, w, a = torch.randn(3, 8, 8, requires_grad=True)
    with fusenorm.trace() as calls:
        y = fusenorm.rms_norm(x, w[0], 1e-6)
    got = sum(multiply(y, [Product(w, None, (Adapter(a, a, 2.0, 0),))] * 2))
    y = torch.nn.functional.rms_norm(x, (8,), w[0], 1e-6)
    expected = 2 * (y @ w.T + 2 * y @ a.T @ a.T)
    both = [(y, *torch.autograd.grad(y.sum(), [x, w, a])) for y in (got, expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-3)
    fusenorm.nn.LayerNormMLP(8, 8)(x).sum().backward()
    fusenorm.linear_cross_entropy(x, w, torch.arange(8)).backward()
    from fusenorm.compat.transformer_engine import jit

    y, factor = jit.l2normalization_fwd_fused(x, 1e-6)
    torch.testing.assert_close(y, x * factor)
    assert ("unfused" in said[0]) == (calls[0].backend == "native")
    print(calls[0].backend, flush=True)

torch.set_num_threads(1)
for path in sys.argv[1:]:
    if not os.fork():
        run(path)
        os._exit(0)
    assert not os.wait()[1], path
"""
HIDDEN = {
    "torch._C._len_torch_dispatch_stack": "native",
    "torch._C._are_functorch_transforms_active": "native",
    "torch._C._AutoDispatchBelowAutograd": "native",
    "torch._C._autograd._top_saved_tensors_default_hooks": "native",
    "torch.autograd.forward_ad._current_level": "native",
    "torch.autograd.function._SingleLevelFunction": "native",
    "torch._C._will_engine_execute_node": "cpu",
    "torch._C._current_graph_task_id": "cpu",
    "torch._C._autograd._get_current_graph_task_keep_graph": "cpu",
    "torch._C._autograd._pop_saved_tensors_default_hooks": "cpu",
    "torch._C._dynamo.guards._empty_strided_cpu": "cpu",
    "torch._foreach_copy_": "cpu",
}


def test_without_a_name_the_part_that_needs_it_gives_way_and_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", WITHOUT_EACH, *HIDDEN]
    assert subprocess.check_output(command, text=True).split() == list(HIDDEN.values())
