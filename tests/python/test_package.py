"""How the package is put together."""

import ast
import graphlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fusenorm

PACKAGE = Path(fusenorm.__file__).parent
# In each of these folders, a part imports only from those before it.
ORDERS = {
    "fusenorm": """
        _C _torch _base _dispatch _ops ops _linear nn optim _graphs _patch compat _engines _bench
        _cli
    """,
    "fusenorm._patch": """
        analysis probing runtime fusions hosts verdicts rewriting install driver skipping reports
    """,
}


def imports():
    """What each module of the package imports of the others, inside its functions too."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    found = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fusenorm"):
                for part in (f"{node.module}.{alias.name}" for alias in node.names):
                    found[name].add(part if part in (*files, "fusenorm._C") else node.module)
    return found


@pytest.mark.parametrize("folder", ORDERS)
def test_imports_point_one_way(folder):
    order = ORDERS[folder].split()

    def place(name):
        part = name.removeprefix(f"{folder}.").partition(".")[0]
        return order.index(part) if name.startswith(folder) and part in order else None

    pairs = [(name, other) for name, others in imports().items() for other in others]
    pairs = [pair for pair in pairs if None not in map(place, pair)]
    assert {place(name) for pair in pairs for name in pair} >= set(range(len(order) - 2))
    assert [pair for pair in pairs if place(pair[0]) < place(pair[1])] == []


def test_there_is_no_circle_of_imports():
    graphlib.TopologicalSorter(imports()).prepare()  # raises CycleError, which names the circle
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports() | {"fusenorm._C": {"fusenorm.nn"}}).prepare()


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


def test_dir_lists_the_names_that_load_on_first_use():
    assert {"patch", "report", "unpatch"} <= {*dir(fusenorm)}
