"""A DenseNet's dense block as one layer on a card. `dense_block.py` explains the idea.

Here every client runs in each launch, and a client's padding costs no work.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedlib.cohort.card_convolution import Convolution, add_through_statistics, by_client
from fedlib.cohort.dense_block import Unit
from fedlib.cohort.layers import Pass

_MEAN, _SLOPE, _OFFSET, _VARIANCE = range(4)  # the rows of `_Channels.statistics`


@dataclass(frozen=True)
class CardDenseBlock:
    """The units of a block, in order: two for each layer, and perhaps one that reads the result."""

    units: Sequence[Unit]

    def __call__(self, on: Pass, x: Tensor) -> Tensor:
        image = tuple(x.shape[2:])
        images = on.batch.real.sum(1) if on.batch else x.new_full((on.clients,), len(x))
        pixels = images.int() * math.prod(image)
        steps = [_Step(unit, on, image, pixels) for unit in self.units]
        parameters = [each for step in steps for each in (step.gamma, step.beta, step.conv.weight)]
        return _Block.apply(steps, x, *parameters)


class _Block(torch.autograd.Function):
    """Its steps hold their parameters. They are also inputs so that they get gradients."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        steps, x, *_ = inputs
        clients, _, channels = steps[0].conv.weight.shape[:3]
        given, pixels = by_client(x, channels), steps[0].pixels
        layers = list(zip(steps[0::2], steps[1::2], strict=False))
        ctx.last = steps[-1] if len(steps) % 2 else None

        def blank(channels: int) -> _Channels:
            values = x.new_empty(clients, given.shape[1], channels)
            return _Channels(values, x.new_zeros(clients, 4, channels))

        start = sum(second.outputs for _, second in layers)  # where the known channels start
        whole = blank(start + channels)
        whole.values.zero_()  # later layers read the padding too, so it must be finite
        whole[start:].values.copy_(given)
        if steps[0].measures:
            real = (torch.arange(given.shape[1], device=x.device) < pixels[:, None])[..., None]
            values = given.where(real, 0).unflatten(1, (len(x), -1))
            whole[start:].measure(torch.stack([values.sum(2), values.square().sum(2)], 2), pixels)
        ctx.layers, ctx.whole, ctx.start, ctx.image = [], whole, start, x.shape[2:]
        for first, second in layers:
            known, new = slice(start, None), slice(start - second.outputs, start)
            middle = blank(first.outputs)
            first.forward(whole[known], middle)
            second.forward(middle, whole[new])
            if any(ctx.needs_input_grad):
                ctx.layers.append((first, second, known, middle, new))
            start = new.start
        out = whole
        if ctx.last:
            out = blank(ctx.last.outputs)
            out.values.zero_()
            ctx.last.forward(whole, out)
        return _stacked(out.values, ctx.image)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        whole, dwhole = ctx.whole, torch.zeros_like(ctx.whole.values)
        whole.start_gradient()
        dparameters: list[Tensor] = []
        if ctx.last:
            dparameters = ctx.last.backward(whole, dwhole, by_client(dout, ctx.last.outputs))
        else:
            dwhole.copy_(by_client(dout, dwhole.shape[2]))
        for first, second, known, middle, new in reversed(ctx.layers):
            dmiddle = torch.empty_like(middle.values)
            middle.start_gradient()
            dnew = whole[new].completed(dwhole[..., new], first.pixels)
            of_second = second.backward(middle, dmiddle, dnew)
            middle.completed(dmiddle, first.pixels)
            of_first = first.backward(whole[known], dwhole[..., known], dmiddle, add=True)
            dparameters = [*of_first, *of_second, *dparameters]
        dx = whole[ctx.start :].completed(dwhole[..., ctx.start :], first.pixels)
        return None, _stacked(dx, ctx.image), *dparameters


@dataclass(frozen=True)
class _Channels:
    """A batch as [clients, pixels, channels]. A slice of its channels is a view.

    `statistics` has four rows for each client: mean, slope, offset and variance. The part of the
    gradient that passes through BatchNorm's statistics is slope * (value - mean) + offset.
    """

    values: Tensor
    statistics: Tensor

    def __getitem__(self, channels: slice) -> "_Channels":
        return _Channels(self.values[..., channels], self.statistics[..., channels])

    def measure(self, sums: Tensor, pixels: Tensor) -> None:
        """Find the mean and variance from partial sums of the values and of their squares."""
        mean, square = (sums.sum(1, dtype=torch.float64) / pixels[:, None, None]).unbind(1)
        self.statistics[:, _MEAN] = mean
        self.statistics[:, _VARIANCE] = square.addcmul(mean, mean, value=-1).clamp_(min=0)

    def start_gradient(self) -> None:
        """Clear the slope and the offset, which an earlier backward pass may have filled."""
        self.statistics[:, _SLOPE : _OFFSET + 1] = 0

    def completed(self, gradient: Tensor, pixels: Tensor) -> Tensor:
        """Add the part through the statistics, in place, once every reader has given its share."""
        terms = self.statistics[:, _MEAN : _OFFSET + 1].contiguous()
        add_through_statistics(gradient, self.values, pixels, terms)
        return gradient


class _Step:
    """A cohort's unit, in one pass."""

    def __init__(self, unit: Unit, on: Pass, image: tuple[int, ...], pixels: Tensor) -> None:
        self.gamma, self.beta, self.running_mean, self.running_variance, self.seen = (
            unit.norm_tensors(on)
        )
        weight = on.tensors[f"{unit.conv_name}.weight"]
        self.conv = Convolution(weight, weight.shape[-1] // 2, image)
        self.outputs, self.pixels = unit.conv.out_channels, pixels
        self.layer, self.trains = unit.norm, on.trains(unit.norm)
        self.measures = on.batch is not None  # even if its own BatchNorm is frozen, for later ones

    def forward(self, x: _Channels, y: _Channels) -> None:
        mean, variance = self.running_mean, self.running_variance
        if self.trains:
            mean, variance = x.statistics[:, _MEAN], x.statistics[:, _VARIANCE]
            count = self.pixels[:, None]
            self.seen.add_(1)
            self.running_mean.lerp_(mean, self.layer.momentum)
            self.running_variance.lerp_(variance * count / (count - 1), self.layer.momentum)
        self.precision = (variance + self.layer.eps).rsqrt_()
        self.norm = torch.stack([mean, self.gamma * self.precision, self.beta], 1)
        sums = self.conv.forward(x.values, y.values, self.pixels, self.norm, self.measures)
        if self.measures:
            y.measure(sums, self.pixels)

    def backward(self, x: _Channels, dx: Tensor, dy: Tensor, add: bool = False) -> list[Tensor]:
        """Fill in dx or add to it, and return the gradients of gamma, beta and the weight."""
        sums = self.conv.backward(dx, dy, self.pixels, self.norm, x.values, add)
        dbeta, moment = sums.sum(1).unbind(1)
        dgamma = moment * self.precision
        if self.trains:
            _, scale, _ = self.norm.unbind(1)
            share = scale / self.pixels[:, None]
            x.statistics[:, _SLOPE].addcmul_(share * self.precision, dgamma, value=-1)
            x.statistics[:, _OFFSET].addcmul_(share, dbeta, value=-1)
        return [dgamma, dbeta, self.conv.weight_gradient(x.values, dy, self.pixels, self.norm)]


def _stacked(values: Tensor, image: Sequence[int]) -> Tensor:
    """The reverse of `by_client`."""
    clients, _, channels = values.shape
    return values.transpose(0, 1).reshape(-1, *image, clients * channels).permute(0, 3, 1, 2)
