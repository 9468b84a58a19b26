"""Checkpoints as other tools save them, and what can be done with a team."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

from fedlib import InputError, Team, select
from fedlib.userfiles.selecting.last_layers import read_heads
from fedlib.userfiles.selecting.market_csv import read_market_csv


def market(folder, states, sizes=(2, 2, 3), save=torch.save, name="{}.pt"):
    folder.mkdir(exist_ok=True)
    lines = ["file,score,size"]
    for i, (state, size) in enumerate(zip(states, sizes, strict=False)):
        save(state, folder / name.format(i))
        lines.append(f"{name.format(i)},0.{9 - i},{size}")
    (folder / "market.csv").write_text("\n".join(lines))
    return folder


def thresholds(*at):
    """Models that answer 1 above a threshold."""
    return [{"0.weight": torch.ones(1, 1), "0.bias": torch.tensor([-float(t)])} for t in at]


X, Y = np.array([[-1.0], [0.5], [1.5], [3.0]]), [0, 0, 1, 1]


@pytest.mark.parametrize("last", [nn.Identity, nn.Sigmoid])
def test_probabilities_vote_as_their_logits_do_and_numpy_is_taken(tmp_path, last):
    team = select(market(tmp_path, thresholds(0, 1, 2)), 3, "cv")
    assert team.module(lambda: nn.Sequential(nn.Linear(1, 1), last())).predict(X).tolist() == Y


def test_a_team_is_scored_beside_its_best_member_and_all_models(tmp_path):
    team = select(market(tmp_path, thresholds(-2, 0, 1), sizes=(2, 1, 4)), 2, "cv")
    scores = team.evaluate(lambda: nn.Sequential(nn.Linear(1, 1)), X, Y, batch_size=3)
    assert scores == {"team": 0.5, "best member": 0.75, "all models": 1}
    with pytest.raises(InputError, match="Number them from 0"):
        team.evaluate(lambda: nn.Sequential(nn.Linear(1, 1)), X, [1, 1, 2, 2])


def test_a_saved_team_moves_with_its_market_and_notices_a_changed_member(tmp_path):
    states = [nn.Sequential(nn.Linear(1, 2)).state_dict() for _ in range(3)]
    team = select(market(tmp_path / "a", states), 2, "coverage")
    team.save(tmp_path / "a" / "team.json")
    x, factory = torch.tensor(X).float(), lambda: nn.Sequential(nn.Linear(1, 2))
    shares = team.module(factory)(x)
    shutil.move(tmp_path / "a", tmp_path / "b")
    loaded = Team.load(tmp_path / "b" / "team.json")
    assert loaded.table.equals(team.table) and torch.equal(loaded.module(factory)(x), shares)
    torch.save({}, loaded.files[0])
    with pytest.raises(InputError, match="has changed since"):
        Team.load(tmp_path / "b" / "team.json")


def test_a_function_can_select(tmp_path):
    team = select(
        market(tmp_path, thresholds(0, 1, 2)),
        1,
        lambda market, K, rng: [market.head_biases.index(-1)],
    )
    assert team.members.file.tolist() == ["1.pt"]


def test_members_that_return_several_things_are_refused(tmp_path):
    class Both(nn.Sequential):
        def forward(self, x):
            return x, super().forward(x)

    with pytest.raises(InputError, match="returns a tuple"):
        select(market(tmp_path, thresholds(0, 1)), 2, "cv").module(
            lambda: Both(nn.Linear(1, 1))
        ).predict(X)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_the_classifier_is_found_beside_options_a_loss_and_a_reparametrisation(tmp_path, wrap):
    model = nn.ModuleDict({"a": nn.Linear(5, 4), "b": wrap(nn.Linear(4, 3))}).eval()
    model["criterion"] = nn.CrossEntropyLoss(torch.ones(3))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1
        computed = (model["b"](torch.eye(4)) - model["b"].bias).T
    saved = {"state_dict": model.state_dict(), "args": argparse.Namespace(lr=0.1, data=tmp_path)}
    (head,), _ = read_heads(read_market_csv(market(tmp_path, [saved])), [], needed=True)
    assert head.layer == "b"
    torch.testing.assert_close(head.weight, computed, atol=1e-4, rtol=1e-4)


def test_a_row_may_name_a_models_folder(tmp_path):
    def save(state, folder):
        folder.mkdir()
        save_file(state, folder / "model.safetensors")
        torch.save({}, folder / "optimizer.pt")

    team = select(market(tmp_path, thresholds(0, 1), save=save, name="run{}"), 1, "cv")
    assert team.files == [tmp_path / "run0" / "model.safetensors"]


@pytest.mark.parametrize(("suffix", "named"), [("npz", "NumPy's format"), ("joblib", "joblib or")])
def test_another_format_is_named_with_how_to_export_it(tmp_path, suffix, named):
    import joblib

    save = joblib.dump if suffix == "joblib" else lambda state, path: np.savez(path, **state)
    with pytest.raises(InputError, match=f"{named}.*save_file"):
        select(market(tmp_path, [{"w": np.ones((2, 2))}], save=save, name="{}." + suffix), 1)
