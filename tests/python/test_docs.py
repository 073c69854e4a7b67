"""The Python code in the README and the manual runs as it stands."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fusenorm

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", BLOCKS)
def test_example_runs(code, monkeypatch):
    if "diffusers" in code:
        pytest.importorskip("diffusers", reason="only the newest releases include it")
    for package in re.findall(r"^import (lightning|sentence_transformers)", code, re.MULTILINE):
        pytest.importorskip(package)
    op = fusenorm.ops.rms_norm
    monkeypatch.setattr(op, "backends", dict(op.backends))
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_cpp_code_is_the_example_s():
    blocks = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    for code, name in zip(blocks, ["normalise", "fp8", "rope"], strict=True):
        assert textwrap.indent(code, "  ") in (ROOT / f"examples/cpp/{name}.cpp").read_text()


def test_the_performance_page_shows_the_stored_results():
    assert (
        subprocess.run([sys.executable, ROOT / "scripts/performance_page.py", "--check"]).returncode
        == 0
    )
