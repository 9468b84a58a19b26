"""What `predict` refuses, what it only counts, and which files it trusts."""

import io
import json
import runpy
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn

from fedlib import InputError, personalize, predict
from fedlib.personal import make_method
from fedlib.seeds import stream
from fedlib.userfiles import commands

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"method": "fedavg", "rounds": 1, "label": "ill", "client": "site"}
HANDED = ("personalize.json", "client_model.py", "models/x.safetensors")


def patients(n=600):
    """Only site z has an ICU, and it never measures sugar. `beds` describes the site."""
    rng, site = stream(0), np.resize(["x", "y", "z"], n)
    return pd.DataFrame(
        {
            "weight": rng.normal(75, 9, n).round(1),
            "sex": rng.choice(["Male", "Female"], n, p=[0.8, 0.2]),
            "pain": rng.choice([1, 2, 3, 4], n, p=[0.05, 0.2, 0.25, 0.5]),
            "smokes": rng.integers(2, size=n),
            "sugar": np.where(site == "z", np.nan, rng.lognormal(4.6, 0.3, n).round(1)),
            "ward": np.where(site == "z", rng.choice(["ICU", "east"], n), "east"),
            "beds": np.resize([120, 200, 310], n),
            "ill": rng.choice(["no", "yes"], n),
            "site": site,
        }
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    out = tmp_path_factory.mktemp("saved")
    options = QUICK | {"method": ["local", "fedavg"], "number": "beds", "category": "ward"}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("fedlib.userfiles.personalizing.choice._picture", lambda *_: b"")
        personalize(patients(), out=out, **options)
    return out


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def plain_predict(folder):
    return runpy.run_path(str(folder / "client_model.py"))["predict"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("sex", lambda c: c.str[0], "do not know"),
        ("sex", lambda c: c.map({"Male": 1, "Female": 0}), "do not know"),
        ("sex", lambda c: c.replace("Female", "F"), "do not know"),
        ("smokes", lambda c: c + 1, "do not know"),
        ("pain", lambda c: c - 1, "do not know"),  # only one row in twenty has the new code
        ("weight", lambda c: 0, "do not know"),
        ("weight", lambda c: c * 2.2, "same units"),
        ("sugar", lambda c: c / 18, "same units"),
        *[(name, lambda c: "", "is empty") for name in ("sex", "pain", "weight", "sugar")],
    ],
)
def test_a_column_that_is_unlike_trainings_is_refused_by_name(saved, name, change, cause):
    table = patients()
    table[name] = change(table[name])
    with pytest.raises(InputError, match=f"The data: {name} .*{cause}"):
        predict(saved, table)
    with pytest.raises(ValueError, match=f"^{name} .*{cause}"):
        plain_predict(saved)("x", table)


def test_a_change_at_one_site_is_not_lost_among_the_others(saved):
    table = patients()
    table = table[(table.site != "y") | (table.index < 60)]
    with pytest.raises(InputError, match="sugar is empty in 20 of 20 rows of client 'y'"):
        predict(saved, table.assign(sugar=table.sugar.mask(table.site == "y")))


def test_rows_that_are_only_few_or_one_sided_are_answered_as_among_all(saved):
    table = patients()
    chosen = [table.site == "z", table.sex == "Female", table.weight > 85, table.index == 7]
    with warnings.catch_warnings(action="error"):
        everyone = predict(saved, table)
        for rows in chosen:
            np.testing.assert_allclose(
                predict(saved, table[rows]).p_yes, everyone.p_yes[rows], atol=1e-6
            )


def test_a_few_odd_cells_are_counted_and_answered(saved):
    table = patients()
    table.loc[[4, 9, 11], "sex"] = "Other"
    with pytest.warns(UserWarning, match="^sex .* in 3 of 600 rows, such as 'Other' in row 4"):
        assert len(predict(saved, table)) == 600
    with pytest.warns(UserWarning, match="'Other' in row 0.* weight is empty in 1 of 1 rows"):
        assert len(predict(saved, table[4:5].assign(weight=""))) == 1


def test_a_new_client_may_bring_its_own_value_of_what_describes_a_client(saved):
    assert set(predict(saved, patients().assign(beds=250, site="new")).client) == {"new"}


def test_each_answer_has_its_row_in_the_file_and_its_client(saved, tmp_path):
    header, *rows = patients(3).to_csv(index=False).splitlines()
    (tmp_path / "new.csv").write_text("\n".join(["Title", header, rows[0], ",,,,,,,,", *rows[1:]]))
    printed = CliRunner().invoke(commands.predict, [str(saved), str(tmp_path / "new.csv")]).stdout
    answers = pd.read_csv(io.StringIO(printed))
    assert list(answers) == ["row", "client", "prediction", "p_no", "p_yes"]
    assert (list(answers.row), list(answers.client)) == ([3, 5, 6], ["x", "y", "z"])
    named = predict(saved, patients(3), "y")
    assert (list(named.row), list(named.client)) == ([0, 1, 2], ["y"] * 3)


