"""A cohort's convolutions on a card, written in Triton, PyTorch's language for GPU kernels.

A convolution is a matrix product, [pixels, taps x channels] by [taps x channels, outputs]. A *tap*
is one place in the convolution's window. The card runs many copies of a kernel at once, which
Triton calls *programs*. The first matrix is never stored: each program gathers a *tile*, or small
rectangle, of it for one client, and can apply BatchNorm and ReLU on the way.

Images come as (pointer, client stride, pixel stride, channels), with adjacent channels. The three
numbers are given in groups of `GROUP` floats, so that the compiler knows to load a group at once.
A `norm` is [clients, 3, channels]: each channel's mean, scale and shift.

No two programs add to the same number, so a run repeats exactly.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# Triton would compile a kernel again whenever one of these became a multiple of 16.
_kernel = triton.jit(
    do_not_specialize=[f"{images}_{n}" for images in "xy" for n in ("client", "pixel", "width")]
)


@triton.jit
def _channel_rows(table: tensor, channel: tensor, width: tensor, wanted: tensor) -> tuple:
    """The three rows of this client's `norm`, at some channels."""
    at = table + tl.program_id(2) * 3 * width + channel
    first = tl.load(at, wanted, 0.0)[None, :]
    second = tl.load(at + width, wanted, 0.0)[None, :]
    return first, second, tl.load(at + 2 * width, wanted, 0.0)[None, :]


