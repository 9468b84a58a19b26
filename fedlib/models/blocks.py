"""The parts that the deep networks share."""

from torch import Tensor, nn


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    """A convolution without bias, padded to keep the image's size."""
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [conv(inputs, outputs, size, stride), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    """ReLU(body(x) + x), with x projected where the body changes its shape."""

    def __init__(self, body: list[nn.Module], inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        if stride == 1 and inputs == outputs:
            self.shortcut = nn.Sequential()  # with no layers, it returns its input
        else:
            self.shortcut = nn.Sequential(*conv_bn(inputs, outputs, 1, stride))
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.body(x) + self.shortcut(x))


def basic_block(inputs: int, outputs: int, stride: int = 1) -> Residual:
    """Two 3 x 3 convolutions."""
    body = [*conv_bn(inputs, outputs, 3, stride), nn.ReLU(), *conv_bn(outputs, outputs, 3)]
    return Residual(body, inputs, outputs, stride)


def bottleneck(inputs: int, outputs: int, stride: int = 1) -> Residual:
    """A 3 x 3 convolution at a quarter of the width, between two of 1 x 1."""
    width = outputs // 4
    body = [
        *conv_bn(inputs, width, 1),
        nn.ReLU(),
        *conv_bn(width, width, 3, stride),
        nn.ReLU(),
        *conv_bn(width, outputs, 1),
    ]
    return Residual(body, inputs, outputs, stride)


class DeepNetwork(nn.Module):
    """A stem, stages, a spatial mean and a linear head.

    The mean is the published 4 x 4 pooling at the published image size, and suits any other.
    """

    def __init__(
        self, stem: list[nn.Module], stages: list[nn.Module], features: int, classes: int
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(*stem)
        self.stages = nn.Sequential(*stages)
        self.linear = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.stages(self.stem(x)).mean((2, 3)))
