from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedlib import cohort
from fedlib.cohort import Update, sgd
from fedlib.personal import Round, make_method
from fedlib.personal.methods import fedavg


def everyone(federation, number=1):
    return Round(federation, number, np.arange(len(federation)))


def one_step(method, w, grad, **state):
    """A method's local step on the scalar w, under a given gradient function."""
    w = torch.tensor([[w]], dtype=torch.float64)
    state = {name: torch.full_like(w, value) for name, value in state.items()}
    method.step(Update(w, lambda at=w, batch=0: grad(at, batch), state, None, 0))
    return w.item(), {name: value.item() for name, value in state.items()}


def test_local_ignores_other_clients(federate, play):
    same, changed = federate(), federate()
    changed.pool.x[changed.splits[1].train] *= -1
    a, b = (play(make_method("local", lr=0.1), f) for f in (same, changed))
    assert torch.equal(a.state["theta"][[0, 2]], b.state["theta"][[0, 2]])
    assert not torch.equal(a.state["theta"][1], b.state["theta"][1])


def test_one_full_batch_step_of_fedavg_is_descent_on_the_pooled_data(federate, play, gradient):
    federation = federate((3, 9, 5), batch_size=9)
    pooled = np.concatenate([split.train for split in federation.splits])
    expected = federation.initial - 0.1 * gradient(federation, federation.initial, pooled)
    assert_close(play(make_method("fedavg", lr=0.1), federation, 1).state["w"], expected)


def test_fedavg_averages_running_means_by_size_and_keeps_counters_whole(federate, play):
    module = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 2))
    federation, method = federate((10, 30), module=module, batch_size=10), make_method("fedavg")
    for split, mean in zip(federation.splits, (0.0, 4.0), strict=True):
        federation.pool.x[split.train] = mean
    for row in method.models(play(method, federation, 1).state, everyone(federation)):
        assert row[federation.net.slices["0.running_mean"]].tolist() == [3.0] * 4
        assert row[federation.net.counters].tolist() == [3]  # the larger count, not 2.5


def test_momentum_does_not_leak_across_rounds(federate, play, monkeypatch):
    def unit_gradient(*settings):
        return lambda u: sgd(*settings)(replace(u, grad=lambda: torch.ones_like(u.w)))

    monkeypatch.setattr(fedavg, "sgd", unit_gradient)
    federation = federate((4, 4))
    w = play(make_method("fedavg", lr=0.1, momentum=0.9), federation, 2).state["w"]
    assert_close(w - federation.initial, torch.full_like(w, -0.2))


def test_fine_tuning_is_one_local_training_of_fedavgs_model(federate, play, gradient):
    federation, method = federate(batch_size=8), make_method("fedavg-ft", lr=0.1, finetune=0.5)
    state = play(method, federation).state
    w = play(make_method("fedavg", lr=0.1), federation).state["w"]
    expected = [w - 0.05 * gradient(federation, w, split.train) for split in federation.splits]
    assert_close(method.models(state, everyone(federation)), torch.stack(expected))


def test_fedbn_keeps_batchnorm_local_whatever_its_name(federate, play):
    federation, method = federate(norm=True), make_method("fedbn", lr=0.1)
    a, b, _ = method.models(play(method, federation).state, everyone(federation))
    for key, span in federation.net.slices.items():
        private = key.startswith("norm1") and "num_batches" not in key
        assert torch.equal(a[span], b[span]) != private
    assert method.note(federation) is None


def test_fedbn_without_batchnorm_is_fedavg_and_says_so(federate, play):
    federation, method = federate((5, 8, 11)), make_method("fedbn")
    fedavg = play(make_method("fedavg"), federation)
    assert torch.equal(play(method, federation).state["w"], fedavg.state["w"])
    assert "FedBN is FedAvg" in method.note(federation)


@pytest.mark.parametrize(
    ("name", "updates"), [("fedavg", 12), ("per-fedavg", 6), ("per-fedavg-hf", 4)]
)
def test_updates_in_two_epochs(federate, play, monkeypatch, name, updates):
    seen, train = [], cohort.train
    monkeypatch.setattr(cohort, "train", lambda *a, **k: seen.append(train(*a, **k)) or seen[-1])
    play(make_method(name), federate((24,), epochs=2), 1)
    assert [out.updates.tolist() for out in seen] == [[updates]]


