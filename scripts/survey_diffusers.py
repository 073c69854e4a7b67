"""Build every transformer of diffusers small, and compare it stock and patched.

Usage: survey_diffusers.py [CLASS ...]. Named classes also print their reports. It fails if a model
is wrong, is less accurate in bfloat16, or if too few have their modulation fused.
"""

import argparse
import copy
import inspect
import itertools
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from tqdm import tqdm

import fusenorm

LEAST_FUSED, MOST_ERROR, MOST_PARAMETERS = 0.8, 1.5, 30_000_000
WIDTH, CHANNELS, SIDE, FRAMES, TEXT = 32, 4, 8, 2, 8
MODULATION = re.compile(r"\* \(1(\.0)? \+ \w*scale|1(\.0)? \+ scale|scale\w* \+ 1\b")
# For each setting, the first pattern that matches gives its value.
SIZES = {
    r"(.*_)?(layers|depth|blocks)|nlayers": 2,
    r".*heads": 2,
    r".*head_dim|.*dim_head": WIDTH // 2,
    r"(audio_|cond_)?(in|out|io)_channels|(in|out)_visual_dim|latent_dim": CHANNELS,
    r"sample_(size|height|width)": SIDE,
    r"sample_frames": 4 * FRAMES - 3,
    r"norm_num_groups|(num_.*)?experts": 2,
    r"max_text_seq_length|text_len.*": TEXT,
    r".*(_dim|_dim2|_dim_t5|_size|_channels)|dim|multiple_of": WIDTH,
}


class Outcome(NamedTuple):
    modulated: bool = False
    fused: bool = False
    rope: bool | None = None
    fault: str = ""


def settings_of(kind: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, parameter in inspect.signature(kind.__init__).parameters.items():
        default = parameter.default
        size = next((s for pattern, s in SIZES.items() if re.fullmatch(pattern, name)), None)
        if re.search(r"axes_dim|rope_dim|mrope", name) and isinstance(default, (tuple, list)):
            settings[name] = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}.get(len(default), default)
        elif "patch" in name:
            settings |= {name: 2} if default is None and name == "patch_size" else {}
        elif size and (type(default) is int or name in ("in_channels", "cross_attention_dim")):
            settings[name] = size
        elif name == "caption_channels":
            settings[name] = WIDTH
    return settings


def argument(name: str, parameter: Any, hidden: Tensor) -> Any:
    """By its name; `hidden` is the first."""
    makers: dict[str, Any] = {
        r"t|timesteps?|[rt]_timestep|timestep_r": lambda: torch.tensor([0.3, 0.8]),
        r"encoder_hidden_states|text_bth": lambda: torch.randn(2, TEXT, WIDTH),
        r"pooled_projections": lambda: torch.randn(2, WIDTH),
        r"encoder_(attention_)?mask": lambda: torch.ones(2, TEXT, dtype=torch.int64),
        r"img_shapes": lambda: [(1, 4, 4)] * 2,
        r"text_lens": lambda: torch.tensor([TEXT, TEXT]),
        r"class_labels": lambda: torch.tensor([1, 2]),
        r"(original|target)_size|crop_coords": lambda: torch.full((2, 2), float(SIDE)),
        r"num_frames": lambda: 1,
        r"height|width": lambda: 4,
        r"padding_mask": lambda: torch.zeros(1, 1, SIDE, SIDE),
        r"control_hidden_states": lambda: torch.randn_like(hidden),
    }
    maker = next((m for pattern, m in makers.items() if re.fullmatch(pattern, name)), None)
    absent = None if parameter.default is parameter.empty else parameter.default
    return maker() if maker else absent


def calls_of(model: Any) -> Iterator[dict[str, Any]]:
    first, *rest = inspect.signature(model.forward).parameters.items()
    video, image = (2, CHANNELS, FRAMES, SIDE, SIDE), (2, CHANNELS, SIDE, SIDE)
    shapes = video, (2, FRAMES, *image[1:]), image, (2, 16, CHANNELS), (2, CHANNELS, 16)
    for shape, axes, guided in itertools.product(shapes, (3, 4), (False, True)):
        call: dict[str, Any] = {first[0]: torch.randn(shape)}
        for name, parameter in rest:
            if name in ("img_ids", "txt_ids"):
                call[name] = torch.randint(4, (16 if name == "img_ids" else TEXT, axes)).float()
            elif name == "guidance":
                call[name] = torch.tensor([0.2, 0.5]) if guided else None
            elif parameter.kind is not parameter.VAR_KEYWORD:
                call[name] = argument(name, parameter, call[first[0]])
        yield call


def results(model: Any, call: dict[str, Any]) -> dict[str, Tensor]:
    dtype = next(model.parameters()).dtype
    call = pytree.tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, call)
    model.zero_grad()
    with torch.no_grad():  # which takes other paths
        inferred = pytree.tree_leaves(model(**call))[0]
    y = pytree.tree_leaves(model(**call))[0]
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype))
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return {"inference": inferred, "output": y.detach(), "gradients": torch.cat(gradients)}


def build(kind: Any) -> Any:
    """A stock model, arguments on which it runs, and its results; or None."""
    try:
        with torch.device("meta"):
            if kind(**settings_of(kind)).num_parameters() > MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = kind(**settings_of(kind)).eval()
    except Exception:  # these sizes do not suit it
        return None
    for parameter in model.parameters():  # gates start as zeros
        spread = max(parameter.shape[1:].numel(), 1) ** -0.5 if parameter.dim() > 1 else 0.1
        parameter.data = parameter.data * (parameter.dim() < 2) + spread * torch.randn_like(
            parameter
        )
    for call in calls_of(model):
        try:
            expected = results(model, call)
        except Exception:  # nor do these arguments
            continue
        if all(t.isfinite().all() for t in expected.values()):
            return model, call, expected
    return None


def errors(got: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {k: float((got[k].double() - v).norm() / v.double().norm()) for k, v in expected.items()}


def less_accurate(stock: Any, patched: Any, call: Any, exact: dict[str, Tensor]) -> str:
    """In bfloat16, against float64, or float32 where the model does not run in that."""
    stock, patched = stock.bfloat16(), patched.bfloat16()
    for dtype in (torch.float64, torch.float32):
        try:
            rounded = pytree.tree_map_only(
                Tensor, lambda t: t.bfloat16() if t.is_floating_point() else t, call
            )
            exact = results(copy.deepcopy(stock).to(dtype), rounded)
            theirs = errors(results(stock, call), exact)
        except RuntimeError:
            continue
        ours = errors(results(patched, call), exact)
        worse = [key for key in ours if not ours[key] <= MOST_ERROR * theirs[key]]
        return "".join(f"{k} has {ours[k] / theirs[k]:.2f} times the error" for k in worse[:1])
    return ""


def compare(stock: Any, call: Any, expected: dict[str, Tensor], verbose: bool) -> Outcome:
    patched = copy.deepcopy(stock)
    report = fusenorm.patch(patched)
    with fusenorm.trace() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("default", "Part of a .* runs unfused")
        wrong = [k for k, e in errors(results(patched, call), expected).items() if not e < 1e-4]
    for text in {str(warning.message) for warning in caught if "unfused" in str(warning.message)}:
        tqdm.write(text)
    if verbose:
        print(report)
    modulated = is_modulated(stock)
    # More than the last norm's, in each of the two forward passes.
    fused = sum("norm" in c.op and any(len(s) == 3 for s in c.shapes[1:]) for c in calls) > 2
    told = " ".join([*report.patched.values(), *report.skipped.values()]).lower()
    rope = any("rope" in c.op for c in calls)
    fault = f"{wrong[0]} is off" if wrong else less_accurate(stock, patched, call, expected)
    return Outcome(
        modulated,
        fused and "modulation" in told,
        rope or (False if "rope is not" in told else None),
        fault,
    )


def says_modulation(kind: Any) -> bool | None:
    """By the report on a model of the default sizes, without weights. None if it has none."""
    try:
        with torch.device("meta"):
            model = kind()
    except Exception:  # it has no default sizes
        return None
    report = fusenorm.patch(model)
    blocks = [text for name, text in report.patched.items() if re.search(r"\.\d", name)]
    return "modulation" in " ".join(blocks) if is_modulated(model) else None


def is_modulated(model: Any) -> bool:
    kinds = {type(m) for m in model.modules() if type(m).__module__.startswith("diffusers")}
    return any(MODULATION.search(inspect.getsource(kind)) for kind in kinds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="CLASS")
    named = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity(logging.CRITICAL)
    exported = {name: getattr(diffusers.models, name) for name in named or dir(diffusers.models)}
    kinds = {n: k for n, k in exported.items() if ".transformers." in getattr(k, "__module__", "")}
    kinds = {name: kind for name, kind in kinds.items() if hasattr(kind, "forward")}
    outcomes = {}
    for name, kind in tqdm(kinds.items(), disable=None, leave=False):
        if built := build(kind):
            try:
                outcomes[name] = compare(built[0], built[1], built[2], bool(named))
            except Exception as error:  # one model's fault is a result, and no reason to stop
                outcomes[name] = Outcome(fault=repr(error))

    modulated = {name for name, outcome in outcomes.items() if outcome.modulated}
    fused = {name for name in modulated if outcomes[name].fused}
    with_rope = {name for name, outcome in outcomes.items() if outcome.rope is not None}
    said = {name: says_modulation(kinds[name]) for name in kinds.keys() - outcomes.keys()}
    said = {name: answer for name, answer in said.items() if answer is not None}
    print(f"diffusers {diffusers.__version__}")
    for title, part, whole in (
        ("Built small", set(outcomes), set(kinds)),
        ("Modulation fused", fused, modulated),
        ("Of the others, by their reports", {name for name in said if said[name]}, set(said)),
        ("RoPE fused", {name for name in with_rope if outcomes[name].rope}, with_rope),
    ):
        print(f"{title}: {len(part)} of {len(whole)}. Not: {', '.join(sorted(whole - part))}.")
    faults = [f"{name} ({outcome.fault})" for name, outcome in outcomes.items() if outcome.fault]
    print(f"Wrong: {', '.join(faults) or 'none'}.")
    return int(bool(faults) or not (named or len(fused) >= LEAST_FUSED * len(modulated)))


if __name__ == "__main__":
    sys.exit(main())
