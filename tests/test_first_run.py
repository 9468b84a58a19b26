"""The first commands, on machines as they come."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from toys import finish, launch, write_notebook

from fedlib.data import load_dataset, outline
from fedlib.data.sources import DATASETS, LABELS
from fedlib.experiments import papers
from fedlib.experiments.rerun import committed_copy
from fedlib.models import build, flops
from fedlib.runs import estimate, manifest
from fedlib.runs.compute import compute
from fedlib.runs.notebook import find
from fedlib.runs.reproduce import prepare
from fedlib.seeds import stream

ROOT = Path(__file__).parents[1]

# It answers the set-up's questions as a Python of its version would, and logs the rest.
PRETEND_PYTHON = """#!/bin/sh
case "$*" in
*python_version*) echo {version};;
*version_info*) exit {too_old};;
*ensurepip*) exit {no_venv};;
*"-m venv"*) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python";;
-m*) echo "{version} $2" >>"$LOG";;
esac
"""


@pytest.fixture
def make(tmp_path):
    """Runs make in a new clone, with only the named Pythons on the path."""
    clone, programs = tmp_path / "my clone {1}", tmp_path / "bin"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    programs.mkdir()
    for name in ("make", "sh", "ls", "cksum", "cut", "find", "rm", "touch", "mkdir", "cp"):
        (programs / name).symlink_to(shutil.which(name))

    def install(path, version, no_venv=0):
        too_old = int(int(version.split(".")[1]) < 11)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRETEND_PYTHON.format(version=version, too_old=too_old, no_venv=no_venv))
        path.chmod(0o755)

    def run(*arguments, **environment):
        (log := tmp_path / "log").write_text("")
        env = {"PATH": str(programs), "LOG": str(log), "HOME": str(tmp_path)} | environment
        command = ["make", "reproduce", *arguments]
        done = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
        said = [line for line in done.stderr.splitlines() if not line.startswith("make")]
        return log.read_text().splitlines(), said

    run.install, run.programs, run.clone = install, programs, clone
    return run


def test_an_old_python_is_named_in_one_line_and_the_retry_works(make):
    make.install(make.programs / "python3", "3.9.2")
    make.install(make.programs / "newer", "3.12.1")
    make.install(make.clone / ".venv/bin/python", "3.9.2")  # as an earlier attempt left it
    ran, (line,) = make()
    assert ran == [] and line.startswith("fedlib needs Python 3.11 or later, and python3 is 3.9.2.")
    assert make("PYTHON=newer")[0] == ["3.12.1 pip", "3.12.1 fedlib.cli"]
    assert make() == (["3.12.1 fedlib.cli"], [])


def test_a_newer_python_on_the_path_is_used_and_a_working_environment_is_never_deleted(make):
    make.install(make.programs / "python3", "3.10.4")
    make.install(make.programs / "python3.12", "3.12.1")
    assert make()[0] == ["3.12.1 pip", "3.12.1 fedlib.cli"]
    make.install(make.programs / "other", "3.13.0")
    ran, (line,) = make("PYTHON=other")
    assert ran == [] and line.startswith(".venv has Python 3.12.1, and other is 3.13.0.")


def test_debians_python_without_venv_names_the_package(make):
    make.install(make.programs / "python3", "3.11.2", no_venv=1)
    ran, (line,) = make()
    assert ran == [] and line.endswith("apt install python3-venv")


def test_a_conda_environment_is_used_wherever_it_lies(make, tmp_path):
    make.install((conda := tmp_path / "my conda") / "bin/python", "3.13.0")
    (conda / "conda-meta").mkdir()
    for name in ("nbval-1.json", "pytorch-2.json"):
        (conda / "conda-meta" / name).touch()
    assert make(CONDA_PREFIX=str(conda))[0] == ["3.13.0 pip", "3.13.0 fedlib.cli"]
    assert not (make.clone / ".venv").exists()


def test_the_committed_tables_are_read_without_tarfiles_filter(monkeypatch):
    monkeypatch.delattr("tarfile.TarFile.extractall")  # `filter` came in Python 3.11.4
    with committed_copy("quick") as folder:
        assert "09_pfedla" in manifest.read(folder)
        assert (folder / "tables" / "pfedla_final.csv").exists()


def test_a_notebook_runs_in_an_ordinary_kernel_and_a_clean_environment(tmp_path):
    """Nothing is forked or imported beforehand, no thread count is set, and names have braces."""
    (home := tmp_path / "exp{1}").mkdir()
    notebook = Path(shutil.copy(find("10").path, home))
    env = {"PATH": os.defpath, "HOME": str(home), "TMPDIR": tempfile.gettempdir()}
    env |= {"PYTHONPATH": str(ROOT), "MPLCONFIGDIR": str(Path.home() / ".cache" / "matplotlib")}
    command = [sys.executable, "-m", "fedlib.cli", "reproduce", "--profile", "smoke"]
    command += ["--only", notebook.name, "--out", "run_{seed}", "-p", "lr", "0.003"]
    done = subprocess.run([*command, "--keep-outputs"], cwd=home, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert "personal.lr: 0.1 → 0.003" in done.stderr.decode()
    assert manifest.read(home / "run_{seed}")["10_heatmaps"]["trained"] > 0

    cells, before = (nbformat.read(path, 4).cells for path in (notebook, find("10").path))
    assert [cell.source for cell in cells] == [cell.source for cell in before]
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = json.dumps([cell.outputs for cell in code])
    assert "Digits" in outputs and "image/png" in outputs
    assert "so far" not in outputs and "Warning" not in outputs


def test_no_stored_output_has_a_warning_about_our_own_machinery():
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        outputs = json.dumps([cell.get("outputs") for cell in nbformat.read(path, 4).cells])
        for words in ("worker", "Traceback (most", "/tmp/"):
            assert words not in outputs, path.name


def test_a_published_row_is_priced_without_data_or_a_network(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FEDLIB_DATA", raising=False)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It used the network."))
    monkeypatch.setattr(estimate, "speed", lambda model, dataset: 1000)
    given = {"profile": "paper", "row": 2, "parts": "table6", "partitions": "homo", "seeds": 1}
    table, summary = estimate.dry_run(prepare(["06"], given, needs_data=False)[0])
    market, oracle = pd.read_csv(io.StringIO(table)).itertuples()

    # 145,600 letters: 70% train for 200 epochs. The 10% that validate each epoch and the 20% that
    # test cost 0.3 each, and all 200 models predict those that test.
    letters = 145_600
    expected = letters * (0.7 * 200 + 0.3 * (0.1 * 200 + 0.2 + 200 * 0.2))
    assert market.samples == pytest.approx(expected)
    forward = flops(build("vgg5", (1, 28, 28), 26, stream(0)), (1, 28, 28))
    assert market.flops == pytest.approx(3 * forward * expected)
    assert market.seconds == pytest.approx(expected / 1000, abs=0.1)
    assert (market.dataset, market.part, oracle.method) == ("EMNIST Letters", "table6", "Oracle")
    assert market.memory_mb > letters * 28 * 28 * 4 / 1e6 and market.megabytes > 0
    assert f"one worker on {market.timed_on}" in summary and "cores" in market.timed_on
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_dry_run_counts_a_job_that_names_no_clients_or_method():
    shared = {"notebook": "09", "part": "few", "dataset": "Digits", "model": "lenet"}
    costs = {"samples": 1, "flops": 1, "memory_mb": 1, "megabytes": 1.0, "seconds": 3600}
    described = {"clients": 10, "method": "FedAvg (lr=0.1 momentum=0)"}
    jobs = pd.DataFrame([shared | costs | described, shared | costs])
    _, named, unnamed = (line.split() for line in estimate._by_row(jobs).splitlines())
    assert named[:7] == [*shared.values(), "10", "FedAvg", "1"]
    assert unnamed == named[:4] + named[6:]


def test_the_outlines_have_the_sizes_of_the_papers_table_and_of_real_data():
    published = papers.published("dedes_table5").query("field in ['size', 'classes']")
    outlines = {LABELS[name]: outline(name) for name in DATASETS}
    for row in published.itertuples():
        data = outlines[row.dataset]
        assert int(row.value) == (len(data) if row.field == "size" else data.classes), row
    ours, real = outline("digits"), load_dataset("digits")
    assert (len(ours), ours.shape, ours.classes) == (len(real), real.shape, real.classes)


def test_a_dry_run_trains_nothing_and_knows_what_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "cache"))
    compute(find("02").listing({"partitions": "homo"}).jobs)
    entries = sorted(tmp_path.glob("cache/*/*"))
    options = ("--only", "02", "-p", "partitions", "homo,iid-dq", "--out", tmp_path / "out")
    code, said = finish(launch("reproduce", "--dry-run", *options))
    assert code == 0 and "2 job(s), 1 of them cached" in said
    assert "oneshot.main.partitions: [homo, iid-dq, noniid-lds, noniid-lk] → [homo, iid-dq]" in said
    assert sorted(tmp_path.glob("cache/*/*")) == entries and not (tmp_path / "out").exists()


def test_outputs_are_not_kept_in_a_notebook_that_was_edited_meanwhile(tmp_path):
    edit = "import pathlib\np = pathlib.Path({!r})\np.write_text(p.read_text().replace('pd', 'pa'))"
    notebook = write_notebook(tmp_path / "toy.ipynb", edit.format(str(tmp_path / "toy.ipynb")))
    code, said = finish(
        launch("reproduce", "--only", notebook, "--out", tmp_path, "--keep-outputs")
    )
    assert (code, "toy was edited while it ran" in said) == (2, True)
    assert "import pandas as pa" in notebook.read_text()
