"""The README says what the committed results say, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
REPORT = ROOT / "results" / "report.html"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")])


def text_of(page):
    return " ".join(BeautifulSoup(page.read_text(), "html.parser").body.get_text().split())


def test_the_report_is_what_the_committed_tables_give(tmp_path):
    command = ["make", "--old-file=setup", "report", f"BIN={Path(sys.executable).parent}"]
    subprocess.run([*command, f"REPORT_DIR={tmp_path}"], cwd=ROOT, check=True, capture_output=True)
    assert text_of(tmp_path / "report.html") == text_of(REPORT), "Run make report."


def test_each_of_the_readmes_numbers_is_in_the_table_that_it_links_to():
    findings = re.findall(r"\[([^]]*%[^]]*)\]\((results/[^#)]*)#(\w+)\)", README)
    assert len(findings) >= 8
    for words, page, id in findings:
        section = (ROOT / page).read_text().split(f'<a id="{id}">')[1].split("\n## ")[0]
        shown = set(re.findall(r"\d+\.\d+", section))
        assert set(re.findall(r"\d+\.\d+", words)) <= shown, words
    linked = sum(len(re.findall(r"\d\.\d+%", words)) for words, *_ in findings)
    assert linked == len(re.findall(r"\d\.\d+%", README)), "A number has no link."


def test_the_readme_counts_the_accuracies_as_their_table_does():
    table = pd.read_csv(ROOT / "results/paper-cpu/tables/pfedla_agreement.csv")
    total = table.set_index("dataset").loc["All"]
    judged = total.agrees + total.higher + total.lower
    assert f"rerun {judged + total.fitted} of those accuracies" in README
    assert f"Of the accuracies that we ran, {total.fitted} are `Local`'s" in README
    assert f"Of the other {judged}, {total.agrees} agree" in README


def test_the_default_teams_table():
    means = pd.read_csv(ROOT / "benchmarks/results/default-select.csv").groupby("method")
    manual = (ROOT / "docs" / "your-models.md").read_text().replace("*", "")
    table = means[["auto", "hard"]].mean().sort_values("auto", ascending=False).T
    assert f"| Vote | `{'` | `'.join(table.columns)}` |" in manual
    for vote, row in table.iterrows():
        assert f"| `{vote}` | {' | '.join(map('{:.1f}'.format, row))} |" in manual


@pytest.mark.parametrize("picture", sorted(path.name for path in ROOT.glob("figures/*")))
def test_the_pictures_are_those_of_the_results(picture):
    theirs = ROOT / "results" / "paper-cpu" / "figures" / picture
    assert (ROOT / "figures" / picture).read_bytes() == theirs.read_bytes(), "Run make figures."


def prose(path):
    if path.suffix != ".ipynb":
        return path.read_text()
    cells = nbformat.read(path, 4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def anchors(page):
    text = prose(page)
    headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
    from_headings = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    return from_headings + re.findall(r'<a id="([^"]*)"', text)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(path):
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]*)#?([^)"]*)[)"]', prose(path))
    assert links or path.suffix == ".ipynb"
    for file, anchor in links:
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor
