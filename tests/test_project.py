"""The project's own files agree with each other, and the wheel works away from the checkout."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import yaml

from fedlib.runs.version import VERSION

ROOT = Path(__file__).parents[1]
BASE = {"plugins", "errors", "files", "seeds", "validation"}
MACHINERY = BASE | {"data", "models", "cohort"}
METHODS = MACHINERY | {"oneshot", "personal"}
NOTEBOOKS = METHODS | {"report", "runs", "experiments"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, frozenset({"errors"})),
    "data": BASE,
    "models": BASE,
    "cohort": MACHINERY,
    "oneshot": MACHINERY,
    "personal": MACHINERY,
    "report": BASE,
    "runs": MACHINERY,
    "experiments": NOTEBOOKS,
    "userfiles": NOTEBOOKS,
    "cli": NOTEBOOKS | {"userfiles"},
    "__init__": BASE | {"userfiles"},
}


def imported_parts(path):
    """The parts of fedlib that a file imports, in functions and for type checking too."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            for alias in node.names:
                name = f"{resolve_name(source, package)}.{alias.name}" if source else alias.name
                if name.startswith("fedlib."):
                    yield name.split(".")[1]


def test_the_conda_environment_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    del project["optional-dependencies"]["peers"]  # only a benchmark uses JAX
    extras = [name for extra in project["optional-dependencies"].values() for name in extra]
    wanted = {name.replace("torch>", "pytorch>") for name in project["dependencies"] + extras}
    environment = yaml.safe_load((ROOT / "environment.yml").read_text())
    tools = {f"python{project['requires-python']}", "pip", "editables"}
    assert set(environment["dependencies"]) == wanted | tools
    assert environment["channels"] == ["conda-forge", "nodefaults"]


def test_the_citation_names_this_release():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == VERSION


def test_imports_run_one_way():
    """In particular, `runs` and `report` import neither each other nor a paper's methods."""
    wrong = []
    for path in sorted((ROOT / "fedlib").rglob("*.py")):
        part = path.relative_to(ROOT / "fedlib").parts[0].removesuffix(".py")
        allowed = MAY_IMPORT[part] | {part}
        wrong += [(path.name, part, used) for used in imported_parts(path) if used not in allowed]
    assert wrong == []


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
    for page in ("README.md", "index.html"):
        assert "dedes_table5" in (elsewhere / "results" / "smoke" / page).read_text()
    fedlib("notebooks")
    ours, theirs = (sorted(root.glob("notebooks/*.ipynb")) for root in (ROOT, elsewhere))
    assert [path.name for path in theirs] == [path.name for path in ours]
