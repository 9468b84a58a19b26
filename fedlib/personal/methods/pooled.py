"""A yardstick, and no federated method: one model that is trained on the clients' pooled data."""

from dataclasses import dataclass, replace

import numpy as np

from fedlib.cohort import sgd
from fedlib.personal.federation import Round
from fedlib.personal.method import State, Traffic
from fedlib.personal.methods.fedavg import FedAvg


@dataclass(frozen=True, kw_only=True)
class Pooled(FedAvg):
    """Each round trains w on its participants' data together, so it sees what FedAvg sees."""

    label = "Pooled"

    def apply(self, state: State, now: Round) -> Traffic:
        pooled = np.concatenate([now.federation.splits[i].train for i in now.clients])
        # The first participant trains on behalf of all.
        first = replace(now, clients=now.clients[:1], diverged=set())
        step = sgd(self.lr, self.momentum)
        state["w"] = first.train(first.broadcast(state["w"]), step, shards=[pooled])[0]
        if first.diverged:  # pooled data cannot tell whose fault it was
            now.diverged.update(now.clients.tolist())
        return Traffic(0, 0)
