"""Ordinary columns pass, and labels or files that would mislead are refused with their remedy."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from fedlib import InputError, personalize
from fedlib.data.sources.samples import lookalikes
from fedlib.seeds import stream
from fedlib.userfiles import commands
from fedlib.userfiles.personalizing.reading.preparation import read_samples

N = 600
CODE = stream(0, "code").integers(36, size=N)
SITE = stream(0, "site").integers(3, size=N)
ILL = np.array(["no", "yes"])[CODE % 2]
AMOUNTS = stream(0, "amounts").integers(500, 20_000, 36)
SOME = stream(0, "some").random(N) < 0.25


def table(**columns):
    noise = pd.DataFrame(stream(0).normal(size=(N, 3)).round(3), columns=list("abc"))
    return noise.assign(ill=ILL, site=SITE).assign(**columns)


def read(data, **flags):
    return read_samples(data, {"label": "ill", "client": "site"} | flags, None, True)


ORDINARY = {
    "codes that decide the label": (CODE % 12, "number"),
    "more codes that decide the label": (CODE % 20, "number"),
    "diagnoses that decide the label": ([f"D{code % 20}" for code in CODE], "category"),
    "a capital gain": (np.where(SOME, AMOUNTS[CODE], 0), "number"),
    "an income": (stream(1).integers(20_000, 200_000, N), "number"),
    "a sorted age": (np.sort(stream(1).integers(30, 80, N)), "number"),
    "wards of one site each": ([f"W{3 * (i % 6) + s}" for i, s in enumerate(SITE)], "category"),
    "a strong sign": ((CODE % 2 == 1) ^ (stream(1).random(N) < 0.05), "category"),
    "a rare sign": (np.arange(N) == 7, "category"),
    "each site's row numbers": (
        pd.Series(SITE).groupby(SITE).cumcount(),
        "ignored as an identifier",
    ),
    "seconds": (1_700_000_000 + 60 * np.arange(N), "ignored as an identifier"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_column_gets_its_role_with_no_flag(name):
    values, role = ORDINARY[name]
    samples = read(table(it=values))
    assert (samples.roles["it"], samples.group) == (role, None)


@pytest.mark.parametrize(
    ("values", "keep"),
    [
        (ILL, "category"),
        (CODE % 2, "number"),
        (np.where(CODE % 2, 0.5, -0.5), "number"),
        ((CODE % 2) ^ (np.arange(N) < 3), "number"),  # with a few slips
        (np.where(SOME, "", ILL), "category"),
        (np.where(CODE % 2, stream(1).random(N), np.nan), "number"),  # only the ill have one
    ],
)
def test_a_copy_of_the_label_is_refused_by_name_until_it_is_given_a_role(values, keep):
    with pytest.raises(InputError, match=f"out is a copy of the label.*--ignore out.*--{keep} out"):
        read(table(out=values))
    assert read(table(out=values), **{keep: "out"}).roles["out"] == keep
    assert read(table(out=values), ignore="out").group is None


def test_two_spellings_of_a_label_are_refused_in_a_table_and_in_arrays():
    labels = np.resize([">50K", "<=50K", ">50K."], N)
    with pytest.raises(InputError, match=r"labels '>50K' and '>50K\.' look like one"):
        read(table(ill=labels))
    with pytest.raises(InputError, match=r"labels '>50K' and '>50K\.' look like one"):
        read_samples({"x_train": np.eye(N, 2), "y_train": labels}, {}, None, True)


def test_lookalikes_differ_in_nothing_that_carries_meaning():
    for pair in (("> 50K", ">50K"), ("non-smoker", "Non smoker"), ("'yes'", "yes"), ("1", "1.")):
        assert lookalikes(pair) == [pair]
    assert lookalikes(["A+", "A-", "A", "a", "<5", ">5", "-1", "1", "1.5", "15", "1-5", "."]) == []


@pytest.mark.parametrize(
    "labels",
    [
        stream(0).normal(13, 1, N).round(2),
        np.arange(N) % 30 / 10,  # each value recurs
        stream(0).integers(10**6, size=N),
        np.r_[np.arange(N - 1) % 40 + 30, 91],  # an age
    ],
)
def test_a_measurement_as_the_label_is_called_one(labels):
    with pytest.raises(InputError, match=r"is a measurement.* fedlib only classifies"):
        read(table(ill=labels))


def test_a_measurement_as_an_arrays_label_is_called_one_but_many_classes_are_not():
    for labels in (np.arange(N) / 10, np.arange(N)):
        with pytest.raises(InputError, match=r"is a measurement.* fedlib only classifies"):
            read_samples({"x_train": np.eye(N, 2), "y_train": labels}, {}, None, True)
    assert len(read(table(ill=np.arange(N) % 100)).class_names) == 100
    assert read(table(ill=np.arange(N) % 3 / 2)).class_names == ("0", "0.5", "1")


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_row_names_without_a_header_cell_are_read_as_pandas_reads_them(tmp_path, delimiter):
    table()[:40].to_csv(path := tmp_path / "r.csv", sep=delimiter, index_label=False)
    ours, theirs = read(path), read(pd.read_csv(path, sep=delimiter))
    assert (ours.x.to_numpy() == theirs.x.to_numpy()).all() and (ours.y == theirs.y).all()


def test_other_rows_that_outrun_the_header_are_not_taken_for_row_names(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,ill,site\n1,no,x,\n2,no,x,\n3,yes,x,\n4,yes,x,\n")
    assert read(path).x.a.tolist() == ["1", "2", "3", "4"]
    path.write_text("a,ill,site\n1,5,no,x\n1,7,no,x\n2,5,yes,x\n3,5,yes,x\n")
    with pytest.raises(InputError, match="row 2: it has more cells than the header"):
        read(path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.csv", "b.csv"], r"2 \.csv files, such as a\.csv.*under one header"),
        (["a/d.npz", "b/d.npz"], r"2 \.npz files, such as a/d\.npz.*client_train"),
        (["all.csv", "plot.png"], r"Give that file: .*all\.csv"),
    ],
)
@pytest.mark.parametrize("columns", [{}, {"label": "ill"}])
def test_a_folder_of_data_files_is_told_how_to_join_them(tmp_path, files, message, columns):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path, columns, None, True)


def test_a_large_table_is_announced_before_its_cells_are_checked(tmp_path, monkeypatch):
    table().to_csv(path := tmp_path / "t.csv", index=False)
    monkeypatch.setattr("fedlib.userfiles.personalizing.reading.tables._SLOW_CELLS", 5 * N)
    monkeypatch.setattr("fedlib.userfiles.inputs.plain", None)
    options = f"--label ill --client site --out {tmp_path}/out".split()
    said = CliRunner().invoke(commands.personalize, [str(path), *options]).stderr
    assert said.splitlines() == [f"Reading {path}", "Checking 600 rows of 5 columns"]


def test_a_table_with_nothing_to_learn_from_is_told_so():
    with pytest.raises(InputError, match="Add features"):
        personalize(table(line=range(N))[["ill", "site", "line"]], label="ill", client="site")
