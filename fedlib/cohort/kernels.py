"""Convolution, ReLU and 2 x 2 max pooling in one pass, with or without BatchNorm.

A *patch* is the part of an image under the convolution's weights at one position, and a *tap* is
one of its values. A *line* is one row of an image or a patch. A *window* is the 2 x 2 patches that
are pooled into one output, and its *winner* is the patch with the largest sum. `tiles.py` explains
*tiles* and *lanes*. A name that begins with d is a gradient: `dx` is that of `x`.

Each sample is copied into a flat, padded `image`, in which a `Geometry` gives every offset. Nothing
here checks bounds: `fused.py` makes every array, and is the only caller. The arrays are:

    x, dx      [clients or 1, batch, height, width * inputs]
    out, dout  [clients, batch, windows, outputs]
    winners    Like `out`: the offset of the patch that won each window, or -1 if ReLU cut it
    by_tap     Weights as [clients, tiles of outputs, taps, lanes]
    by_line    Weights as [clients, outputs, tiles of a patch's line, lines, lanes]
    z          Unpooled sums less their mean: [clients, tiles of outputs, batch, windows, 4, lanes]
    counts     Each client's number of real samples. The padding after them gives zeros.

The loops count clients in g, samples in b, windows in p, and tiles of outputs in k. A tile's first
output is c.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy import ndarray as Array

from fedlib.cohort.tiles import (
    add_to,
    if_above,
    if_equal,
    inverse_root,
    kernel,
    load,
    put,
    rows_of,
    spread,
    store,
    take,
    zeros,
)

inline: Any = njit(inline="always")
ROW = (0,)  # the offsets of a tile with one row


class Geometry(NamedTuple):
    """Offsets into the padded image."""

    size: int  # the image's length, with room for the last tile to overhang
    origin: int  # where the first real pixel is, after the padding
    pitch: int  # the step from one line to the next
    corners: Array  # where each window's first patch starts
    window: tuple[int, int, int, int]  # the steps from a window's corner to its four patches
    taps: Array  # the steps from a patch's start to each tap, in the order of PyTorch's weights
    lines: tuple[int, ...]  # the steps from a patch's start to each of its lines


@inline
def scratch(size: int) -> Array:
    """Zeros that start on a cache line, 16 floats long. A load across two lines costs double."""
    floats = np.zeros(size + 16, np.float32)
    start = -np.int64(floats.ctypes.data // 4) % 16
    return floats[start : start + size]


@inline
def _place(x: Array, g: int, b: int, at: Geometry, image: Array) -> None:
    """Copy client g's sample b into the padded image. If `x` has one client, all share it."""
    for y in range(x.shape[2]):
        for i in range(0, x.shape[3], 8):
            line = take(x, (g % len(x), b, y, i), 8)
            store(image, (at.origin + y * at.pitch + i,), ROW, line)


@inline
def _collect(dimage: Array, at: Geometry, dx: Array, g: int, b: int) -> None:
    """The reverse of `_place`. It leaves `dimage` blank for the next sample."""
    for y in range(dx.shape[2]):
        for i in range(0, dx.shape[3], 8):
            put(dx, (g, b, y, i), load(dimage, (at.origin + y * at.pitch + i,), ROW, 8))
    dimage[:] = 0


@inline
def _convolve(image: Array, corner: int, at: Geometry, weights: Array, lanes: int) -> Any:
    """One window's four sums, for one tile of outputs."""
    sums = zeros(4, lanes)
    for t in range(len(at.taps)):
        pixels = spread(image, (corner + at.taps[t],), at.window, lanes)
        sums += pixels * load(weights, (t, 0), ROW, lanes)
    return sums


@inline
def _pool(four: Any, corner: int, at: Geometry, lanes: int) -> Any:
    """The largest of zero and a window's four values, and its patch. The first of equals wins."""
    best, winner, rows = zeros(1, lanes), zeros(1, lanes) - 1, rows_of(four)
    for i in range(4):
        winner = if_above(rows[i], best, corner + at.window[i], winner)
        best = if_above(rows[i], best, rows[i], best)
    return best, winner


@inline
def _sum(four: Any) -> Any:
    """The sum of a tile's four rows."""
    a, b, c, d = rows_of(four)
    return (a + b) + (c + d)


@kernel
def forward(lanes: int) -> Any:
    """The block's output. A window's sums stay in registers, and never go to memory."""

    def run(
        at: Geometry, counts: Array, x: Array, by_tap: Array, bias: Array, results: tuple
    ) -> None:
        out, winners = results
        image = scratch(at.size)
        for g, count in enumerate(counts):
            for b in range(count):
                _place(x, g, b, at, image)
                for k, c in enumerate(range(0, out.shape[3], lanes)):
                    weights, shift = by_tap[g, k], take(bias, (g, c), lanes)
                    for p, corner in enumerate(at.corners):
                        sums = _convolve(image, corner, at, weights, lanes)
                        best, winner = _pool(sums + shift, corner, at, lanes)
                        put(out, (g, b, p, c), best)
                        put(winners, (g, b, p, c), winner)
            out[g, count:] = 0

    return run


