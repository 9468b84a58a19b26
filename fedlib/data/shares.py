"""How many samples of each class each client gets: matrices of counts, [clients, classes]."""

from collections.abc import Callable

import numpy as np

from fedlib.errors import InputError

REDRAWS = 50  # after this many, a draw is repaired
DOMINANCE = 4  # in split 2, a dominant class has this many times the samples of another


def quantity_skew(n: int, m: int, least: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """iid-dq: the clients' sizes, from Dirichlet shares that are each raised by 2 * least / n."""

    def draw() -> np.ndarray:
        return _cut(n, rng.dirichlet(np.full(m, alpha)) + 2 * least / n)[:, None]

    return _at_least(least, draw)[:, 0]


def label_skew(
    sizes: np.ndarray, m: int, least: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """noniid-lds: Dirichlet shares of each class, among clients still below the mean size."""

    def draw() -> np.ndarray:
        counts = np.zeros((m, len(sizes)), np.int64)
        held = np.zeros(m, np.int64)
        for c in np.flatnonzero(sizes):
            # Zeroing full clients' shares and renormalising has this distribution, but can be 0/0.
            open_ = np.flatnonzero(held * m < sizes.sum())
            counts[open_, c] = _cut(sizes[c], rng.dirichlet(np.full(len(open_), alpha)))
            held += counts[:, c]
        return counts

    return _at_least(least, draw)


def k_classes(
    sizes: np.ndarray, m: int, least: int, k: int, rng: np.random.Generator
) -> np.ndarray:
    """noniid-lk: client i holds class i mod C and k - 1 others; holders share a class evenly."""
    classes = len(sizes)
    if m * k < classes:
        raise InputError(
            f"{m} clients with k = {k} classes each cannot cover {classes} classes. Raise m or k."
        )
    own = np.arange(m) % classes
    for _ in range(REDRAWS):
        order = rng.random((m, classes))
        order[np.arange(m), own] = -1
        holds = order.argsort(axis=1).argsort(axis=1) < k
        if holds.any(axis=0).all():
            break
    for missing in np.flatnonzero(~holds.any(axis=0)):
        spare = holds & (holds.sum(axis=0) > 1)
        spare[np.arange(m), own] = False
        client, given_up = rng.choice(np.argwhere(spare))  # type: ignore[misc]
        holds[client, [given_up, missing]] = False, True  # type: ignore[has-type]
    counts = np.zeros((m, classes), np.int64)
    for c, size in enumerate(sizes):
        holders = rng.permutation(np.flatnonzero(holds[:, c]))
        counts[holders, c] = even(size, len(holders))
    return _repair(counts, least, holds)


def random_classes(m: int, classes: int, k: int, rng: np.random.Generator) -> np.ndarray:
    """k random classes for each client, as a mask, with every class about equally often held."""
    holds = np.zeros((m, classes), bool)
    holders = np.zeros(classes)
    for client in rng.permutation(m):
        holds[client, np.argsort(holders + rng.random(classes))[:k]] = True
        holders += holds[client]
    return holds


def neighbouring_classes(m: int, classes: int, k: int) -> np.ndarray:
    """The mask in which client i holds classes i to i + k - 1, wrapping around."""
    return (np.arange(classes) - np.arange(m)[:, None]) % classes < k


def twin_classes(m: int, classes: int, k: int) -> np.ndarray:
    """The same, but client 1 has client 0's classes, and client 2 all but one of them."""
    return neighbouring_classes(m, classes, k)[[0, 0, 1, *range(3, m)][:m]]


def in_proportion(weights: np.ndarray, sizes: np.ndarray, samples: int | None) -> np.ndarray:
    """Whole multiples of each row of `weights`: about `samples`, or all that the classes allow."""
    room = sizes // np.maximum(weights.sum(axis=0), 1)
    multiple = np.where(weights > 0, room, sizes.max()).min(axis=1)
    if samples is not None:
        wanted = np.maximum(1, np.rint(samples / weights.sum(axis=1))).astype(np.int64)
        multiple = np.minimum(multiple, wanted)
    return weights * multiple[:, None]


def even(n: int, parts: int) -> np.ndarray:
    """Sizes that sum to n and differ by at most one."""
    return n // parts + (np.arange(parts) < n % parts)


def _cut(n: int, shares: np.ndarray) -> np.ndarray:
    """The sizes from cutting n samples at the floored cumulative shares."""
    cuts = (np.cumsum(shares[:-1]) / shares.sum() * n).astype(np.int64)
    return np.diff(cuts, prepend=0, append=n)


def _at_least(least: int, draw: Callable[[], np.ndarray]) -> np.ndarray:
    """The first draw that gives every client `least` samples, or else the last one, repaired."""
    for _ in range(REDRAWS):
        counts = draw()
        if counts.sum(axis=1).min() >= least:
            return counts
    return _repair(counts, least, np.ones(counts.shape, bool))


def _repair(counts: np.ndarray, least: int, allowed: np.ndarray) -> np.ndarray:
    """Top up small clients from the largest, in classes that they already hold where possible."""
    sizes = counts.sum(axis=1)
    for client in np.flatnonzero(sizes < least):
        while sizes[client] < least:
            on_offer = (counts > 0) & allowed[client] & (sizes > least)[:, None]
            familiar = on_offer & (counts[client] > 0)
            on_offer = familiar if familiar.any() else on_offer
            if not on_offer.any():
                raise InputError(
                    f"The classes of client {client} have too few samples to give it {least}. "
                    "Lower m or least, or raise k."
                )
            donor = np.argmax(sizes * on_offer.any(axis=1))
            c = np.argmax(counts[donor] * on_offer[donor])
            moved = min(least - sizes[client], sizes[donor] - least, counts[donor, c])
            counts[[donor, client], c] += -moved, moved
            sizes[[donor, client]] += -moved, moved
    return counts
