import numpy as np
import pytest
import torch
from torch import nn

from fedlib.cohort import Network, Pool
from fedlib.data import Split
from fedlib.personal import Federation, run_rounds
from fedlib.seeds import drawing_from


@pytest.fixture
def federate():
    """Build clients with four random features and a 4-3-2 network, in double precision."""

    def build(sizes=(8, 8, 8), norm=False, module=None, device="cpu", **terms):
        generator = torch.Generator().manual_seed(0)
        starts = np.cumsum([0, *(size + 4 for size in sizes)])
        x = torch.randn(starts[-1], 4, generator=generator, dtype=torch.float64)
        y = (x[:, 0] + torch.randn(len(x), generator=generator) > 0).long()
        splits = [
            Split(*np.split(np.arange(start, start + size + 4), [size, size + 1]))
            for start, size in zip(starts, sizes, strict=False)
        ]
        if module is None:
            module = nn.Sequential()
            with drawing_from(generator):
                if norm:
                    module.add_module("norm1", nn.BatchNorm1d(4))
                module.add_module("body", nn.Linear(4, 3))
                module.add_module("relu", nn.ReLU())
                module.add_module("head", nn.Linear(3, 2))
        pool = Pool(x.to(device), y.to(device))
        net = Network(module, pool.x[:2])
        return Federation(net, net.flatten(module), pool, splits, **{"batch_size": 4} | terms)

    return build


@pytest.fixture
def play():
    """Run some rounds and give the last progress."""
    return lambda method, federation, rounds=3: list(run_rounds(method, federation, rounds))[-1]


@pytest.fixture
def gradient():
    """The loss gradient of one row on some samples, by plain PyTorch."""

    def of(federation, row, indices):
        module = federation.net.module(row)
        pool = federation.pool
        loss = nn.functional.cross_entropy(module(pool.x[indices]), pool.y[indices])
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.parameters())])

    return of
