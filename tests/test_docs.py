"""The README says what the committed results say, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
REPORT = ROOT / "results" / "report.html"
PAGES = ["README.md", "CHANGELOG.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]


def measured(folder, id):
    return pd.read_csv(ROOT / "results" / folder / "tables" / f"{id}.csv")


def text_of(page):
    return " ".join(BeautifulSoup(page.read_text(), "html.parser").body.get_text().split())


def test_the_report_is_what_the_committed_tables_give(tmp_path):
    command = ["make", "--old-file=setup", "report", f"BIN={Path(sys.executable).parent}"]
    subprocess.run([*command, f"REPORT_DIR={tmp_path}"], cwd=ROOT, check=True, capture_output=True)
    assert text_of(tmp_path / "report.html") == text_of(REPORT), "Run make report."


def test_the_readmes_intervals_are_the_reports():
    pattern = r"−?\d+\.\d ± \d+\.\d"
    quoted = set(re.findall(pattern, README))
    assert quoted and quoted <= set(re.findall(pattern, text_of(REPORT)))


def test_the_default_teams_table():
    means = pd.read_csv(ROOT / "benchmarks/results/default-select.csv").groupby("method")
    manual = (ROOT / "docs" / "your-files.md").read_text().replace("*", "")
    table = means[["auto", "hard"]].mean().sort_values("auto", ascending=False).T
    assert f"| Vote | `{'` | `'.join(table.columns)}` |" in manual
    for vote, row in table.iterrows():
        assert f"| `{vote}` | {' | '.join(map('{:.1f}'.format, row))} |" in manual


def test_the_ledgers_summary():
    counts = measured("standard", "claims").query('kind == "the paper\'s"').verdict.value_counts()
    summary = "{holds} rows that hold, {contradicted} contradicted and {undecided} undecided"
    assert summary.format(**counts) in README


@pytest.mark.parametrize("picture", sorted(path.name for path in ROOT.glob("figures/*")))
def test_the_pictures_are_those_of_the_results(picture):
    theirs = ROOT / "results" / "paper-cpu" / "figures" / picture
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
