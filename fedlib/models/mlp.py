"""A small network for rows of features."""

import math
from collections import OrderedDict

from torch import nn


def mlp(shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Two hidden layers, of 64 and 32 units. Images are flattened first."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if len(shape) > 1:
        layers["flatten"] = nn.Flatten()
    layers.update(
        fc1=nn.Linear(math.prod(shape), 64),
        relu1=nn.ReLU(),
        fc2=nn.Linear(64, 32),
        relu2=nn.ReLU(),
        fc3=nn.Linear(32, classes),
    )
    return nn.Sequential(layers)
