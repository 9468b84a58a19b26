import json
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn

from fedlib import personal, personalize
from fedlib.data import load_dataset
from fedlib.errors import InputError
from fedlib.seeds import drawing_from
from fedlib.userfiles import commands
from fedlib.userfiles.personalizing import clients
from fedlib.userfiles.personalizing.saving import export

NAMES = ["=north", "St. Mary's/../ICU", "west"]


@pytest.fixture(scope="module")
def arrays():
    """Three clients with two digits each; 20 training and 10 test images a client."""
    digits, data = load_dataset("digits"), {}
    for part, rows in (("train", slice(10)), ("test", slice(10, 15))):
        chosen = np.concatenate([np.flatnonzero(digits.y == c)[rows] for c in range(6)])
        data[f"x_{part}"] = digits.pixels[chosen, 0]
        data[f"y_{part}"] = digits.y[chosen] + 1
        data[f"client_{part}"] = np.array(NAMES)[digits.y[chosen] // 2]
    return data


def only_training(arrays):
    return {key: value for key, value in arrays.items() if key.endswith("train")}


def module(outputs=6):
    with drawing_from(torch.Generator().manual_seed(0)):
        return nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.Tanh(), nn.Linear(8, outputs))


@pytest.mark.parametrize("colour", [False, True])
def test_saved_models_give_the_reported_accuracy_in_plain_pytorch(arrays, tmp_path, colour):
    if colour:  # which brings BatchNorm
        arrays = {k: np.stack([v] * 3, -1) if k[0] == "x" else v for k, v in arrays.items()}
    result = personalize(arrays, "fedavg-ft", rounds=2, epochs=8, lr=0.1, out=tmp_path)
    assert result.summary["mean"] > 0.5  # guessing among its own two digits
    assert len(list((tmp_path / "models").iterdir())) == 3
    assert pd.read_csv(tmp_path / "clients.csv")["client"].tolist() == ["'=north", *NAMES[1:]]
    plain = runpy.run_path(str(tmp_path / "client_model.py"))
    for row in result.table.itertuples():
        x, y = (arrays[key][arrays["client_test"] == row.client] for key in ("x_test", "y_test"))
        logits = plain["load"](row.client)(plain["prepare"](x))
        answers = np.array(plain["CLASSES"])[logits.argmax(1)].astype(int)
        assert (row.n_train, row.n_test, row.accuracy) == (20, 10, np.mean(answers == y))
        live = result.model(row.client)(result.prepare(x))
        torch.testing.assert_close(live, logits, atol=0.02, rtol=0.02)


@pytest.mark.filterwarnings("ignore:.*BatchNorm")
@pytest.mark.parametrize("method", personal.METHODS)
def test_every_method_trains_the_users_own_module(arrays, method):
    mine = module()
    few = {"inner_steps": 2} if method == "pfedhn" else {}
    result = personalize(arrays, method, model=mine, rounds=1, epochs=1, batch_size=6, **few)
    assert mine[1].weight.equal(module()[1].weight)
    trained = result.model("west")
    assert not trained[1].weight.equal(mine[1].weight)
    answers = trained(result.prepare(arrays["x_test"][20:])).argmax(1).numpy() + 1
    assert result.table["accuracy"][2] == np.mean(answers == arrays["y_test"][20:])


def test_without_test_arrays_data_is_held_out_and_shapes_nothing(arrays):
    data = only_training(arrays)
    with pytest.warns(UserWarning, match="no test arrays for any client, so 30% of each"):
        first = personalize(data, "local", model=module(), rounds=1)
    assert first.table[["n_train", "n_test"]].to_numpy().tolist() == [[14, 6]] * 3
    x = data["x_train"].copy()
    x[np.concatenate([split.test for split in first._outcome.federation.splits])] = 255
    with pytest.warns(UserWarning):
        second = personalize(data | {"x_train": x}, "local", model=module(), rounds=1)
    assert first.model("west")[1].weight.equal(second.model("west")[1].weight)


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_tiny_clients_are_refused_by_name(arrays, size):
    data = {
        k: v[: 40 + size] if "train" in k else v[: 20 if size else 30] for k, v in arrays.items()
    }
    if size < 5:
        with pytest.raises(InputError, match=f"client 'west' has {size} training"):
            personalize(data, rounds=1)
    else:
        with pytest.warns(UserWarning, match="no test arrays for client 'west'"):
            table = personalize(data, model=module(), rounds=1).table
        assert table["n_test"].tolist() == [10, 10, 2] and table["accuracy"].notna().all()


