"""Methods, selectors and models from a user's file, and what the cache makes of edits."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from fedlib.errors import InputError
from fedlib.experiments.federations import FederationCase, PersonalJob
from fedlib.models import build
from fedlib.oneshot import selector
from fedlib.oneshot.selectors import Uploads
from fedlib.personal import make_method
from fedlib.runs import sources
from fedlib.runs.keys import job_code, key
from fedlib.seeds import stream

ROOT = Path(__file__).parents[1]


@pytest.fixture
def mine(tmp_path):
    return Path(shutil.copy(ROOT / "notebooks" / "your_method.py", tmp_path / "my ideas.py"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def job(method, model="lenet"):
    return PersonalJob(
        FederationCase("digits", "split1", 3, 1, model, 1, 1, 8, 0, 30), make_method(method)
    )


def test_an_edit_changes_only_the_keys_of_what_uses_its_file(mine):
    def keys():
        return np.array(
            [key(job(*j)) for j in ([f"{mine}:Blend"], ["local", f"{mine}:GroupNet"], ["local"])]
        )

    assert job_code(job(f"{mine}:Blend"))
    first = keys()
    edit(mine, "sgd(self.lr)", "sgd(2 * self.lr)")
    second = keys()
    edit(mine, "GroupNorm(2, 8)", "GroupNorm(4, 8)")
    assert (first != second).tolist() == [True, True, False]
    assert (second != keys()).tolist() == [True, True, False]


def test_edits_of_the_library_retrain_only_what_they_could_change(tmp_path):
    package = Path(shutil.copytree(ROOT / "fedlib", tmp_path / "fedlib"))
    script = """
from fedlib.experiments.distillation import dense_job
from fedlib.experiments.federations import *
from fedlib.experiments.profile import load_profile
from fedlib.personal import make_method
from fedlib.runs.keys import job_code, key
case = FederationCase("digits", "split1", 3, 1, "lenet", 1, 1, 8, 0)
dense = dense_job(load_profile("smoke"), "homo", 0)
jobs = [PersonalJob(case, make_method(name)) for name in ("fedavg", "fedfomo")]
print(*map(key, [*jobs, dense.market, dense]), key(jobs[0], "cuda"))
"""

    def keys():
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        return np.array(
            subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env).split()
        )

    before = keys()
    edit(package / "personal/methods/fedfomo.py", '== "trained"', '!= "reference"')
    (package / "personal/methods/new.py").write_text("x = 1\n")
    edit(package / "data/partitions.py", "must be positive", "has to be positive")
    edit(package / "oneshot/market.py", "100 * ", "100.0 * ")
    assert (before != keys()).tolist() == [False, True, False, True, False]
    assert before[0] != before[-1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def Mine(:", "cannot be loaded.*SyntaxError"),
        ("\nimport absent_package", "at line 2.*absent_package"),
        ("class Mien: ...", "Did you mean 'Mien'"),
        ("class Mine: ...", "is not a method"),
        ("from fedlib.personal import Method\nclass Mine(Method): ...", "cannot be made.*apply"),
        ("from fedlib.personal import Method\nclass Mine(Method):\n mu: float = 1", "no dataclass"),
    ],
)
def test_a_broken_plug_in_is_named(tmp_path, source, message):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(InputError, match=message) as caught:
        make_method(f"{tmp_path / 'broken.py'}:Mine")
    assert "broken.py" in str(caught.value)


def test_a_plug_in_can_be_in_a_package_and_a_model_that_fails_is_named():
    assert make_method("fedlib.personal.methods.ditto:Ditto", lam=2).lam == 2
    with pytest.raises(InputError, match=r"torch\.nn:Linear failed when called"):
        build("torch.nn:Linear", (1, 8, 8), 3, stream(0))


def test_a_selector_sees_only_uploads_and_its_team_is_checked(mine):
    heads = [np.array([[x]]) for x in (0.0, 1.0, 5.0, 2.5)]
    market = Uploads(np.ones(4), np.array([9, 1, 1, 1]), heads, [np.zeros(1)] * 4, [""] * 4)
    assert selector(f"{mine}:farthest")(market, 3, stream(0)).tolist() == [0, 2, 3]
    for team in ([0, 0], [4], [0.5], [], [0, 1, 2], None):
        with pytest.raises(InputError, match="Return up to 2 different indices, from 0 to 3"):
            selector(lambda *_, team=team: team)(market, 2, stream(0))


def test_tune_then_sweep_a_plug_ins_setting_on_workers(mine, tmp_path, capfd):
    def fedlib(*arguments):
        command = [sys.executable, "-m", "fedlib.cli", *arguments]
        env = os.environ | {"FEDLIB_WORKERS": "2"}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    blend = "my ideas.py:Blend"
    changes = ["-p", "partitions", "noniid-lds", "-p", "alpha", "0.1", "--trials", "trials.csv"]
    began = time.monotonic()
    tuned = fedlib("tune", "--scale", "few", "--method", blend, "--method", "local", *changes)
    # A log gets each of the five bars as it opens and closes, and otherwise twice a minute.
    assert capfd.readouterr().err.count("so far") <= 10 + (time.monotonic() - began) / 30
    (tmp_path / "mine.yaml").write_text(tuned)
    section, trials = yaml.safe_load(tuned)["personal"], pd.read_csv(tmp_path / "trials.csv")
    assert (section["partitions"], section["few"]["alpha"]) == (["noniid-lds"], 0.1)
    assert trials.method.value_counts().to_dict() == {blend: 8, "local": 8}

    grid = {"profile": "mine.yaml", "methods": [[blend]], "parts": "few", f"{blend}.pull": [0, 1]}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump(grid))
    gathered = pd.read_csv(fedlib("sweep", "09", "grid.yaml", "--out", "swept").strip())
    assert set(gathered[f"param_{blend}.pull"]) == {0, 1}
    assert (tmp_path / "swept" / "figures" / "pfedla_final.png").exists()


def test_a_plug_in_trains_on_workers_as_it_does_here(mine, monkeypatch, tmp_path):
    from fedlib.runs.compute import compute

    jobs = [job(name, f"{mine}:GroupNet") for name in (f"{mine}:Blend", "local")]
    here, _ = compute(jobs)
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "other"))
    monkeypatch.setenv("FEDLIB_WORKERS", "2")
    monkeypatch.setattr("fedlib.runs.compute._WORTH_WORKERS", 0)
    away, trained = compute(jobs)
    assert [entry.cached for entry in trained] == [True, True]
    assert [run.correct.tolist() for run in away] == [run.correct.tolist() for run in here]
    assert compute(jobs)[1] == []


SELECTOR = """
{top}
def pick(market, K, rng):
    {inside}
    return [helper.CHOICE]
