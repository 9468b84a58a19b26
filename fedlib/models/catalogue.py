"""Architectures by name. To add one, write an `nn.Module` and give it a row here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from fedlib.errors import InputError, choose
from fedlib.models import densenet, dla, lenet, resnet, vgg
from fedlib.seeds import drawing_from, torch_stream


@dataclass(frozen=True)
class Architecture:
    label: str
    make: Callable[[tuple[int, int, int], int], nn.Module]
    layers: Mapping[str, str]
    least_side: int  # below this, pooling leaves no pixel


_LENET = {"layer_1": "conv1", "last_layer": "fc3"}
_DEEP = {"layer_1": "stem", "last_layer": "linear"}
_SPINAL = {
    "layer_1": "l1",
    "fs_layer1": "fc_spinal_layer1",
    "fs_layer4": "fc_spinal_layer4",
    "last_layer": "fc_out",
}

_CATALOGUE = {
    "cnn": Architecture("CNN", lenet.cnn, _LENET, 4),
    "lenet": Architecture("LeNet", lenet.lenet, _LENET, 4),
    "vgg-small": Architecture("Small VGG", vgg.vgg_small, _SPINAL, 4),
    "vgg5": Architecture("VGG-5 (Spinal FC)", vgg.vgg5, _SPINAL, 16),
    "resnet18": Architecture("ResNet-18", resnet.resnet18, _DEEP, 1),
    "resnet50": Architecture("ResNet-50", resnet.resnet50, _DEEP, 1),
    "densenet121": Architecture("DenseNet-121", densenet.densenet121, _DEEP, 8),
    "dla": Architecture("DLA", dla.dla, _DEEP, 1),
}
ARCHITECTURES = tuple(_CATALOGUE)


def build(name: str, shape: Sequence[int], classes: int, rng: np.random.Generator) -> nn.Module:
    """A new model for images of `shape` (channels, height, width), initialised from `rng`."""
    architecture = choose("architecture", name, _CATALOGUE)
    channels, height, width = map(int, shape)
    if min(height, width) < (least := architecture.least_side):
        raise InputError(
            f"{architecture.label} needs images of at least {least} x {least} pixels, and these "
            f"are {height} x {width}. Enlarge them, or use another model."
        )
    with drawing_from(torch_stream(rng)):
        return architecture.make((channels, height, width), int(classes))


def label(name: str) -> str:
    """The architecture's name as tables print it."""
    return choose("architecture", name, _CATALOGUE).label


def named_layers(name: str) -> dict[str, str]:
    """The layers of DeDES's Figure 4 that the architecture has, each with its submodule's name."""
    return dict(choose("architecture", name, _CATALOGUE).layers)
