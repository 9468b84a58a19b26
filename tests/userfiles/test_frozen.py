"""A frozen layer does not change, and is saved with the rest."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from fedlib import InputError, personalize, predict
from fedlib.personal import METHODS
from fedlib.seeds import drawing_from

pytestmark = pytest.mark.filterwarnings("ignore")
SITES = np.repeat([0, 1, 2], [20, 27, 33])  # unequal, so that an average would round
ROWS = np.random.default_rng(0).normal(SITES[:, None], size=(80, 4)).astype(np.float32)
DATA = {"x_train": ROWS, "y_train": (ROWS[:, 0] > ROWS[:, 1]).astype(int), "client_train": SITES}


class Net(nn.Module):
    def __init__(self, *body):
        super().__init__()
        self.body = nn.Sequential(*body).requires_grad_(False)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.body(x))


class Unstacked(Net):
    def forward(self, x):
        dtype = next(self.body.parameters()).dtype  # as pretrained networks' code often does
        return super().forward(x.to(dtype))


def pretrained(kind=Net, more=tuple):
    with drawing_from(torch.Generator().manual_seed(0)):
        model = kind(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), *more())
        model(torch.randn(16, 4))  # gives BatchNorm statistics of its own
    return model


def same(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


@pytest.mark.parametrize(
    ("kind", "method"), [*((Net, method) for method in METHODS), (Unstacked, "fedavg-ft")]
)
def test_a_frozen_body_is_the_same_at_every_site(kind, method):
    model = pretrained(kind)
    settings = {"inner_steps": 2} if method == "pfedhn" else {}
    result = personalize(DATA, method, model=model, rounds=1, epochs=1, **settings)
    for site in range(3):
        assert same(result.model(site).body.state_dict(), model.body.state_dict())
        assert not result.model(site).head.weight.equal(model.head.weight)


@pytest.mark.parametrize("kind", [Net, Unstacked])
def test_training_on_a_frozen_body_is_training_on_its_features(kind):
    model = pretrained(kind)
    options = {"rounds": 2, "standardise": False}
    whole = personalize(DATA, "fedavg", model=model, **options)
    assert whole._outcome.federation.net.stacked == (kind is Net)
    features = model.body.eval()(torch.tensor(ROWS)).numpy()
    head = personalize(DATA | {"x_train": features}, "fedavg", model=model.head, **options)
    torch.testing.assert_close(whole.model(0).head.state_dict(), head.model(0).state_dict())


def test_what_is_saved_loads_into_the_users_class_and_only_unfrozen_statistics_move(tmp_path):
    def more():
        return nn.BatchNorm1d(6, affine=False), spectral_norm(nn.Linear(6, 6)), nn.Dropout(0.1)

    model = pretrained(more=more)
    model.head = nn.Sequential(nn.BatchNorm1d(6), model.head)
    result = personalize(DATA, ["local", "fedavg"], model=model, rounds=1, out=tmp_path)
    for file in ("models/0.safetensors", "models/2.safetensors", "shared.safetensors"):
        (loaded := copy.deepcopy(model)).load_state_dict(load_file(tmp_path / file))
        assert same(loaded.body.state_dict(), model.body.state_dict())
        assert loaded.head[0].running_mean.any()
    answers = predict(tmp_path, {"x": ROWS}, 2, model=model)
    own = result.model(2)
    np.testing.assert_allclose(answers.p_1, own(result.prepare(ROWS)).softmax(1)[:, 1].data, 1e-5)
    assert dict(own.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert own.state_dict().keys() == model.state_dict().keys()
    assert all(part.training for part in own.train().modules())


def test_a_layer_that_the_modules_own_train_freezes_is_frozen():
    class Freezing(Net):
        def train(self, mode=True):
            self.body.requires_grad_(False)
            return super().train(mode)

    model = pretrained(Freezing).requires_grad_(True)
    result = personalize(DATA, "fedavg", model=model, rounds=1)
    assert same(result.model(0).body.state_dict(), model.body.state_dict())


def test_a_frozen_layer_that_cannot_be_held_or_holds_nan_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x

    with pytest.raises(InputError, match=r"body\.3\.calls is frozen, but"):
        personalize(DATA, "local", model=pretrained(more=lambda: [Counting()]))
    (model := pretrained()).body[0].bias[0] = torch.nan
    with pytest.raises(InputError, match=r"body\.0\.bias holds NaN"):
        personalize(DATA, "local", model=model)


def test_a_frozen_convolution_runs_in_our_own_kernels():
    block = nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    model = pretrained()
    with drawing_from(torch.Generator().manual_seed(0)):
        block[0].reset_parameters()
        images = torch.randn(80, 1, 8, 8)
    model.body = nn.Sequential(*block, nn.AdaptiveAvgPool2d(1), nn.Flatten()).requires_grad_(False)
    options = {"rounds": 1, "standardise": False}
    whole = personalize(DATA | {"x_train": images.numpy()}, "fedavg", model=model, **options)
    assert whole._outcome.federation.net.fused
    features = model.body.eval()(images).numpy()
    head = personalize(DATA | {"x_train": features}, "fedavg", model=model.head, **options)
    torch.testing.assert_close(whole.model(0).head.state_dict(), head.model(0).state_dict())


def test_a_run_does_not_resume_from_one_with_other_frozen_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "cache"))
    model = pretrained()
    model.unused = nn.Parameter(torch.zeros(1), requires_grad=False)  # no gradient shows it
    for value in (0, 1):
        model.unused.fill_(value)
        personalize(DATA, "fedavg", model=model, rounds=1, out=tmp_path / "out")
    assert len(list(tmp_path.glob("cache/personalize-v*/*"))) == 2
