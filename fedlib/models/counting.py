"""FLOPs, counted from a module under the convention that gives pFedLA's Table 2."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd


def flops(module: nn.Module, shape: Sequence[int]) -> int:
    """FLOPs of one forward pass on one input of `shape`.

    They are 2 * (multiply-accumulates + a convolution's bias additions + 2 * BatchNorm outputs).
    Activations, pooling and a linear layer's bias are free.
    """
    operations = 0

    def count(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        nonlocal operations
        if isinstance(layer, _ConvNd):
            operations += output.numel() * layer.weight[0].numel()
            if layer.bias is not None:
                operations += output.numel()
        elif isinstance(layer, nn.Linear):
            operations += output.numel() * layer.in_features
        elif isinstance(layer, _BatchNorm):
            operations += 2 * output.numel()

    probe = copy.deepcopy(module).eval()
    for layer in probe.modules():
        layer.register_forward_hook(count)
    with torch.no_grad():
        probe(next(probe.parameters()).new_zeros(1, *shape))
    return 2 * operations
