"""VGG with a spinal head: DeDES's VGG-5 (Spinal FC), and a narrow two-block version."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class SpinalVGG(nn.Module):
    """Blocks l1, l2, ..., then four spine steps that each read half of the features."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        classes: int,
        blocks: Sequence[Sequence[int]],
        spine: int,
        dropout: float,
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.blocks = [f"l{i + 1}" for i in range(len(blocks))]
        for name, units in zip(self.blocks, blocks, strict=True):
            self.add_module(name, _block(channels, units))
            channels, height, width = units[-1], height // 2, width // 2
        self.features = channels * height * width
        self.middle = self.features // 2
        self.fc_spinal_layer1 = _step(self.middle, spine, dropout)
        self.fc_spinal_layer2 = _step(self.middle + spine, spine, dropout)
        self.fc_spinal_layer3 = _step(self.middle + spine, spine, dropout)
        self.fc_spinal_layer4 = _step(self.middle + spine, spine, dropout)
        self.fc_out = nn.Sequential(nn.Dropout(dropout), nn.Linear(4 * spine, classes))

    def forward(self, x: Tensor) -> Tensor:
        for name in self.blocks:
            x = getattr(self, name)(x)
        x = x.flatten(1)
        first_half, second_half = x[:, 0 : self.middle], x[:, self.middle : self.features]
        h1 = self.fc_spinal_layer1(first_half)
        h2 = self.fc_spinal_layer2(torch.cat([second_half, h1], dim=1))
        h3 = self.fc_spinal_layer3(torch.cat([first_half, h2], dim=1))
        h4 = self.fc_spinal_layer4(torch.cat([second_half, h3], dim=1))
        return self.fc_out(torch.cat([h1, h2, h3, h4], dim=1)).log_softmax(dim=1)


def vgg5(shape: tuple[int, int, int], classes: int) -> SpinalVGG:
    """The published network."""
    blocks = [(64, 64), (128, 128), (256, 256, 256), (256, 256, 256)]
    return SpinalVGG(shape, classes, blocks, spine=128, dropout=0.5)


def vgg_small(shape: tuple[int, int, int], classes: int) -> SpinalVGG:
    """The same named layers at about a LeNet's cost, with less dropout for short training."""
    return SpinalVGG(shape, classes, [(8,), (16,)], spine=32, dropout=0.1)


def _block(channels: int, units: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for out in units:
        conv = nn.Conv2d(channels, out, 3, padding=1)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out")  # variance 2 / (9 * out)
        layers += [conv, nn.BatchNorm2d(out), nn.ReLU()]
        channels = out
    return nn.Sequential(*layers, nn.MaxPool2d(2))


def _step(inputs: int, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Dropout(dropout), nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()
    )
