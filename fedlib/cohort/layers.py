"""Layers that act on a whole cohort.

With G clients and a batch of B, images are [B, G·C, H, W] in channels-last memory, so a grouped
convolution serves every client, and features are [G, F, B], so a batched product does. Fused
blocks keep images apart, as [G, B, C, H, W].
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedlib.cohort.batches import Batch


@dataclass(frozen=True)
class Pass:
    """One forward pass: a cohort's tensors and, when training, its batch and random streams."""

    tensors: Mapping[str, Tensor]
    clients: int
    batch: Batch | None = None
    generators: Sequence[torch.Generator] = ()
    read: dict[str, Tensor] = field(default_factory=dict)  # by each linear layer, once it has run

    def trains(self, layer: nn.Module) -> bool:
        """Whether the layer is in training mode. A module's `train()` may leave some out."""
        return self.batch is not None and layer.training

    def merged(self, key: str) -> Any:
        """A tensor with its clients laid end to end, or None if the layer has no such tensor."""
        return self.tensors[key].flatten(0, 1) if key in self.tensors else None


def enter(x: Tensor) -> Tensor:
    """[G, B, ...] in the stacked layout."""
    if x.ndim == 3:
        return x.mT
    clients, batch, channels, height, width = x.shape
    pixels = x.permute(1, 3, 4, 0, 2).contiguous().view(-1)
    return pixels.view(batch, height, width, clients * channels).permute(0, 3, 1, 2)


def flatten(on: Pass, x: Tensor) -> Tensor:
    """Images as features, in the order that `nn.Flatten` gives."""
    if x.ndim == 5:
        return x.flatten(2).mT
    return x if x.ndim == 3 else x.reshape(len(x), on.clients, -1).permute(1, 2, 0)


def concatenate(on: Pass, *parts: Tensor) -> Tensor:
    """Join each client's channels or features."""
    if parts[0].ndim == 3 or on.clients == 1:
        return torch.cat(parts, 1)
    pixels = [part.permute(0, 2, 3, 1).unflatten(3, (on.clients, -1)) for part in parts]
    return torch.cat(pixels, 4).flatten(3).permute(0, 3, 1, 2)


def linear(name: str, layer: nn.Linear, on: Pass, x: Tensor) -> Tensor:
    """Each client's linear layer."""
    weight = on.tensors[f"{name}.weight"]
    if layer.bias is None:
        return torch.bmm(weight, x)
    return torch.baddbmm(on.tensors[f"{name}.bias"][..., None], weight, x)


def convolution(name: str, layer: nn.Conv2d, on: Pass, x: Tensor) -> Tensor:
    """Each client's convolution. Images that all clients share need not be repeated."""
    weight, bias = on.merged(f"{name}.weight"), on.merged(f"{name}.bias")
    copies = x.shape[1] // layer.in_channels
    geometry: tuple[Any, Any, Any] = (layer.stride, layer.padding, layer.dilation)
    if copies > 1 and layer.in_channels == 3 and x.is_cpu and weight.requires_grad:
        # The CPU's grouped kernel takes three times as long over the gradient of a colour stem.
        biases = [None] * copies if bias is None else bias.chunk(copies)
        parts = zip(x.chunk(copies, 1), weight.chunk(copies), biases, strict=True)
        return torch.cat([F.conv2d(*part, *geometry, layer.groups) for part in parts], 1)
    return F.conv2d(x, weight, bias, *geometry, copies * layer.groups)


def group_norm(name: str, layer: nn.GroupNorm, on: Pass, x: Tensor) -> Tensor:
    """Each client's GroupNorm. No group spans two clients."""
    weight, bias = on.merged(f"{name}.weight"), on.merged(f"{name}.bias")
    return F.group_norm(x, on.clients * layer.num_groups, weight, bias, layer.eps)


def dropout(name: str, layer: nn.Dropout, on: Pass, x: Tensor) -> Tensor:
    """Dropout on features, with each client's mask drawn from its own stream."""
    if on.batch is None or not layer.training or layer.p == 0:
        return x
    keep = x.new_zeros(on.clients, x.shape[2], x.shape[1])
    if layer.p < 1:
        for mask, count, generator in zip(keep, on.batch.counts, on.generators, strict=False):
            mask[:count].bernoulli_(1 - layer.p, generator=generator)
        keep /= 1 - layer.p
    return x * keep.mT


def batch_norm(name: str, layer: nn.BatchNorm2d, on: Pass, x: Tensor) -> Tensor:
    """Each client's BatchNorm, with statistics over its real samples only."""
    if x.ndim == 3:
        images = x.flatten(0, 1).T.contiguous()[..., None, None]
        return flatten(on, batch_norm(name, layer, on, images))
    weight, bias = on.merged(f"{name}.weight"), on.merged(f"{name}.bias")
    mean, variance = on.merged(f"{name}.running_mean"), on.merged(f"{name}.running_var")
    assert layer.momentum is not None
    training = on.trains(layer)
    if training:
        on.tensors[f"{name}.num_batches_tracked"].add_(1)
    if on.batch is None or not (training and on.batch.ragged):
        return F.batch_norm(x, mean, variance, weight, bias, training, layer.momentum, layer.eps)

    with torch.no_grad():
        area = x.shape[2] * x.shape[3]
        shares = on.batch.shares.T.repeat_interleave(layer.num_features, 1) / area
        batch_mean = (x.sum((2, 3), dtype=mean.dtype) * shares).sum(0)  # x may be bfloat16
        batch_variance = ((x - batch_mean[:, None, None]).square_().sum((2, 3)) * shares).sum(0)
        mean.lerp_(batch_mean, layer.momentum)
        variance.lerp_(batch_variance / (1 - shares[0]), layer.momentum)  # Bessel's correction
    return _RaggedNorm.apply(x, weight, bias, batch_mean, batch_variance, shares, layer.eps)


class _RaggedNorm(torch.autograd.Function):
    """BatchNorm by statistics that were taken with per-sample shares.

    Autograd would make several more passes over the activations than this gradient does.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, mean, variance, shares, ctx.eps = inputs
        ctx.save_for_backward(x, weight, mean, variance, shares)
        return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, shares = ctx.saved_tensors
        scale = (variance + ctx.eps).rsqrt()
        dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward(
            grads[0], x, weight, mean, variance, mean, scale, False, ctx.eps, [True] * 3
        )
        # That was the gradient at fixed statistics. Add what flows through the mean and variance.
        slope = -weight * scale**2 * dweight
        offset = -weight * scale * dbias - slope * mean
        dx.addcmul_(x, (shares * slope)[..., None, None]).add_((shares * offset)[..., None, None])
        return dx, dweight, dbias, None, None, None, None