"""


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("import helper", "helper.py"),
        ("import helper", "helper/__init__.py"),
        ("import sys; sys.path.insert(0, __file__[:-7] + 'lib'); import helper", "lib/helper.py"),
        ("from tools import helper", "tools/helper.py"),
        ("import tools.helper; helper = tools.helper", "tools/helper.py"),
    ],
)
@pytest.mark.parametrize("where", ["top", "inside"])
def test_each_plug_in_runs_its_own_helper(line, file, where, tmp_path, monkeypatch):
    for choice, folder in enumerate(tmp_path / name for name in ("notebooks", "a", "b")):
        (folder / file).parent.mkdir(parents=True)
        (folder / "helper").mkdir(exist_ok=True)  # a plain folder hides no file
        (folder / file).write_text("from deeper import CHOICE\n")
        (deeper := folder / ("lib/deeper.py" if "lib" in file else "deeper.py")).write_text(
            f"CHOICE = {choice}\n"
        )
        (folder / "mine.py").write_text(SELECTOR.format(**{"top": "", "inside": "", where: line}))
    monkeypatch.syspath_prepend(tmp_path / "notebooks")  # as a kernel's folder is
    picks = [selector(f"{tmp_path / name / 'mine.py'}:pick") for name in "ab"]
    assert [pick.run(None, 1, None) for pick in picks] == [[1], [2]]

    files = set(sources.reach((picks[1].function,)))
    assert files == {tmp_path / "b" / "mine.py", tmp_path / "b" / file, deeper}
    deeper.write_text("CHOICE = 7\n")
    assert [pick.run(None, 1, None) for pick in picks] == [[1], [7]]


def test_workers_tell_two_helpers_apart_too(tmp_path, monkeypatch):
    from fedlib.runs.compute import compute

    for name, scale in {"a": 0, "b": 30}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"SCALE = {scale}\n")
        mine = Path(shutil.copy(ROOT / "notebooks" / "your_method.py", tmp_path / name))
        edit(mine, "sgd(self.lr)", "sgd(self.lr * helper.SCALE)")
        edit(
            mine,
            "def apply(self, state, now):\n",
            "def apply(self, state, now):\n        import helper\n",
        )
    monkeypatch.setenv("FEDLIB_WORKERS", "2")
    monkeypatch.setattr("fedlib.runs.compute._WORTH_WORKERS", 0)
    jobs = [job(f"{tmp_path / name}/your_method.py:Blend") for name in "ab"]
    (still, moved), trained = compute(jobs)
    assert [entry.cached for entry in trained] == [True, True]
    (untrained,), _ = compute([PersonalJob(jobs[0].case, make_method("local", lr=0))])
    assert untrained.correct.tolist() == still.correct.tolist() != moved.correct.tolist()


def test_a_library_in_any_folder_is_not_hashed_but_a_file_beside_it_is(tmp_path, monkeypatch):
    """As after `pip install --target`."""
    for file in ("target/big/__init__.py", "target/own_notes.py", "target/big-1.dist-info/RECORD"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("big/__init__.py,,\n" if "RECORD" in file else "")
    (tmp_path / "mine.py").write_text("import big, own_notes\ndef pick(): ...\n")
    monkeypatch.syspath_prepend(tmp_path / "target")
    files = sources.reach((selector(f"{tmp_path / 'mine.py'}:pick").function,))
    assert {path.name for path in files} == {"mine.py", "own_notes.py"}