@pytest.mark.parametrize(("name", "power"), [("per-fedavg", 1), ("per-fedavg-hf", 2)])
def test_per_fedavg_on_a_quadratic(name, power):
    a, b, h, c, w = 0.1, 0.01, 3.0, 1.0, 5.0
    moved, _ = one_step(make_method(name, lr=a, meta_lr=b), w, lambda at, _: h * (at - c))
    assert moved - w == pytest.approx(-b * h * (1 - a * h) ** power * (w - c))


@pytest.mark.parametrize("name", ["per-fedavg", "per-fedavg-hf"])
def test_per_fedavg_without_adaptation_is_sgd_on_the_second_batch(name):
    method = make_method(name, lr=0.0, meta_lr=0.1)
    moved, _ = one_step(method, 1.0, lambda at, batch: at * (7.0, 2.0, 11.0)[batch])
    assert moved == pytest.approx(0.8)


def test_per_fedavg_takes_a_plain_mean_and_adapts_on_training_data(federate, play, gradient):
    federation = federate((3, 9), batch_size=9)
    method, w = make_method("per-fedavg", lr=0.1, meta_lr=0.2), federation.initial

    def adapted(w, split):
        return w - 0.1 * gradient(federation, w, split.train)

    q = [gradient(federation, adapted(w, split), split.train) for split in federation.splits]
    state = play(method, federation, 1).state
    assert_close(state["w"], w - 0.2 * (q[0] + q[1]) / 2)
    expected = torch.stack([adapted(state["w"], split) for split in federation.splits])
    assert_close(method.models(state, everyone(federation)), expected)


def test_pfedme_finds_the_proximal_point():
    method, c, w = make_method("pfedme", inner_steps=300), 3.0, 1.0
    moved, state = one_step(method, w, lambda at, _: at - c, theta=w)
    assert state["theta"] == pytest.approx((c + 15 * w) / 16)
    assert moved == pytest.approx(w - 0.01 * 15 * (w - state["theta"]))


def test_pfedme_with_one_inner_step_is_fedavg(federate, play):
    federation = federate((3, 6), batch_size=6)
    pfedme = make_method("pfedme", lr=0.05, personal_lr=0.02, inner_steps=1)
    fedavg = make_method("fedavg", lr=0.05 * 15 * 0.02)
    assert_close(play(pfedme, federation).state["w"], play(fedavg, federation).state["w"])


def test_pfedme_scores_the_global_model_only_for_clients_never_sampled(federate, play):
    federation, method = federate(participation=0.3), make_method("pfedme")
    state = play(method, federation, 1).state
    is_global = (method.models(state, everyone(federation)) == state["w"]).all(dim=1)
    assert np.flatnonzero(~is_global).tolist() == federation.sample(1).tolist()


@pytest.mark.parametrize("clip", [50.0, 1e-3])
def test_pfedhn_descends_the_end_to_end_gradient_as_torch_sgd_would(federate, clip):
    """After one plain inner step of size η, Jᵀd is η times the gradient of the loss."""
    federation = federate((4,))
    plain = {"inner_steps": 1, "momentum": 0, "decay": 0, "width": 5}
    method = make_method("pfedhn", lr=0.1, clip=clip, **plain)
    state, net, rows = method.init(federation), federation.net, federation.splits[0].train
    leaves = {key: state[key].clone().requires_grad_() for key in state if key[0] in "01234"}
    leaves["v"] = state["v"].clone().requires_grad_()
    optimiser = torch.optim.SGD(leaves.values(), 0.01, momentum=0.9, weight_decay=0.001)
    for number in (1, 2):
        theta = leaves["v"][0]
        for layer in range(5):
            theta = leaves[f"{layer}.weight"] @ theta + leaves[f"{layer}.bias"]
            theta = theta.relu() if layer < 3 else theta
        tensors = {key: theta[span].view(net.shapes[key]) for key, span in net.slices.items()}
        logits = torch.func.functional_call(net.template, tensors, federation.pool.x[rows])
        loss = nn.functional.cross_entropy(logits, federation.pool.y[rows])
        (g,) = torch.autograd.grad(loss, theta, retain_graph=True)
        optimiser.zero_grad()
        (0.1 * min(1, clip / (g.norm().item() + 1e-6)) * loss).backward()
        nn.utils.clip_grad_norm_(leaves.values(), clip)
        optimiser.step()
        method.apply(state, everyone(federation, number))
        assert_close({key: state[key] for key in leaves}, leaves, atol=1e-10, rtol=0)


