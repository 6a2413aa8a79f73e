"""The examples and the code in the docs run, and the docs' relative links resolve."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if PYTHON_BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    code = "\n".join(PYTHON_BLOCK.findall(page.read_text("utf-8")))
    if "haiku" in code:
        pytest.importorskip("haiku")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(code, "utf-8")
    assert runpy.run_path(str(script), run_name="__main__").keys() & {"ek", "ej", "elukit"}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_relative_links_resolve(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", PYTHON_BLOCK.sub("", page.read_text("utf-8"))
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "library",
    ["pytorch", *(pytest.param(name, marks=pytest.mark.slow) for name in ("flax", "haiku"))],
)
def test_a_digits_example_reaches_90_percent_accuracy(library, capsys):
    if library == "haiku":
        pytest.importorskip("haiku")
    runpy.run_path(str(ROOT / "examples" / f"{library}_digits.py"), run_name="__main__")
    assert float(re.findall(r"0\.\d+|1\.0+", capsys.readouterr().out)[-1]) > 0.9
