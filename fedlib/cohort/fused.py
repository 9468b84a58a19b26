"""A convolution with its ReLU and max pooling, and perhaps BatchNorm, as one layer on a CPU.

This file checks the shapes and lays out the arrays that `kernels.py` takes on trust. Read that
file's first lines for the words used here, such as lane, tap and window.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedlib.cohort import kernels, tiles
from fedlib.cohort.layers import Pass

# Larger layers are faster in PyTorch's own convolution, oneDNN, which works on them in blocks.
# Without BatchNorm the gradient visits only one patch in four, which keeps us ahead for longer.
_MOST_WEIGHTS = 2**18
_MOST_WEIGHTS_WITH_NORM = 2**16
_MOST_PIXELS = 2**18
_REMEDY = "Pass float32 samples of the shape that the network was made for."
_TALLEST = 7  # lines in a patch: each takes a register, and there are few


@dataclass(frozen=True)
class Block:
    """The layers of one block, and their names in the state dict."""

    name: str
    conv: nn.Conv2d
    norm_name: str = ""
    norm: Any = None

    def covers(self, shape: torch.Size) -> bool:
        """Whether the kernels can run it, given the shape of the convolution's output."""
        conv, height, width = self.conv, shape[2], shape[3]
        most_weights = _MOST_WEIGHTS if self.norm is None else _MOST_WEIGHTS_WITH_NORM
        return (
            (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
            and not isinstance(conv.padding, str)
            and conv.kernel_size[0] <= _TALLEST
            and conv.weight.numel() <= most_weights
            and conv.in_channels * height * width <= _MOST_PIXELS
            # Pooling drops an odd last line, which would still count in the batch's statistics.
            and (self.norm is None or height % 2 == width % 2 == 0)
        )

    def __call__(self, on: Pass, x: Tensor) -> Tensor:
        if x.ndim == 4:  # [batch, clients * channels, H, W] to [clients, batch, channels, H, W]
            x = x.unflatten(1, (-1, self.conv.in_channels)).transpose(0, 1)
        weight = on.tensors[f"{self.name}.weight"]
        bias = on.tensors.get(f"{self.name}.bias")
        if bias is None:
            bias = weight.new_zeros(weight.shape[:2])
        counts = np.array(on.batch.counts if on.batch else [x.shape[1]] * on.clients)
        if self.norm is None:
            return _Plain.apply(x, weight, bias, counts, self.conv.padding)

        gamma, beta, mean, variance, seen = (
            on.tensors[f"{self.norm_name}.{key}"]
            for key in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        )
        if not on.trains(self.norm):  # fixed statistics fold into the convolution
            scale = gamma * (variance + self.norm.eps).rsqrt()
            weight = weight * scale[..., None, None, None]
            bias = (bias - mean) * scale + beta
            return _Plain.apply(x, weight, bias, counts, self.conv.padding)
        out, batch_mean, batch_variance = _Normalised.apply(
            x, weight, gamma, beta, counts, self.conv.padding, self.norm.eps
        )
        # Update the running statistics, as BatchNorm does. Each pooled output stands for 4 values.
        values = torch.from_numpy(counts * 4 * out[0, 0, 0].numel())[:, None]
        seen.add_(1)
        # BatchNorm cancels the convolution's bias, so the kernel left it out. Only the mean has it.
        mean.lerp_(batch_mean + bias.detach(), self.norm.momentum)
        unbiased_variance = batch_variance * (values / (values - 1))
        variance.lerp_(unbiased_variance, self.norm.momentum)
        return out


class _Call:
    """One call's checked inputs, and the arrays that the kernels take and give."""

    def __init__(
        self, x: Tensor, weight: Tensor, vectors: list[Tensor], counts: np.ndarray, padding: tuple
    ) -> None:
        self.clients, self.outputs, self.inputs, self.height, self.width = weight.shape
        copies, self.batch, channels, *image = x.shape
        self.at, self.pooled = _geometry(*image, *weight.shape[2:], padding)
        if not (
            channels == self.inputs
            and copies in (1, self.clients)
            and min(self.pooled) >= 1
            and counts.shape == (self.clients,)
            and 1 <= counts.min() <= counts.max() <= self.batch
            and all(vector.shape == weight.shape[:2] for vector in vectors)
            and all(t.is_cpu and t.dtype == torch.float32 for t in (x, weight, *vectors))
        ):
            raise ValueError(
                f"A block with weights {tuple(weight.shape)} cannot take {x.dtype} samples "
                f"{tuple(x.shape)} with counts {counts.tolist()}. {_REMEDY}"
            )
        self.counts, self.weight = counts, weight.detach()
        self.x = _array(x.permute(0, 1, 3, 4, 2).flatten(3))
        # Two registers of outputs share each pixel that is read. More would not fit.
        if self.outputs <= 8:
            self.lanes = 8
        elif self.outputs <= 16:
            self.lanes = 16
        else:
            self.lanes = 2 * tiles.host_lanes()

    def by_tap(self) -> np.ndarray:
        """The weights, laid out for a forward kernel."""
        return _array(_tiled(self.weight.flatten(2).mT, self.lanes).transpose(1, 2))

    def by_line(self, lanes: int) -> Tensor:
        """The weights, laid out for a backward kernel."""
        return _tiled(self.weight.permute(0, 1, 3, 4, 2).flatten(3), lanes).transpose(2, 3)

    def empty_out(self) -> Tensor:
        return self.weight.new_empty(self.clients, self.batch, len(self.at.corners), self.outputs)

    def empty_dx(self, wanted: bool) -> Tensor:
        """Room for the input's gradient, or an array of no clients if it is not wanted."""
        return self.weight.new_empty(self.clients if wanted else 0, *self.x.shape[1:])

    def as_images(self, out: Tensor) -> Tensor:
        """A kernel's `out` as [clients, batch, outputs, height, width]."""
        return out.unflatten(2, self.pooled).permute(0, 1, 4, 2, 3)

    def as_input(self, dx: Tensor) -> Tensor | None:
        """A kernel's `dx` in the input's layout. Autograd sums it if clients share samples."""
        if not len(dx):
            return None
        return dx.unflatten(3, (-1, self.inputs)).permute(0, 1, 4, 2, 3)

    def as_weight(self, dw: Tensor) -> Tensor:
        """From a padded [clients, outputs, lines, a line's values] to PyTorch's layout."""
        dw = dw[:, : self.outputs, :, : self.width * self.inputs]
        return dw.unflatten(3, (self.width, self.inputs)).permute(0, 1, 4, 2, 3)


class _Plain(torch.autograd.Function):
    """Convolution, ReLU and pooling."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, counts, padding = inputs
        ctx.call = call = _Call(x, weight, [bias], counts, padding)
        out, ctx.winners = call.empty_out(), call.empty_out().numpy()
        run = kernels.forward(call.lanes)
        run(call.at, counts, call.x, call.by_tap(), _array(bias), (out.numpy(), ctx.winners))
        return call.as_images(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        call, with_dx = ctx.call, ctx.needs_input_grad[0]
        lanes = 8 if call.width * call.inputs <= 8 else tiles.host_lanes()
        by_line = call.by_line(lanes)
        dx, dw = call.empty_dx(with_dx), call.weight.new_zeros(by_line.shape)
        dbias = call.weight.new_zeros(call.clients, call.outputs)
        saved = (call.x, _array(by_line), ctx.winners)
        results = (dx, dw, dbias)
        run = kernels.backward(lanes, call.height, with_dx)
        run(call.at, call.counts, saved, _pixels(dout), tuple(map(_array, results)))
        return call.as_input(dx), call.as_weight(dw.transpose(2, 3).flatten(3)), dbias, None, None


class _Normalised(torch.autograd.Function):
    """Convolution, BatchNorm on the batch's own statistics, ReLU and pooling."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, gamma, beta, counts, padding, eps = inputs
        ctx.call = call = _Call(x, weight, [gamma, beta], counts, padding)
        by_tap, out, winners = call.by_tap(), call.empty_out(), call.empty_out()
        z = call.weight.new_empty(*by_tap.shape[:2], *out.shape[1:3], 4, call.lanes)
        mean, variance = call.weight.new_empty(gamma.shape), call.weight.new_empty(gamma.shape)
        norm = (_array(gamma), _array(beta), eps)
        results = (out, winners, z, mean, variance)
        run = kernels.forward_with_norm(call.lanes)
        run(call.at, counts, call.x, by_tap, norm, tuple(map(_array, results)))
        ctx.kept, ctx.gamma = (winners.numpy(), z.numpy()), gamma.detach()
        ctx.precision = (variance + eps).rsqrt()
        ctx.mark_non_differentiable(mean, variance)
        return call.as_images(out), mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        call, with_dx, dy = ctx.call, ctx.needs_input_grad[0], _pixels(dout)
        # First the sums over the batch, of dy and of dy * z, which give BatchNorm's own gradients.
        dbeta = call.weight.new_empty(ctx.gamma.shape)
        moment = call.weight.new_empty(ctx.gamma.shape)
        run = kernels.norm_sums(call.lanes)
        run(call.at, call.counts, ctx.kept, dy, (dbeta.numpy(), moment.numpy()))
        dgamma = moment * ctx.precision

        # Then the terms of dz = scale * dy + slope * z + offset, the gradient before BatchNorm.
        scale = ctx.gamma * ctx.precision
        per_value = scale / torch.from_numpy(call.counts * 4 * len(call.at.corners))[:, None]
        slope = -per_value * ctx.precision * dgamma
        offset = -per_value * dbeta
        terms = (scale, slope, offset)

        # Last, the convolution's gradients.
        _, z = ctx.kept
        output_tiles = z.shape[1]
        dx = call.empty_dx(with_dx)
        line = call.width * call.inputs
        dw = call.weight.new_zeros(call.clients, output_tiles, line, call.height, call.lanes)
        saved = (call.x, _array(call.by_line(call.lanes)), *ctx.kept, *map(_array, terms))
        run = kernels.backward_with_norm(call.lanes, call.height, with_dx)
        run(call.at, call.counts, saved, dy, (dx.numpy(), dw.numpy()))
        dw = call.as_weight(dw.permute(0, 1, 4, 3, 2).flatten(1, 2))
        return call.as_input(dx), dw, dgamma, dbeta, None, None, None


def linear(name: str, on: Pass, x: Tensor) -> Tensor:
    """Each client's linear layer. On some CPUs, BLAS takes three times as long at these sizes."""
    out = _Product.apply(on.tensors[f"{name}.weight"], x)
    bias = on.tensors.get(f"{name}.bias")
    return out if bias is None else out + bias[..., None]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return _product(weight, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        with_dw, with_dx = ctx.needs_input_grad
        return (
            _product(dout, x.mT) if with_dw else None,
            _product(weight.mT, dout) if with_dx else None,
        )


def _product(a: Tensor, b: Tensor) -> Tensor:
    if (len(a), a.shape[2]) != b.shape[:2] or not a.dtype == b.dtype == torch.float32:
        raise ValueError(
            f"A linear layer with weights {tuple(a.shape)} cannot take features {tuple(b.shape)}. "
            + _REMEDY
        )
    c = a.new_empty(*a.shape[:2], b.shape[2])
    kernels.product(2 * tiles.host_lanes())(a.detach().numpy(), _array(b), c.numpy())
    return c


@cache
def _geometry(
    height: int, width: int, channels: int, lines: int, columns: int, padding: tuple[int, int]
) -> tuple[kernels.Geometry, tuple[int, int]]:
    """The offsets for one shape of image and kernel, and the pooled height and width."""
    height, width = height + 2 * padding[0], width + 2 * padding[1]
    pitch = width * channels
    pooled = (height - lines + 1) // 2, (width - columns + 1) // 2
    offsets = np.arange(height * pitch).reshape(height, width, channels)
    geometry = kernels.Geometry(
        size=height * pitch + 32,  # the widest tile has 32 lanes
        origin=padding[0] * pitch + padding[1] * channels,
        pitch=pitch,
        corners=offsets[: 2 * pooled[0] : 2, : 2 * pooled[1] : 2, 0].flatten(),
        window=(0, channels, pitch, pitch + channels),
        taps=offsets[:lines, :columns].transpose(2, 0, 1).flatten(),
        lines=tuple(range(0, lines * pitch, pitch)),
    )
    return geometry, pooled


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _pixels(images: Tensor) -> np.ndarray:
    """[clients, batch, channels, height, width] in the layout of a kernel's `out`."""
    return _array(images.permute(0, 1, 3, 4, 2).flatten(2, 3))


def _tiled(tensor: Tensor, lanes: int) -> Tensor:
    """The last axis cut into tiles, with zeros to fill the last."""
    missing = -tensor.shape[-1] % lanes  # up to the next multiple of `lanes`
    if missing:
        tensor = F.pad(tensor, (0, missing))
    return tensor.unflatten(-1, (-1, lanes))
