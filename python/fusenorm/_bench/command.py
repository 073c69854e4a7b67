"""The options of `fusenorm bench`, and its loop over the cases."""

import argparse
import dataclasses
import importlib.util
import json
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fusenorm import _info
from fusenorm._bench import (
    adamw,
    calls,
    cases,
    contenders,
    decoding,
    diffusion,
    diffusion_models,
    experts,
    formats,
    four_bit,
    fp8,
    layer,
    losses,
    mixers,
    model,
    report,
    sampling,
    timing,
)
from fusenorm._bench.jobs import contest, others, table

_STEPS = {
    "layer": layer,
    "losses": losses,
    "experts": experts,
    "modulation": diffusion,
    "formats": formats,
    "four_bit": four_bit,
    "fp8": fp8,
    "decoding": decoding,
    "adamw": adamw,
    "sampling": sampling,
    "mixers": mixers,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", nargs="+", default=[], help="cases, such as rms_norm or add_rms_norm+fp8/128")
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--shape", nargs="+", default=[], help="ROWSxWIDTH, such as 16384x4096")
    shapes.add_argument("--sweep", action="store_true", help="128 MB at widths from 64 to 16384")
    shapes.add_argument("--layer", action="store_true", help="a Llama-3-8B layer, also in FP8")
    shapes.add_argument(
        "--model",
        nargs="?",
        const="whole",
        default=False,
        choices=["whole", "layers", "diffusion"],
        help="whole steps with patch; or Qwen3's layers alone; or FLUX and Wan alone",
    )
    shapes.add_argument("--losses", action="store_true", help="the four losses, with their memory")
    shapes.add_argument(
        "--experts", action="store_true", help="a block of experts, and its kernels"
    )
    shapes.add_argument("--modulation", action="store_true", help="modulated norms, and gated_add")
    shapes.add_argument("--formats", action="store_true", help="INT8, FP4, and counts with FP8")
    shapes.add_argument("--four-bit", action="store_true", help="dequantising QLoRA's weights")
    shapes.add_argument("--fp8", action="store_true", help="layers with fp8=True, and its casts")
    shapes.add_argument("--decoding", action="store_true", help="the kernels of a decoding step")
    shapes.add_argument("--adamw", action="store_true", help="the optimiser's step, with clipping")
    shapes.add_argument("--sampling", action="store_true", help="top-k and top-p, for generate")
    shapes.add_argument("--mixers", action="store_true", help="the mixers of hybrid models")
    shapes.add_argument("--calls", action="store_true", help="the host's cost of each operation")
    shapes.add_argument(
        "--jobs",
        nargs="*",
        choices=list(others.ALL),
        metavar="NAME",
        help=f"trainers and generate, tiny on the CPU: {', '.join(others.ALL)}; default: all",
    )
    add("--depth", type=int, metavar="LAYERS", help="cut the models of --jobs to so many layers")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--device", choices=["cuda", "cpu"], help="default: the GPU if there is one")
    add(
        "--peers",
        nargs="*",
        choices=list(contenders.PEERS | table.PEERS),
        help="default: all installed",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="draw them, as .svg or .png")


def run(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device: cuda was asked for, but PyTorch sees no GPU")
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = getattr(torch, arguments.dtype)
    of_jobs = arguments.jobs is not None
    in_steps = any(getattr(arguments, name) for name in ("model", "calls", *_STEPS))
    if (of_jobs or in_steps) and (arguments.op or arguments.plot):
        raise ValueError("--op and --plot do not go with a benchmark of steps or of calls")
    if arguments.depth is not None and not of_jobs:
        raise ValueError("--depth goes only with --jobs")
    peers = (contest.installed_peers if of_jobs else _peers)(arguments.peers, device)
    _check_files(arguments.json, arguments.plot)
    machine = _info.facts()
    processor = (
        f"{machine['CPU']} ({machine['CPU instruction set']}, {machine['CPU threads']} threads)"
    )
    title = torch.cuda.get_device_name() if device.type == "cuda" else processor
    title += "" if of_jobs else f", {arguments.dtype}"  # each job has a dtype of its own

    def save(results: Mapping[str, object]) -> None:
        if arguments.json:
            command = shlex.join(["fusenorm", *sys.argv[1:]])
            record = {"command": command, "title": title, "machine": machine, "peers": peers}
            arguments.json.write_text(json.dumps({**record, **results}, indent=1) + "\n")

    torch.manual_seed(0)
    if of_jobs:
        contest.run(arguments.jobs, list(peers), arguments.depth, device, title, save)
    else:
        time = _time_steps if in_steps else _time_cases
        save(time(arguments, device, dtype, list(peers), title))


def _time_steps(
    arguments: argparse.Namespace,
    device: torch.device,
    dtype: torch.dtype,
    peers: list[str],
    title: str,
) -> dict[str, Any]:
    if arguments.calls:
        subject, results = calls.run(device, dtype)
    elif arguments.model == "diffusion":
        subject, results = diffusion_models.run(device, dtype, peers)
    elif arguments.model:
        subject, results = model.run(device, dtype, peers, arguments.model == "whole")
    else:
        chosen = next(module for name, module in _STEPS.items() if getattr(arguments, name))
        subject, results = chosen.run(device, dtype, peers)
    print(f"{title}. {subject}\n\n{report.step_table(results)}")
    return {"subject": subject, "steps": results}


def _time_cases(
    arguments: argparse.Namespace,
    device: torch.device,
    dtype: torch.dtype,
    peers: list[str],
    title: str,
) -> dict[str, Any]:
    selected = cases.select(device, arguments.op, arguments.shape, dtype, arguments.sweep)
    rows = []
    with tqdm(selected, unit="case", leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(f"{case.name} {case.shape}")
            rows.append(_time_case(case, peers, device))
    print(f"{title}, microseconds a call\n\n{report.table(rows)}\n\n{report.tally(rows)}".rstrip())
    for row in rows:
        for peer, reason in row.failures.items():
            print(f"{peer} failed on {row.case} {row.rows}x{row.width}: {reason}", file=sys.stderr)
    if arguments.plot:
        report.plot(rows, title, arguments.plot, arguments.sweep)
    results: dict[str, Any] = {"rows": [dataclasses.asdict(row) for row in rows]}
    if not (arguments.op or arguments.shape or arguments.sweep):
        results["start-up"] = timing.measure_start_up(device)
        print(f"\n{report.start_up(results['start-up'])}")
    return results


def _peers(wanted: list[str] | None, device: torch.device) -> dict[str, str]:
    installed = contenders.installed_peers(device)
    for name in wanted or []:
        if name not in contenders.PEERS:
            raise ValueError(f"--peers: {name} goes only with --jobs")
        if name not in installed:
            raise ValueError(f"--peers: {name} is not installed, or does not run on {device}")
    return {
        name: version for name, version in installed.items() if wanted is None or name in wanted
    }


def _check_files(results: Path | None, plot: Path | None) -> None:
    """Now, and not after minutes of timing."""
    for option, path in (("--json", results), ("--plot", plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option}: expected a file in a folder that exists, got {path}")
    if plot and plot.suffix not in (".svg", ".png"):
        raise ValueError(f"--plot: expected a .svg or .png file, got {plot}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def _time_case(case: cases.Case, peers: list[str], device: torch.device) -> report.Row:
    inputs = timing.make_inputs(case, device)
    expected = timing.expected_results(case, inputs[0])

    on_gpu = device.type == "cuda"
    by_wall: dict[str, timing.Step] = {}
    times: dict[str, float] = {}
    failures: dict[str, str] = {}

    def enter(name: str, function: contenders.Function) -> None:
        steps = [timing.step_of(function, one) for one in inputs]
        timing.check(case, steps[0], expected)
        if case.has("call") or not on_gpu:
            by_wall[name] = steps[0]
        elif case.has("between"):
            times[name] = timing.measure_between_products(steps[0], inputs[0])
        else:
            times[name] = timing.measure_on_gpu(case, steps)

    if on_gpu and not case.is_about_latency:
        times["copy"] = timing.measure_copy_on_gpu(case, len(inputs), device)
    elif not case.is_about_latency:
        by_wall["copy"] = timing.to_copy(case, device).clone
    enter("fusenorm", contenders.ours(case))
    for name in peers:
        try:
            if function := contenders.PEERS[name](case):
                enter(name, function)
        except Exception as error:  # a peer's limits are a result, and no reason to stop
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    times |= timing.wall_times(by_wall, device, turns=31)
    ours, copy = times.pop("fusenorm"), times.pop("copy", None)
    dtype = str(case.dtype).removeprefix("torch.")
    return report.Row(case.name, case.rows, case.width, dtype, ours, copy, times, failures)
