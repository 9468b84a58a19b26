"""The README says what the committed results say, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = ["README.md", "results/samples/README.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*"))]


def measured(id):
    return pd.read_csv(ROOT / "results" / "standard" / "tables" / f"{id}.csv")


def printed(corner):
    """The README's table with this first header, as {(row, column): text}."""
    block = re.search(rf"^\| {corner} \|.*\n(?:\|.*\n)+", README, re.MULTILINE)[0]
    header, _, *rows = [line.strip("| ").split(" | ") for line in block.splitlines()]
    return {(row[0], header[i]): row[i] for row in rows for i in range(1, len(header))}


def test_the_dedes_table():
    means = measured("dedes_table6").query("m == 100").groupby(["partition", "method"]).value.mean()
    assert printed("Partition") == {cell: f"{mean:.1f}" for cell, mean in means.items()}


def test_the_pfedla_table():
    final = measured("pfedla_final").query("metric == 'accuracy_pct'")
    column = final.clients.astype(str) + " clients, split " + final.partition.str[-1]
    means = final.groupby(["method", column]).value.mean()
    assert printed("Method") == {cell: f"{mean:.1f}" for cell, mean in means.items()}


def test_the_ledgers_summary():
    claims = measured("claims")
    counts = claims.verdict.value_counts()
    cells = printed("Verdict")
    for verdict, count in counts.items():
        assert cells[verdict.capitalize(), "Rows"] == str(count)
        named = re.findall(r"\b[DP]\d+[a-i]?\b", cells[verdict.capitalize(), "Among them"])
        assert named and set(named) <= set(claims.id[claims.verdict == verdict])


@pytest.mark.parametrize("picture", sorted(path.name for path in ROOT.glob("figures/*")))
def test_the_pictures_are_those_of_the_results(picture):
    theirs = ROOT / "results" / "standard" / "figures" / picture
    assert (ROOT / "figures" / picture).read_bytes() == theirs.read_bytes(), "Run make figures."


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_to_files_and_headings(page):
    path = ROOT / page
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]*)#?([^)"]*)[)"]', path.read_text())
    assert links
    for file, anchor in links:
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor
