"""ResNets for small images: a 3 x 3 stem and no max pooling."""

from collections.abc import Callable, Sequence

from torch import nn

from fedlib.models.blocks import DeepNetwork, basic_block, bottleneck, conv_bn


def resnet18(shape: tuple[int, int, int], classes: int) -> DeepNetwork:
    """DeDES's "ResNet-18", whose first stage has three blocks where the standard one has two."""
    return _resnet(shape[0], classes, basic_block, (3, 2, 2, 2), (64, 128, 256, 512))


def resnet50(shape: tuple[int, int, int], classes: int) -> DeepNetwork:
    return _resnet(shape[0], classes, bottleneck, (3, 4, 6, 3), (256, 512, 1024, 2048))


def _resnet(
    channels: int,
    classes: int,
    block: Callable[[int, int, int], nn.Module],
    depths: Sequence[int],
    widths: Sequence[int],
) -> DeepNetwork:
    stem = [*conv_bn(channels, 64, 3), nn.ReLU()]
    stages: list[nn.Module] = []
    inputs = 64
    for depth, width, stride in zip(depths, widths, (1, 2, 2, 2), strict=True):
        blocks = [block(inputs, width, stride)]
        blocks += [block(width, width, 1) for _ in range(depth - 1)]
        stages.append(nn.Sequential(*blocks))
        inputs = width
    return DeepNetwork(stem, stages, inputs, classes)
