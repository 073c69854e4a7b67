"""Write the tables and the plot of docs/performance.md from the benchmark's files in docs/results.

Each `<!-- NAME.json -->` marks where a table goes. With --check, fail if the page is out of date.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from fusenorm._bench import report

DOCS = Path(__file__).parents[1] / "docs"
PLACE = re.compile(r"(<!-- (\S+\.json) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(name: str) -> Any:
    return json.loads((DOCS / "results" / name).read_text())


def section(name: str) -> str:
    record = load(name)
    machine = record["machine"]
    others = {
        peer: version for peer, version in record["peers"].items() if version != machine["PyTorch"]
    }
    versions = {name: machine[name] for name in ("fusenorm", "PyTorch")} | others
    source = f"`{record['command']}` on {record['title']}, with " + ", ".join(
        f"{name} {version}" for name, version in versions.items()
    )
    if "steps" in record:
        return f"{source}. {record['subject']}.\n\n{report.step_table(record['steps'])}\n\n"
    rows = [report.Row(**row) for row in record["rows"]]
    parts = [f"{source}. Microseconds a call.", report.table(rows), report.tally(rows)]
    if "start-up" in record:
        parts.append(report.start_up(record["start-up"]))
    return "\n\n".join(filter(None, parts)) + "\n\n"


def main() -> int:
    page = DOCS / "performance.md"
    old = page.read_text()
    new = PLACE.sub(lambda found: found[1] + section(found[2]) + found[3], old)
    if sys.argv[1:] == ["--check"]:
        return int(new != old)
    page.write_text(new)
    record = load("widths.json")
    rows = [report.Row(**row) for row in record["rows"]]
    report.plot(rows, record["title"], DOCS / "images" / "widths.svg", sweep=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
