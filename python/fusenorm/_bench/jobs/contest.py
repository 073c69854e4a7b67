"""Runs the chosen jobs with the chosen contenders, compares them, and prints the table."""

import dataclasses
import importlib.metadata
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence

import torch

from fusenorm._bench import report
from fusenorm._bench.jobs import processes
from fusenorm._bench.jobs.others import ALL
from fusenorm._bench.jobs.table import OURS, PEERS, STOCK, Job
from fusenorm._bench.steps import Results


def installed_peers(wanted: Sequence[str] | None, device: torch.device) -> dict[str, str]:
    """The version of each wanted peer that can run on this device. The others are reported."""
    if unknown := [name for name in wanted or [] if name not in PEERS]:
        raise ValueError(f"--peers: with --jobs, expected {', '.join(PEERS)}; got {unknown[0]}")
    versions = {}
    for name, peer in PEERS.items():
        if wanted is not None and name not in wanted:
            continue
        found = next(iter(importlib.metadata.distributions(name=peer.package)), None)
        if found and (device.type == "cuda" or not peer.needs_gpu):
            versions[name] = found.version
        else:
            print(f"{name} is not installed, or does not run on {device}", file=sys.stderr)
    return versions


def disagreements(got: Mapping[str, float], stock: Mapping[str, float]) -> list[str]:
    return [
        f"its {name} is {got[name]:.4g}, and stock's is {wanted:.4g}"
        for name, wanted in stock.items()
        if not abs(got[name] - wanted) <= (0.1 if "gradient" in name else 0.02) * abs(wanted)
    ]


def _sized(job: Job, depth: int | None, device: torch.device) -> Job:
    job = job if device.type == "cuda" else job.tiny()
    return job.with_depth(depth) if depth else job


def run(
    names: Sequence[str],
    peers: Sequence[str],
    depth: int | None,
    device: torch.device,
    title: str,
    save: Callable[[Mapping[str, object]], None],
) -> None:
    """Save after each contender. At the end, raise ValueError if a result cannot be trusted."""
    if depth is not None and depth < 1:
        raise ValueError(f"--depth: expected at least 1, got {depth}")
    subject = "Whole jobs" if device.type == "cuda" else "Whole jobs, with tiny models"
    subject += f", cut to a depth of {depth}" if depth else ""
    subject += "" if STOCK in peers else ", not checked against stock"
    entries = [
        (name, contender)
        for name in dict.fromkeys(names or ALL)
        for contender in (*peers, OURS)
        if contender != "unsloth" or ALL[name].lora
    ]
    outcomes = processes.run([(_sized(ALL[n], depth, device), c) for n, c in entries], device)
    rows: Results = {}
    details: dict[str, object] = {}
    stock: dict[str, dict[str, float]] = {}
    faults = []
    for (name, contender), outcome in zip(entries, outcomes, strict=True):
        label = f"{name}: {contender}"
        if isinstance(outcome, Exception):
            details[label] = {"failure": "".join(traceback.format_exception(outcome))}
            news = f"{label} failed: {type(outcome).__name__}: {outcome}".splitlines()[0]
            faults += [news] if contender in (STOCK, OURS) else []
        else:
            if contender == STOCK:
                stock[name] = outcome.checks
            wrong = disagreements(outcome.checks, stock.get(name, {}))
            faults += [f"{label} disagrees: {text}" for text in wrong]
            record = dataclasses.asdict(outcome)
            rows[label], details[label] = record.pop("figures"), record | {"disagreements": wrong}
            news = f"{label} takes {report.duration(rows[label]['step, ms'])} ms a step"
        print(news, file=sys.stderr)
        save({"subject": subject, "steps": rows, "details": details})
    if rows:
        print(f"{title}. {subject}\n\n{report.step_table(rows)}")
    if faults:
        raise ValueError("\n".join(faults))
