"""One step of everything that `paper` trains, so that it cannot fail on its third day."""

from dataclasses import replace

import numpy as np
import pytest

from fedlib.cohort import Network
from fedlib.experiments.distillation import DenseJob
from fedlib.experiments.federations import FederationCase, PersonalJob, tuned_method
from fedlib.experiments.markets import MarketJob, layer_names
from fedlib.experiments.profile import load_profile
from fedlib.runs.compute import compute
from fedlib.seeds import stream

pytestmark = pytest.mark.filterwarnings("error::fedlib.cohort.network.UnstackedWarning")

PAPER = load_profile("paper")
SECTION = PAPER.oneshot
SETUPS = [
    *(SECTION.main, SECTION.filtering, SECTION.layers, SECTION.reductions, SECTION.team_sizes),
    *(SECTION.enumeration, *SECTION.ensembles, *SECTION.timing, *SECTION.sweeps),
]


def colour(dataset):
    return dataset.startswith(("cifar", "svhn"))


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """A small dataset in the shape of the grey ones, and one in that of the colour ones."""
    files = {}
    for is_colour, shape in ((False, (28, 28)), (True, (32, 32, 3))):
        files[is_colour] = str(tmp_path_factory.mktemp("noise") / "noise.npz")
        x = stream(0).integers(256, size=(400, *shape), dtype=np.uint8)
        np.savez(files[is_colour], x_train=x, y_train=np.arange(400) % 10)
    return files


def one_step(dataset, model):
    training = SECTION.training.model_dump() | {"epochs": 1, "samples": 5, "test_images": 2}
    layers = tuple(name for name in layer_names(model) if name != "last_layer")
    return MarketJob(dataset, 0, "homo", 2, model, layers=layers, **training)


@pytest.mark.parametrize(
    ("model", "is_colour"),
    sorted({(model, colour(setup.dataset)) for setup in SETUPS for model in setup.model}),
)
def test_each_architecture_makes_a_market(noise, model, is_colour, monkeypatch):
    nets = []

    def watched(*arguments):
        nets.append(Network(*arguments))
        return nets[-1]

    monkeypatch.setattr("fedlib.experiments.markets.job.Network", watched)
    (market,), _ = compute([one_step(noise[is_colour], (model,))])
    assert [net.why_not_stacked for net in nets] == [""]
    assert len(market.dedes(1, stream(0)).team) == 1
    assert (len(market), set(market.averages)) == (2, {"FedAvg", "MeanAvg"})


def test_dense_distils_its_architecture(noise):
    market = replace(one_step(noise[True], PAPER.dense.model), checkpoints=True)
    (result,), _ = compute(
        [DenseJob(market, replace(PAPER.dense.recipe, rounds=1, steps=1, batch=2))]
    )
    assert np.isfinite(result.losses).all()


@pytest.mark.parametrize("dataset", ["fashion-mnist", "cifar10"])
def test_each_personalized_method_plays_a_round(noise, dataset):
    section = PAPER.personal
    case = FederationCase(noise[colour(dataset)], "split1", 6, 0.2, section.model, 1, 1, 32, 0, 20)
    names = dict.fromkeys([*section.methods_at(section.many), "pfedla-topm"])
    jobs = [PersonalJob(case, tuned_method(PAPER, section.few, dataset, n)) for n in names]
    for job, history in zip(jobs, compute(jobs)[0], strict=True):
        assert (history.diverged, history.correct.shape) == ([], (1, 6)), job.method.label
