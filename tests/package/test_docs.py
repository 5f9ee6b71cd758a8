"""The code in the documents and docstrings runs as written."""

import doctest
import re
import subprocess
from pathlib import Path

import pytest
import torch

import torch_pcops
from tests.support import all_modules, run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    finished = run_python(script)
    assert finished.returncode == 0, finished.stderr


def test_c_example(tmp_path):
    source, library = tmp_path / "example.c", Path(torch_pcops.__file__).parent
    source.write_text(blocks(ROOT / "docs/c-api.md", "c")[-1])
    flags = [f"-I{ROOT / 'csrc'}", f"-L{library}", "-lpcops", f"-Wl,-rpath,{library}"]
    subprocess.run(["cc", source, *flags, "-o", tmp_path / "example"], check=True)
    assert subprocess.run(tmp_path / "example").returncode == 0


def test_docstring_examples():
    names = {"torch": torch, "torch_pcops": torch_pcops}
    results = [doctest.testmod(module, extraglobs=names) for module in all_modules()]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
