"""`select`'s default team and vote, and checkpoints as trainers leave them."""

import json
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn

from fedlib import InputError, Team, select
from fedlib.oneshot.checked import support, trusted_sizes
from fedlib.seeds import drawing_from, stream, torch_stream
from fedlib.userfiles.checkpoints import Checkpoint
from fedlib.userfiles.selecting.label_orders import stated_labels

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))


def net(seed=0, outputs=3):
    with drawing_from(torch_stream(stream(seed))):
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, outputs))


def market(folder, states, sizes=(12, 8, 15), save=torch.save, name="{}.pt", scores=(90,) * 12):
    folder.mkdir(exist_ok=True)
    for i, state in enumerate(states):
        save(state, folder / name.format(i))
    rows = (f"{name.format(i)},{scores[i]},{sizes[i]}\n" for i in range(len(states)))
    (folder / "market.csv").write_text("file,score,size\n" + "".join(rows))
    return folder


@pytest.fixture
def plain(tmp_path):
    states = [net(i).state_dict() for i in range(3)]
    return states, select(market(tmp_path / "plain", states), 3).module(net)(X)


@pytest.mark.parametrize(("alpha", "least_gain"), [(0.3, 0.05), (1000, -0.01)])
def test_the_default_gains_under_skew_and_loses_nothing_without(tmp_path, alpha, least_gain):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, rng = x.float() / 16, stream(0)
    pull = rng.dirichlet([alpha] * 12, 10)
    owner = np.array([rng.choice(12, p=pull[c]) for c in y[:1200]])

    def make():
        return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    with drawing_from(torch_stream(rng)):
        models = [make() for _ in range(12)]
    for i, model in enumerate(models):
        sgd, own = torch.optim.SGD(model.parameters(), 0.2, 0.9), np.flatnonzero(owner == i)
        for _ in range(80):
            sgd.zero_grad()
            nn.functional.cross_entropy(model(x[own]), y[own]).backward()
            sgd.step()
    market(tmp_path, [model.state_dict() for model in models], np.bincount(owner))

    def accuracy(*method, **vote):
        return select(tmp_path, 4, *method, **vote).evaluate(make, x[1200:], y[1200:])["team"]

    assert accuracy() - max(accuracy(vote="hard"), accuracy("dedes", vote="hard")) > least_gain
    assert alpha > 1 or select(tmp_path, 4).vote == "auto"


def test_layers_of_noise_give_no_support_and_the_vote_falls_back(tmp_path):
    weights = torch.randn(12, 10, 64, generator=torch.Generator().manual_seed(0))
    assert abs(support(weights)) < 0.3 < 0.99 < support(weights.repeat_interleave(2, dim=2))
    team = select(market(tmp_path, [{"fc.weight": w} for w in weights], range(10, 22)), 2)
    assert (team.vote, team.members.file.tolist()) == ("soft", ["10.pt", "11.pt"])


def test_a_large_model_with_a_bad_score_counts_as_a_smaller_one():
    assert trusted_sizes(np.array([10, 10, 40]), np.array([0.9, 0.8, 0.1])).tolist() == [10, 10, 5]


def test_every_member_can_matter_unless_the_vote_is_hard(tmp_path):
    market(tmp_path, [net(i).state_dict() for i in range(3)], (1200, 800, 4500))
    largest = net(2)(X).argmax(1)
    assert select(tmp_path, 3, vote="hard").module(net).predict(X).equal(largest)
    assert not select(tmp_path, 3).module(net).predict(X).equal(largest)
    mean = sum(n / 6500 * net(i)(X).softmax(1) for i, n in enumerate((1200, 800, 4500)))
    torch.testing.assert_close(
        select(tmp_path, 3, "rs", vote="soft").module(net)(X), mean, atol=1e-4, rtol=0
    )
    with pytest.raises(InputError, match="Unknown vote 'mean'"):
        select(tmp_path, 3, vote="mean")