@kernel
def backward(lanes: int, height: int, with_dx: bool) -> Any:
    """The block's gradients. Only a window's winner has one, so only the winners are visited."""
    rows = tuple(range(0, height * lanes, lanes))

    def run(at: Geometry, counts: Array, saved: tuple, dout: Array, results: tuple) -> None:
        x, by_line, winners = saved
        dx, dw, dbias = results
        image, dimage = scratch(at.size), scratch(at.size)
        patches, slopes = np.empty(len(at.corners), np.int64), np.empty(len(at.corners), np.float32)
        for g, count in enumerate(counts):
            for b in range(count):
                _place(x, g, b, at, image)
                for c in range(dout.shape[3]):
                    # List the windows that ReLU let through. Each is written, but the count moves
                    # on only for those: an `if` here would often be mispredicted, which is slow.
                    alive = np.uint64(0)
                    for p in range(len(at.corners)):
                        patches[alive], slopes[alive] = winners[g, b, p, c], dout[g, b, p, c]
                        alive += np.uint64(winners[g, b, p, c] >= 0)
                    # The gradients of the weights and of the image, a tile of each line at a time.
                    for j in range(dw.shape[2]):
                        total = zeros(height, lanes)
                        if with_dx:
                            weights = load(by_line, (g, c, j, 0, 0), rows, lanes)
                        for i in range(alive):
                            patch = (patches[i] + j * lanes,)
                            total += slopes[i] * load(image, patch, at.lines, lanes)
                            if with_dx:
                                add_to(dimage, patch, at.lines, slopes[i] * weights)
                        add_to(dw, (g, c, j, 0, 0), rows, total)
                # The gradient of the bias.
                for c in range(0, dout.shape[3], lanes):
                    row = zeros(1, lanes)
                    for p in range(len(at.corners)):
                        winner = take(winners, (g, b, p, c), lanes)
                        row += if_equal(winner, -1, 0, take(dout, (g, b, p, c), lanes))
                    put(dbias, (g, c), take(dbias, (g, c), lanes) + row)
                if with_dx:
                    _collect(dimage, at, dx, g, b)
            if with_dx:
                dx[g, count:] = 0

    return run


@kernel
def forward_with_norm(lanes: int) -> Any:
    """BatchNorm needs all of a client's sums before any is pooled, so this takes three passes."""
    four = tuple(range(0, 4 * lanes, lanes))

    def run(
        at: Geometry, counts: Array, x: Array, by_tap: Array, norm: tuple, results: tuple
    ) -> None:
        gamma, beta, eps = norm
        out, winners, z, mean, variance = results
        image = scratch(at.size)
        for g, count in enumerate(counts):
            share = 1 / (count * len(at.corners) * 4)
            for k, c in enumerate(range(0, out.shape[3], lanes)):
                weights, total, squares = by_tap[g, k], zeros(1, lanes), zeros(1, lanes)
                # 1. Convolve, and add up the sums for their mean.
                for b in range(count):
                    _place(x, g, b, at, image)
                    part = zeros(4, lanes)  # adding up by sample loses less to rounding
                    for p, corner in enumerate(at.corners):
                        sums = _convolve(image, corner, at, weights, lanes)
                        store(z, (g, k, b, p, 0, 0), four, sums)
                        part += sums
                    total += _sum(part)
                # 2. Take the mean away, and add up the squares for the variance.
                for b in range(count):
                    part = zeros(4, lanes)
                    for p in range(len(at.corners)):
                        centred = load(z, (g, k, b, p, 0, 0), four, lanes) - total * share
                        store(z, (g, k, b, p, 0, 0), four, centred)
                        part += centred * centred
                    squares += _sum(part)
                put(mean, (g, c), total * share)
                put(variance, (g, c), squares * share)
                # 3. Normalise, and pool.
                scale = take(gamma, (g, c), lanes) * inverse_root(squares * share + eps)
                shift = take(beta, (g, c), lanes)
                for b in range(count):
                    for p, corner in enumerate(at.corners):
                        normalised = load(z, (g, k, b, p, 0, 0), four, lanes) * scale + shift
                        best, winner = _pool(normalised, corner, at, lanes)
                        put(out, (g, b, p, c), best)
                        put(winners, (g, b, p, c), winner)
            out[g, count:] = 0

    return run