@triton.jit
def _patches(
    x: tensor, stride: tensor, width: tensor, norm: tensor,
    pixel: tensor, real: tensor, column: tensor,
    WINDOW: constexpr, SIGN: constexpr,
) -> tensor:  # fmt: skip
    """A tile of the first matrix. With a `SIGN` of -1 the window is mirrored, as going back needs.

    `WINDOW` is its size and padding, the height and width that `pixel` counts in, and those of `x`.
    """
    SIZE: constexpr = WINDOW[0]
    wanted = column < SIZE * SIZE * width
    inside = real[:, None] & wanted[None, :]
    if SIZE == 1:
        channel = column
        at = pixel.to(tl.int64)[:, None] * stride + channel[None, :]
    else:
        tap, channel = column // width, column % width
        down, right = SIGN * (tap // SIZE - WINDOW[1]), SIGN * (tap % SIZE - WINDOW[1])
        image = pixel // (WINDOW[2] * WINDOW[3])
        row, col = pixel // WINDOW[3] % WINDOW[2], pixel % WINDOW[3]
        to_row, to_col = row[:, None] + down[None, :], col[:, None] + right[None, :]
        inside &= (to_row >= 0) & (to_row < WINDOW[4]) & (to_col >= 0) & (to_col < WINDOW[5])
        centre = ((image * WINDOW[4] + row) * WINDOW[5] + col).to(tl.int64) * stride
        at = centre[:, None] + ((down * WINDOW[5] + right) * stride + channel)[None, :]
    values = tl.load(x + at, inside, 0.0)
    if norm is not None:
        mean, scale, shift = _channel_rows(norm, channel, width, wanted)
        values = (values - mean) * scale + shift
        values = tl.where(inside, tl.maximum(values, 0.0, tl.PropagateNan.ALL), 0.0)
    return values


@triton.jit
def _product(
    x: tensor, stride: tensor, width: tensor, norm: tensor,
    weights: tensor, pixel: tensor, real: tensor,
    output: tensor, outputs: tensor, WINDOW: constexpr, SIGN: constexpr, PRECISION: constexpr,
) -> tensor:  # fmt: skip
    """A tile of the convolution. `weights` is [clients, outputs, taps x channels]."""
    depth = WINDOW[0] * WINDOW[0] * width
    weights += (tl.program_id(2) * outputs + output).to(tl.int64)[None, :] * depth
    total = tl.zeros((pixel.shape[0], output.shape[0]), tl.float32)
    for step in range(tl.cdiv(depth, 32)):
        column = step * 32 + tl.arange(0, 32)
        patches = _patches(x, stride, width, norm, pixel, real, column, WINDOW, SIGN)
        wanted = (column < depth)[:, None] & (output < outputs)[None, :]
        part = tl.load(weights + column[:, None], wanted, 0.0)
        total = tl.dot(patches, part, total, input_precision=PRECISION)
    return total


@triton.jit
def _store_sums(
    sums: tensor, first: tensor, second: tensor, channel: tensor, width: tensor
) -> None:
    """Two sums over this program's pixels, into [clients, tiles, 2, channels]."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    at = sums + tile.to(tl.int64) * 2 * width + channel
    tl.store(at, tl.sum(first, 0), channel < width)
    tl.store(at + width, tl.sum(second, 0), channel < width)


@_kernel
def forward(
    x: tensor, x_client: tensor, x_pixel: tensor, x_width: tensor,
    y: tensor, y_client: tensor, y_pixel: tensor, y_width: tensor,
    pixels: tensor, norm: tensor, weights: tensor, sums: tensor,
    WINDOW: constexpr, GROUP: constexpr, PRECISION: constexpr,
    PIXELS: constexpr, CHANNELS: constexpr,
) -> None:  # fmt: skip
    """Write y for each client's first `pixels`. `sums`, if given, gets those of y and of y²."""
    client, start = tl.program_id(2).to(tl.int64), tl.program_id(0) * PIXELS
    end, outputs = tl.load(pixels + client), y_width * GROUP
    if start < end:
        pixel = start + tl.arange(0, PIXELS)
        output = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        found = _product(
            x + client * x_client * GROUP, x_pixel * GROUP, x_width * GROUP, norm, weights,
            pixel, pixel < end, output, outputs, WINDOW, 1, PRECISION,
        )  # fmt: skip
        at = (client * y_client + pixel.to(tl.int64)[:, None] * y_pixel) * GROUP + output[None, :]
        tl.store(y + at, found, (pixel < end)[:, None] & (output < outputs)[None, :])
        if sums is not None:
            _store_sums(sums, found, found * found, output, outputs)


@_kernel
def backward(
    dx: tensor, x_client: tensor, x_pixel: tensor, x_width: tensor,
    dy: tensor, y_client: tensor, y_pixel: tensor, y_width: tensor,
    pixels: tensor, norm: tensor, weights: tensor, x: tensor, sums: tensor,
    WINDOW: constexpr, GROUP: constexpr, PRECISION: constexpr,
    PIXELS: constexpr, CHANNELS: constexpr,
    ADD: constexpr,
) -> None:  # fmt: skip
    """Write, or `ADD` to, the gradient of x at fixed statistics. x is laid out as dx is.

    With a `norm`, `sums` gets those of the gradient before ReLU, and of that times (x - mean).
    """
    client, start = tl.program_id(2).to(tl.int64), tl.program_id(0) * PIXELS
    end, width = tl.load(pixels + client), x_width * GROUP
    if start < end:
        pixel = start + tl.arange(0, PIXELS)
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        found = _product(
            dy + client * y_client * GROUP, y_pixel * GROUP, y_width * GROUP, None, weights,
            pixel, pixel < end, channel, width, WINDOW, -1, PRECISION,
        )  # fmt: skip
        at = (client * x_client + pixel.to(tl.int64)[:, None] * x_pixel) * GROUP + channel[None, :]
        wanted = (pixel < end)[:, None] & (channel < width)[None, :]
        if norm is not None:
            mean, scale, shift = _channel_rows(norm, channel, width, channel < width)
            centred = tl.load(x + at, wanted, 0.0) - mean
            found = tl.where(centred * scale + shift > 0, found, 0.0)
            _store_sums(sums, found, found * centred, channel, width)
            found *= scale
        if ADD:
            found += tl.load(dx + at, wanted, 0.0)
        tl.store(dx + at, found, wanted)


@_kernel
def weight_gradient(
    x: tensor, x_client: tensor, x_pixel: tensor, x_width: tensor,
    dy: tensor, y_client: tensor, y_pixel: tensor, y_width: tensor,
    pixels: tensor, norm: tensor, parts: tensor,
    WINDOW: constexpr, GROUP: constexpr, PRECISION: constexpr,
    PIXELS: constexpr, CHANNELS: constexpr,
    COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Each run of `PIXELS` pixels writes its part: [clients, runs, taps x channels, outputs]."""
    client, start = tl.program_id(2).to(tl.int64), tl.program_id(0) * PIXELS
    end = tl.minimum(tl.load(pixels + client), start + PIXELS)
    width, outputs = x_width * GROUP, y_width * GROUP
    depth, across = WINDOW[0] * WINDOW[0] * width, tl.cdiv(outputs, CHANNELS)
    column = tl.program_id(1) // across * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.program_id(1) % across * CHANNELS + tl.arange(0, CHANNELS)
    x += client * x_client * GROUP
    dy += client * y_client * GROUP + output[None, :]
    total = tl.zeros((COLUMNS, CHANNELS), tl.float32)
    for first in range(start, end, 32):
        pixel = first + tl.arange(0, 32)
        real = pixel < end
        patches = _patches(x, x_pixel * GROUP, width, norm, pixel, real, column, WINDOW, 1)
        at = pixel.to(tl.int64)[:, None] * y_pixel * GROUP
        gradient = tl.load(dy + at, real[:, None] & (output < outputs)[None, :], 0.0)
        total = tl.dot(tl.trans(patches), gradient, total, input_precision=PRECISION)
    part = client * tl.num_programs(0) + tl.program_id(0)
    at = (part * depth + column[:, None]) * outputs + output[None, :]
    tl.store(parts + at, total, (column < depth)[:, None] & (output < outputs)[None, :])


@_kernel
def through_statistics(
    dx: tensor, x_client: tensor, x_pixel: tensor, x_width: tensor,
    pixels: tensor, x: tensor, terms: tensor,
    GROUP: constexpr, PIXELS: constexpr, CHANNELS: constexpr,
) -> None:  # fmt: skip
    """Add slope * (x - mean) + offset to dx. `terms` holds mean, slope and offset, like a norm."""
    client, width = tl.program_id(2).to(tl.int64), x_width * GROUP
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    at = (client * x_client + pixel.to(tl.int64)[:, None] * x_pixel) * GROUP + channel[None, :]
    wanted = (pixel < tl.load(pixels + client))[:, None] & (channel < width)[None, :]
    mean, slope, offset = _channel_rows(terms, channel, width, channel < width)
    more = slope * (tl.load(x + at, wanted, 0.0) - mean) + offset
    tl.store(dx + at, tl.load(dx + at, wanted, 0.0) + more, wanted)
