"""A comparison that goes on from its tables, each time with an empty cache."""

import shutil

import pandas as pd
import pytest
from cells import Session, skip_rendering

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
    compare("out", methods="local", seeds=1, epochs=2)  # leaves the keys of three epochs behind
    assert compare("out", **given, epochs=3)["trained"] == 1
