"""The CNN on which Co-Boosting (Dai et al., 2024) reports for CIFAR."""

from collections import OrderedDict

from torch import nn

_WIDTH = 128


def wide_cnn(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """Three 3 x 3 convolutions and one linear layer, without BatchNorm."""
    channels, height, width = shape
    # The published network is unpadded, which leaves nothing of an image under 18 pixels.
    padding = 0 if min(height, width) >= 18 else 1
    lost = 2 - 2 * padding  # the pixels that a convolution takes off each dimension

    def last_side(side: int) -> int:
        pooled_once = (side - lost) // 2
        pooled_twice = (pooled_once - lost) // 2
        return pooled_twice - lost

    layers = OrderedDict(
        conv1=nn.Conv2d(channels, _WIDTH, 3, padding=padding),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(_WIDTH, _WIDTH, 3, padding=padding),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        conv3=nn.Conv2d(_WIDTH, _WIDTH, 3, padding=padding),
        relu3=nn.ReLU(),
        flatten=nn.Flatten(),
        linear=nn.Linear(_WIDTH * last_side(height) * last_side(width), classes),
    )
    return nn.Sequential(layers)
