"""The pages of a results folder and the report: what they hold, and that their links open."""

import os
import posixpath
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, unquote

import pandas as pd
import pytest
import requests
from bs4 import BeautifulSoup
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedlib import report
from fedlib.errors import InputError
from fedlib.experiments import start
from fedlib.experiments.run import pages
from fedlib.report import markup, readme
from fedlib.runs import manifest

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "results"
FOLDERS = ["quick", "standard", "paper-cpu", "studies/learnt-weights"]


def parsed(page):
    text = page.read_text(encoding="utf-8")
    return BeautifulSoup(markup.html_of(text) if page.suffix == ".md" else text, "html.parser")


def local_links(soup):
    """The file and the anchor of each link and picture that is not on the web."""
    links = {tag.get("href") or tag.get("src") for tag in soup.select("a[href], img")}
    parts = [link.partition("#") for link in links if not link.startswith("https:")]
    return [(unquote(file), unquote(anchor)) for file, _, anchor in parts]


def write_table(out, value=1.5):
    run = start("toy", out=out)
    frame = pd.DataFrame({"dataset": ["digits"], "metric": "x", "value": value})
    run.table("t", frame, "A table.", rows=["dataset"], columns="metric")
    run.finish()


@pytest.fixture
def jupyter(tmp_path):
    """Asks a real Jupyter server, started in the checkout, for a path. Returns the status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    private = {f"JUPYTER_{name}_DIR": str(tmp_path) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | private | {"JUPYTER_TOKEN": token, "JUPYTER_NO_CONFIG": "1"}
    command = [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", "--port-retries=0"]
    log = subprocess.PIPE
    with (
        subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log, text=True) as server,
        requests.Session() as session,
    ):
        try:
            assert any("is running at" in line for line in server.stderr), "It did not start."
            session.trust_env = False  # no proxy
            session.headers["Authorization"] = f"token {token}"
            yield lambda path: session.get(f"http://127.0.0.1:{port}/{path}").status_code
        finally:
            server.kill()


def test_every_link_of_the_markdown_pages_opens_in_jupyter(jupyter):
    """JupyterLab opens a link through `api/contents`, and fetches a picture from `files`."""
    for folder in ["", "paper-cpu"]:  # the report, and one folder for all: they share a template
        soup = parsed(RESULTS / folder / "README.md")
        pictures = {unquote(image["src"]) for image in soup("img")}
        assert pictures
        for file in {file for file, _ in local_links(soup) if file}:
            path = quote(posixpath.normpath(posixpath.join("results", folder, file)))
            url = f"files/{path}" if file in pictures else f"api/contents/{path}?content=0"
            assert jupyter(url) == 200, url
            assert not file.endswith(".html"), "JupyterLab blocks the links in an HTML page."
    assert jupyter("api/contents/results/missing.md") == 404


@pytest.mark.parametrize(
    "name", ["README.md", "report.html", *(f"{folder}/index.html" for folder in FOLDERS)]
)
def test_links_lead_to_files_and_anchors_and_no_picture_is_embedded(name):
    page = RESULTS / name
    soup = parsed(page)
    assert soup("img") and all(image["src"].endswith(".png") for image in soup("img"))
    for file, anchor in local_links(soup):
        target = page.parent / file if file else page
        assert target.is_file(), file
        assert not anchor or f'id="{anchor}"' in target.read_text(encoding="utf-8"), anchor


@pytest.mark.parametrize("name", FOLDERS)
def test_the_committed_pages_are_what_the_tables_give(name):
    folder = RESULTS / name
    made = pages(folder, manifest.read(folder), {})
    assert list(made) == ["README.md", "index.html"], "README.md was edited: delete it."
    stale = [name for name, page in made.items() if page != (folder / name).read_bytes()]
    assert not stale, "Run make report."


def test_both_pages_say_the_same_and_link_the_figure(tmp_path):
    run = start("toy", out=tmp_path)
    fig, _ = report.panels(1)
    run.figure("f", fig, None, "A figure without numbers.")
    run.finish()
    markdown, html = parsed(tmp_path / "README.md"), parsed(tmp_path / "index.html")
    html.aside.decompose()
    assert markdown.get_text().split() == html.body.get_text().split()
    assert markdown.img["src"] == html.img["src"] == "figures/f.png"
    assert all((tmp_path / file).exists() for file, _ in local_links(markdown))


def test_published_rows_are_labelled_and_follow_ours():
    heading = parsed(RESULTS / "standard" / "README.md").find(id="dedes_table6")
    rows = heading.find_next("table").tbody("tr")
    (first,) = [i for i, row in enumerate(rows) if row.td.get_text().startswith("As published")]
    assert not any(row.em for row in rows[:first]) and all(row.em for row in rows[first + 1 :])
    assert "96.33" in [cell.get_text() for row in rows[first:] for cell in row("em")]


@pytest.mark.parametrize("own", [b"# My project\n", b"", "Café".encode("utf-16")])
def test_a_users_readme_is_kept(own, tmp_path, capsys):
    (tmp_path / "README.md").write_bytes(own)
    write_table(tmp_path, 1.25)
    write_table(tmp_path, 2.75)
    assert (tmp_path / "README.md").read_bytes() == own
    assert {page.name for page in tmp_path.glob("*.md")} == {"README.md", "README-fedlib.md"}
    assert "2.75" in (tmp_path / "README-fedlib.md").read_text(encoding="utf-8")
    assert "open its README-fedlib.md" in capsys.readouterr().out


def test_our_readme_is_replaced_until_the_user_edits_it(tmp_path):
    page = tmp_path / "README.md"
    write_table(tmp_path, 1.25)
    page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    write_table(tmp_path, 2.75)
    assert b"2.75" in page.read_bytes()
    edited = page.read_bytes() + b"My notes.\n"
    page.write_bytes(edited)
    write_table(tmp_path, 3.25)
    assert page.read_bytes() == edited


def test_a_link_or_a_folder_under_a_pages_name_is_the_users(tmp_path):
    (tmp_path / "README.md").symlink_to("elsewhere.md")
    (tmp_path / "README-fedlib.md").mkdir()
    assert readme.free_name(tmp_path) == "README-fedlib-2.md"


def test_a_released_folder_gains_a_readme_with_all_its_results(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "released" / "results", tmp_path / "old")
    write_table(folder)
    soup = parsed(folder / "README.md")
    assert "70.44 ± 17.64" in " ".join(soup.get_text().split())
    assert all(soup.find(id=id) for id in manifest.origins(manifest.read(folder)))
    assert all((folder / file).exists() for file, _ in local_links(soup))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.text(r"\`*_[]()<>|&$~#+-=!.:;1a ", min_size=1, max_size=8).filter(str.strip))
@example("<script>alert(1)</script>")
@example("[a](javascript:alert(1))")
@example("&lt; costs $5 or $6")
@example("1. a")
@example("---")
@example(r"a\|b")
def test_any_text_stays_text_as_a_paragraph_a_heading_and_a_cell(text):
    safe = markup.prose(text)
    page = f"{safe}\n\n## {safe}\n\n{markup.table([['a', 'b'], [safe, 'c']], labels=1)}\n"
    soup = BeautifulSoup(markup.html_of(page), "html.parser")
    assert [tag.get_text() for tag in (soup.p, soup.h2, soup.td)] == [" ".join(text.split())] * 3


@pytest.mark.parametrize("name", ["requirements.txt", "index.html"])
def test_a_folder_with_a_users_file_of_one_of_our_names_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"has a file {name}, which they would replace"):
        start("01_partitioning", out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
