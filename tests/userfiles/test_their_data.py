"""Tables, folders and arrays as people have them, and the models that they bring."""

import json
import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from fedlib import InputError, personalize
from fedlib.personal.methods.fedavg import FedAvg
from fedlib.seeds import stream
from fedlib.userfiles.personalizing.reading import preparation
from fedlib.userfiles.personalizing.reading.copies import join_copies
from fedlib.userfiles.personalizing.reading.splits import split_clients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"label": "ill", "client": "site"}


def patients(n=60, seed=0):
    rng = stream(seed)
    table = pd.DataFrame({"dose": rng.normal(5, 2, n).round(2), "ward": rng.choice(["é", "b"], n)})
    table["ill"] = np.where(table.dose + rng.normal(size=n) > 5, "yes", "no")
    table.loc[::7, "dose"] = np.nan
    return table.assign(site=["Zürich", "Lima"] * (n // 2))


def arrays(shape, dtype="float32", n=40, seed=0):
    rng, data = stream(seed), {}
    for part in ("train", "test"):
        data[f"y_{part}"], data[f"client_{part}"] = np.arange(n) // 2 % 2, np.arange(n) % 2
        signal = 20 * data[f"y_{part}"].reshape(-1, *[1] * len(shape))
        data[f"x_{part}"] = (rng.integers(200, size=(n, *shape)) + signal).astype(dtype)
    return data


def save_images(root, n=24):
    for i in range(n):
        folder = root / ["north", "south"][i % 2] / ["cat", "dog"][i // 2 % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = stream(i).integers(255, size=(8 + i % 3, 9, 3), dtype=np.uint8)
        image = Image.fromarray(pixels).convert(["RGB", "L", "P"][i % 3])
        image.save(folder / f"{i}.{['JPG', 'png', 'bmp'][i % 3]}")
    (root / "north" / "cat" / "notes.txt").touch()
    (root / ".DS_Store").touch()
    return root


def weights(folder):
    return {path.name: path.read_bytes() for path in (folder / "models").iterdir()}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["table", "folder", (5,), (8, 8), (8, 8, 3), (3, 8, 9), (1, 8, 8)]),
    st.sampled_from(["uint8", ">f4", ">u2", "float64"]),
    st.sampled_from(["pfedla", "fedavg-ft", "fedavg-la", ("fedrep", "ditto")]),
    st.integers(0, 9),
)
def test_the_exported_model_scores_what_was_reported(tmp_path_factory, kind, dtype, method, seed):
    folder, several = tmp_path_factory.mktemp("case"), isinstance(method, tuple)
    options = {"label": None, "client": None}
    if kind == "table":
        data, options = patients(seed=seed), COLUMNS
        raw = data.set_axis(range(len(data)))
    elif kind == "folder":
        data = save_images(folder / "images")
        raw = np.array(sorted(p for p in data.glob("*/*/*") if p.suffix != ".txt"))
    else:
        data = arrays(kind, dtype, seed=seed)
        raw = np.concatenate([data["x_train"], data["x_test"]]).astype(dtype)
    model = None if kind in ("table", (5,)) else "mlp"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedlib.userfiles.personalizing.choice._picture", lambda *_: b"")
        result = personalize(
            data, method, model=model, rounds=2, seed=seed, out=folder / "out", **options
        )

    samples = preparation.read_samples(data, options, None, several)
    splits, _ = split_clients(join_copies(samples), seed, several)
    predict = runpy.run_path(str(folder / "out" / "client_model.py"))["predict"]
    for row, split in zip(result.table.itertuples(), splits, strict=True):
        test = raw.iloc[split.test] if kind == "table" else raw[split.test]
        truth = np.array(samples.class_names)[samples.y[split.test]]
        assert np.mean(predict(row.client, test) == truth) == row.accuracy


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_from_a_spreadsheet_trains_the_same_models(tmp_path, encoding):
    patients().to_csv(tmp_path / "clean.csv", index=False)
    header, *rows = patients().to_csv(index=False, sep=";", decimal=",", na_rep="?").splitlines()
    lines = ["Study 7", "", header.upper(), *rows[:9], ";;;", *rows[9:], ""]
    (tmp_path / "saved.csv").write_bytes("\r\n".join(lines).encode(encoding))
    for name in ("clean", "saved"):
        personalize(tmp_path / f"{name}.csv", "local", rounds=1, out=tmp_path / name, **COLUMNS)
    assert weights(tmp_path / "saved") == weights(tmp_path / "clean")


def test_a_tables_test_rows_shape_neither_the_preparation_nor_the_choice():
    table = patients().assign(fold=np.resize(["train", "train", "test"], 60))
    other = table.copy()
    other.loc[table.fold == "test", ["dose", "ward", "ill"]] = [9.5, "new", "no"]
    a, b = (personalize(t, ["local", "fedavg"], rounds=3, **COLUMNS) for t in (table, other))
    assert torch.equal(a.prepare(table), b.prepare(table))
    assert a.method == b.method and a.curves.equals(b.curves)


def test_a_comparison_exports_the_best_on_validation_data(tmp_path):
    idle = FedAvg(lr=0)
    result = personalize(patients(200), [idle, "fedavg-ft"], rounds=8, out=tmp_path, **COLUMNS)
    table = pd.read_csv(tmp_path / "comparison.csv")
    means = table.groupby("method", sort=False).val_loss.mean()
    assert list(means.index) == ["FedAvg", "FedAvg-FT", "Local (yardstick)"]
    assert result.method == "FedAvg-FT" == means.iloc[:2].idxmin()
    alone = table.query("method == 'Local (yardstick)'").accuracy.to_numpy()
    np.testing.assert_allclose(result.table.gain, table[table.chosen].accuracy - alone, atol=1e-9)
    assert Image.open(tmp_path / "curves.png").width > 1000


def test_a_stopped_run_resumes_and_more_rounds_carry_on(tmp_path, monkeypatch):
    data, played, apply = patients(), [], FedAvg.apply
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "first"))
    personalize(data, "fedavg", rounds=6, out=tmp_path / "whole", **COLUMNS)

    def stopping(self, state, now):
        played.append(now.number)
        if played == [1, 2, 3]:
            raise KeyboardInterrupt
        return apply(self, state, now)

    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr("fedlib.runs.job.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(FedAvg, "apply", stopping)
    with pytest.raises(KeyboardInterrupt):
        personalize(data, "fedavg", rounds=4, out=tmp_path / "parts", **COLUMNS)
    for rounds in (4, 6):
        personalize(data, "fedavg", rounds=rounds, out=tmp_path / "parts", **COLUMNS)
    assert played == [1, 2, 3, 3, 4, 5, 6]
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")


def test_an_unreadable_image_is_named(tmp_path):
    (save_images(tmp_path) / "south" / "dog" / "torn.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"torn\.png cannot be read"):
        personalize(tmp_path, "local")


def test_the_users_own_clients_csv_is_never_overwritten(tmp_path):
    (tmp_path / "clients.csv").write_text("mine")
    with pytest.raises(InputError, match="not written by fedlib"):
        personalize(arrays((5,)), "local", out=tmp_path)
    assert (tmp_path / "clients.csv").read_text() == "mine"


def test_a_cache_that_cannot_be_written_is_named_and_costs_no_result(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="FEDLIB_CACHE"):
        personalize(arrays((5,)), "local", rounds=1, out=tmp_path / "out")
    assert len(weights(tmp_path / "out")) == 2


def test_a_client_on_another_scale_is_named():
    data = arrays((8, 8), n=60)
    for part in ("train", "test"):
        data[f"client_{part}"] = np.arange(60) % 3
        data[f"x_{part}"][::3] /= 255
    with pytest.warns(UserWarning, match="client '0' reach under 1/100"):
        personalize(data, "local", model="mlp", rounds=1)


@pytest.mark.parametrize("standardise", [True, False])
def test_rows_in_another_unit_are_named_by_feature_and_never_as_pixels(standardise):
    data = arrays((2,))
    for part in ("train", "test"):
        data[f"x_{part}"][::2] /= 1000
    notes = personalize(data, "local", rounds=1, lr=1e-4, standardise=standardise).notes
    assert [note[:22] for note in notes] == ["feature 0 is typically", "feature 1 is typically"]


def test_a_table_without_numbers_has_no_units_to_compare():
    notes = personalize(patients().drop(columns="dose"), "local", rounds=1, **COLUMNS).notes
    assert len(notes) == 1 and "held out" in notes[0]


class Unsteady(FedAvg):
    """Its last client diverges while it adapts."""

    def models(self, state, now):
        now.diverged.update({1} & set(now.clients.tolist()))
        return super().models(state, now)


def test_a_client_that_diverges_while_adapting_is_named_in_any_group(monkeypatch):
    monkeypatch.setattr("fedlib.userfiles.personalizing.training._SCALARS_AT_ONCE", 1)
    (note,) = personalize(arrays((5,)), Unsteady(), rounds=1).notes
    assert "diverged for client '1'" in note


def test_the_kept_models_are_made_once_for_comparing_scoring_and_saving(tmp_path, monkeypatch):
    made, models = [], FedAvg.models
    monkeypatch.setattr(FedAvg, "models", lambda *given: made.append(1) or models(*given))
    personalize(arrays((5,)), ["fedavg", "local"], rounds=1, out=tmp_path)
    assert len(made) == 2  # the other time is for the learning curve


def test_numpy_numbers_are_saved_as_plain_settings(tmp_path):
    numbers = {"rounds": np.int64(1), "epochs": np.int32(3), "lr": np.float32(0.25)}
    personalize(arrays((5,)), "local", out=tmp_path, **numbers)
    about = json.loads((tmp_path / "personalize.json").read_text())
    assert (about["rounds"], about["epochs"], about["settings"]["lr"]) == (1, 3, 0.25)


def test_medmnists_validation_part_is_the_one_that_chooses():
    data = arrays((8, 8), "uint8")
    named = {
        "val_images": arrays((8, 8), "uint8", seed=1)["x_test"][:8],
        "val_labels": data["y_test"][:8, None],
        "client_val": data["client_test"][:8],
    }
    for part in ("train", "test"):
        named |= {f"{part}_images": data[f"x_{part}"], f"{part}_labels": data[f"y_{part}"][:, None]}
        named[f"client_{part}"] = data[f"client_{part}"]
    result = personalize(named, ["local", "fedavg"], model="mlp", rounds=1)
    assert (set(result.table.n_train), set(result.comparison.n_val)) == ({20}, {4})


class Odd(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.fc, self.finish = nn.Linear(5, 2), finish
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        return self.finish(self, self.fc(x))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda self, y: (y, y) if self.training else y, "training mode.*returns a tuple"),
        (lambda self, y: y.squeeze(), r"batch of 1.*shape \(2,\)"),
        (lambda self, y: y.relu_().exp().add_(1), "training mode.*inplace"),
    ],
)
def test_a_module_that_would_break_later_is_refused_before_training(finish, message, monkeypatch):
    monkeypatch.setattr("fedlib.userfiles.personalizing.clients.train", None)
    with pytest.raises(InputError, match=message):
        personalize(arrays((5,)), "local", model=Odd(finish))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Odd(lambda self, y: y + self.mask.exp()),
        lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
        lambda: nn.DataParallel(nn.Linear(5, 2)),
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(5, 2))),
    ],
)
def test_masked_lazy_and_wrapped_modules_train_and_load_again(make, tmp_path):
    data = arrays((5,))
    with warnings.catch_warnings(action="ignore"):
        result = personalize(data, "fedavg", model=make(), rounds=2, out=tmp_path)
        fresh = make()
    fresh.load_state_dict(load_file(tmp_path / "models" / "0.safetensors"))
    right = (
        fresh.eval()(result.prepare(data["x_test"][::2])).argmax(1).numpy() == data["y_test"][::2]
    )
    assert right.mean() == result.table.accuracy[0]
