"""Write the manual's figures from the benchmark's files in benchmarks.

Each `<!-- NAME -->` in one of the PAGES marks where a table goes. With --check, fail if a page is
out of date. With the name of a result file, print all of it.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fusenorm._bench import report
from fusenorm._bench.jobs.others import ALL
from fusenorm._bench.jobs.table import CONTENDERS, JOBS, OURS

ROOT = Path(__file__).parents[1]
RESULTS, IMAGES = ROOT / "benchmarks", ROOT / "docs/images"
PAGES = (ROOT / "docs/performance.md", RESULTS / "README.md")
PLACE = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WORKS = {
    "": "Qwen3-1.7B, bfloat16",
    "autocast": "the same, autocast",
    "LoRA": "the same, LoRA",
    "experts": "Qwen3-30B-A3B, 4 layers",
    "FLUX inference": "FLUX.1, 12 blocks",
    "Wan inference": "Wan 2.1, inference",
    "Wan training": "Wan 2.1, training",
}
WAYS = {
    "stock": "stock",
    "liger": "Liger",
    "compile": "torch.compile",
    "fusenorm.patch": "patch",
    "fusenorm.patch, keep_logits=False": "patch, no logits",
}
HEADLINES = {
    "sft": "SFT, Qwen3-1.7B",
    "small": "SFT, SmolLM2-135M",
    "packed": "SFT on packed samples",
    "hybrid-padded": "SFT, Qwen3.5-2B",
    "lora": "LoRA, Qwen3-8B",
    "qlora": "QLoRA, Qwen3-8B",
    "grpo": "GRPO, Qwen3-0.6B",
    "full": "Full batches, Qwen3-1.7B",
    "full-fp8": "the same with fp8=True",
    "classifier": "BERT classifier",
    "generate": "generate, one row",
    "generate-32": "generate, 32 rows",
}
# Cases that tell the same as a neighbour in the table of kernels.
REPEATS = re.compile(r".*fp8/32|add_rms_norm\+decode|decoding (4|16)$|.*(MXFP4|all three)")


def load(name: str) -> Any:
    return json.loads((RESULTS / name).read_text())


def grouped(name: str) -> dict[str, dict[str, Any]]:
    """A file of steps, by case and then by contender."""
    cases: dict[str, dict[str, Any]] = {}
    for label, row in load(name)["steps"].items():
        case, _, way = label.rpartition(": ")
        cases.setdefault(case, {})[way] = row
    return cases


def time_and_peak(row: dict[str, float] | None, time: str = "step, ms") -> str:
    return f"{row[time]:.1f} / {row['peak, GiB']:.1f}" if row else ""


def steps() -> str:
    works, lines = grouped("model.json"), [["ms / peak GiB", *WAYS.values()]]
    for work, title in WORKS.items():
        lines.append([title, *(time_and_peak(works[work].get(way)) for way in WAYS)])
    return report.markdown(lines)


def compared(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """From every jobs*.json. A job is from one run: the last file, by name, that has it."""
    runs = [grouped(path.name) for path in sorted(RESULTS.glob("jobs*.json"))]
    found = {job: ways for run in runs for job, ways in run.items()}
    if "full-fp8" in found:  # its peers run in 16 bits
        found["full-fp8"] = found["full"] | found["full-fp8"]
    return {job: found[job] for job in names if len(found.get(job, ())) > 1}


def speed_up(rows: dict[str, Any]) -> float | None:
    best = min(row["step, ms"] for way, row in rows.items() if way != OURS)
    return best / rows[OURS]["step, ms"] if OURS in rows else None


def jobs(names: Iterable[str] = JOBS) -> str:
    found = compared(names)
    ways = [way for way in CONTENDERS if any(way in rows for rows in found.values())]
    titles = [WAYS.get(way, way.title()) for way in ways]
    lines = [["ms / peak GiB", *titles, "over the best of these", "GPU busy, %", "start-up, s"]]
    for job, rows in found.items():
        ours = [rows.get(OURS, {}).get(column) for column in ("busy, %", "start-up, s")]
        more = map(report.duration, [speed_up(rows), *ours])
        lines.append([job, *(time_and_peak(rows.get(way)) for way in ways), *more])
    return report.markdown(lines)


def others() -> str:
    return jobs([job for job in ALL if job not in JOBS])


def generation() -> str:
    columns = "step, ms", "GPU busy, ms", "reading, ms", "prompt, ms"
    lines = [["ms", "a token", "GPU busy", "reading", "the prompt"]]
    for job, ways in grouped("jobs.json").items():
        if job in JOBS and JOBS[job].trainer is None:
            lines.append([job, *(report.duration(ways[OURS][column]) for column in columns)])
    return report.markdown(lines)


def fp8() -> str:
    ways = {"fusenorm.patch": "patch", "fusenorm.patch in FP8": "patch, FP8"}
    ways |= {f"torchao by {name}": f"torchao by {name}" for name in ("row", "tensor")}
    lines = [["ms / peak GiB", *ways.values()]]
    for case, rows in grouped("fp8-training.json").items():
        if "fusenorm.patch" in rows:
            found = {way.removesuffix(", compiled"): row for way, row in rows.items()}
            cells = [time_and_peak(found.get(way), "ms") for way in ways]
            lines.append([case or "four layers of Qwen3-8B", *cells])
    return report.markdown(lines)


def mixers() -> str:
    ways, columns = ("fusenorm", "flash-linear-attention"), ("from a graph, ms", "wall, ms")
    lines = [["ms, with backward", "GPU: fusenorm", "GPU: FLA", "wall: fusenorm", "wall: FLA"]]
    for case, rows in grouped("mixers.json").items():
        if case.endswith("+backward"):
            cells = [report.duration(rows[way][column]) for column in columns for way in ways]
            lines.append([case.removesuffix("+backward"), *cells])
    return report.markdown(lines)


def timed_cases() -> Iterator[tuple[str, float, float | None, dict[str, float]]]:
    """A name, and in microseconds our time, the floor and the peers'."""
    newer = load("latency.json")["rows"]
    cases = {row["case"] for row in newer}
    older = [row for row in load("h100.json")["rows"] if row["case"] not in cases]
    rows = [report.Row(**row) for row in older + newer]
    for case in dict.fromkeys(row.case for row in rows):
        row = max((row for row in rows if row.case == case), key=lambda row: row.rows * row.width)
        yield f"{case} {row.rows}x{row.width}", row.ours, row.copy, row.peers
    for name in ("losses", "experts", "modulation", "formats"):
        for case, ways in grouped(f"{name}.json").items():
            times = {way: 1e3 * row["ms"] for way, row in ways.items() if "fusenorm," not in way}
            yield case, times.pop("fusenorm"), times.pop("floor", None), times


