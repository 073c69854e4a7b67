"""Build every norm class of the installed transformers, patch it, and check the result.

It fails if a patched norm disagrees with its original, or if under 90% are patched.
"""

import ast
import copy
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import Module
from tqdm import tqdm

import fusenorm

WIDTH = 96
NAME = re.compile(r"(RMS|Rms|Layer|L2)Norm(Gated|2d)?$")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def class_names() -> Iterator[tuple[str, str]]:
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and NAME.search(node.name):
                yield f"transformers.models.{path.parent.name}.{path.stem}", node.name


def build(home: str, name: str) -> Module | None:
    """None for a class that needs more than sizes, such as a whole config."""
    try:
        kind = getattr(importlib.import_module(home), name)
        parameters = list(inspect.signature(kind).parameters.values())
        required = [
            p for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD
        ]
        if not required and parameters and re.search("size|dim|shape|args", parameters[0].name):
            required = parameters[:1]
        module: Module = kind(*[WIDTH // 4 if "group" in p.name else WIDTH for p in required])
    except Exception:
        return None
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, 0.5, 0.5)
    return module


def disagrees(stock: Module, patched: Module) -> bool:
    """On other inputs than the probe's, in every pair of dtypes that the stock module takes."""
    inputs = 2 if "gate" in inspect.signature(stock.forward).parameters else 1
    for weights, dtype, size in [(w, x, s) for w in DTYPES for x in DTYPES for s in (3e-3, 2.0)]:
        tensors = [(size * torch.randn(2, 7, WIDTH)).to(dtype) for _ in range(inputs)]
        try:
            expected = copy.deepcopy(stock).to(weights)(*tensors)
        except RuntimeError:
            continue
        got = copy.deepcopy(patched).to(weights)(*tensors)
        # Another order of sums may move a value across one rounding of the narrowest dtype.
        step = max(torch.finfo(d).eps for d in (dtype, expected.dtype))
        error = (got.float() - expected.float()).norm() / expected.float().norm()
        if got.dtype != expected.dtype or not error <= max(
            1e-6, step * (0.1 if inputs == 1 else 1)
        ):
            return True
    return False


def main() -> int:
    torch.manual_seed(0)
    outcomes: dict[str, list[Any]] = {
        "patched": [],
        "left": [],
        "wrong": [],
        "unbuilt": [],
        "uncounted": [],
    }
    for home, name in tqdm(list(class_names()), unit="class", leave=False, disable=None):
        stock = build(home, name)
        if stock is None:
            outcomes["unbuilt"].append(name)
            continue
        patched = copy.deepcopy(stock)
        report = fusenorm.patch(patched)
        is_a_norm = "eps=" in report.patched.get("", "")  # and no module around one
        if is_a_norm and disagrees(stock, patched):
            outcomes["wrong"].append(name)
        elif isinstance(stock, torch.nn.LayerNorm):
            outcomes["uncounted"].append(is_a_norm)
        elif is_a_norm:
            outcomes["patched"].append(name)
        else:
            outcomes["left"].append(report.skipped.get("", f"{name}: it is made of other modules"))

    print(
        "\n".join([*outcomes["left"], *(f"{name}: patched wrongly" for name in outcomes["wrong"])])
    )
    done, wrong = len(outcomes["patched"]), len(outcomes["wrong"])
    counted = done + wrong + len(outcomes["left"])
    print(
        f"transformers {transformers.__version__}: patched {done} of {counted} norm classes "
        f"({done / counted:.1%}), {wrong} wrongly. Not counted: {len(outcomes['unbuilt'])} that "
        f"could not be built, and {len(outcomes['uncounted'])} subclasses of torch.nn.LayerNorm, "
        f"of which {sum(outcomes['uncounted'])} were patched."
    )
    return 0 if done >= 0.9 * counted and not wrong else 1


if __name__ == "__main__":
    sys.exit(main())
