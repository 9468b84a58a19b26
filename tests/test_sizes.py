"""Memory grows as the work does: what is held at once, and what a card is given."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from pretend_cuda import GIB, pretend_card

from fedlib.cohort import Network, cohort_size
from fedlib.cohort.batches import Batch
from fedlib.cohort.network import Question
from fedlib.experiments import start
from fedlib.experiments.federations import FederationCase
from fedlib.experiments.markets import MarketJob
from fedlib.models import build
from fedlib.personal import make_method, run_rounds
from fedlib.runs import store
from fedlib.runs.job import Workspace
from fedlib.seeds import stream


def on_meta(name):
    return Network(
        build(name, (3, 32, 32), 10, stream(0)), torch.zeros(2, 3, 32, 32, device="meta")
    )


@pytest.mark.parametrize("name", ["lenet", "vgg5", "resnet18", "resnet50", "densenet121", "dla"])
def test_a_step_keeps_no_more_for_its_gradient_than_a_cohort_is_sized_for(name):
    net, kept = on_meta(name), {}
    with torch.device("meta"):
        rows, real = torch.zeros(2, net.size), torch.ones(2, 128, dtype=torch.bool)
        batch = Batch(torch.zeros(2, 128, 3, 32, 32), real.long(), [128, 5], real)
    buffers = {key: view.clone() for key, view in net.views(rows, net.buffers).items()}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        net.gradient(Question(rows[:, : net.P], buffers, batch, [torch.Generator()] * 2))
    net.device = torch.device("cuda")
    with pretend_card(free=80 * GIB, total=80 * GIB):
        clients = cohort_size(net, 128)
    assert clients >= 6 and clients * sum(kept.values()) / 2 < 80 * GIB / 2


def test_results_that_are_not_held_leave_memory_as_a_loop_goes_on(tmp_path):
    job = MarketJob("digits", 0, "homo", 2, samples=20, epochs=1, batch_size=8, lr=0.01)
    jobs = {"part": {seed: replace(job, seed=seed) for seed in range(3)}}
    run, seen = start("toy", out=tmp_path), []
    held = run.compute(jobs)["part"]
    for seed, market in run.compute(jobs, hold=False)["part"].items():
        assert market.test.labels.tolist() == held[seed].test.labels.tolist()
        seen.append(weakref.ref(market))
    assert [reference() for reference in seen] == [None, None, market]


def test_pfedla_is_the_same_when_its_hypernetworks_are_taken_a_few_at_a_time(monkeypatch):
    federation = FederationCase("digits", "split1", 5, 1, "lenet", 3, 1, 8, 0, 30).federation()
    *_, whole = run_rounds(make_method("pfedla", hyper_lr=5), federation, 3)
    monkeypatch.setattr("fedlib.personal.methods.pfedla._at_once", lambda state: 2)
    *_, parted = run_rounds(make_method("pfedla", hyper_lr=5), federation, 3)
    torch.testing.assert_close(parted.state, whole.state, atol=1e-4, rtol=0)


def test_views_of_one_tensor_are_stored_apart_and_privately(tmp_path):
    whole = torch.arange(6.0).view(2, 3)
    tree = [whole[0], whole, whole, whole.T, torch.zeros(0), torch.zeros(0)]
    store.save(tmp_path / "tree", tree)
    torch.testing.assert_close(store.load(tmp_path / "tree"), tree)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]


def test_a_state_that_is_slow_to_write_is_saved_less_often(tmp_path, monkeypatch):
    clock, saved = SimpleNamespace(now=0), []
    monkeypatch.setattr("fedlib.runs.job.time", SimpleNamespace(monotonic=lambda: clock.now))
    work = Workspace(tmp_path, torch.device("cpu"), _saved=0)

    def state():
        saved.append(clock.now)
        clock.now += 3

    for clock.now in range(0, 120, 10):
        work.checkpoint(state)
    assert saved == [20, 90]
