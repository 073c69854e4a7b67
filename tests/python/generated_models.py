"""Writes small models that mix the records of `habits.py`, and compares them stock and patched.

`patch` reads source, so each model is a real file.
"""

import contextlib
import dataclasses
import importlib.util
import random
import re
import sys
import textwrap

import torch

import habits
from comparing import WIDTH, Each, assert_alike, flattened, sample, step

PLACE = re.compile(r"^( +)@(?!init$)(\w+)$", re.MULTILINE)
MODES = {
    "train": torch.enable_grad,
    "eval": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}
CHANGES = {change.name: change for change in habits.CHANGES}


@dataclasses.dataclass(frozen=True)
class Run:
    """Some steps, a change, and one more step."""

    dtype: torch.dtype = torch.float32
    mode: str = "train"
    autocast: bool = False
    batch: int = 2
    tokens: int = 5
    scale: float = 1.0
    nan: bool = False
    change: str = "nothing"
    steps: int = 1  # before the change
    first: int = 0  # the index of the first layer, since `patch` may go either way through them


def fits(part, habit):
    """A habit that needs `self` has no place in a function."""
    in_function = re.search(r"^    @\w+$", part.source, re.MULTILINE)
    return not (in_function and "self" in habit.lines)


def written(part, chosen=()):
    """The part's source, with those habits at its place."""

    def lines(place):
        text = "\n".join(habit.lines.replace("{h}", place[2]) for habit in chosen)
        return textwrap.indent(text, place[1])

    init = textwrap.indent("\n".join(habit.init for habit in chosen), " " * 8)
    source = PLACE.sub(lines, part.source).replace("        @init", init, 1)
    return re.sub(r"\n\s*\n(?=        )", "\n", source.replace("        @init", ""))


def plain(role):
    return next(part for part in habits.PARTS if part.role == role)


def around(part, chosen):
    """The source of the smallest model that holds the part."""
    inner = {"Block": ["Norm", "Mlp", "Mixer"], "Model": ["Norm", "Mlp", "Mixer", "Block"]}
    others = [written(plain(role)) for role in inner.get(part.role, [])]
    return "".join([*others, written(part, chosen)])


def drawn(seed):
    """A model's source, its habits, and how to run it."""
    draw = random.Random(seed)
    source, used = "", []
    for role in ("Norm", "Mlp", "Mixer", "Block", "Model"):
        part = draw.choice([part for part in habits.PARTS if part.role == role])
        fitting = [habit for habit in habits.HABITS if fits(part, habit)]
        chosen = draw.sample(fitting, draw.choice([0, 0, 0, 1, 1, 2]))
        source, used = source + written(part, chosen), used + chosen
    settings = {
        "dtype": draw.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16]),
        "mode": draw.choice(["train", *MODES]),
        "autocast": draw.random() < 0.25,
        "batch": draw.choice([2, 3, 7]),
        "tokens": draw.choice([1, 5, 37]),
        "scale": draw.choice([1.0, 1.0, 1.0, 1e-3, 1e6]),
        "change": draw.choice(list(CHANGES)),
        "first": draw.choice([0, 1]),
    }
    run = Run(**settings | (draw.choice(used).shown_by if used else {}))
    if run.dtype == torch.float16:  # fewer roundings overflow in fewer places
        run = dataclasses.replace(run, scale=1.0, autocast=False)
    return source, used, run


@contextlib.contextmanager
def imported(source, file):
    """A function that runs the file anew, which resets its classes and globals."""
    file.write_text(habits.PREAMBLE + source)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    code = compile(file.read_text(), str(file), "exec")

    def load():
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        exec(code, vars(module))
        return module

    try:
        yield load
    finally:
        sys.modules.pop(file.stem, None)


class ForbiddenWriteError(Exception):
    """The stock model changes a tensor that autograd needs, so it has no gradient to compare."""


def _steps(model, module, run, used, device):
    x = sample(device, run.dtype, (run.batch, run.tokens, WIDTH), run.scale)
    if run.nan:
        x[0, 0, 0] = torch.nan
    forward = torch.autocast(device, torch.bfloat16, run.autocast)(model.train(run.mode == "train"))
    found = []
    for change in (*["nothing"] * run.steps, run.change):
        CHANGES[change].apply(model, module)
        try:
            with MODES[run.mode]():
                found.append(flattened(step(forward, x), "step"))
        except (FloatingPointError, AssertionError) as error:  # the habits raise these
            found.append(type(error).__name__)
    probes = [habit.after for habit in used if habit.after]
    for part, expression in ((part, e) for part in model.modules() for e in probes):
        with contextlib.suppress(AttributeError):
            found.append(eval(expression, {"self": part}))
    return found, module.LOG


def compare(source, used, run, file, device, root="Model"):
    """How often the patched model ran each operation. A `root` that is no model is built thrice."""
    loaded = []

    def build():
        loaded.append(load())
        kind = getattr(loaded[-1], root)
        return kind(run.first) if root == "Model" else Each(kind(0), kind(1), kind(0))

    def use(model):
        try:
            return _steps(model, loaded[-1], run, used, device)
        except RuntimeError as error:
            if len(loaded) == 1 and re.search("inplace|in-place", str(error)):
                raise ForbiddenWriteError from error
            raise

    rounding = torch.bfloat16 if run.autocast else None
    with imported(source, file) as load:
        try:
            return assert_alike(build, use, device, run.dtype, rounding)
        except ForbiddenWriteError:
            pass
        except Exception as error:
            side = "stock" if len(loaded) == 1 else "patched"
            raise AssertionError(f"{source}\n{run}\nIn the {side} model: {error!r}") from error
    return compare(source, used, dataclasses.replace(run, mode="no_grad"), file, device, root)
