"""A market that is saved in a results folder, and read back without the cache."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cells import Session, skip_rendering

from fedlib.errors import InputError
from fedlib.experiments.markets import packing
from fedlib.runs import keys, manifest
from fedlib.runs.notebook import find

SHIPPED = Path(__file__).parents[2] / "results" / "paper-cpu"


@pytest.fixture
def row(tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "cache"))

    def run(out, resume):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        session = Session(find("18"), out=tmp_path / out, resume=tmp_path / resume).run()
        trained = manifest.read(tmp_path / out)["18_published_row"]["trained"]
        return session.variables["market"], trained

    return run


def test_it_comes_back_whole_but_for_rounding_and_travels_to_another_folder(row, tmp_path):
    fresh, trained = row("first", resume="first")
    assert (trained, row("second", resume="first")[1]) == (1, 0)
    shutil.rmtree(tmp_path / "first/runs")
    read, trained = row("third", resume="second")
    assert trained == 0

    for name in ("scores", "sizes", "counts", "head_weights", "head_biases", "score_curves"):
        np.testing.assert_array_equal(getattr(read, name), getattr(fresh, name))
    np.testing.assert_array_equal(read.test.labels, fresh.test.labels)
    np.testing.assert_allclose(read.test.log_probabilities, fresh.test.log_probabilities, 1 / 15)
    for id in ("dedes_row", "dedes_row_choices", "dedes_row_claims"):
        tables = [pd.read_csv(tmp_path / f"{out}/tables/{id}.csv") for out in ("first", "third")]
        pd.testing.assert_frame_equal(*tables)


def test_rounding_goes_to_the_nearest_eighth_of_a_power_of_two():
    values = np.array([-1.06, -1.07, -1.97, -9.4, 0, -6e4], np.float16)
    assert packing._rounded(values).tolist() == [-1, -1.125, -2, -9, 0, -61440]


def test_rounding_never_changes_a_models_answer():
    logits = np.random.default_rng(0).normal(scale=0.1, size=(3, 500, 10))
    values = (logits - np.log(np.exp(logits).sum(2, keepdims=True))).astype(np.float16)
    rounded = packing._rounded(values)
    assert rounded.dtype == np.float16
    np.testing.assert_array_equal(rounded.argmax(2), values.argmax(2))


@pytest.mark.parametrize("harm", ["cut short", "deleted"])
def test_a_damaged_part_is_named_and_nothing_is_overwritten(row, tmp_path, harm):
    row("out", resume="out")
    (part,) = (tmp_path / "out").glob("runs/*/*/cohort-0.xz")
    if harm == "deleted":
        part.unlink()
    else:
        part.write_bytes(part.read_bytes()[:-40])
    before = (tmp_path / "out/manifest.json").read_bytes()
    with pytest.raises(InputError, match=r"is damaged: cohort-0.* Copy its folder"):
        row("out", resume="out")
    assert (tmp_path / "out/manifest.json").read_bytes() == before


def test_the_shipped_market_is_the_published_rows_and_opens_without_cifar(monkeypatch):
    def no_data(name):
        raise AssertionError(f"{name} was read")

    monkeypatch.setattr("fedlib.data.sources.outlines.load_dataset", no_data)
    (job,) = find("18").listing({"profile": "paper-cpu"}).jobs
    folder = SHIPPED / "runs/18_published_row" / keys.spec(job)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert sum(map(len, files.values())) <= 25e6
    market = packing.unpack(job, files)
    row = pd.read_csv(SHIPPED / "tables/dedes_row.csv").set_index("method")
    assert market.accuracy(range(200)) == pytest.approx(row.accuracy_pct["AS"])
    assert row.published_pct.notna().all()
