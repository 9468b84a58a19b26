"""DeDES's DenseNet-121, which grows by 12 channels a layer where the standard one grows by 32."""

import torch
from torch import Tensor, nn

from fedlib.models.blocks import DeepNetwork, conv

GROWTH = 12


class DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_bn_relu_conv(inputs, 4 * GROWTH, 1), *_bn_relu_conv(4 * GROWTH, GROWTH, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.body(x), x], dim=1)


def densenet121(shape: tuple[int, int, int], classes: int) -> DeepNetwork:
    width = 2 * GROWTH
    stem: list[nn.Module] = [conv(shape[0], width, 3)]
    stages: list[nn.Module] = []
    for depth in (6, 12, 24, 16):
        if stages:  # between two dense blocks, halve the channels and the image
            stages.append(nn.Sequential(*_bn_relu_conv(width, width // 2, 1), nn.AvgPool2d(2)))
            width //= 2
        stages.append(nn.Sequential(*(DenseLayer(width + i * GROWTH) for i in range(depth))))
        width += depth * GROWTH
    return DeepNetwork(stem, [*stages, nn.BatchNorm2d(width), nn.ReLU()], width, classes)


def _bn_relu_conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(inputs), nn.ReLU(), conv(inputs, outputs, size)]
