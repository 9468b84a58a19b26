from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedlib.errors import InputError
from fedlib.personal import Hypernetwork, Round, make_method
from fedlib.personal.methods import pfedla
from fedlib.personal.methods.pfedla import PFedLA, logit_gradient, mix


def everyone(federation, number=2):
    return Round(federation, number, np.arange(len(federation)))


def pushed(federation, clients, delta):
    """A round whose local training adds `delta`, and which keeps what it was sent."""

    class Pushed(Round):
        def train(self, models, step):
            Pushed.sent = models.clone()
            return models + delta

    return Pushed(federation, 2, np.array(clients))


def scattered(method, federation, spread=0.2):
    """A state with unlike models and hypernetworks."""
    state, generator = method.init(federation), torch.Generator().manual_seed(1)
    for key in ("theta", "psi"):
        state[key] += spread * torch.randn(state[key].shape, generator=generator)
    return state


def test_with_uniform_weights_it_is_fedavg(federate, play):
    federation, method = federate(), make_method("pfedla", lr=0.1, hyper_lr=0)
    w = play(make_method("fedavg", lr=0.1), federation).state["w"]
    models = method.models(play(method, federation).state, everyone(federation))
    assert_close(models, w.expand(3, -1))


@dataclass(frozen=True, kw_only=True)
class Selfish(PFedLA):
    def normalise(self, z, state, now):
        return torch.eye(z.shape[-1]).to(z)[now.index, None].expand_as(z)


@pytest.mark.parametrize("participation", [1.0, 0.5])
@pytest.mark.parametrize(
    ("method", "same"),
    [
        (Selfish(lr=0.1), "local"),
        (make_method("heurpfedla", lr=0.1, k=2), "local"),
        (make_method("heurpfedla", lr=0.1, k=0), "pfedla"),
        (make_method("pfedla-topm", lr=0.1, M=1), "local"),
        (make_method("pfedla-topm", lr=0.1, M=4), "pfedla"),
    ],
)
def test_limiting_cases(federate, play, method, same, participation):
    federation, same = (
        federate((5, 8, 11, 8), participation=participation),
        make_method(same, lr=0.1),
    )
    a, b = (m.models(play(m, federation, 4).state, everyone(federation)) for m in (method, same))
    assert_close(a, b)