def hugging_face(labelled, folder):
    folder.mkdir()
    save_file(labelled[0], folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(labelled[1]))}))


def image_folder(labelled, path):
    torch.save(
        {"model": labelled[0], "class_to_idx": {n: i for i, n in enumerate(labelled[1])}}, path
    )


@pytest.mark.parametrize("save", [hugging_face, image_folder])
def test_members_are_aligned_by_the_labels_that_they_state(tmp_path, plain, save):
    orders, names = [[0, 1, 2], [1, 2, 0], [2, 1, 0]], ["cat", "dog", "eel"]
    states = [
        (state | {k: state[k][order] for k in ("2.weight", "2.bias")}, [names[c] for c in order])
        for state, order in zip(plain[0], orders, strict=True)
    ]
    select(market(tmp_path / "a", states, save=save), 3).save(tmp_path / "team.json")
    team = Team.load(tmp_path / "team.json")
    torch.testing.assert_close(team.module(net)(X), plain[1])
    assert team.evaluate(net, X, net(1)(X).argmax(1))["best member"] == 1
    states[1][1][0] = "hound"
    with pytest.raises(InputError, match=r"1\.pt.*hound.*cannot be matched"):
        select(market(tmp_path / "b", states, save=save), 3)


@pytest.mark.parametrize(
    "other",
    [
        {"class_weights": {"0": 0.5, "1": 1.5, "2": 2.5}},
        {"class_weights": ["0.5", "1.5", "2.5"]},
        {"class_counts": {"0": 70, "1": 20, "2": 10}},
        {"class_counts": {"cat": 1, "dog": 0, "eel": 2}},
        {"samples_per_class": {"cat": 1, "dog": 0, "eel": 2}},
        {"labels": {"0": 70, "1": 20, "2": 10}},
        {"label_colours": ["red", "green", "blue"]},
    ],
)
def test_only_maps_of_names_state_labels(tmp_path, other):
    save_file(net().state_dict(), path := tmp_path / "model.safetensors")
    names = {"id2label": {"0": "eel", "1": "cat", "2": "dog"}}
    for config, expected in ((other, None), (other | names, ["eel", "cat", "dog"])):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert stated_labels(Checkpoint(path), 3) == expected


@pytest.mark.parametrize(
    "notes",
    [
        {"id2label": {0: 1, 1: 2, 2: 0}},
        {"label2id": {"0": "2", "1": "0", "2": "1"}},
        {"class_to_idx": {"0": 2, "1": 0, "2": 1}},
        {"class_indices": {"0": 2, "1": 0, "2": 1}},
        {"CLASSES": ("1", "2", "0")},
        {"train_class_names": ["1", "2", "0"]},
        {"names": {0: "1", 1: "2", 2: "0"}},
        {"classes": ["0", "1", "2"], "idx_to_class": ["1", "2", "0"]},
    ],
)
def test_names_that_are_digits_are_read_the_right_way_round(tmp_path, notes):
    torch.save({"model": net().state_dict(), **notes}, tmp_path / "a.pt")
    assert stated_labels(Checkpoint(tmp_path / "a.pt"), 3) == ["1", "2", "0"]


def moved(state, prefix=""):
    return {prefix + key: value + 1 for key, value in state.items()}


@pytest.mark.parametrize(
    ("wrap", "layer"),
    [
        (lambda s: {"state_dict": s, "state_dict_ema": moved(s, "module.")}, "state_dict_ema"),
        (lambda s: {"model": s, "teacher": moved(s)}, "teacher.2"),
        (lambda s: s | moved(s, "ema_") | {"ema_decay": torch.tensor(0.9)}, "ema_2"),
        (lambda s: s | moved(s, "ema.module.") | {"0.total_ops": torch.ones(1)}, "ema"),
    ],
)
def test_a_second_set_of_weights_is_shown_and_can_be_chosen(tmp_path, plain, wrap, layer):
    market(tmp_path, [plain[0][0], wrap(plain[0][1]), plain[0][2]])
    with pytest.warns(UserWarning, match=f"1.pt, hold a second set.*--layer {layer}"):
        assert select(tmp_path, 3).module(net)(X).equal(plain[1])
    chosen = select(tmp_path, 3, layer=layer).module(net).members[1].state_dict()
    assert all(chosen[key].equal(value) for key, value in moved(plain[0][1]).items())


