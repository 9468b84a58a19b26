"""Ditto, FedBABU and logit adjustment against exact identities, and the search that tunes them."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedlib.data import as_dealt, class_counts, load_dataset, partition
from fedlib.experiments.search import best, tune_methods
from fedlib.personal import METHODS, Round, make_method
from fedlib.personal.methods.fedavg_la import priors
from fedlib.seeds import stream


def test_ditto_is_fedavg_beside_local_when_lambda_is_zero(federate, play):
    federation = federate()
    ditto = play(make_method("ditto", lam=0), federation).state
    assert_close(ditto["w"], play(make_method("fedavg"), federation).state["w"])
    assert_close(ditto["v"], play(make_method("local"), federation).state["theta"])


def test_dittos_second_step_is_pulled_towards_the_shared_model(federate, play, gradient):
    federation, method = federate((4, 4)), make_method("ditto", lam=2, lr=0.1)
    one, two = (play(method, federation, rounds).state for rounds in (1, 2))
    v = one["v"][0]
    slope = gradient(federation, v, federation.splits[0].train) + 2 * (v - one["w"])
    assert_close(two["v"][0], v - 0.1 * slope)


def test_fedbabu_neither_trains_nor_sends_the_head(federate, play):
    federation = federate()
    end = play(make_method("fedbabu"), federation, 1)
    assert torch.equal(end.state["w"] == federation.initial, federation.head(""))
    assert end.up == 3 * 15 * 4


def test_logit_adjustment_trains_with_the_prior_and_uploads_without_it(federate, play, gradient):
    federation = federate((4,))
    federation.pool.y[:4] = torch.tensor([0, 0, 0, 1])
    (prior,) = priors(Round(federation, 1, np.array([0])))
    half = math.log(3.1 / 1.1) / 2
    assert prior.tolist() == pytest.approx([0] * 21 + [half, -half])
    w = play(make_method("fedavg-la", lr=0.1), federation, 1).state["w"]
    assert_close(
        w, federation.initial - 0.1 * gradient(federation, federation.initial + prior, range(4))
    )


def test_pfedla_with_priors_is_fedavg_with_priors_while_its_weights_are_uniform(federate, play):
    federation = federate()
    ours = play(make_method("pfedla-la", hyper_lr=0), federation).state["theta"].mean(0)
    assert_close(ours, play(make_method("fedavg-la"), federation).state["w"])


def test_pooling_is_fedavg_when_a_round_is_one_full_batch(federate, play):
    federation = federate(sizes=(4, 8, 12), batch_size=24)
    pooled, averaged = (play(make_method(n), federation).state["w"] for n in ("pooled", "fedavg"))
    assert_close(pooled, averaged)


def test_twins_share_four_classes_with_client_0_then_three_then_at_most_one():
    data = load_dataset("digits")
    holds = class_counts(data, partition(data, "twins", 8, stream(0), samples=40)) > 0
    assert (holds & holds[0]).sum(1).tolist() == [4, 4, 3, 1, 0, 0, 0, 1]


def test_a_clients_own_weight_is_its_heaviest_peers_and_is_not_learnt(federate):
    method, now = make_method("pfedla-la"), Round(federate(), 2, np.array([0]))
    logits = torch.tensor([[[9.0, 3.0, 1.0]]]).log()

    def weights(fresh):
        return method.normalise(logits, {"fresh": torch.tensor(fresh)}, now)

    assert_close(weights([True] * 3), torch.tensor([[[3.0, 3.0, 1.0]]]) / 7)
    assert_close(method.learnt(weights([True] * 3), now), torch.tensor([[[0, 0.75, 0.25]]]))
    assert weights([True, False, False]).tolist() == [[[1, 0, 0]]]


@pytest.mark.parametrize("scheme", ["rotated", "permuted"])
def test_groups_differ_in_their_images_or_labels_alone(scheme):
    data = load_dataset("digits")
    splits = partition(data, scheme, 8, stream(0), samples=20)
    seen = as_dealt(data, scheme, splits)
    for split, group in zip(splits, [0, 0, 1, 1, 2, 2, 3, 3], strict=True):
        for i in (split.train[0], split.val[0], split.test[0]):
            turns, shift = (group, 0) if scheme == "rotated" else (0, group)
            assert np.array_equal(seen.pixels[i, 0], np.rot90(data.pixels[i, 0], turns))
            assert seen.y[i] == (data.y[i] + shift) % 10


def searched(methods, peak, budget):
    """Trials on a hill whose top is at `peak`."""

    def compute(jobs):
        assert {job.part for job in jobs} == {"val"}
        misses = [
            sum(abs(math.log(getattr(j.method, k) / v)) for k, v in peak.items()) for j in jobs
        ]
        count = np.array([100])
        return [
            SimpleNamespace(correct=[count - miss], count=count, diverged=[]) for miss in misses
        ]

    return tune_methods(methods, [SimpleNamespace(clients=10, rounds=30)], compute, budget)


def test_a_range_whose_edge_wins_is_widened_and_the_rate_is_tuned_too():
    trials = searched({"ditto": make_method("ditto")}, {"lam": 60, "lr": 0.03}, 12)
    assert [trial.settings["lam"] for trial in trials[:4]] == [0.03, 0.139, 0.646, 3]
    assert best(trials, "ditto").settings == pytest.approx({"lam": 60, "lr": 0.03}, rel=0.1)


def test_whole_settings_are_tried_at_whole_values_and_rates_are_not():
    methods = {"fedrep": make_method("fedrep", body_epochs=1), "ditto": make_method("ditto", lam=1)}
    trials = searched(methods, {"lr": 0.05}, 4)
    assert [trial.settings["body_epochs"] for trial in trials[:4]] == [1, 2, 5, 10]
    assert [trial.settings["lam"] for trial in trials[4:]] == [0.03, 0.139, 0.646, 3]


def test_a_plug_in_whose_annotations_are_never_evaluated_can_be_tuned(tmp_path):
    (tmp_path / "late.py").write_text(
        """from __future__ import annotations
from dataclasses import dataclass
from typing import TYPE_CHECKING
from fedlib.personal.methods.local import Local
if TYPE_CHECKING:
    from torch import Tensor

@dataclass(frozen=True, kw_only=True)
class Late(Local):
    label = "Late"
    search = {"steps": (1, 10)}
    steps: int = 3
    mask: Tensor | None = None
"""
    )
    trials = searched({"late": make_method(f"{tmp_path / 'late.py'}:Late")}, {"steps": 5}, 4)
    assert [trial.settings["steps"] for trial in trials] == [1, 2, 5, 10]


@pytest.mark.filterwarnings("ignore:.*at the edge")
def test_every_method_gets_the_same_number_of_distinct_trials():
    trials = searched({name: make_method(name) for name in METHODS}, {"lr": 0.05}, 8)
    for name in METHODS:
        assert (
            len({str(t.settings) for t in trials if t.method == name})
            == len(trials) / len(METHODS)
            == 8
        )
