"""BatchNorm, ReLU and a convolution in one pass, an image at a time, so that it stays in the cache.

A *tap* is one place in the convolution's window. So under a 3 x 3 convolution a pixel has nine taps
and nine *neighbours*, itself among them. One matrix product gives every pixel's *terms*: what it
adds to the outputs of each neighbour. An output is then the sum of its neighbours' terms.

Nothing here checks bounds: `dense_block.py` makes every array, and is the only caller. `tiles.py`
explains tiles and lanes. A name that begins with d is a gradient. The arrays are:

    x, dx       The input, as [images, pixels, channels]
    y, dy       The output, as [images, pixels, outputs]
    norm        BatchNorm, as [3, channels]: the mean to take away, the scale and the shift
    weights     [channels, taps * outputs], padded with zeros to whole tiles
    neighbours  [pixels, taps]. One that lies outside the image has the number after the last pixel

The loops count images in b, pixels in p and taps in t. A tile's first channel is c.
"""

from typing import Any

from numpy import ndarray as Array

from fedlib.cohort.kernels import ROW, inline, scratch
from fedlib.cohort.tiles import (
    add_to,
    host_lanes,
    if_above,
    kernel,
    load,
    put,
    spread,
    store,
    take,
    zeros,
)

# A matrix's height and width are multiples of these. A tile fills eight registers: with fewer, the
# multipliers would wait for their own results. Wider tiles would need more padding.
LANES = 16
ROWS = 8 * host_lanes() // LANES


@inline
def _matrix(pixels: int, channels: int) -> Array:
    """Zeros for each pixel, and for at least one more, which stands for the outside."""
    height, width = (pixels // ROWS + 1) * ROWS, (channels + LANES - 1) // LANES * LANES
    return scratch(height * width).reshape(height, width)


@inline
def _row_starts(matrix: Array) -> tuple[int, ...]:
    """One for each of a tile's ROWS. They are written out, since Numba must know their number."""
    step = matrix.strides[0] // matrix.itemsize
    return (0, step, 2 * step, 3 * step, 4 * step, 5 * step, 6 * step, 7 * step)[:ROWS]


@inline
def _multiply(a: Array, b: Array, out: Array, inner: int) -> None:
    """out = a[:, :inner] @ b[:inner]."""
    in_a, in_out = _row_starts(a), _row_starts(out)
    for top in range(0, len(out), ROWS):
        for left in range(0, out.shape[1], LANES):
            total = zeros(ROWS, LANES)
            for i in range(inner):
                total += spread(a, (top, i), in_a, LANES) * load(b, (i, left), ROW, LANES)
            store(out, (top, left), in_out, total)


@inline
def _centred(x: Array, b: int, p: int, c: int, norm: Array) -> Any:
    return take(x, (b, p, c), LANES) - take(norm, (0, c), LANES)


@inline
def _activate(x: Array, b: int, norm: Array, active: Array) -> None:
    """BatchNorm and ReLU of one image."""
    for p in range(x.shape[1]):
        for c in range(0, x.shape[2], LANES):
            scaled = _centred(x, b, p, c, norm) * take(norm, (1, c), LANES)
            shifted = scaled + take(norm, (2, c), LANES)
            store(active, (p, c), ROW, if_above(shifted, 0, shifted, 0))


@kernel
def moments() -> Any:
    """Each image's mean and variance of each channel, as [images, 2, channels]."""

    def run(x: Array, out: Array) -> None:
        images, pixels, channels = x.shape
        for b in range(images):
            for c in range(0, channels, LANES):
                total, squares = zeros(1, LANES), zeros(1, LANES)
                for p in range(pixels):
                    total += take(x, (b, p, c), LANES)
                mean = total * (1 / pixels)
                for p in range(pixels):
                    centred = take(x, (b, p, c), LANES) - mean
                    squares += centred * centred
                put(out, (b, 0, c), mean)
                put(out, (b, 1, c), squares * (1 / pixels))

    return run


@kernel
def forward() -> Any:
    """Fill in `y`."""

    def run(x: Array, y: Array, norm: Array, weights: Array, neighbours: Array) -> None:
        (images, pixels, channels), outputs = x.shape, y.shape[2]
        active, terms = _matrix(pixels, channels), _matrix(pixels, weights.shape[1])
        for b in range(images):
            _activate(x, b, norm, active)
            _multiply(active, weights, terms, channels)
            for p in range(pixels):
                for c in range(0, outputs, LANES):
                    total = zeros(1, LANES)
                    for t in range(neighbours.shape[1]):
                        total += load(terms, (neighbours[p, t], t * outputs + c), ROW, LANES)
                    put(y, (b, p, c), total)

    return run


@kernel
def backward() -> Any:
    """Add to `dx` as if BatchNorm's statistics were fixed, and add to the parameters' gradients.

    `dy` was found in that way too, so `y_norm` completes it: its rows are y's mean, and the slope
    and the offset of the gradient that reaches y through the statistics.
    """

    def run(given: tuple, saved: tuple, results: tuple) -> None:
        y, dy, y_norm = given
        x, norm, weights, transposed, neighbours = saved
        dx, dweights, dnorm = results
        (images, pixels, channels), outputs, taps = x.shape, y.shape[2], neighbours.shape[1]
        active, dactive = _matrix(pixels, channels), _matrix(pixels, channels)
        whole_dy, dterms = _matrix(pixels, outputs), _matrix(pixels, weights.shape[1])
        of_image = scratch(weights.size).reshape(weights.shape)
        for b in range(images):
            # 1. The output's whole gradient.
            for p in range(pixels):
                for c in range(0, outputs, LANES):
                    sloped = _centred(y, b, p, c, y_norm) * take(y_norm, (1, c), LANES)
                    direct = take(dy, (b, p, c), LANES)
                    store(whole_dy, (p, c), ROW, direct + sloped + take(y_norm, (2, c), LANES))
            # 2. A term has the gradient of the output that it went to, at the opposite tap. A tile
            # may overhang into the next tap's place, which is written after it.
            for p in range(pixels):
                for t in range(taps):
                    for c in range(0, outputs, LANES):
                        row = load(whole_dy, (neighbours[p, taps - 1 - t], c), ROW, LANES)
                        store(dterms, (p, t * outputs + c), ROW, row)
            # 3. The product's two gradients. To activate again is faster than to keep the values.
            _activate(x, b, norm, active)
            _multiply(active.T, dterms, of_image, pixels)
            for i in range(0, weights.size, LANES):
                add_to(dweights, (0, 0), (i,), load(of_image, (0, 0), (i,), LANES))
            _multiply(dterms, transposed, dactive, taps * outputs)
            # 4. Back through ReLU and BatchNorm.
            for p in range(pixels):
                for c in range(0, channels, LANES):
                    passed = load(active, (p, c), ROW, LANES)
                    row = if_above(passed, 0, load(dactive, (p, c), ROW, LANES), 0)
                    add_to(dnorm, (b, 0, c), ROW, row)
                    add_to(dnorm, (b, 1, c), ROW, row * _centred(x, b, p, c, norm))
                    earlier = take(dx, (b, p, c), LANES)
                    put(dx, (b, p, c), earlier + row * take(norm, (1, c), LANES))

    return run
