"""The stacked form is the module that the user wrote, or it is not used."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from test_trainer import assert_matches_training_alone, rngs, world
from torch import nn

from fedlib import cohort, models
from fedlib.cohort import Network
from fedlib.cohort.devices import deterministic
from fedlib.cohort.network import UnstackedWarning
from fedlib.seeds import stream


class Chain(nn.Sequential):
    """Layers of 4 channels between a stem and a head. `train()` skips those marked as frozen."""

    def __init__(self, *body, blank_head=False):
        head = nn.Linear(4 * 16, 3)
        super().__init__(nn.Conv2d(1, 4, 3, padding=1), *body, nn.MaxPool2d(2), nn.Flatten(), head)
        if blank_head:
            nn.init.zeros_(head.weight)

    def train(self, mode=True):
        super().train(mode)
        for part in self.modules():
            if getattr(part, "frozen", False):
                part.eval().requires_grad_(False)
        return self


def frozen(layer):
    layer.frozen = True
    return layer


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation, self.conv = activation, nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return x + self.conv(self.activation(x))


class AddsInPlace(Residual):
    def forward(self, x):
        y = x
        y += torch.tanh(x)
        return self.conv(x) + y


class DropsTheResult(nn.Module):
    def forward(self, x):
        F.relu(x, inplace=True)
        return x


BODIES = {
    "relu": nn.ReLU,
    "relu in place": lambda: nn.ReLU(inplace=True),
    "leaky in place": lambda: nn.LeakyReLU(0.1, inplace=True),
    "identity": nn.Identity,
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2),
    "frozen conv": lambda: frozen(nn.Conv2d(4, 4, 1)),
    "norm": lambda: nn.BatchNorm2d(4),
    "frozen norm": lambda: frozen(nn.BatchNorm2d(4)),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4),
    "residual": lambda: Residual(nn.ReLU()),
    "residual in place": lambda: Residual(nn.ReLU(inplace=True)),
}


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(BODIES)), max_size=4), st.booleans())
def test_drawn_modules_train_as_they_do_alone(names, blank_head):
    def make(channels):
        layers = [part for name in names for part in (BODIES[name](), nn.Conv2d(4, 4, 1))]
        return Chain(*layers, blank_head=blank_head)

    with warnings.catch_warnings(action="ignore", category=UnstackedWarning):
        net = assert_matches_training_alone(make, [7, 12], 4)
    assert net.stacked == (not {"instance norm", "residual in place"} & set(names))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_frozen_batch_norm_keeps_its_statistics(dtype):
    def make(channels):
        module = Chain(frozen(nn.BatchNorm2d(4)), nn.ReLU())
        module[1].running_var.fill_(2)
        return module

    net, _, rows, pool, shards = world(make, [7, 12], dtype=dtype)
    assert net.stacked
    assert net.fused == (dtype == torch.float32)
    out = cohort.train(net, rows, pool, shards, rngs(range(2)), cohort.sgd(0.1), batch_size=4)
    state = net.unflatten(out.models[0])
    assert state["1.running_var"].tolist() == [2] * 4
    assert state["1.weight"].tolist() == [1] * 4
    assert state["1.num_batches_tracked"] == 0


def test_a_frozen_dropout_drops_nothing():
    def make(channels):
        module = Chain()
        return module.insert(3, frozen(nn.Dropout(0.9)))

    assert assert_matches_training_alone(make, [7, 12], 4).stacked


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (lambda: Residual(nn.ReLU(inplace=True)), "in place, and then reads it"),
        (DropsTheResult, "in place, and then reads it"),
        (lambda: AddsInPlace(None), "gives other outputs"),
    ],
)
def test_in_place_changes_that_a_graph_hides_are_found_behind_a_blank_head(body, why):
    with pytest.warns(UnstackedWarning, match=why):
        assert_matches_training_alone(lambda _: Chain(body(), blank_head=True), [7, 12], 4)


def test_an_in_place_first_layer_leaves_the_samples_alone():
    module = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 2))
    x = -torch.ones(5, 4)
    net = Network(module, x)
    assert net.stacked
    cohort.predict(net, net.flatten(module)[None], x)
    assert (x == -1).all()


def test_a_reparametrised_layer_is_one_layer_and_can_be_the_head():
    last = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    net = Network(nn.Sequential(nn.Linear(4, 3), last), torch.ones(1, 4), stack=False)
    assert net.layers == {"0": slice(0, 15), "1": slice(15, 25)}
    assert net.head == "1"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_every_built_in_network_is_stacked_and_agrees_with_the_loop_in_float32(name, device):
    x = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
    module = models.build(name, (3, 32, 32), 10, stream(0))
    stacked, plain = Network(module, x), Network(module, x, stack=False)
    assert stacked.stacked, stacked.why_not_stacked
    rows = stacked.flatten(module).expand(2, -1)
    with deterministic():
        ours, theirs = (cohort.predict(net, rows, x) for net in (stacked, plain))
    assert (ours - theirs).abs().max() <= 1e-2 * theirs.abs().max()  # wide enough for TF32
