"""Runs the examples in the manual and the README."""

import doctest
from pathlib import Path

import pytest

import leafwise as lw
from leafwise import distributed
from test_docs import NAMES, run_doctest

pytestmark = pytest.mark.needs("torch", "jax", "mlx")

ROOT = Path(__file__).parents[1]
COMPILES = pytest.mark.needs(torch=">=2.13")
PAGES = [
    pytest.param(page, marks=[COMPILES] if "torch.compile(" in page.read_text() else [])
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if ">>>" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_pass(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text().replace("```\n", "\n")
    run_doctest(doctest.DocTestParser().get_doctest(text, dict(NAMES), page.name, str(page), 0))


def test_api_reference_lists_every_public_name():
    lines = (ROOT / "docs" / "reference.md").read_text().splitlines()
    listed = {line.removeprefix("::: leafwise.") for line in lines}
    assert set(lw.__all__) - listed == {"COMPILED"}
    assert {f"distributed.{name}" for name in distributed.__all__} <= listed