def test_the_scalar_example(federate):
    module = nn.Sequential(nn.Linear(4, 2, bias=False))
    federation, method = federate((4, 4), module=module), make_method("pfedla")
    state = method.init(federation)
    state["theta"].zero_()[1, 0] = 2.0  # the first scalar is the model; the rest stay at zero
    delta = torch.zeros_like(state["theta"][:1])
    delta[0, 0] = -0.5
    now = pushed(federation, [0], delta)
    u = logit_gradient(method.weights(state, now), state["theta"], delta, now)
    assert u.tolist() == [[[0.25, -0.25]]]
    assert u.softmax(-1).flatten().tolist() == pytest.approx([0.622459, 0.377541], abs=1e-6)

    method.apply(state, now)
    assert now.sent[0, 0] == 1  # training starts from the mix
    assert state["theta"][:, 0].tolist() == [0.5, 2.0]  # m + Δ, not θ + Δ
    assert method.weights(state, now)[0, 0, 0] > 0.5  # towards the trained model


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "pfedla"},
        {"name": "heurpfedla"},
        {"name": "pfedla-topm", "M": 2},
        {"name": "heurpfedla", "mixing": "top-m", "M": 2},
    ],
)
def test_the_hypernetworks_step_matches_finite_differences(federate, settings):
    federation, method = federate(), make_method(hyper_lr=0.5, embedding=3, width=4, **settings)
    state = scattered(method, federation, spread=0.5)
    delta = torch.randn(2, 23, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
    now, psi = pushed(federation, [0, 2], delta), state["psi"].clone()

    def objective(shift):
        """Each client's <m, Δ>, which depends on its own hypernetwork only."""
        return (method.models(state | {"psi": psi + shift}, now) * delta).sum(1)

    shifts = 1e-6 * torch.eye(psi.shape[1], dtype=torch.float64)
    slopes = torch.stack([(objective(s) - objective(-s)) / 2e-6 for s in shifts], dim=1)
    method.apply(state, now)
    assert slopes[:, :3].abs().max() > 1e-3  # the embedding learns too
    assert_close((state["psi"] - psi)[[0, 2]], 0.5 * slopes, atol=1e-7, rtol=1e-5)
    assert torch.equal(state["psi"][1], psi[1])


def test_batched_hypernetworks_are_the_real_module():
    module, generator = Hypernetwork(4, 3, embedding=5, width=6), torch.Generator().manual_seed(0)
    rows = torch.randn(2, 5 + sum(p.numel() for p in module.parameters()), generator=generator)
    for row, logits in zip(rows, module.batched(rows), strict=True):
        nn.utils.vector_to_parameters(row[5:], module.parameters())
        assert_close(logits, module(row[:5]))


def test_participants_read_the_state_as_it_was_when_the_round_began(federate):
    federation, method = federate(), make_method("pfedla", lr=0.1)
    together = scattered(method, federation)
    method.apply(together, everyone(federation))
    for alone in everyone(federation).one_by_one():
        state = scattered(method, federation)
        method.apply(state, alone)
        for key in ("theta", "psi"):
            assert_close(state[key][alone.index], together[key][alone.index])


def test_batchnorm_scales_are_mixed_and_its_statistics_are_not(federate):
    federation = federate(norm=True)
    theta, P = scattered(make_method("pfedla"), federation)["theta"], federation.net.P
    m = mix(torch.full((3, 3, 3), 1 / 3, dtype=theta.dtype), theta, everyone(federation))
    assert_close(m[:, :P], theta[:, :P].mean(0).expand(3, -1))
    assert torch.equal(m[:, P:], theta[:, P:])


def test_heurpfedla_keeps_the_layer_of_highest_normalised_self_weight(federate):
    federation, method = federate(), make_method("heurpfedla")
    now = Round(federation, 1, np.array([0, 1]))
    # Client 0's logit for itself is higher in the head, but its weight is higher in the body.
    z = torch.tensor([[[1.0, 0, 0], [2, 3, 3]], [[0, 0, 0], [0, 0, 0]]])
    alpha = method.normalise(z, {}, now)
    assert (alpha == 1).nonzero().tolist() == [[0, 0, 0], [1, 1, 1]]  # a tie goes to the later
    assert method.traffic(alpha, now) == (4 * (8 + 15) + 2, 2 * 4 * 23)
    with pytest.raises(InputError, match="from 0 to 2"):
        make_method("heurpfedla", k=3).init(federation)


def test_top_m_mixes_the_heaviest_and_breaks_ties_by_self_then_at_random(federate):
    federation, method = federate((4,) * 12), make_method("pfedla-topm", M=2)
    alpha = method.weights(method.init(federation), everyone(federation))[:, 0]
    assert (alpha.diagonal() == 0.5).all() and ((alpha > 0).sum(1) == 2).all()
    assert len((alpha - torch.eye(12)).argmax(1).unique()) > 3
    z = torch.arange(12.0).expand(12, 2, 12)
    heaviest = method.normalise(z, {}, everyone(federation))
    assert_close(heaviest[..., 10:], z[..., 10:].softmax(-1))


@pytest.mark.parametrize("name", ["pfedla", "heurpfedla"])
@pytest.mark.parametrize("mixing", ["stored", "top-m", "uploads"])
def test_who_is_mixed_when_a_third_take_part(federate, play, name, mixing):
    federation = federate((4,) * 6, participation=0.3)
    method = make_method(name, mixing=mixing, M=3)
    alpha = method.weights(play(method, federation).state, everyone(federation))
    assert_close(alpha.sum(-1), torch.ones_like(alpha[..., 0]))
    for i in range(6):
        kept, mixed = sorted((set(np.flatnonzero(layer)) for layer in alpha[i]), key=len)
        if name == "heurpfedla":
            assert kept == {i}
        if mixing == "uploads":
            assert mixed == {i, *federation.sample(3)}
        else:
            assert len(mixed) == {"stored": 6, "top-m": 3}[mixing]


def test_the_readings_agree_when_everyone_takes_part(federate, play):
    federation = federate()
    stored, *others = (
        play(make_method("pfedla", lr=0.1, mixing=mixing, M=3), federation).state
        for mixing in ("stored", "top-m", "uploads")
    )
    assert_close(others, [stored, stored])
    with pytest.raises(InputError, match="uploads"):
        make_method("pfedla", mixing="upload")


def test_hypernetworks_are_narrowed_to_fit_and_say_so(federate, play, monkeypatch):
    federation, method = federate(), make_method("pfedla")
    assert method.note(federation) is None
    monkeypatch.setattr(pfedla, "_HEAD_SCALARS", 3 * 3 * 2 * 7)
    assert "7 units wide" in method.note(federation)
    assert play(method, federation).state["psi"].shape[1] == 100 + 707 + 2 * 56 + 2 * 24


def test_an_overflowing_hypernetwork_step_is_named_and_skipped(federate):
    method, now = make_method("pfedla", hyper_lr=1e300), everyone(federate())
    state = method.init(now.federation)
    before, u = state["psi"].clone(), torch.full_like(method.weights(state, now), 1e-300)
    u[1] = 1e300
    method.ascend(state, now, u)
    assert now.diverged == {1}
    assert state["psi"].isfinite().all()
    assert (state["psi"] == before).all(dim=1).tolist() == [i == 1 for i in now.clients]


def test_autos_step_has_its_stated_length_whatever_the_size_of_delta(federate):
    federation, method = federate(), make_method("pfedla-auto", hyper_lr=1e-3)
    delta = torch.randn(3, 23, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
    steps = []
    for scale in (1e-4, 1e3):
        state, now = method.init(federation), pushed(federation, [0, 1, 2], scale * delta)
        state["theta"] = scattered(method, federation)["theta"]
        u = logit_gradient(method.weights(state, now), state["theta"], delta, now)
        method.apply(state, now)
        z = method.weights(state, now).log()
        steps.append(z - z.mean(-1, keepdim=True))
    direction = u / u.new_tensor([15, 8]).sqrt()[:, None]
    assert_close(steps[0], 1e-3 * direction / direction.norm(dim=(1, 2), keepdim=True))
    assert_close(steps[0], steps[1])


def test_auto_mixes_only_fresh_uploads_and_the_clients_own_model(federate, play):
    federation, method = federate((4,) * 6, participation=0.3), make_method("pfedla-auto")
    alpha = method.weights(play(method, federation).state, everyone(federation))
    for i in range(6):
        assert set(np.flatnonzero(alpha[i, 0])) == {i, *federation.sample(3)}


def test_auto_without_its_step_is_fine_tuned_fedavg(federate, play):
    federation = federate()
    pair = make_method("pfedla-auto", hyper_lr=0), make_method("fedavg-ft", finetune=0.3)
    assert_close(*(m.models(play(m, federation).state, everyone(federation)) for m in pair))