def test_a_client_that_diverges_is_named_and_changes_nothing_for_the_others(arrays):
    def run(data):
        linear = nn.Sequential(nn.Flatten(), module()[1], module(7)[3])
        return personalize(data, "fedavg", model=linear, rounds=2, epochs=3)

    data = {k: v / 255 if k[0] == "x" else v for k, v in arrays.items()}
    data["x_train"][40:] *= 1e30
    with pytest.warns(UserWarning) as caught:
        result = run(data)
    assert result.notes == tuple(str(warning.message) for warning in caught)
    assert "client 'west' reach over 100 times" in result.notes[0]
    assert "diverged for client 'west'" in result.notes[1]
    without = run({k: v[: 40 if "train" in k else 20] for k, v in data.items()})
    torch.testing.assert_close(result.model("=north")[1].weight, without.model("=north")[1].weight)
    with pytest.raises(InputError, match="Unknown client 'west'"):
        without.model("west")


def test_a_module_with_more_outputs_keeps_the_labels_own_numbers(arrays):
    result = personalize(arrays, "local", model=module(10), rounds=1, epochs=20, lr=0.1)
    assert result.classes == tuple("0123456789")
    assert set(result.model("west")(result.prepare(arrays["x_train"][40:])).argmax(1).tolist()) == {
        5,
        6,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "fedprox"}, "Unknown method 'fedprox'.*pfedla.*fedfomo"),
        ({"rounds": 0}, "rounds is 0"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"participation": float("nan")}, "participation is nan"),
        ({"lr": -1}, "lr is -1"),
        ({"model": module(4)}, "4 outputs, but the data has 6 classes"),
        ({"model": nn.Linear(3, 6)}, "cannot take samples"),
        ({"model": nn.Linear}, "nn.Module itself"),
        ({"out": __file__}, "Cannot write to"),
        ({"data": {"x_train": np.zeros((2, 8, 8)), "y_train": [0, 1]}}, "no array client_train"),
    ],
)
def test_bad_input_is_refused_before_training(arrays, monkeypatch, options, message):
    monkeypatch.setattr(personal, "run_rounds", lambda *_: pytest.fail("trained"))
    with pytest.raises(InputError, match=message):
        personalize(**{"data": arrays} | options)


def test_huge_images_are_refused_before_the_network_is_built(arrays, monkeypatch):
    monkeypatch.setattr(clients, "MAX_PIXELS", 255)
    monkeypatch.setattr(clients, "build", lambda *_: pytest.fail("built"))
    with pytest.raises(InputError, match="16 x 16, beyond"):
        personalize(arrays)


def test_a_rerun_replaces_only_what_the_last_run_wrote(arrays, tmp_path, monkeypatch):
    personalize(arrays, "local", rounds=1, epochs=1, out=tmp_path)
    (tmp_path / "models" / "mine.safetensors").touch()
    renamed = {k: np.arange(len(v)) % 2 if "client" in k else v for k, v in arrays.items()}
    result = personalize(renamed, "local", model=module(), rounds=1)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = contents()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(export, "csv_text", full_disk)
        result.save(tmp_path)
    assert contents() == before

    result.save(tmp_path)
    assert sorted(path.stem for path in contents()) == [
        "0",
        "1",
        "client_model",
        "clients",
        "mine",
        "personalize",
        "predictions",
    ]
    module().load_state_dict(load_file(tmp_path / "models" / "0.safetensors"))


def test_the_command_is_repeatable_and_prints_what_it_saves(arrays, tmp_path):
    np.savez(tmp_path / "data.npz", **only_training(arrays))
    for out in (tmp_path / "a", tmp_path / "b"):
        options = ["--method", "pfedla", "--rounds", "1", "-p", "lr", "1e-1", "--out", str(out)]
        with pytest.warns(UserWarning, match="held out"):
            result = CliRunner().invoke(commands.personalize, [f"{tmp_path}/data.npz", *options])
        assert result.stdout == (out / "clients.csv").read_text()
        assert result.stdout.startswith("client,n_train,n_test,accuracy,majority,")
    about = json.loads((out / "personalize.json").read_text())
    assert (about["settings"]["lr"], about["batch_size"], about["epochs"]) == (0.1, 32, 2)
    a, b = ((tmp_path / run / "models/west.safetensors").read_bytes() for run in "ab")
    assert a == b
