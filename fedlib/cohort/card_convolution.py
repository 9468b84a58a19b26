"""Run the kernels of `card_kernels.py`. Here images are [clients, pixels, channels]."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedlib.cohort import card_kernels
from fedlib.cohort.layers import Pass

# The sizes of the programs' tiles. They were the fastest of six sets on an H200.
_TILE = 128  # pixels, going forward
_BACK_TILE = 64  # pixels, going back
_RUN = 512  # pixels, for the weights' gradient, whose programs each leave a whole matrix to add up
_COLUMNS = 64  # of taps x channels, for that gradient
_WIDEST = 64  # channels. A tile holds no more, and wider layers are left to PyTorch


def covers(conv: nn.Conv2d) -> bool:
    """Whether the kernels can run this layer, and should."""
    size = conv.kernel_size[0]
    return (
        (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and conv.kernel_size == (size, size)
        and conv.padding in ((0, 0), (size // 2, size // 2))
        and max(conv.in_channels, conv.out_channels) <= _WIDEST
    )


@dataclass(frozen=True)
class Convolution:
    """One layer of a cohort, on images of one size.

    Each method takes `pixels`, the number of each client's pixels that are not padding. A `norm`
    puts BatchNorm and ReLU before the convolution.
    """

    weight: Tensor  # [clients, outputs, channels, size, size]
    padding: int
    image: tuple[int, ...]  # the input's height and width

    @property
    def output_image(self) -> tuple[int, ...]:
        return tuple(side + 2 * self.padding - self.weight.shape[-1] + 1 for side in self.image)

    def forward(
        self, x: Tensor, y: Tensor, pixels: Tensor, norm: Tensor | None = None, sums: bool = False
    ) -> Any:
        """Fill in y. With `sums`, return those of y and y² for each tile of pixels."""
        grid, constants = _tiles(y, _TILE)
        totals = y.new_zeros(len(y), grid[0], 2, y.shape[2]) if sums else None
        weights = self.weight.permute(0, 1, 3, 4, 2).contiguous()
        constants |= self._constants(self.output_image, self.image)
        _launch(card_kernels.forward, grid, [x, y], pixels, norm, weights, totals, **constants)
        return totals

    def backward(
        self,
        dx: Tensor,
        dy: Tensor,
        pixels: Tensor,
        norm: Tensor | None = None,
        x: Tensor | None = None,
        add: bool = False,
    ) -> Any:
        """Fill in dx, or add to it. With a `norm`, return the sums that its gradient needs."""
        grid, constants = _tiles(dx, _BACK_TILE)
        totals = None if norm is None else dx.new_zeros(len(dx), grid[0], 2, dx.shape[2])
        weights = self.weight.permute(0, 2, 3, 4, 1).contiguous()
        constants |= self._constants(self.image, self.output_image) | {"ADD": add}
        given = pixels, norm, weights, x, totals
        _launch(card_kernels.backward, grid, [dx, dy], *given, **constants)
        return totals

    def weight_gradient(
        self, x: Tensor, dy: Tensor, pixels: Tensor, norm: Tensor | None = None
    ) -> Tensor:
        clients, outputs, channels, size, _ = self.weight.shape
        (runs, across, _), constants = _tiles(dy, _RUN)
        grid = runs, across * math.ceil(size * size * channels / _COLUMNS), clients
        parts = x.new_empty(clients, runs, size, size, channels, outputs)
        constants |= self._constants(self.output_image, self.image) | {"COLUMNS": _COLUMNS}
        _launch(card_kernels.weight_gradient, grid, [x, dy], pixels, norm, parts, **constants)
        return parts.sum(1).permute(0, 4, 3, 1, 2)

    def _constants(self, written: tuple[int, ...], read: tuple[int, ...]) -> dict[str, Any]:
        size = self.weight.shape[-1]
        # A 1 x 1 window needs no image size, and so one compiled kernel serves all.
        window = (1,) if size == 1 else (size, self.padding, *written, *read)
        # Round as PyTorch's own convolutions are set to, which by default is to TF32.
        rounds = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return {"WINDOW": window, "PRECISION": "tf32" if rounds else "ieee"}


def add_through_statistics(dx: Tensor, x: Tensor, pixels: Tensor, terms: Tensor) -> None:
    """dx += slope * (x - mean) + offset, where `terms` is [clients, those three, channels]."""
    grid, constants = _tiles(dx, _BACK_TILE)
    _launch(card_kernels.through_statistics, grid, [dx], pixels, x, terms, **constants)


def _tiles(images: Tensor, pixels: int) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """How many programs cover these images, and the size of each one's tile."""
    clients, length, channels = images.shape
    across = next((side for side in (16, 32) if channels <= side), 64)
    grid = math.ceil(length / pixels), math.ceil(channels / across), clients
    return grid, {"PIXELS": pixels, "CHANNELS": across}


def _launch(kernel: Any, grid: Any, images: list[Tensor], *others: Any, **constants: Any) -> None:
    """Run a kernel, with each of `images` described as `card_kernels.py` asks."""
    layouts = [(each.stride(0), each.stride(1), each.shape[2]) for each in images]
    group = math.gcd(4, *(number for layout in layouts for number in layout))
    described: list[Any] = []
    for each, layout in zip(images, layouts, strict=True):
        described += [each, *(number // group for number in layout)]
    with torch.cuda.device_of(images[0]):  # Triton runs on the thread's current card
        kernel[grid](*described, *others, GROUP=group, **constants, num_stages=1)


def by_client(x: Tensor, channels: int) -> Tensor:
    """Stacked images as [clients, pixels, channels]. It is a view, if they are channels-last."""
    clients = x.shape[1] // channels
    channels_last = x.permute(0, 2, 3, 1).contiguous()
    return channels_last.view(-1, clients, channels).transpose(0, 1)


def convolution(name: str, layer: nn.Conv2d, on: Pass, x: Tensor) -> Tensor:
    """Each client's convolution, in the layout of `layers.py`."""
    y = _Layer.apply(x, on.tensors[f"{name}.weight"], layer.padding[0])
    bias = on.merged(f"{name}.bias")
    return y if bias is None else y + bias[:, None, None]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, padding = inputs
        clients, outputs, channels = weight.shape[:3]
        ctx.conv = conv = Convolution(weight, padding, tuple(x.shape[2:]))
        ctx.save_for_backward(x)
        y = x.new_empty(len(x), *conv.output_image, clients * outputs).permute(0, 3, 1, 2)
        own = by_client(y, outputs)
        ctx.pixels = _every_pixel(own)
        conv.forward(by_client(x, channels).expand(clients, -1, -1), own, ctx.pixels)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), conv = ctx.saved_tensors, ctx.conv
        clients, outputs, channels = conv.weight.shape[:3]
        dy, dx, dweight = by_client(dy, outputs), None, None
        if ctx.needs_input_grad[0]:
            dx = x.new_empty(len(x), *conv.image, clients * channels).permute(0, 3, 1, 2)
            own = by_client(dx, channels)
            conv.backward(own, dy, _every_pixel(own))
            if dx.shape != x.shape:  # the clients shared their images
                dx = dx.unflatten(1, (clients, channels)).sum(1)
        if ctx.needs_input_grad[1]:
            own = by_client(x, channels).expand(clients, -1, -1)
            dweight = conv.weight_gradient(own, dy, ctx.pixels)
        return dx, dweight, None


def _every_pixel(images: Tensor) -> Tensor:
    return images.new_full((len(images),), images.shape[1], dtype=torch.int32)
