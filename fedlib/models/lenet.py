"""Two convolutions and three linear layers: pFedLA's client CNN, and a narrower LeNet."""

from collections import OrderedDict

from torch import nn


def cnn(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """pFedLA's client model, which has BatchNorm only for colour images."""
    return _network(shape, classes, widths=(16, 32), batch_norm=shape[0] > 1)


def lenet(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """A LeNet with BatchNorm, cheap enough to train a market on a CPU."""
    return _network(shape, classes, widths=(6, 16), batch_norm=True)


def lenet_plain(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """The same without BatchNorm, as one-shot papers use it on Fashion-MNIST."""
    return _network(shape, classes, widths=(6, 16), batch_norm=False)


def _network(
    shape: tuple[int, int, int], classes: int, widths: tuple[int, int], batch_norm: bool
) -> nn.Sequential:
    channels, height, width = shape
    # The published network is unpadded, which leaves nothing of an image under 16 pixels.
    padding = 0 if min(height, width) >= 16 else 2
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for i, out in enumerate(widths, start=1):
        layers[f"conv{i}"] = nn.Conv2d(channels, out, 5, padding=padding)
        if batch_norm:
            layers[f"bn{i}"] = nn.BatchNorm2d(out)
        layers[f"relu{i}"] = nn.ReLU()
        layers[f"pool{i}"] = nn.MaxPool2d(2)
        channels = out
        # A 5 x 5 convolution takes 4 pixels off each dimension, and pooling halves what is left.
        height = (height + 2 * padding - 4) // 2
        width = (width + 2 * padding - 4) // 2
    layers.update(
        flatten=nn.Flatten(),
        fc1=nn.Linear(channels * height * width, 120),
        relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        fc3=nn.Linear(84, classes),
    )
    return nn.Sequential(layers)
