"""How the package is put together."""

import ast
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fusenorm

PACKAGE = Path(fusenorm.__file__).parent
LAYERS = [
    "_C",
    "_torch",
    "_base",
    "_dispatch",
    "_ops",
    "_linear",
    "nn",
    "_patch",
    "compat",
    "_engines",
    "_bench",
]


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fusenorm"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_one_way(layer):
    used = {
        name.split(".")[1] for file in (PACKAGE / layer).rglob("*.py") for name in imported_by(file)
    }
    assert used
    assert not used & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_torch_is_loaded_before_the_binding_which_needs_its_openmp():
    script = """
import sys
def note(event, arguments):
    if event == "import" and arguments[0] == "fusenorm._C":
        print("torch._C" in sys.modules)
sys.addaudithook(note)
import fusenorm
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(lines) == {"True"}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_norms", "rms_norm"),
        ("_activations", "silu_and_mul"),
        ("_casts", "quantize"),
        ("_model_ops", "qk_norm_rope"),
    ],
)
def test_a_function_pickled_under_its_first_module_loads(module, name):
    function = getattr(fusenorm, name)
    assert pickle.loads(f"cfusenorm.{module}\n{name}\n.".encode()) is function
    assert pickle.dumps(function, 0).startswith(f"cfusenorm\n{name}\n".encode())
