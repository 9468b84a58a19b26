"""Deep Layer Aggregation, as DeDES uses it for CIFAR-100."""

import torch
from torch import Tensor, nn

from fedlib.models.blocks import DeepNetwork, basic_block, conv_bn


class Tree(nn.Module):
    """Merges the outputs of two chained blocks.

    A deep tree puts a shallow one before them, and also merges that and a block on the side.
    """

    def __init__(self, inputs: int, width: int, stride: int, deep: bool = False) -> None:
        super().__init__()
        self.side: nn.Module | None = None
        chain: list[nn.Module]
        if deep:
            self.side = basic_block(inputs, width, stride)
            chain = [Tree(inputs, width, stride), basic_block(width, width)]
        else:
            chain = [basic_block(inputs, width, stride)]
        self.chain = nn.ModuleList([*chain, basic_block(width, width)])
        outputs_merged = 4 if deep else 2
        self.root = nn.Sequential(*conv_bn(outputs_merged * width, width, 1), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        merged = [] if self.side is None else [self.side(x)]
        for node in self.chain:
            x = node(x)
            merged.append(x)
        return self.root(torch.cat(merged, dim=1))


def dla(shape: tuple[int, int, int], classes: int) -> DeepNetwork:
    stem: list[nn.Module] = []
    for inputs, outputs in ((shape[0], 16), (16, 16), (16, 32)):
        stem += [*conv_bn(inputs, outputs, 3), nn.ReLU()]
    trees: list[nn.Module] = [
        Tree(32, 64, stride=1),
        Tree(64, 128, stride=2, deep=True),
        Tree(128, 256, stride=2, deep=True),
        Tree(256, 512, stride=2),
    ]
    return DeepNetwork(stem, trees, 512, classes)
