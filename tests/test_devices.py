"""Every kind of job, on another device against the CPU.

Without a GPU the other device is the pretend card.
"""

import dataclasses

import numpy as np
import pytest
import torch
from pretend_cuda import CARD, Refused, pretend_card

from fedlib.cohort.devices import deterministic
from fedlib.experiments.distillation import DenseJob
from fedlib.experiments.federations import FederationCase, PersonalJob
from fedlib.experiments.markets import MarketJob
from fedlib.experiments.privacy import AuditJob, WatermarkJob
from fedlib.oneshot.dense import Recipe
from fedlib.personal import METHODS, make_method
from fedlib.runs.job import Workspace


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.cuda)])
def on_both(request, tmp_path):
    """Runs a job and what it needs on the CPU and on the other device, and returns both results."""

    def run(job, device):
        def folder(job):
            return tmp_path / str(device) / type(job).__name__

        for step in (*job.needs(), job):
            step.run(Workspace(folder(step), device, lambda fraction: None, folder))
        return job.load(folder(job))

    def both(job):
        expected = run(job, torch.device("cpu"))
        if request.param == "cuda":
            with deterministic():  # and nothing else, so TF32 is as it is in production
                return expected, run(job, torch.device("cuda"))
        with pretend_card():
            return expected, run(job, CARD)

    return both


MARKET = MarketJob("digits", 0, "iid-dq", 3, samples=40, epochs=2, batch_size=16, lr=0.01)


pytestmark = pytest.mark.filterwarnings(
    "error::fedlib.cohort.network.UnstackedWarning", "error:.*not have a deterministic"
)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda host, card: host + card,
        lambda host, card: card.numpy(),
        lambda host, card: host[card.long() - 2],
        lambda host, card: card.__setitem__([0, 1], host),
        lambda host, card: torch.stack([card[0], host[0]]),
        lambda host, card: host[0].add_(card[0]),
        lambda host, card: card.uniform_(generator=torch.Generator()),
        lambda host, card: torch.rand(2, generator=torch.Generator("cuda")),
        lambda host, card: card.long() @ card.long(),
    ],
)
def test_the_pretend_card_refuses_what_cuda_would(mistake):
    with pretend_card():
        host = torch.ones(2)
        card = host.cuda() * torch.tensor(2.0)
        assert (card[torch.tensor([0])].device, card.is_cuda) == (CARD, True)
        assert card.cpu().numpy().tolist() == [2, 2]
        with pytest.raises(Refused):
            mistake(host, card)


def test_a_market(on_both):
    cpu, other = on_both(dataclasses.replace(MARKET, probabilities=True))
    np.testing.assert_allclose(np.stack(other.vectors()), np.stack(cpu.vectors()), atol=1e-3)


@pytest.mark.cuda
def test_two_runs_on_one_card_give_the_same_models(tmp_path):
    for folder in (tmp_path / "first", tmp_path / "second"):
        with deterministic():
            MARKET.run(Workspace.at(folder, device=torch.device("cuda")))
    first, second = (np.stack(MARKET.load(folder).vectors()) for folder in tmp_path.iterdir())
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", METHODS)
def test_a_personalized_method(on_both, name):
    case = FederationCase("digits", "split1", 6, 0.5, "lenet", 2, 1, 16, seed=0, samples=50)
    settings = {"inner_steps": 2, "width": 8} if name == "pfedhn" else {}
    cpu, other = on_both(PersonalJob(case, make_method(name, **settings)))
    np.testing.assert_allclose(other.correct, cpu.correct, atol=1)
    assert (other.down, other.up, other.diverged) == (cpu.down, cpu.up, [])


def test_dense(on_both):
    cpu, other = on_both(DenseJob(MARKET, Recipe(rounds=2, steps=2, batch=8, latent=8, width=4)))
    assert other.teacher_accuracy == pytest.approx(cpu.teacher_accuracy, abs=5)
    assert np.isfinite(other.losses).all()  # a GPU draws other noise


def test_an_audit(on_both):
    cpu, other = on_both(AuditJob(MARKET, weight_noise=1e-6, output_noise=1e-6))
    np.testing.assert_allclose(other.membership_auc, cpu.membership_auc, atol=0.05)


def test_a_watermark(on_both):
    cpu, other = on_both(WatermarkJob(MARKET, owners=1, triggers=8, passes=1, rate=0.01))
    assert other[0]["accuracy"] == pytest.approx(cpu[0]["accuracy"], abs=0.15)