def kernels() -> str:
    lines = [["microseconds", "fusenorm", "floor", "best peer", "which"]]
    for case, ours, floor, peers in timed_cases():
        if REPEATS.match(case):
            continue
        best = min(peers, key=peers.__getitem__, default="")
        lines.append([case, *map(report.duration, (ours, floor, peers.get(best))), best])
    return report.markdown(lines)


def files() -> str:
    lines = ["| File | Command | On |", "|---|---|---|"]
    for path in sorted(RESULTS.glob("*.json")):
        record = load(path.name)
        command = record["command"].partition(" --json")[0]
        lines.append(f"| [{path.name}]({path.name}) | `{command}` | {record['title']} |")
    return "\n".join(lines)


def whole(name: str) -> str:
    record = load(name)
    if "steps" in record:
        return f"{record['title']}. {record['subject']}.\n\n{report.step_table(record['steps'])}"
    rows = [report.Row(**row) for row in record["rows"]]
    return f"{record['title']}, microseconds.\n\n{report.table(rows)}\n\n{report.tally(rows)}"


def plot_steps(path: Path) -> None:
    works, figure = grouped("model.json"), Figure(figsize=(11, 5.4), layout="constrained")
    *panels, spare = figure.subplots(2, 4).flat
    for axes, (work, title) in zip(panels, WORKS.items(), strict=True):
        for index, (way, label) in enumerate(WAYS.items()):
            if row := works[work].get(way):
                style = {"marker": "os^D*"[index], "color": f"C{index}", "label": label, "s": 60}
                axes.scatter(row["peak, GiB"], row["step, ms"], **style)
        axes.set(title=title, xlabel="peak GiB", ylabel="ms a step")
        axes.set(xlim=(0, 1.1 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    spare.set_axis_off()
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center")
    save(figure, path)


def plot_jobs(path: Path) -> None:
    found, figure = compared(HEADLINES), Figure(figsize=(9, 6.4), layout="constrained")
    axes = figure.subplots()
    for index, way in enumerate(["liger", "compile", OURS]):
        places, gains = [], []
        for place, rows in enumerate(found.values()):
            if way in rows:
                present = [other for other in ("liger", "compile", OURS) if other in rows]
                places.append(place + 0.28 * (present.index(way) - (len(present) - 1) / 2))
                gains.append(rows["stock"]["step, ms"] / rows[way]["step, ms"])
        bars = axes.barh(places, gains, 0.26, label=WAYS[way], color=f"C{index + 1}")
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, label="stock")
    axes.set_yticks(range(len(found)), [HEADLINES[job] for job in found])
    axes.set(xlabel="times as fast as stock, on an H100")
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.hashsalt": "fusenorm"}):  # the same file each time
        figure.savefig(path, metadata={"Date": None})


def main(arguments: list[str]) -> int:
    if arguments and arguments != ["--check"]:
        print("\n\n".join(map(whole, arguments)))
        return 0
    makers = steps, jobs, others, generation, fp8, mixers, kernels, files
    tables = {make.__name__: make() for make in makers}
    for page in PAGES:
        old = page.read_text()
        new = PLACE.sub(lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", old)
        if not arguments:
            page.write_text(new)
        elif new != old:
            return 1
    if not arguments:
        plot_steps(IMAGES / "steps.svg")
        plot_jobs(IMAGES / "jobs.svg")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
