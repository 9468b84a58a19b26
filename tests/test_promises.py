"""What later releases must keep: the documented API, the commands, and stored results."""

import inspect
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import yaml
from cells import Session, skip_rendering

from fedlib.cli import cli
from fedlib.experiments.rerun import compare_folders
from fedlib.experiments.run import Run, pages
from fedlib.runs import manifest
from fedlib.runs.notebook import Notebook, all_notebooks

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "released"


def documented():
    """Each name on the API page, with the object that it stands for."""
    page = (ROOT / "docs" / "api.md").read_text()
    names = []
    for module, cell in re.findall(r"^\| `(fedlib[\w.]*)` \| (.*?) \|", page, re.MULTILINE):
        names += [(module, name) for name in re.findall(r"`(\w+)`", cell)]
    found = {f"{module}.{name}": getattr(import_module(module), name) for module, name in names}
    return found | {f"run.{n}": getattr(Run, n) for n in re.findall(r"`run\.(\w+)\(", page)}


def is_called(item):
    is_raised = inspect.isclass(item) and issubclass(item, Exception)
    return inspect.isfunction(item) or (inspect.isclass(item) and not is_raised)


def surface():
    """The arguments of each function, the flags of each command, and the notebooks' parameters."""
    calls = {
        name: list(inspect.signature(item).parameters) if is_called(item) else []
        for name, item in documented().items()
    }
    for name, command in cli.commands.items():
        calls[f"fedlib {name}"] = [flag for option in command.params for flag in option.opts]
    calls |= {notebook.name: list(notebook.parameters) for notebook in all_notebooks()}
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())
    return calls | {"make": targets[1].split()}


def test_the_public_surface_is_the_recorded_one():
    """Add to public.yaml freely. Taking from it, or reordering arguments, breaks users."""
    assert surface() == yaml.safe_load((ROOT / "tests" / "public.yaml").read_text())


@pytest.mark.parametrize("profile", ["quick", "standard"])
def test_committed_results_open_whole(profile):
    folder = ROOT / "results" / profile
    records = manifest.read(folder)
    assert len(records) >= 16
    for record in records.values():
        for id, kinds in record["outputs"].items():
            files = [f"tables/{id}.csv"]
            files += [f"tables/{id}.md", f"tables/{id}.tex"] * ("table" in kinds)
            files += [f"figures/{id}.png", f"figures/{id}.pdf"] * ("figure" in kinds)
            assert [name for name in files if not (folder / name).is_file()] == []


@pytest.mark.parametrize("name", json.loads((RELEASED / "notebooks.json").read_text()))
def test_the_released_notebooks_run_unchanged(name, tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    code = json.loads((RELEASED / "notebooks.json").read_text())[name]
    tags = [frozenset({"parameters"}), *[frozenset()] * (len(code) - 1)]
    Session(Notebook(Path(name), tuple(code), (), tuple(tags)), out=tmp_path).run()
    assert list(manifest.read(tmp_path)) == [name]


def test_the_page_and_compare_read_a_released_results_folder(tmp_path):
    """The folder holds three notebooks' records and tables, as the first release wrote them."""
    folder = RELEASED / "results"
    html = " ".join(pages(folder, manifest.read(folder), {})["index.html"].decode().split())
    assert "70.44 ± 17.64" in html and "The mixed rule is at least as good as DeDES_CV" in html
    changed = shutil.copytree(folder, tmp_path / "changed") / "tables" / "dedes_table9.csv"
    table = pd.read_csv(changed)
    table.loc[(table.id == 2) & (table.partition == "homo"), "value"] -= 50
    table.to_csv(changed, index=False)
    found = compare_folders(folder, tmp_path / "changed")
    (moved,) = found.moved
    assert found.identical > 500 and moved.startswith("dedes_table9 homo, 2,")
    assert compare_folders(folder, ROOT / "results" / "standard").origins["Data"] == []