@kernel
def norm_sums(lanes: int) -> Any:
    """What BatchNorm's gradient needs of the whole batch: the sums of dy and of dy * z."""

    def run(at: Geometry, counts: Array, saved: tuple, dout: Array, results: tuple) -> None:
        winners, z = saved
        totals, moments = results
        for g, count in enumerate(counts):
            for k, c in enumerate(range(0, dout.shape[3], lanes)):
                total, moment = zeros(1, lanes), zeros(1, lanes)
                for b in range(count):
                    for p, corner in enumerate(at.corners):
                        winner, won = take(winners, (g, b, p, c), lanes), zeros(1, lanes)
                        # `won` becomes the z of the window's winner.
                        for i in range(4):
                            centred = load(z, (g, k, b, p, i, 0), ROW, lanes)
                            won = if_equal(winner, corner + at.window[i], centred, won)
                        dy = if_equal(winner, -1, 0, take(dout, (g, b, p, c), lanes))
                        total += dy
                        moment += dy * won
                put(totals, (g, c), total)
                put(moments, (g, c), moment)

    return run


@kernel
def backward_with_norm(lanes: int, height: int, with_dx: bool) -> Any:
    """The gradients through BatchNorm. They reach every patch, and not only the winners.

    A patch's gradient is dz = scale * dy + slope * z + offset, where dy is zero unless it won.

    `dw` is [clients, tiles of outputs, a patch's line, lines, lanes].
    """
    rows = tuple(range(0, height * lanes, lanes))

    def run(at: Geometry, counts: Array, saved: tuple, dout: Array, results: tuple) -> None:
        x, by_line, winners, z, scales, slopes, offsets = saved
        dx, dw = results
        image, dimage = scratch(at.size), scratch(at.size)
        patches = np.array([corner + offset for corner in at.corners for offset in at.window])
        dz = scratch(len(patches) * lanes).reshape(-1, lanes)
        for g, count in enumerate(counts):
            for b in range(count):
                _place(x, g, b, at, image)
                for k, c in enumerate(range(0, dout.shape[3], lanes)):
                    scale, slope = take(scales, (g, c), lanes), take(slopes, (g, c), lanes)
                    offset = take(offsets, (g, c), lanes)
                    # 1. Each patch's dz.
                    for p in range(len(at.corners)):
                        winner = take(winners, (g, b, p, c), lanes)
                        direct = scale * take(dout, (g, b, p, c), lanes)
                        for i in range(4):
                            shared = slope * load(z, (g, k, b, p, i, 0), ROW, lanes) + offset
                            own = if_equal(winner, patches[4 * p + i], direct, 0)
                            store(dz, (4 * p + i, 0), ROW, shared + own)
                    # 2. The weights' gradient. Two sums let the processor work on both at once.
                    for j in range(dw.shape[2]):
                        even, odd = zeros(height, lanes), zeros(height, lanes)
                        for q in range(0, len(patches), 2):
                            first, second = rows_of(load(dz, (q, 0), (0, lanes), lanes))
                            even += first * spread(image, (patches[q] + j,), at.lines, lanes)
                            odd += second * spread(image, (patches[q + 1] + j,), at.lines, lanes)
                        add_to(dw, (g, k, j, 0, 0), rows, even + odd)
                    # 3. The image's gradient.
                    if with_dx:
                        for j in range(by_line.shape[2]):
                            for q, patch in enumerate(patches):
                                total = zeros(height, lanes)
                                for i in range(min(lanes, dout.shape[3] - c)):
                                    weights = load(by_line, (g, c + i, j, 0, 0), rows, lanes)
                                    total += dz[q, i] * weights
                                add_to(dimage, (patch + j * lanes,), at.lines, total)
                if with_dx:
                    _collect(dimage, at, dx, g, b)
            if with_dx:
                dx[g, count:] = 0

    return run


@kernel
def product(lanes: int) -> Any:
    """Each client's c = a @ b, six rows of c at a time. `a` may have any strides."""

    def run(a: Array, b: Array, c: Array) -> None:
        clients, height, inner = a.shape
        step = a.strides[1] // a.itemsize
        for g in range(clients):
            for top in range(0, height, 6):
                last = min(5, height - 1 - top)  # a short tile repeats its last row
                six = (0, min(1, last), min(2, last), min(3, last), min(4, last), last)
                rows = (0, six[1] * step, six[2] * step, six[3] * step, six[4] * step, last * step)
                for j in range(0, c.shape[2], lanes):
                    total = zeros(6, lanes)
                    for i in range(inner):
                        total += spread(a, (g, top, i), rows, lanes) * take(b, (g, i, j), lanes)
                    for r, row in enumerate(rows_of(total)):
                        put(c, (g, top + six[r], j), row)

    return run
