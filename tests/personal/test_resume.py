"""A comparison that goes on from its results folder, each time with an empty cache."""

import json
import shutil

import pandas as pd
import pytest
from cells import Session, skip_rendering

from fedlib.errors import InputError
from fedlib.runs import manifest
from fedlib.runs.notebook import find

SMALL = {"profile": "smoke", "parts": "few", "partitions": "split1", "rounds": 2}
METHODS = ["pfedla", "fedbn"]


@pytest.fixture
def compare(tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "cache"))

    def run(name, **given):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        Session(find("09"), out=tmp_path / name, **SMALL | given).run()
        return manifest.read(tmp_path / name)["09_pfedla"]

    return run


def test_pieces_give_the_tables_and_captions_of_one_run(compare, tmp_path):
    given = {"model": "cnn", "resume": tmp_path / "pieces"}  # without BatchNorm, FedBN has a note
    assert compare("pieces", methods="fedbn", seeds=1, **given)["trained"] == 1
    pieces = compare("pieces", methods=METHODS, seeds=2, **given)
    whole = compare("whole", methods=METHODS, seeds=2, model="cnn")
    assert (pieces["trained"], whole["trained"]) == (3, 4)
    assert "BatchNorm" in whole["outputs"]["pfedla_final"]["table"]

    again = compare("pieces", methods=METHODS, seeds=2, **given)
    assert (again["trained"], again["data"]) == (0, whole["data"])
    for id, captions in whole["outputs"].items():
        assert again["outputs"][id] == captions
        ours, theirs = (pd.read_csv(tmp_path / f / f"tables/{id}.csv") for f in ("pieces", "whole"))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-6)


def test_a_new_run_ties_exactly_with_an_equal_one_that_was_read(compare, tmp_path):
    given = {"model": "cnn", "seeds": 1, "samples": 70, "resume": tmp_path / "out"}
    compare("out", methods="fedavg", **given)
    compare("out", methods=["fedavg", "fedbn"], against="fedavg", **given)
    assert pd.read_csv(tmp_path / "out/tables/pfedla_gains.csv").value.tolist() == [0]


def test_the_sweep_of_k_reads_the_compared_run_and_leaves_it_to_be_read(compare, tmp_path):
    given = {"methods": "heurpfedla", "seeds": 1, "resume": tmp_path / "pieces"}
    compare("pieces", **given)
    assert compare("pieces", **given, parts="kept_layers")["trained"] == 1
    assert compare("whole", seeds=1, parts="kept_layers")["trained"] == 2
    ours, theirs = (
        pd.read_csv(tmp_path / name / "tables/pfedla_main_table3.csv")
        for name in ("pieces", "whole")
    )
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-6)
    assert compare("pieces", **given)["trained"] == 0


def test_numbers_that_came_from_other_settings_are_never_read(compare, tmp_path):
    given = {"methods": "local", "seeds": 1, "resume": tmp_path / "out"}
    compare("out", **given)
    assert compare("out", **given, epochs=3)["trained"] == 1
    # Both are kept, though each command asked for only one.
    assert compare("out", **given)["trained"] == compare("out", **given, epochs=3)["trained"] == 0


def table(folder, id):
    return pd.read_csv(folder / "tables" / f"{id}.csv")


def edit_saved_runs(folder, **changes):
    path = folder / "runs/09_pfedla.jsonl"
    lines = [json.dumps(json.loads(line) | changes) for line in path.read_text().splitlines()]
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("to_train", "trained", "counts"),
    [(None, 2, [2, 2, 0]), ("missing", 1, [2, 2, 1]), ("nothing", 0, [2, 1, 1])],
)
def test_a_run_by_other_code_is_read_only_on_request_and_is_counted(
    compare, tmp_path, to_train, trained, counts
):
    given = {"methods": "local", "resume": tmp_path / "out"}
    compare("out", **given, seeds=1)
    first = table(tmp_path / "out", "pfedla_final")
    edit_saved_runs(tmp_path / "out", key="PersonalJob-of-other-code")
    assert compare("out", **given, seeds=2, to_train=to_train)["trained"] == trained
    runs = table(tmp_path / "out", "pfedla_runs")
    assert runs[["runs", "finished", "by_earlier_code"]].values.tolist() == [counts]
    final = table(tmp_path / "out", "pfedla_final")
    assert final.seed.nunique() == counts[1]
    pd.testing.assert_frame_equal(final.query("seed == 0"), first)


def test_training_nothing_still_collects_what_the_cache_has(compare, tmp_path):
    given = {"methods": "local", "resume": tmp_path / "out"}
    compare("elsewhere", methods="local", seeds=1)
    Session(find("09"), out=tmp_path / "out", **SMALL | given, seeds=2, to_train="nothing").run()
    assert compare("out", **given, seeds=2)["trained"] == 1


def test_the_protocols_runs_are_read_back_too(tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    found = []
    for attempt in ("first", "second"):
        monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / attempt))
        Session(find("17"), out=tmp_path / "out", resume=tmp_path / "out", seeds=1).run()
        found.append(table(tmp_path / "out", "pfedla_protocols"))
    assert manifest.read(tmp_path / "out")["17_protocols"]["trained"] == 0
    pd.testing.assert_frame_equal(*found)


def test_bad_input_is_refused_and_no_saved_run_is_lost(compare, tmp_path):
    given = {"methods": "local", "seeds": 1, "resume": tmp_path / "out"}
    with pytest.raises(InputError, match="to_train needs resume"):
        compare("out", methods="local", to_train="nothing")
    with pytest.raises(InputError, match="Did you mean 'missing'"):
        compare("out", **given, to_train="mising")
    with pytest.raises(InputError, match="No run has finished"):
        compare("out", **given, to_train="nothing")

    compare("out", **given)
    path = tmp_path / "out/runs/09_pfedla.jsonl"
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:50])
    with pytest.raises(InputError, match=r"Line 2 of .* is damaged"):
        compare("out", **given)
    assert path.read_bytes() == whole + whole[:50]
    path.write_bytes(whole.replace(b"\n", b"\r\n\r\n"))  # as git or an editor may leave it
    assert compare("out", **given)["trained"] == 0
    edit_saved_runs(tmp_path / "out", format=2)
    with pytest.raises(InputError, match="written by a newer fedlib"):
        compare("out", **given)
