"""Tables that mislead, and what the defaults make of them."""

import json
import runpy
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

from fedlib import InputError, personalize, predict
from fedlib.personal.methods.fedavg import FedAvg
from fedlib.seeds import stream
from fedlib.userfiles import spreadsheet
from fedlib.userfiles.personalizing import training
from fedlib.userfiles.personalizing.reading import preparation
from fedlib.userfiles.personalizing.reading.copies import join_copies
from fedlib.userfiles.personalizing.reading.splits import split_clients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"label": "ill", "client": "site"}
QUICK = {"method": "fedavg", "rounds": 1, **COLUMNS}


def noise(n=480, seed=0):
    rng = stream(seed)
    table = pd.DataFrame(rng.normal(size=(n, 3)).round(3), columns=list("abc"))
    return table.assign(ill=rng.choice(["no", "yes"], n), site=rng.choice(["x", "y", "z"], n))


def learnable(n=480):
    dose = stream(1).uniform(1, 9, n).round(3)
    return noise(n).assign(dose=dose, ill=np.where(dose > 5, "yes", "no"))


def visits(ids, seed=0):
    """60 patients with 8 near-identical rows each, and a coin toss for each outcome."""
    people = noise(60, seed).assign(who=ids, age=stream(seed, "age").integers(20, 90, 60))
    rows = people.loc[people.index.repeat(8)].reset_index(drop=True)
    rows[list("abc")] += stream(seed, "visit").normal(0, 0.01, (480, 3))
    return rows


def read(table, **flags):
    return preparation.read_samples(table, COLUMNS | flags, None, True)


def parts_of_each(values, samples):
    splits, _ = split_clients(join_copies(samples), 0, True)
    part = np.empty(len(values), object)
    for split in splits:
        part[split.train], part[split.val], part[split.test] = "train", "val", "test"
    assert set(part) == {"train", "val", "test"}
    return pd.Series(part).groupby(np.asarray(values)).nunique()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "ids", [range(60), [f"P-{i}" for i in range(60)], 10**17 + stream(0).permutation(60)]
)
def test_a_patients_rows_stay_together_whatever_the_id_looks_like(ids, seed):
    table = visits(ids, seed).sample(frac=1, random_state=seed)
    samples = read(table)
    assert (samples.roles["who"], samples.roles["age"]) == ("group", "number")
    assert set(parts_of_each(table.who, samples)) == {1}
    assert read(table, ignore="who").group == "who"


def test_a_coin_toss_for_each_patient_scores_about_half(capsys):
    result = personalize(visits(range(60)), "fedavg", **COLUMNS)
    assert 0.3 < result.summary["weighted"] < 0.7
    assert (result.table.accuracy_high - result.table.accuracy_low).min() > 0.35  # 6 patients each
    said = capsys.readouterr().err
    assert "group: who" in said and "number: a, b, c, age" in said and "Classes: no (" in said


def test_copies_of_rows_stay_together_without_any_id():
    table = pd.concat([noise(160)] * 3)
    samples = read(table)
    assert set(parts_of_each(table.index, samples)) == {1}
    assert samples.group is None and join_copies(samples).copies == 320


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(site=noise().site),  # patients go to any hospital
        lambda t: t.assign(**noise()[list("abc")]),  # only their outcome is constant
        lambda t: t.assign(who=t.groupby("site").who.rank(method="dense")),  # ids start again
        lambda t: t.assign(ill=noise().ill, **noise()[list("abc")]),  # only their site is
    ],
)
def test_unclear_subjects_are_refused_until_the_group_is_named(change):
    table = change(visits(7 * stream(0).permutation(60)).drop(columns="age"))
    with pytest.raises(InputError, match="--group who"):
        read(table)
    for flag in ("group", "ignore"):
        assert set(parts_of_each(table.who, read(table, **{flag: "who"}))) == {1}


def test_row_numbers_among_subjects_and_a_clients_own_number_are_told_apart():
    roles = read(visits(range(60)).assign(line=range(480))).roles
    assert (roles["line"], roles["who"]) == ("ignored as an identifier", "group")
    sites = noise().assign(site=np.arange(480) % 30, beds=np.arange(480) % 30 * 7)
    samples = read(sites.assign(twin=sites.a.mask(sites.index == 3, 1e300)))
    assert (samples.roles["beds"], samples.group) == ("number", None)


def test_an_id_in_a_file_sorted_by_outcome_is_never_a_feature():
    table = noise().sort_values("ill")
    assert read(table.assign(PID=range(480))).roles["PID"] == "ignored as an identifier"
    gapped = stream(0).integers(1, 99, 480).cumsum()
    for unclear in (table.assign(PID=gapped), table.assign(PID=gapped).sample(frac=1)):
        with pytest.raises(InputError, match=r"--ignore PID.*--number PID"):
            read(unclear)
    assert read(unclear, number="pid").roles["PID"] == "number"
    assert personalize(unclear, ignore=["PID"], **QUICK).prepare(unclear).shape == (480, 3)


def test_a_code_that_is_called_an_id_is_used():
    code = stream(2).integers(1, 5, 480)
    table = noise().assign(admission_type_id=code, ill=code % 2)
    assert personalize(table, "fedavg", **COLUMNS).summary["mean"] > 0.95


@pytest.mark.parametrize(
    "values",
    [
        ["250.01", "V57", *map(str, range(420, 440))],
        [f"{kg} kg" for kg in range(50, 110)],
        ["male", "Male", "female"],
    ],
)
def test_unclear_text_is_refused_unless_called_a_category(values):
    table = noise(1800).assign(odd=np.resize(values, 1800))  # ten training rows of each value
    with pytest.raises(InputError, match="--category odd"):
        read(table)
    assert personalize(table, category="odd", **QUICK).prepare(table).shape[1] == 3 + len(values)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_real_measurements_are_never_taken_for_ids(name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    table = frame.rename(columns={"target": "ill"}).assign(site=np.arange(len(frame)) % 3)
    samples = read(table)
    assert samples.group is None
    assert set(samples.roles.values()) <= {"number", "label", "client", "ignored as constant"}


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_few_codes_for_missing_do_not_flatten_a_column(as_arrays):
    table = learnable()
    table.loc[::40, "dose"] = -999999
    arrays = {"x_train": table[["a", "dose"]], "y_train": table.ill, "client_train": table.site}
    result = personalize(
        *((arrays, "fedavg") if as_arrays else (table, "fedavg")), **({} if as_arrays else COLUMNS)
    )
    assert result.summary["mean"] > 0.93


def test_numbers_are_the_normal_scores_of_their_distinct_values_standardised():
    table = noise(48).assign(
        dose=[-999999.5, 0, 0, 7] * 12, fold=["train"] * 40 + ["test"] * 8, site="x"
    )
    # The three values get the scores -z, 0 and z, whose deviation over the rows is z / √2.
    prepared = personalize(table, **QUICK).prepare(table.assign(dose=[-999999.5, 0, 3.5, 9] * 12))
    np.testing.assert_allclose(prepared[:4, 3], np.sqrt(2) * np.array([-1, 0, 0.5, 1]), atol=1e-6)


def test_a_ready_made_module_keeps_one_input_for_a_column_of_codes():
    table = noise().assign(code=np.arange(480) % 4)
    assert personalize(table, model=nn.Linear(4, 2), **QUICK).prepare(table).shape == (480, 4)


def test_a_column_of_train_and_test_is_the_split():
    table = noise().assign(fold=np.resize(["Training", "train", "valid", "TEST"], 480))
    result = personalize(table, ["local", "fedavg"], rounds=1, **COLUMNS)
    assert result.predictions.row.tolist() == list(range(3, 480, 4))
    assert result.table.n_train.sum() == 240 and result.prepare(table).shape[1] == 3
    with pytest.raises(InputError, match="row 1 it is 'tset'"):
        read(table.assign(fold=table.fold.mask(table.index == 1, "tset")))
    with pytest.raises(InputError, match="who '0' has samples in both"):
        personalize(visits(range(60)).assign(fold=table.fold), **QUICK)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("1,2,3,ye,x", "Only row 62 has the label 'ye'"),
        ("1,2,3", r"row 62: it has too few cells \(3 of 5\)"),
        ("1,2\0,3,no,x", "row 62: it holds a NUL"),
        ('1,2,3,no,"x' + "\n1,2,3,no,x" * 9, "row 62: .*never closed"),
    ],
)
def test_a_damaged_row_is_named_with_its_cause(tmp_path, last, message):
    (tmp_path / "t.csv").write_text(noise(60).to_csv(index=False) + last)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv")


def test_a_site_called_na_is_a_site(tmp_path):
    noise().replace({"site": {"x": "NA", "y": "?"}}).to_csv(tmp_path / "t.csv", index=False)
    assert read(tmp_path / "t.csv").client_names == ("NA", "z")


def test_rare_positives_and_noise_score_what_the_majority_does():
    table = noise(3000).assign(ill=np.where(stream(3).random(3000) < 0.04, "yes", "no"))
    result = personalize(table, "fedavg", **COLUMNS)
    assert result.table.accuracy.equals(result.table.majority)
    assert abs(result.table.auc.mean() - 0.5) < 0.12
    assert "'x', 'y', 'z', the model is no better than always answering" in str(result)


def test_the_scores_are_those_of_the_saved_predictions(tmp_path):
    personalize(learnable(), out=tmp_path, **QUICK)
    saved = pd.read_csv(tmp_path / "predictions.csv")
    for row in pd.read_csv(tmp_path / "clients.csv").itertuples():
        own, z, n = saved[saved.client == row.client], 1.959964, row.n_test
        assert row.auc == pytest.approx(roc_auc_score(own.label == "yes", own.p_yes))
        assert row.balanced_accuracy == pytest.approx(
            balanced_accuracy_score(own.label, own.prediction)
        )
        p = np.mean(own.label == own.prediction)
        half = z * np.sqrt(p * (1 - p) / n + z**2 / 4 / n**2)  # Wilson's
        ends = (p + z**2 / 2 / n + np.array([-half, half])) / (1 + z**2 / n)
        assert [row.accuracy, row.accuracy_low, row.accuracy_high] == pytest.approx([p, *ends])


def test_the_default_trains_small_clients_until_they_are_done_and_chooses_by_loss():
    x, y = datasets.load_digits(return_X_y=True)
    result = personalize(
        {"x_train": x[:500], "y_train": y[:500], "client_train": np.arange(500) // 50}
    )
    losses = result.comparison.groupby("method", sort=False).val_loss.mean()
    assert list(losses.index) == ["Local", "FedAvg", "FedAvg-FT", "pFedLA"]
    assert result.method == losses.idxmin() and result.summary["mean"] > 0.9


def test_training_ends_at_the_last_round_that_improved_and_resumes_to_it(tmp_path, monkeypatch):
    table = noise().assign(fold=np.resize(["train", "train", "val", "test"], 480))
    whole = personalize(table, "fedavg", **COLUMNS)
    last, curve = whole._outcome.progress.round, whole._outcome.curve
    assert curve[-1][0] > last and whole._outcome.loss <= min(p[2] for p in curve) + 0.001
    assert training._on_curve(curve[-1][0])  # it never stops on a stale look at the loss
    assert personalize(table, "fedavg", rounds=last, **COLUMNS).predictions.equals(
        whole.predictions
    )

    played, apply = [], FedAvg.apply

    def stopping(self, state, now):
        played.append(now.number)
        if len(played) == last + 2:
            raise KeyboardInterrupt
        return apply(self, state, now)

    monkeypatch.setattr("fedlib.runs.job.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(FedAvg, "apply", stopping)
    with pytest.raises(KeyboardInterrupt):
        personalize(table, "fedavg", out=tmp_path, **COLUMNS)
    for _ in range(2):
        assert personalize(table, "fedavg", out=tmp_path, **COLUMNS).predictions.equals(
            whole.predictions
        )
    assert len(played) == curve[-1][0] + 1


def test_reaching_the_cap_is_said(monkeypatch):
    for module in (training.__name__, "fedlib.userfiles.personalizing.clients"):
        monkeypatch.setattr(f"{module}.MAX_ROUNDS", 4)
    assert "still improving after 4" in personalize(learnable(), "fedavg", **COLUMNS).notes[-1]


def test_a_class_that_a_client_never_trained_on_is_not_missed_in_silence():
    table = learnable().assign(fold=np.resize(["train", "test"], 480))
    table = table.query("site != 'x' or fold == 'test' or ill == 'no'")
    notes = personalize(table, "local", rounds=5, **COLUMNS).notes
    assert "lack: 'yes' at 'x' (recall 0.00)" in notes[-1]


def test_predict_reads_a_file_as_training_does_whatever_its_decimal_mark(tmp_path):
    table, out = learnable(), tmp_path / "out"
    table.to_csv(tmp_path / "semi.csv", sep=";", decimal=",", index=False)
    table.drop(columns="ill").iloc[:, ::-1].to_csv(tmp_path / "plain.csv", index=False)
    result = personalize(tmp_path / "semi.csv", "fedavg-ft", rounds=20, out=out, **COLUMNS)
    answers = predict(out, tmp_path / "semi.csv")
    assert list(answers) == ["row", "client", "prediction", "p_no", "p_yes"]
    assert np.mean(answers.prediction == table.ill) > 0.95
    np.testing.assert_allclose(
        answers.p_yes[result.predictions.row - 2], result.predictions.p_yes, atol=1e-5
    )
    assert answers.equals(predict(out, tmp_path / "plain.csv"))
    plain = runpy.run_path(str(out / "client_model.py"))["predict"]
    for rows in (table, table.astype(str), pd.read_csv(tmp_path / "semi.csv", sep=";")):
        assert plain("x", rows) == predict(out, table, "x").prediction.tolist()
    with pytest.raises(ValueError, match="fedlib predict"):
        plain("x", tmp_path / "semi.csv")


def test_numbers_in_other_units_are_refused_by_column_but_no_single_row_is(tmp_path):
    table = learnable().assign(weight=stream(4).normal(75, 9, 480).round(1))
    result = personalize(table, out=tmp_path, **QUICK)
    for name, factor in (("weight", 2.2), ("dose", 1 / 18), ("a", 100), ("a", 0.01)):
        with pytest.raises(InputError, match=f"{name} is typically .* same units"):
            predict(tmp_path, table.assign(**{name: table[name] * factor}))
    with pytest.raises(InputError, match="weight is typically"):
        result.prepare(table[:1].assign(weight=75000))
    singly = np.concatenate([result.prepare(row) for row in table[:150].to_dict("records")])
    assert (singly == result.prepare(table[:150]).numpy()).all()


def test_a_client_that_took_no_part_is_served(tmp_path):
    table = learnable()
    personalize(table, "local", rounds=2, out=tmp_path / "one", **COLUMNS)
    each = [predict(tmp_path / "one", table, site).p_yes for site in "xyz"]
    with pytest.warns(UserWarning, match="'new' took no part"):
        np.testing.assert_allclose(predict(tmp_path / "one", table, "new").p_yes, sum(each) / 3)
    unnamed = predict(tmp_path / "one", table.assign(site=table.site.mask(table.index == 0)))
    assert unnamed.p_yes[0] == pytest.approx(sum(each)[0] / 3)
    with pytest.raises(InputError, match="--client NAME"):
        predict(tmp_path / "one", table.drop(columns="site"))
    for name, methods in (
        ("both", ["fedavg-ft", "fedavg"]),
        ("same", ["fedavg", FedAvg(lr=0.05, momentum=1e-30)]),
    ):
        personalize(table, methods, rounds=2, out=tmp_path / name, **COLUMNS)
    np.testing.assert_allclose(
        predict(tmp_path / "both", table, "new").p_yes,
        predict(tmp_path / "same", table, "x").p_yes,
        atol=1e-6,
    )


def test_a_site_is_handed_nothing_of_anothers_text_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "cache"))
    table = learnable().assign(ward=np.resize(["east", "west"], 480))
    table["ward"] = table.ward.mask((table.site == "x") & (table.a > 2), "Mrs Doe's isolation")
    table["remark"] = [f"Mrs Doe {i} rang" if s == "x" else "" for i, s in enumerate(table.site)]
    personalize(table, out=tmp_path / "out", **QUICK)
    written = [p for p in tmp_path.rglob("*") if p.is_file()]
    assert not [p for p in written if b"Doe" in p.read_bytes()]
    assert {stat.S_IMODE(p.stat().st_mode) for p in written} == {0o600}
    assert {
        stat.S_IMODE(p.stat().st_mode) for p in (tmp_path / "cache").rglob("*") if p.is_dir()
    } == {0o700}
    about = json.loads((tmp_path / "out" / "personalize.json").read_text())
    assert len(about["columns"][-1]["categories"]) == 2  # the isolation ward has too few rows

    (tmp_path / "y" / "models").mkdir(parents=True)
    for name in ("personalize.json", "client_model.py", "models/y.safetensors"):
        shutil.copy(tmp_path / "out" / name, tmp_path / "y" / name)
    own = table[table.site == "y"]
    assert predict(tmp_path / "y", own).equals(predict(tmp_path / "out", own))
    assert predict(tmp_path / "y", own.assign(ward=own.ward.str.upper())).equals(
        predict(tmp_path / "y", own)
    )
    prepare = runpy.run_path(str(tmp_path / "y" / "client_model.py"))["prepare"]
    isolated = table[table.ward.str.contains("Doe")]
    assert prepare(isolated).equal(prepare(isolated.assign(ward="a ward that nobody had")))


@pytest.mark.parametrize("below", ["", "\n", "\n5,6,z", "\n5,6,z\n7,8,z\n"])
@pytest.mark.parametrize("short_rows", [False, True])
def test_an_open_quote_is_refused_however_few_rows_it_swallows(tmp_path, below, short_rows):
    (path := tmp_path / "t.csv").write_text('a,b,c\n1,2,"two\nlines"\n3,4,"y' + below)
    with pytest.raises(InputError, match="row 3: a quote is never closed"):
        spreadsheet.read_cells(path, ["a"], 1000, short_rows)
    path.write_text('a,b,c\n1,2,"two\nlines"')
    assert spreadsheet.read_cells(path, ["a"], 1000, short_rows)[0].c.tolist() == ["two\nlines"]


def test_short_rows_count_in_full_towards_the_limit_of_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheet, "MAX_CELLS", 11)
    (path := tmp_path / "t.csv").write_text("a,b,c\n1\n2\n3\n")
    with pytest.raises(InputError, match="limit of 11 cells"):
        spreadsheet.read_cells(path, ["a"], 1000, short_rows=True)


def test_a_column_without_a_name_is_left_out_with_a_note_unless_it_is_empty():
    assert read(noise().assign(**{"": "", " ": ""})).notes == []
    samples = read(noise().assign(**{"": 1.5, " ": ""}))
    assert list(samples.x) == ["a", "b", "c"]
    assert samples.notes == [
        "A column has no name, so it was left out. Name it if it is a feature."
    ]


def test_a_built_in_dataset_refuses_options_that_it_would_ignore():
    with pytest.raises(InputError, match="only for a folder of images"):
        personalize("digits", image_size=8)
    with pytest.raises(InputError, match="--label names a column of a table"):
        personalize("digits", label="y")
