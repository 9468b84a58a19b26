"""Each notebook shows the committed results of a full run, and its links lead to them."""

import re
from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
PATHS = sorted(NOTEBOOKS.glob("*.ipynb"))
WITHOUT_EXPERIMENTS = ("00", "13", "14")
FULL_RUN = "### In the full run"

each_notebook = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


def prose(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"]


def links(text):
    """The file and the anchor of each relative link or image."""
    return re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", text)


def table_rows(text):
    return [line for line in text.splitlines() if line.startswith("|")]


def evidence(path):
    return [text.partition(FULL_RUN)[2] for text in prose(path) if FULL_RUN in text]


@pytest.mark.parametrize(
    "path", [p for p in PATHS if not p.name.startswith(WITHOUT_EXPERIMENTS)], ids=lambda p: p.stem
)
def test_the_evidence_is_a_full_runs_and_its_copied_tables_are_exact(path):
    sections = evidence(path)
    assert sections
    for text in sections:
        files = [file for file, _ in links(text) if file.startswith("../results/")]
        assert files, text
        assert {file.split("/")[2] for file in files} <= {"standard", "paper-cpu", "studies"}
        linked = [(NOTEBOOKS / file).read_text() for file in files if file.endswith(".md")]
        for paragraph in text.split("\n\n"):
            if table := table_rows(paragraph):
                assert table in map(table_rows, linked), "Copy the linked table again."
