"""Architectures by name. To add one, write an `nn.Module` and give it a row here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from fedlib.errors import InputError, choose
from fedlib.models import densenet, dla, lenet, mlp, resnet, vgg, wide_cnn
from fedlib.plugins import broken, is_plugin, load_plugin, short_name
from fedlib.seeds import drawing_from, torch_stream


@dataclass(frozen=True)
class Architecture:
    label: str
    make: Callable[..., nn.Module]
    layers: Mapping[str, str]  # from a layer's name in DeDES's Figure 4 to its submodule's
    least_side: int  # in pixels: pooling leaves nothing of a smaller image. 0 allows rows too.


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
    "lenet-plain": Architecture("Plain LeNet", lenet.lenet_plain, _LENET, 4),
    "cnn-wide": Architecture(
        "Wide CNN", wide_cnn.wide_cnn, {"layer_1": "conv1", "last_layer": "linear"}, 4
    ),
    "vgg-small": Architecture("Small VGG", vgg.vgg_small, _SPINAL, 4),
    "vgg5": Architecture("VGG-5 (Spinal FC)", vgg.vgg5, _SPINAL, 16),
    "resnet18": Architecture("ResNet-18", resnet.resnet18, _DEEP, 1),
    "resnet50": Architecture("ResNet-50", resnet.resnet50, _DEEP, 1),
    "densenet121": Architecture("DenseNet-121", densenet.densenet121, _DEEP, 8),
    "dla": Architecture("DLA", dla.dla, _DEEP, 1),
    "mlp": Architecture("MLP", mlp.mlp, {"layer_1": "fc1", "last_layer": "fc3"}, 0),
}
ARCHITECTURES = tuple(_CATALOGUE)


def build(name: str, shape: Sequence[int], classes: int, rng: np.random.Generator) -> nn.Module:
    """A new model for samples of `shape` (channels, height, width), initialised from `rng`.

    `name` may be `file.py:Name`, for a class or function that takes `(shape, classes)`.
    """
    architecture = _architecture(name)
    shape = tuple(map(int, shape))
    least = architecture.least_side
    if least and len(shape) != 3:
        raise InputError(f"{architecture.label} needs images, and these are rows. Use mlp.")
    if min(shape[1:], default=0) < least:
        raise InputError(
            f"{architecture.label} needs images of at least {least} x {least} pixels, and these "
            f"are {shape[1]} x {shape[2]}. Enlarge them, or use another model."
        )
    with drawing_from(torch_stream(rng)):
        try:
            model = architecture.make(shape, int(classes))
        except Exception as error:
            if not is_plugin(name):
                raise
            raise broken(name, f"failed when called with ({shape}, {classes})", error) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"The plug-in {name} gave a {type(model).__name__}. Return an nn.Module.")
    return model


def label(name: str) -> str:
    """The architecture's name as tables print it."""
    return _architecture(name).label


def named_layers(name: str) -> dict[str, str]:
    """The layers of DeDES's Figure 4 that the architecture has, each with its submodule's name."""
    return dict(_architecture(name).layers)


def _architecture(name: str) -> Architecture:
    if is_plugin(name):
        return Architecture(short_name(name), load_plugin(name), {"last_layer": ""}, 0)
    return choose("architecture", name, _CATALOGUE)