def test_pfedhn_moves_only_the_embedding_of_the_client_it_serves(federate):
    federation, method = federate(), make_method("pfedhn", inner_steps=2, width=5)
    state = method.init(federation)
    assert_close(method.models(state, everyone(federation)).mean(0), federation.initial)
    method.apply(state, Round(federation, 1, np.array([0])))
    before = state["v"].clone()
    method.apply(state, Round(federation, 2, np.array([1])))
    assert (state["v"] != before).any(dim=1).tolist() == [False, True, False]


def test_fedrep_without_body_epochs_trains_only_heads(federate, play):
    federation, method = federate(), make_method("fedrep", body_epochs=0)
    models = method.models(play(method, federation).state, everyone(federation))
    assert_close(models[:, :15], federation.initial[:15].expand(3, -1))
    assert len(models[:, 15:].unique(dim=0)) == 3


def test_fedrep_fits_the_head_then_the_body_and_shares_only_the_body(federate, play, gradient):
    federation, expected = federate((4, 4)), []
    for split in federation.splits:
        w = federation.initial.clone()
        w[15:] -= 0.1 * gradient(federation, w, split.train)[15:]
        w[:15] -= 0.1 * gradient(federation, w, split.train)[:15]
        expected.append(w)
    state = play(make_method("fedrep", lr=0.1), federation, 1).state
    assert_close(state["head"], torch.stack(expected)[:, 15:])
    assert_close(state["w"][:15], torch.stack(expected).mean(0)[:15])
    assert torch.equal(state["w"][15:], federation.initial[15:])


@pytest.mark.parametrize("helpful", [(), (1,), (1, 2)])
def test_fedfomo_moves_to_the_candidates_that_help(federate, gradient, helpful):
    federation, method = federate(), make_method("fedfomo", fallback="reference")
    state, r, check = method.init(federation), federation.initial, federation.splits[0].train
    g = gradient(federation, r, check)
    for j in range(3):
        state["theta"][j] = r + 0.1 * (j + 1) * (-g if j in helpful else g)

    def loss(row):
        logits = federation.net.module(row)(federation.pool.x[check])
        return nn.functional.cross_entropy(logits, federation.pool.y[check]).detach()

    s = torch.stack([(loss(r) - loss(t)) / ((t - r).norm() + 1e-5) for t in state["theta"]])
    c = s.clamp(min=0) / s.clamp(min=0).sum() if helpful else torch.zeros_like(s)
    method.move(state, federation, 0, [0, 1, 2], check)
    assert_close(state["reference"][0], r + c @ (state["theta"] - r))
    assert_close(state["affinity"][0], s + torch.tensor([1, 0, 0]), check_dtype=False)
    if len(helpful) == 1:
        assert torch.equal(state["reference"][0], state["theta"][1])


def test_fedfomo_keeps_its_trained_model_when_nothing_helps(federate, gradient):
    federation, method = federate(), make_method("fedfomo")
    state, check = method.init(federation), federation.splits[0].train
    uphill = gradient(federation, federation.initial, check)
    state["theta"] += torch.tensor([[0.1], [0.2], [0.3]]) * uphill
    method.move(state, federation, 0, [0, 1, 2], check)
    assert (state["affinity"][0, 1:] < 0).all()
    assert torch.equal(state["reference"][0], state["theta"][0])


def test_fedfomo_offers_a_favourite_who_missed_the_last_round(federate):
    federation, method = federate((8,) * 4), make_method("fedfomo", M=1)
    state = method.init(federation)
    method.apply(state, Round(federation, 1, np.array([1, 2])))
    method.apply(state, Round(federation, 2, np.array([2, 3])))
    state["affinity"][0, 1] = 0.5
    assert method.peers(state, 0, 7, np.random.default_rng(0)) == [1]
    early = {method.peers(state, 0, 1, np.random.default_rng(seed))[0] for seed in range(60)}
    assert early == {1, 2, 3}
