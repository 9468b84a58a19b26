"""pFedHN (Shamsian et al., 2021): one hypernetwork writes every client's model."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fedlib.cohort import sgd
from fedlib.personal.federation import Federation, Round
from fedlib.personal.method import Method, State, Traffic, setting
from fedlib.seeds import drawing_from, stream, torch_stream

# The hypernetwork is a trunk of `_DEPTH` linear layers, and then one that writes the model. These
# are the names of their tensors in the state.
_DEPTH = 4
_TRUNK = [f"{layer}.{part}" for layer in range(_DEPTH) for part in ("weight", "bias")]
_WEIGHT, _BIAS = f"{_DEPTH}.weight", f"{_DEPTH}.bias"
_SERVER_STEP_COST = 150  # one step of the hypernetwork takes about as long as so many samples


@dataclass(frozen=True, kw_only=True)
class PFedHN(Method):
    """A hypernetwork h, with parameters φ, turns client i's embedding v_i into its model.

    The server visits one client at a time. It sends θ = h(v_i; φ), gets back d = θ - Train(θ), and
    backpropagates d through h as if it were the gradient of θ.
    """

    label = "pFedHN"
    search = {"hyper_lr": (0.001, 0.03)}

    lr: float = setting(0.005)
    inner_steps: int = setting(50, low=1, whole=True)
    """Local updates in a visit. They take the place of the federation's epochs."""
    momentum: float = setting(0.9, high=1)
    decay: float = setting(5e-5)
    hyper_lr: float = setting(0.01)
    hyper_momentum: float = setting(0.9, high=1)
    hyper_decay: float = setting(0.001)
    clip: float = setting(50.0, low=1e-9)
    width: int = setting(100, low=1, whole=True)

    def init(self, federation: Federation) -> State:
        P, initial = federation.net.P, federation.initial
        federation.reserve(2 * self.width * P)  # the heads and their velocity
        # One wide last layer is the paper's head per tensor, side by side.
        embedding = 1 + len(federation) // 4
        sizes = [embedding] + [self.width] * _DEPTH + [P]
        with drawing_from(torch_stream(stream(federation.seed, "hypernetwork"))):
            layers = nn.ModuleList(
                nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)
            )
            state = {**layers.state_dict(), "v": torch.randn(len(federation), embedding)}
        state = {key: value.to(initial) for key, value in state.items()}
        # Centre the first models on the initial one, from which all other methods start.
        state[_BIAS] = initial[:P] - state[_WEIGHT] @ _features(state, state["v"]).mean(0)
        velocities = {f"velocity.{key}": torch.zeros_like(value) for key, value in state.items()}
        return {**state, **velocities, "buffers": federation.for_each_client(initial[P:])}

    def apply(self, state: State, now: Round) -> Traffic:
        P = now.net.P
        step = sgd(self.lr, self.momentum, self.decay, clip=self.clip)
        for one in now.one_by_one():
            i = int(one.clients[0])
            sent = self.models(state, one)
            trained = one.train(sent, step, updates=self.inner_steps)
            if i not in now.diverged:
                state["buffers"][i] = trained[0, P:]
                self.descend(state, i, (sent - trained)[0, :P])
        return Traffic.each_way(now, P)

    def models(self, state: State, now: Round) -> Tensor:
        theta = linear(_features(state, state["v"][now.index]), state[_WEIGHT], state[_BIAS])
        return torch.cat([theta, state["buffers"][now.index]], dim=1)

    def work(self, train: float, epochs: int, batch_size: int) -> tuple[float, float]:
        samples = min(train, batch_size) * self.inner_steps
        # Clients train one at a time, which costs about twice as much as training them together.
        return 2 * samples + _SERVER_STEP_COST, 0

    def descend(self, state: State, i: int, d: Tensor) -> None:
        """One step of SGD on (φ, v_i). Other embeddings and their velocities stay as they are."""
        trunk = {key: state[key].detach().requires_grad_() for key in _TRUNK}
        v = state["v"][i].detach().requires_grad_()
        with torch.enable_grad():
            features = _features(trunk, v)

        # θ = W features + b. So b's gradient is d, and the features' gradient is d W.
        inner = torch.autograd.grad(features, [*trunk.values(), v], d @ state[_WEIGHT])
        gradients = dict(zip([*_TRUNK, "v"], inner, strict=True))
        gradients[_BIAS] = d
        features = features.detach()

        # W's gradient is the outer product of d and the features. That is `width` models in size,
        # so it is never formed: its norm is the product of their norms.
        norms = [gradient.norm() for gradient in gradients.values()]
        norms.append(d.norm() * features.norm())
        clipping = (self.clip / torch.stack(norms).norm()).clamp(max=1)

        for key in [*gradients, _WEIGHT]:
            value, velocity = state[key], state[f"velocity.{key}"]
            if key == "v":
                value, velocity = value[i], velocity[i]
            if key == _WEIGHT:  # `addr_` adds an outer product in place
                velocity.addr_(clipping * d, features, beta=self.hyper_momentum)
            else:
                velocity.mul_(self.hyper_momentum).add_(clipping * gradients[key])
            velocity.add_(value, alpha=self.hyper_decay)
            value.sub_(velocity, alpha=self.hyper_lr)


def _features(phi: State, v: Tensor) -> Tensor:
    """The trunk's output for embeddings v: linear layers, with a ReLU between each two."""
    x = linear(v, phi["0.weight"], phi["0.bias"])
    for layer in range(1, _DEPTH):
        x = linear(x.relu(), phi[f"{layer}.weight"], phi[f"{layer}.bias"])
    return x
