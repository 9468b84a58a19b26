"""A DenseNet's dense block as one layer on a CPU.

Each layer of a dense block reads the channels of all the layers before it, and adds a few of its
own. Run plainly, each layer copies those channels, finds their statistics again, and writes them
twice more for BatchNorm and ReLU. Here all layers share one array and its statistics, and
`dense_kernels.py` does the rest without writing anything in between.

A *unit* is BatchNorm, ReLU and a convolution. A layer is two units.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray as Array
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedlib.cohort import dense_kernels
from fedlib.cohort.dense_kernels import LANES, ROWS
from fedlib.cohort.devices import thread_pool
from fedlib.cohort.layers import Pass

Result = TypeVar("Result")

# A thread takes this many images at a time. It is fixed, so that threads never change rounding.
_SHARE = 16
_MOST_PIXELS = 64 * 64  # a larger image does not stay in the cache


@dataclass(frozen=True)
class Unit:
    """The layers of one unit, and their names in the state dict."""

    norm_name: str
    norm: Any
    conv_name: str
    conv: nn.Conv2d

    def norm_tensors(self, on: Pass) -> list[Tensor]:
        """The cohort's gamma, beta, running mean, running variance and count of batches seen."""
        keys = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        return [on.tensors[f"{self.norm_name}.{key}"] for key in keys]

    def covers(self, shape: torch.Size) -> bool:
        """Whether the kernels can run it, given the shape of its input."""
        conv, size = self.conv, self.conv.kernel_size[0]
        return (
            (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
            and conv.kernel_size in ((1, 1), (3, 3))
            and conv.padding == (size // 2, size // 2)
            and conv.bias is None
            and shape[2] * shape[3] <= _MOST_PIXELS
        )


@dataclass(frozen=True)
class DenseBlock:
    """The units of a block, in order. Each layer puts its new channels in front of its input's."""

    units: Sequence[Unit]

    def __call__(self, on: Pass, x: Tensor) -> Tensor:
        channels = self.units[0].conv.in_channels
        if x.shape[1] != on.clients * channels or x.dtype != torch.float32:
            raise ValueError(
                f"A dense block of {channels} channels cannot take {x.dtype} samples "
                f"{tuple(x.shape)}. Pass float32 samples of the shape that it was made for."
            )
        counts = on.batch.counts if on.batch else [len(x)] * on.clients
        if counts == [len(x)]:  # one client with no padding, so nothing need be copied
            return self._of_client(on, 0, x)
        outputs = []
        for client, (own, count) in enumerate(zip(x.split(channels, 1), counts, strict=True)):
            out = self._of_client(on, client, own[:count])
            outputs.append(torch.cat([out, out.new_zeros(len(x) - count, *out.shape[1:])]))
        return torch.cat(outputs, 1)

    def _of_client(self, on: Pass, client: int, x: Tensor) -> Tensor:
        steps, parameters = [], []
        for unit in self.units:
            step = _Step(unit, on, client)
            steps.append(step)
            parameters += [step.gamma, step.beta, step.weight]
        return _Block.apply(steps, x, *parameters)


class _Block(torch.autograd.Function):
    """Its steps hold their parameters. They are also inputs so that they get gradients."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        steps, x, *_ = inputs
        images, channels, *image = x.shape
        layers = list(zip(steps[0::2], steps[1::2], strict=True))
        start = sum(len(second.weight) for _, second in layers)  # where the known channels start
        whole = _Channels.empty(images, math.prod(image), start + channels)
        torch.from_numpy(whole[start:].values).copy_(x.flatten(2).mT)
        if steps[0].measures:
            whole[start:].measure()
        ctx.layers, ctx.whole, ctx.start = [], whole, start
        for first, second in layers:
            known, new = slice(start, None), slice(start - len(second.weight), start)
            middle = _Channels.empty(images, math.prod(image), len(first.weight))
            first.forward(whole[known], middle, image)
            second.forward(middle, whole[new], image)
            if any(ctx.needs_input_grad):
                ctx.layers.append((first, second, known, middle, new))
            start = new.start
        return _as_images(whole.values, image)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        whole, dwhole = ctx.whole, _Gradient.of(ctx.whole)
        torch.from_numpy(dwhole.direct).copy_(dout.flatten(2).mT)
        dparameters: list[Tensor] = []
        for first, second, known, middle, new in reversed(ctx.layers):
            dmiddle = _Gradient.of(middle)
            dmiddle.direct.fill(0)
            of_second = second.backward(middle, dmiddle, whole[new], dwhole[new])
            of_first = first.backward(whole[known], dwhole[known], middle, dmiddle)
            dparameters = [*of_first, *of_second, *dparameters]
        x, dx = whole[ctx.start :], dwhole[ctx.start :]
        total = dx.direct + dx.slope * (x.values - x.mean) + dx.offset
        return None, _as_images(total, dout.shape[2:]), *dparameters


@dataclass(frozen=True)
class _Channels:
    """A batch as [images, pixels, channels], with each channel's statistics. A slice is a view."""

    values: Array
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, images: int, pixels: int, channels: int) -> Self:
        mean, variance = np.zeros((2, channels), np.float32)
        return cls(_aligned(images, pixels, channels), mean, variance)

    def __getitem__(self, channels: slice) -> "_Channels":
        return _Channels(self.values[..., channels], self.mean[channels], self.variance[channels])

    @property
    def count(self) -> int:
        """The number of values in a channel."""
        return math.prod(self.values.shape[:2])

    def measure(self) -> None:
        """Fill in the statistics."""
        of_images = _aligned(len(self.values), 2, len(self.mean))
        run = dense_kernels.moments()
        _in_shares(lambda some: run(self.values[some], of_images[some]), len(of_images))
        means, variances = torch.from_numpy(of_images).double().unbind(1)
        self.mean[:] = means.mean(0).numpy()
        self.variance[:] = (variances.mean(0) + means.var(0, correction=0)).numpy()


@dataclass(frozen=True)
class _Gradient:
    """The gradient of some `_Channels`, which is direct + slope * (value - mean) + offset.

    The last two terms pass through BatchNorm's statistics. Every reader of a channel adds to its
    slope and offset, so the values need be visited for them only once.
    """

    direct: Array
    slope: Array
    offset: Array

    @classmethod
    def of(cls, channels: _Channels) -> Self:
        """Its direct part is left for the caller to fill."""
        slope, offset = np.zeros((2, len(channels.mean)), np.float32)
        return cls(_aligned(*channels.values.shape), slope, offset)

    def __getitem__(self, channels: slice) -> "_Gradient":
        return _Gradient(self.direct[..., channels], self.slope[channels], self.offset[channels])


class _Step:
    """One client's unit, in one pass."""

    def __init__(self, unit: Unit, on: Pass, client: int) -> None:
        self.gamma, self.beta, self.running_mean, self.running_variance, self.seen = (
            tensor[client] for tensor in unit.norm_tensors(on)
        )
        self.weight = on.tensors[f"{unit.conv_name}.weight"][client]
        self.layer, self.trains = unit.norm, on.trains(unit.norm)
        self.measures = on.batch is not None  # even if its own BatchNorm is frozen, for later ones

    def forward(self, x: _Channels, y: _Channels, image: list[int]) -> None:
        mean, variance = self.running_mean, self.running_variance
        if self.trains:
            mean, variance = torch.from_numpy(x.mean), torch.from_numpy(x.variance)
            self.seen.add_(1)
            self.running_mean.lerp_(mean, self.layer.momentum)
            unbiased_variance = variance * (x.count / (x.count - 1))
            self.running_variance.lerp_(unbiased_variance, self.layer.momentum)
        self.precision = (variance + self.layer.eps).rsqrt()
        self.scale = self.gamma * self.precision
        self.norm = torch.stack([mean, self.scale, self.beta]).numpy()
        self.neighbours = _neighbours(*image, self.weight.shape[2])

        self.by_channel = self.weight.permute(1, 2, 3, 0).flatten(1)  # [channels, taps * outputs]
        overhang = -len(self.weight) % LANES  # of the last tap's last tile
        self.weights = _padded(F.pad(self.by_channel, (0, overhang)))
        run, given = (
            dense_kernels.forward(),
            (self.norm, self.weights, self.neighbours),
        )
        _in_shares(lambda some: run(x.values[some], y.values[some], *given), len(x.values))
        if self.measures:
            y.measure()

    def backward(self, x: _Channels, dx: _Gradient, y: _Channels, dy: _Gradient) -> list[Tensor]:
        """Add to `dx`, and return the gradients of gamma, beta and the weight."""
        outputs, channels, size, _ = self.weight.shape
        y_norm = np.stack([y.mean, dy.slope, dy.offset])
        weights = self.weights, _padded(self.by_channel.T)
        sums = np.zeros((len(x.values), 2, channels + -channels % LANES), np.float32)
        run = dense_kernels.backward()

        def of_share(some: slice) -> Tensor:
            dweights = torch.zeros(self.weights.shape, dtype=torch.float32)
            run(
                (y.values[some], dy.direct[some], y_norm),
                (x.values[some], self.norm, *weights, self.neighbours),
                (dx.direct[some], dweights.numpy(), sums[some]),
            )
            return dweights

        dweights = reduce(torch.add, _in_shares(of_share, len(x.values)))
        dweight = dweights[:channels, : size * size * outputs].unflatten(1, (size, size, outputs))
        dbeta, moment = torch.from_numpy(sums).sum(0)[:, :channels]
        dgamma = moment * self.precision
        if self.trains:
            dx.slope[:] -= (self.scale * self.precision * dgamma / x.count).numpy()
            dx.offset[:] -= (self.scale * dbeta / x.count).numpy()
        return [dgamma, dbeta, dweight.permute(3, 0, 1, 2)]


def _in_shares(work: Callable[[slice], Result], images: int) -> list[Result]:
    """Do some work on each share of a batch, on as many threads as PyTorch has."""
    shares = [slice(start, start + _SHARE) for start in range(0, images, _SHARE)]
    if torch.get_num_threads() == 1:
        return [work(share) for share in shares]
    return list(thread_pool(os.getpid(), torch.get_num_threads()).map(work, shares))


@cache
def _neighbours(height: int, width: int, size: int) -> Array:
    numbers = np.arange(height * width).reshape(height, width)
    padded = np.pad(numbers, size // 2, constant_values=numbers.size)
    return sliding_window_view(padded, (size, size)).reshape(numbers.size, -1).copy()


def _aligned(*shape: int) -> Array:
    """An empty array that starts on a cache line, as PyTorch's do and NumPy's may not."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def _padded(matrix: Tensor) -> Array:
    """With zeros to fill whole tiles."""
    height, width = matrix.shape
    return F.pad(matrix, (0, -width % LANES, 0, -height % ROWS)).contiguous().numpy()


def _as_images(values: Array, image: Sequence[int]) -> Tensor:
    return torch.from_numpy(values).mT.unflatten(2, tuple(image))
