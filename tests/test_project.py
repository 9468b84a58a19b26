"""The project's own files agree with each other, and the wheel works away from the checkout."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"errors", "files", "seeds"},
    {"data", "models"},
    {"cohort"},
    {"oneshot", "personal"},
    {"runs", "report"},
    {"own"},
    {"cli", "__init__"},
]
# A run writes reports, and some reports describe a run's jobs.
PARTNERS = {"runs": {"report"}, "report": {"runs"}}


def test_the_conda_environment_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for extra in project["optional-dependencies"].values() for name in extra]
    wanted = {name.replace("torch>", "pytorch>") for name in project["dependencies"] + extras}
    environment = yaml.safe_load((ROOT / "environment.yml").read_text())
    tools = {f"python{project['requires-python']}", "pip", "editables"}
    assert set(environment["dependencies"]) == wanted | tools
    assert environment["channels"] == ["conda-forge", "nodefaults"]


@pytest.mark.parametrize("layer", range(1, len(LAYERS) - 1))
def test_imports_run_one_way(layer):
    below = set().union(*LAYERS[:layer])
    for package in LAYERS[layer]:
        for path in (ROOT / "fedlib" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "fedlib":
                    used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                    assert set(used) <= below | {package} | PARTNERS.get(package, set()), path


def test_the_wheel_carries_its_notebooks_and_runs_them(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    elsewhere.mkdir()

    def fedlib(*arguments):
        env = os.environ | {"PYTHONPATH": str(site), "FEDLIB_RESULTS": ""}
        command = [sys.executable, "-m", "fedlib.cli", *arguments]
        subprocess.run(command, cwd=elsewhere, env=env, check=True, capture_output=True)

    fedlib("reproduce", "--profile", "smoke", "--only", "01")
    assert "dedes_table5" in (elsewhere / "results" / "smoke" / "index.html").read_text()
    fedlib("notebooks")
    ours, theirs = (sorted(root.glob("notebooks/*.ipynb")) for root in (ROOT, elsewhere))
    assert [path.name for path in theirs] == [path.name for path in ours]