def test_an_arrays_features_are_checked_as_columns_are(tmp_path):
    table = patients(240)
    x = table[["weight", "pain"]].to_numpy()
    data = {"x_train": x, "y_train": table.ill, "client_train": table.site}
    personalize(data, "local", rounds=1, out=tmp_path)
    assert list(predict(tmp_path, data).loc[4, ["row", "client", "sample"]]) == [
        4,
        "y",
        "x_train[4]",
    ]
    with pytest.raises(InputError, match="feature 1 has a value that the models do not know"):
        predict(tmp_path, x * [1, 10], "x")


@pytest.mark.parametrize("value", [torch.nan, 0, 0.01])
@pytest.mark.parametrize(("file", "client"), [(HANDED[2], "x"), ("shared.safetensors", "new")])
def test_a_model_that_was_not_saved_with_the_record_is_refused(folder, file, client, value):
    state = load_file(folder / file)
    save_file({key: torch.full_like(t, value) for key, t in state.items()}, folder / file)
    with pytest.raises(InputError, match=f"{file} is not the model that was saved"):
        predict(folder, patients(3), client)
    assert len(predict(folder, patients(3), "y")) == 3


def test_another_sites_model_under_this_ones_name_is_refused_without_fedlib_too(folder):
    shutil.copy(folder / "models" / "z.safetensors", folder / HANDED[2])
    with pytest.raises(ValueError, match=r"x\.safetensors is not the model"):
        plain_predict(folder)("x", patients(3))


def test_an_answer_that_is_not_finite_is_an_error(tmp_path):
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x.sqrt())

    x = stream(0).uniform(1, 2, (20, 3))
    data = {"x_train": x, "y_train": [0, 1] * 10, "client_train": [0] * 20}
    personalize(data, "local", model=Root(3, 2), rounds=1, standardise=False, out=tmp_path)
    x[5, 0], message = -1, r"0\.safetensors gives no finite answer for 1 of 20 .* row 5"
    with pytest.raises(InputError, match=message):
        predict(tmp_path, x, 0, model=Root(3, 2))
    with pytest.raises(ValueError, match=message):
        plain_predict(tmp_path)(0, x, Root(3, 2))


@pytest.mark.parametrize("flat", [False, True])
def test_a_sites_three_files_answer_as_the_whole_folder_does(saved, tmp_path, flat):
    (tmp_path / "models").mkdir()
    for name in HANDED:
        shutil.copy(saved / name, tmp_path if flat else tmp_path / name)
    table = patients().query("site == 'x'").assign(ward="ICU")  # which only site z had
    whole = predict(saved, table)
    assert predict(tmp_path, table).equals(whole)
    assert plain_predict(tmp_path)("x", table) == list(whole.prediction)
    assert not whole.equals(predict(saved, table.assign(ward="east")))
    with pytest.raises(InputError, match=r"y\.safetensors is missing"):
        predict(tmp_path, table, "y")


def test_predict_needs_no_loader_and_no_particular_line_endings(saved, folder):
    (folder / "client_model.py").write_text('"""Loads the')
    record = json.loads((folder / "personalize.json").read_text())
    (folder / "personalize.json").write_text(json.dumps(record, indent=4), newline="\r\n")
    assert predict(folder, patients(9)).equals(predict(saved, patients(9)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:500],
        lambda text: "[]",
        lambda text: text.replace('"classes"', '"labels"'),
        lambda text: text.replace('"checksum"', '"sum"'),
        lambda text: text.replace('"yes"', '"maybe"'),
    ],
)
def test_a_damaged_record_is_named(folder, damage):
    path = folder / "personalize.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=r"personalize\.json is damaged"):
        predict(folder, patients(3))
    with pytest.raises(ValueError, match=r"personalize\.json is damaged"):
        plain_predict(folder)


def test_one_patient_may_be_given_in_any_form_that_pandas_has(saved):
    table = patients().iloc[[3]]
    row = table.iloc[0]
    for given in (row, row.to_dict(), [row.to_dict()]):
        pd.testing.assert_frame_equal(predict(saved, given), predict(saved, table))


def test_a_missing_column_of_clients_and_a_misspelt_client_are_explained(saved):
    with pytest.raises(InputError, match="names no client in a column 'site'"):
        predict(saved, patients().rename(columns={"site": "hospital"}))
    with pytest.warns(UserWarning, match="'xx' took no part.*The trained ones are x, y, z"):
        predict(saved, patients().query("site == 'x'").assign(site="xx"))


def test_of_several_fedavgs_the_best_serves_a_new_client(tmp_path):
    rows = patients().assign(ill=lambda table: table.weight + stream(1).normal(0, 5, 600) > 75)
    rates = [make_method("fedavg", lr=lr) for lr in (0.1, 1e-6)]
    result = personalize(rows, out=tmp_path, **QUICK | {"method": rates, "number": "beds"})
    assert result.method == "FedAvg (lr=0.1)"
    shared = load_file(tmp_path / "shared.safetensors")
    torch.testing.assert_close(shared, dict(result.model("x").state_dict()))
