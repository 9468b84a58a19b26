"""FedProto (Tan et al., AAAI 2022): clients keep their models, and share class prototypes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fedlib.cohort import cross_entropy, sgd
from fedlib.personal import Method, Traffic


@dataclass(frozen=True, kw_only=True)
class FedProto(Method):
    """A class's prototype is the mean of its features, as they were met in training.

    Client i descends L_i + λ · mean((h - p_y)²), and answers with the nearest prototype among its
    own classes.
    """

    label = "FedProto"
    search = {"lam": (0.1, 10.0)}

    lam: float = 1.0

    def init(self, federation):
        net, y = federation.net, federation.pool.y
        counts = [y[split.train].bincount(minlength=net.classes) for split in federation.splits]
        prototypes = federation.initial.new_zeros(net.shapes[f"{net.head}.weight"])
        return {
            "own": federation.for_each_client(federation.initial),
            "holds": torch.stack(counts) > 0,
            "prototypes": prototypes,
            "known": torch.zeros_like(counts[0], dtype=torch.bool),
        }

    def apply(self, state, now):
        def loss(batch):
            h, logits = batch.outputs
            # Short batches are padded, and `real` masks the padding out of the sums.
            of_class = F.one_hot(batch.y, now.net.classes).to(h) * batch.real[..., None]
            batch.state["sums"].add_((of_class.mT @ h.detach()).flatten(1))
            batch.state["counts"].add_(of_class.sum(dim=1))
            gap = (h - state["prototypes"][batch.y]).square().mean(dim=2)
            # `known` masks out the classes that have no prototype yet.
            return cross_entropy(logits, batch.y) + self.lam * gap * state["known"][batch.y]

        prototypes = state["prototypes"]
        met = {
            "sums": prototypes.new_zeros(len(now), prototypes.numel()),
            "counts": prototypes.new_zeros(len(now), len(prototypes)),
        }
        step = sgd(self.lr, loss=loss)
        state["own"][now.index] = now.train(self.models(state, now), step, state=met)
        sums, counts = met["sums"].sum(dim=0).view_as(prototypes), met["counts"].sum(dim=0)
        prototypes[counts > 0] = (sums / counts[:, None])[counts > 0]
        state["known"] |= counts > 0
        return Traffic.each_way(now, prototypes.numel())

    def models(self, state, now):
        return state["own"][now.index]

    def predict(self, state, clients, outputs):
        distances = (outputs.features[:, :, None] - state["prototypes"]).square().sum(dim=3)
        # A class that the client lacks, or that has no prototype, gets too low a logit to win.
        return -distances - 1e6 * ~(state["holds"][clients] & state["known"])[:, None]
