"""Users' own methods in the notebooks: same terms, true captions, and never old numbers."""

import importlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from cells import Session, skip_rendering

from fedlib.errors import InputError
from fedlib.experiments.federations import FederationCase, PersonalJob, tidy
from fedlib.oneshot import selector
from fedlib.personal import make_method
from fedlib.runs import manifest
from fedlib.runs.compute import cache_entries, compute, job_flops
from fedlib.runs.folders import default_out
from fedlib.runs.notebook import find

EXAMPLE = Path(__file__).parents[1] / "notebooks" / "your_method.py"
CASE = FederationCase("digits", "split1", 3, 1, "lenet", 2, 2, 8, 0, 60)
FEW = {"parts": "few", "partitions": "split1"}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    skip_rendering(monkeypatch)


def table(out, id):
    return pd.read_csv(out / "tables" / f"{id}.csv")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


COPIES = """
from fedlib.oneshot import dedes, rs, selector

def copy(market, K, rng):
    uploads = market.vectors(), market.scores, market.sizes
    return dedes(*uploads, K, rng, market.settings, market.architectures).team

def caller(market, K, rng):
    return selector("dedes")(market, K, rng)

def lots(market, K, rng):
    return rs(len(market), K, rng)
"""


def test_a_copy_of_a_selector_ties_it_exactly(tmp_path):
    (file := tmp_path / "copies.py").write_text(COPIES)
    names = ["dedes", "rs", *(f"{file}:{name}" for name in ("copy", "caller", "lots"))]
    Session(find("06"), out=tmp_path, parts="table6", selectors=names).run()
    rows = table(tmp_path, "dedes_table6").pivot_table("value", ["model", "partition"], "method")
    assert len(rows) == 5 and rows.DeDES.tolist() != rows.RS.tolist()
    assert rows["copy"].tolist() == rows.caller.tolist() == rows.DeDES.tolist()
    assert rows.lots.tolist() == rows.RS.tolist()


def test_two_plug_ins_with_one_label_are_refused(tmp_path):
    files = [shutil.copy(EXAMPLE, tmp_path / name) for name in ("a.py", "b.py")]
    with pytest.raises(InputError, match="Two of those compared are called farthest"):
        Session(
            find("06"), out=tmp_path, parts="table6", selectors=[f"{f}:farthest" for f in files]
        ).run()
    with pytest.raises(InputError, match="Two methods are called Blend"):
        tidy.named_runs({PersonalJob(CASE, make_method(f"{f}:Blend")): None for f in files})


def test_a_caption_says_tuned_only_of_methods_that_were():
    def origin(**given):
        given |= {"profile": "quick", "dataset": "digits"}
        return find("09").listing(given).profile.origin_of_compared()

    tuned = "Settings were tuned on validation data of FashionMNIST."
    assert origin() == tuned
    assert origin(methods=[f"{EXAMPLE}:Blend", "local"]) == f"{tuned} Not tuned: Blend."
    assert origin(settings={"local": {"lr": 1}}) == f"{tuned} Set by hand: local's lr."


def test_a_caption_names_an_untuned_method_that_runs_on_only_one_dataset():
    profile = find("09").listing({"profile": "paper-cpu"}).profile
    assert "fedbn" not in profile.personal.methods  # only the CIFAR datasets add it
    untuned = profile.origin_of_compared().partition("Not tuned: ")[2]
    assert untuned == "Local, FedAvg, pFedMe, FedFomo, Pooled, FedBN."


@pytest.mark.parametrize("name", ["Mine", '"Mine"', '"__main__:Mine"'])
def test_a_method_from_a_cell_runs_and_a_copy_ties(name, tmp_path):
    notebook = find("09")
    cell = "from fedlib.personal.methods.local import Local\nclass Mine(Local): pass\n"
    cell += f"methods = [{name}, 'local']\n"
    notebook = replace(
        notebook, code=(notebook.code[0], cell + notebook.code[1], *notebook.code[2:])
    )
    assert len(notebook.listing(FEW).jobs) == 2
    Session(notebook, out=tmp_path, **FEW).run()
    final = table(tmp_path, "pfedla_final").query("metric == 'accuracy_pct'")
    assert final.method.tolist() == ["Mine", "Local"] and final.value.nunique() == 1
    assert manifest.read(tmp_path)[notebook.name]["parameters"]["methods"] == ["Mine", "local"]


def test_an_unknown_method_says_how_to_name_ones_own():
    with pytest.raises(InputError, match=r"file\.py:Name.* Or define its class in a cell above"):
        find("09").listing({"methods": "Mine"})


