"""Cells are run again and skipped, and values change. No file is lost, and no value is old."""

import shutil
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from cells import Session, skip_rendering
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from fedlib import Team
from fedlib.errors import InputError
from fedlib.runs.notebook import all_notebooks, find
from fedlib.runs.watch import CellWatch

BRIEF = {"13": {}, "14": {"rounds": 1, "method": "local"}, "16": {"budget": 1}}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    skip_rendering(monkeypatch)
    monkeypatch.setattr("fedlib.userfiles.personalizing.training.MAX_ROUNDS", 2)
    monkeypatch.setenv("FEDLIB_RESULTS", str(tmp_path))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("number", BRIEF)
def test_the_set_up_cell_can_be_run_again_before_any_other(number, tmp_path):
    session = Session(find(number), **BRIEF[number]).run()
    set_up, before = session.cell("= start("), contents(tmp_path)
    for cell in range(set_up + 1, len(session.notebook.code)):
        session.run([set_up, cell])
    assert before.keys() <= contents(tmp_path).keys()


def test_the_kept_team_outlives_the_kernel(tmp_path):
    variables = Session(find("13")).run().variables
    kept, members = variables["kept"], variables["team"].members["file"].tolist()
    variables.clear()
    assert kept.is_relative_to(tmp_path)
    assert Team.load(kept).members["file"].tolist() == members


@pytest.mark.parametrize("used_kernel", [False, True])
@pytest.mark.parametrize("number", ["13", "14"])
def test_ones_own_files_are_used_when_the_practice_is_skipped(number, used_kernel, tmp_path):
    session = Session(find(number), **BRIEF[number]).run()
    if number == "13":
        mine = shutil.copytree(session.variables["folder"], tmp_path / "mine")
        listing = (mine / "market.csv").read_text().splitlines()
        (mine / "market.csv").write_text("\n".join(listing[:6]))
        given = {"market": str(mine)}
        skipped = [session.cell("def their_network"), session.cell('"practice")')]
    else:
        x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
        np.savez(tmp_path / "mine.npz", x_train=x, y_train=y, client_train=["a", "b"] * 20)
        given, skipped = {"file": str(tmp_path / "mine.npz")}, [session.cell("np.savez")]
    earlier = contents(session.variables["run"].out)

    session = session if used_kernel else Session(find(number), **BRIEF[number])
    session.parameters |= given
    found = session.run(i for i in range(len(session.notebook.code)) if i not in skipped).variables
    if number == "13":
        assert len(found["team"].table) == 5
    else:
        assert found["result"].table["client"].tolist() == ["a", "b"]
    assert {path: path.read_bytes() for path in earlier} == earlier


@pytest.mark.parametrize(
    ("number", "change", "computing"),
    [
        ("13", {"K": 2}, "team = select("),
        ("14", {"method": "fedavg"}, "result = personalize("),
        ("16", {"rounds": 1}, "tune_methods(methods"),
        ("05", {"K": 2}, "run.compute("),
    ],
)
def test_a_changed_value_is_never_passed_over(number, change, computing):
    session = Session(find(number), **BRIEF.get(number, {}))
    cell = session.cell(computing)
    session.run(range(cell + 1)).run([0, cell])  # the same values are no change
    session.parameters |= change
    with pytest.raises(
        InputError, match=rf"{next(iter(change))} is now .*the cell that calls `start`"
    ):
        session.run([0, cell])


@pytest.mark.parametrize(
    ("number", "change", "again", "stopped", "old"),
    [
        ("02", {"epochs": 1}, [], "run.compute(", "jobs"),
        ("02", {"epochs": 1}, ["jobs = "], "summary = ", "markets"),
        ("13", {"K": 3}, [], "team.save(", "team"),
        ("14", {"rounds": 2}, [], "predict(models_folder", "models_folder"),
        ("16", {"rounds": 1}, [], "tune_methods(methods", "methods"),
        ("16", {"budget": 2}, ["def case_at", "jobs = "], '"your_method"', "results"),
    ],
)
def test_what_was_made_from_other_values_is_refused(number, change, again, stopped, old):
    session = Session(find(number), **BRIEF.get(number, {})).run()
    session.parameters |= change
    for _ in range(2):
        with pytest.raises(InputError, match=f"`{old}` is from before the parameters changed"):
            session.run([0, *map(session.cell, ["= start(", *again, stopped])])
    session.run()


@pytest.mark.parametrize("notebook", all_notebooks(), ids=lambda n: n.name)
def test_running_every_cell_again_is_never_refused(notebook):
    """Only the history is replayed, since the check reads nothing else."""
    history, variables = [], {}
    for seeds in (1, 2):
        for code in notebook.code:
            history.append(code)
            variables["seeds"] = seeds
            if "= start(" in code:
                variables["run"] = SimpleNamespace(
                    _watch=CellWatch(variables, ["seeds"], history, {})
                )
            if "run." in code:
                variables["run"]._watch.check()
    assert variables["run"]._watch._outdated <= {"run"}


def test_keeping_a_team_again_leaves_the_earlier_one():
    session = Session(find("13")).run()
    first = session.variables["kept"]
    assert session.run([session.cell("team.save(")]).variables["kept"] != first and first.exists()


@pytest.mark.parametrize("number", ["13", "14"])
def test_skipping_the_practice_without_ones_own_files_names_its_cell(number):
    session = Session(find(number))
    with pytest.raises(InputError, match="to practise on"):
        session.run([0, 1, session.cell("team = select(" if number == "13" else "result = pers")])


def test_another_cell_may_use_a_parameters_name():
    session = Session(find("01"), m=5).run([0, 1])
    session.execute("for m in range(3): pass")
    assert session.variables["run"].profile.oneshot.main.m == 5


def test_bad_input_shows_its_message_alone(capsys):
    shell = InteractiveShell(
        config=Config(HistoryManager={"enabled": False}), user_module=ModuleType("cell")
    )
    parameters, set_up, *_ = find("06").code
    shell.run_cell(parameters.replace("K = None", "K = 50"))
    assert isinstance(shell.run_cell(set_up).error_in_exec, InputError)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Error: K is 50, but") and line.endswith("Give a K from 1 to 10.")