@pytest.mark.filterwarnings("error")
def test_another_matrix_beside_the_weights_is_no_second_set(tmp_path, plain):
    states = [{"state_dict": state, "confusion": torch.eye(3)} for state in plain[0]]
    assert select(market(tmp_path, states), 3).module(net)(X).equal(plain[1])


def test_a_profilers_counts_are_passed_over_but_an_extra_layer_is_not(tmp_path, plain):
    counts = {key: torch.zeros(1).double() for key in ("total_ops", "2.total_params")}
    assert (
        select(market(tmp_path, [s | counts for s in plain[0]]), 3).module(net)(X).equal(plain[1])
    )
    with pytest.raises(InputError, match=r"the module has no 1\.weight"):
        select(market(tmp_path, [plain[0][0] | {"1.weight": torch.ones(1)}]), 1).module(net)


@pytest.mark.parametrize("path", ["pathlib\nWindowsPath", "pathlib._local\nPosixPath"])
def test_paths_and_numpy_scores_may_lie_beside_the_weights(tmp_path, plain, path):
    class Elsewhere(pickle._Pickler):
        def save_global(self, obj, name=None):
            if obj is not type(tmp_path):
                return super().save_global(obj, name)
            self.write(pickle.GLOBAL + f"{path}\n".encode())
            return self.memoize(obj)

    def save(state, file):
        extras = {"data": tmp_path, "accuracy": np.mean([0.9, 1]), "history": np.ones(3)}
        module = types.SimpleNamespace(Pickler=Elsewhere, __name__="pickle")
        torch.save({"state_dict": state, **extras}, file, pickle_module=module)
        assert path.encode() in file.read_bytes()

    assert select(market(tmp_path, plain[0], save=save), 3).module(net)(X).equal(plain[1])


def test_a_trainers_folder_is_read_or_its_files_are_listed(tmp_path, plain):
    def save(state, folder):
        (folder / "checkpoints").mkdir(parents=True)
        torch.save(state, folder / "checkpoints" / "model_best.pth.tar")

    assert (
        select(market(tmp_path, plain[0], save=save, name="run{}"), 3)
        .module(net)(X)
        .equal(plain[1])
    )
    torch.save({}, tmp_path / "run1" / "checkpoints" / "last.ckpt")
    with pytest.raises(
        InputError, match=r"checkpoints/last\.ckpt, checkpoints/model_best\.pth\.tar"
    ):
        select(tmp_path, 3)


@pytest.mark.parametrize("method", ["auto", "dedes", "coverage"])
def test_members_with_one_output_and_with_two_make_one_team(tmp_path, method):
    models = [net(0, 1), net(1, 2)]
    market(tmp_path, [model.state_dict() for model in models], (1, 1))
    ensemble = select(tmp_path, 2, method, vote="soft").module(iter(models).__next__)
    expected = (models[0](X)[:, 0].sigmoid() + models[1](X).softmax(1)[:, 1]) / 2
    torch.testing.assert_close(ensemble(X)[:, 1], expected)


@pytest.mark.parametrize(("method", "vote"), [("cv", "hard"), ("coverage", "coverage")])
def test_a_released_team_keeps_its_vote(method, vote):
    folder = Path(__file__).parents[1] / "released" / "4899f52" / "market"
    for team in (Team.load(folder / f"{method}.json"), select(folder, 3, method, vote=vote)):
        shares = team.module(lambda: nn.Sequential(nn.Linear(4, 3)))(3 * torch.eye(4)).detach()
        assert team.vote == vote
        np.testing.assert_allclose(shares, np.loadtxt(folder / f"{method}-expected.txt"), atol=1e-6)