@pytest.fixture
def helped(tmp_path, monkeypatch, request):
    """Blend, whose rate is scaled by a file beside it; and that file."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"helper_{tmp_path.name}"
    (helper := tmp_path / f"{name}.py").write_text("SCALE = 1\n")
    mine = Path(shutil.copy(EXAMPLE, tmp_path / f"mine_{tmp_path.name}.py"))
    edit(mine, "sgd(self.lr)", f"sgd(self.lr * {name}.SCALE)")
    where = getattr(request, "param", "from torch import nn\n")
    edit(mine, where, f"{where}{' ' * 8 * where.startswith('def')}import {name}\n")
    for file in (helper, mine):
        os.utime(file, (0, 0))  # older than this process
    return mine, helper


def right_answers(method):
    return compute([PersonalJob(CASE, method)])[0][0].correct.tolist()


def test_an_edit_of_a_helper_gives_the_new_numbers(helped):
    mine, helper = helped
    before = right_answers(make_method(f"{mine}:Blend", lr=0.1))
    edit(helper, "1", "0")
    after = right_answers(make_method(f"{mine}:Blend", lr=0.1))
    assert before != after == right_answers(make_method("local", lr=0))


@pytest.mark.parametrize("loaded_again", [False, True])
def test_a_method_that_was_made_before_an_edit_is_refused(helped, loaded_again):
    mine, _ = helped
    right_answers(method := make_method(f"{mine}:Blend"))
    edit(mine, "self.lr *", "2 * self.lr *")
    if loaded_again:
        make_method(f"{mine}:Blend")
    with pytest.raises(InputError, match=rf"{mine.name} has changed.*Restart the kernel"):
        right_answers(method)


@pytest.mark.parametrize(
    "helped", ["from torch import nn\n", "def apply(self, state, now):\n"], indirect=True
)
def test_an_edit_of_what_python_itself_imported_asks_for_a_restart(helped):
    mine, helper = helped
    right_answers(importlib.import_module(mine.stem).Blend())
    edit(helper, "1", "0")
    with pytest.raises(InputError, match=rf"{helper.name} has changed.*Restart the kernel"):
        right_answers(importlib.import_module(mine.stem).Blend())


def test_a_selector_runs_as_its_file_is_now(tmp_path):
    (file := tmp_path / "first.py").write_text("def pick(market, K, rng): return [0]\n")
    pick = selector(f"{file}:pick")
    edit(file, "[0]", "[1]")
    assert pick.run(None, 1, None) == [1]


def test_16_takes_another_label_and_a_path_from_home_and_lists_all_its_work(tmp_path, monkeypatch):
    edit(Path(shutil.copy(EXAMPLE, tmp_path / "own.py")), '"Blend"', '"Ours"')
    monkeypatch.setenv("HOME", str(tmp_path))
    given, done = {"file": "~/own.py", "budget": 5}, set()

    def entries(jobs):
        done.update(jobs)
        return cache_entries(jobs)

    monkeypatch.setattr("fedlib.experiments.run.cache_entries", entries)
    Session(find("16"), out=tmp_path, **given).run()
    assert set(table(tmp_path, "your_gains").method) == {"Ours"}
    assert "Blend" not in str(manifest.read(tmp_path)["16_your_method"]["outputs"])
    listed = set(find("16").listing(given).jobs)
    assert len(listed) == len(done)
    assert sum(map(job_flops, listed)) == pytest.approx(sum(map(job_flops, done)))


@pytest.mark.parametrize(
    ("notebook", "name", "path"),
    [
        ("13", "market", "data/models"),
        ("14", "file", "data/heart.csv"),
        ("14", "file", "data/sites.npz"),
        ("16", "file", "data/mine.py"),
        ("01", "dataset", "data/own.npz"),
        ("01", "profile", "data/own.yaml"),
    ],
)
def test_a_missing_file_is_named_by_where_it_was_looked_for(
    notebook, name, path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as caught:
        Session(find(notebook), out=tmp_path, **{name: path}).run()
    assert str(tmp_path / path) in str(caught.value)


def test_results_go_under_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDLIB_RESULTS")
    monkeypatch.chdir(tmp_path)
    assert default_out("quick", {}) == tmp_path / "results" / "quick"
    monkeypatch.chdir(EXAMPLE.parent)
    assert default_out("quick", {}) == EXAMPLE.parents[1] / "results" / "quick"
