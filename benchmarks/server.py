"""pFedLA's server step beside the same round's local training, at the published settings."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlib.cohort import Network, Pool, Step, default_device
from fedlib.data import Split
from fedlib.models import build
from fedlib.personal import Federation, Round, make_method
from fedlib.seeds import stream, torch_stream

CLIENTS, SAMPLED, EPOCHS = 100, 10, 20
TRAIN = 420  # a client's share of Fashion-MNIST
SHAPE = (1, 28, 28)


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass(frozen=True, eq=False)
class TimedRound(Round):
    seconds: list[float] = field(default_factory=list)

    def train(self, models: Tensor, step: Step, **options: Any) -> Tensor:
        began = clock()
        trained = super().train(models, step, **options)
        self.seconds.append(clock() - began)
        return trained


def measure() -> list[dict[str, Any]]:
    """Time one round on random images, after a short one to warm up."""
    device, generator = default_device(), torch_stream(stream(0))
    x = torch.randn(CLIENTS * TRAIN, *SHAPE, generator=generator).to(device)
    y = torch.randint(10, (len(x),), generator=generator).to(device)
    module, none = build("cnn", SHAPE, 10, stream(0)), np.arange(0)
    net = Network(module, x[:2])
    splits = [Split(train, none, none) for train in np.arange(len(x)).reshape(CLIENTS, TRAIN)]
    short, published = (
        Federation(net, net.flatten(module), Pool(x, y), splits, epochs, 32, SAMPLED / CLIENTS)
        for epochs in (1, EPOCHS)
    )
    method = make_method("pfedla", lr=0.005)
    state = method.init(short)
    method.apply(state, Round(short, 1, short.sample(1)))

    now, began = TimedRound(published, 2, published.sample(2)), clock()
    method.apply(state, now)
    training = sum(now.seconds)
    server = clock() - began - training
    return [
        {
            "work": f"pFedLA's server step: {CLIENTS} clients, {SAMPLED} sampled",
            "baseline": f"That round's local training, {EPOCHS} epochs",
            "baseline_value": training,
            "ours_value": server,
            "unit": "s",
            "ratio": training / server,
            "target": 20.0,
            "note": f"The server takes {server / training:.2%} of the training time; "
            "the target is under 5%.",
        }
    ]


if __name__ == "__main__":
    print(*measure(), sep="\n")
