"""How many samples of each class each client gets: matrices of counts, [clients, classes]."""

from collections.abc import Callable

import numpy as np

from fedlib.errors import InputError

REDRAWS = 50  # if this many draws all leave a client too small, the last is repaired by `_repair`


def quantity_skew(n: int, m: int, least: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """iid-dq: the clients' sizes, from Dirichlet shares that are each raised by 2 * least / n."""

    def draw() -> np.ndarray:
        shares = rng.dirichlet(np.full(m, alpha)) + 2 * least / n
        return _cut(n, shares)[:, None]  # as if all samples were of one class

    return _at_least(least, draw)[:, 0]


def label_skew(
    sizes: np.ndarray, m: int, least: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """noniid-lds: Dirichlet shares of each class, among clients still below the mean size."""

    def draw() -> np.ndarray:
        counts = np.zeros((m, len(sizes)), np.int64)
        held = np.zeros(m, np.int64)
        for c in np.flatnonzero(sizes):
            # Only clients with room draw a share. Drawing for all, zeroing the full clients' shares
            # and renormalising gives the same distribution, but can divide 0 by 0.
            with_room = np.flatnonzero(held * m < sizes.sum())
            counts[with_room, c] = _cut(sizes[c], rng.dirichlet(np.full(len(with_room), alpha)))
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
        # Each client ranks the classes at random, with its own first, and holds the first k.
        lots = rng.random((m, classes))
        lots[np.arange(m), own] = -1
        rank = lots.argsort(axis=1).argsort(axis=1)
        holds = rank < k
        if holds.any(axis=0).all():
            break
    # If a class still has no holder, some client takes it in exchange for one that others hold too.
    for missing in np.flatnonzero(~holds.any(axis=0)):
        spare = holds & (holds.sum(axis=0) > 1)
        spare[np.arange(m), own] = False
        client, given_up = rng.choice(np.argwhere(spare))  # type: ignore[misc]
        holds[client, given_up] = False  # type: ignore[has-type]
        holds[client, missing] = True  # type: ignore[has-type]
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
        least_held_first = np.argsort(holders + rng.random(classes))  # the noise only breaks ties
        holds[client, least_held_first[:k]] = True
        holders += holds[client]
    return holds


def neighbouring_classes(m: int, classes: int, k: int) -> np.ndarray:
    """The mask in which client i holds classes i to i + k - 1, wrapping around."""
    return (np.arange(classes) - np.arange(m)[:, None]) % classes < k


def twin_classes(m: int, classes: int, k: int) -> np.ndarray:
    """Like `neighbouring_classes`, but client 1 has client 0's classes, and 2 all but one."""
    first_class = [0, 0, 1, *range(3, m)][:m]
    return neighbouring_classes(m, classes, k)[first_class]


def in_proportion(weights: np.ndarray, sizes: np.ndarray, samples: int | None) -> np.ndarray:
    """Each client's counts: its row of `weights` times a whole number.

    That number gives the client about `samples` samples, or as many as the classes allow.
    """
    per_unit_of_weight = sizes // np.maximum(weights.sum(axis=0), 1)
    # The scarcest of a client's classes limits it. A class that it does not hold sets no limit.
    multiple = np.where(weights > 0, per_unit_of_weight, sizes.max()).min(axis=1)
    if samples is not None:
        wanted = np.maximum(1, np.rint(samples / weights.sum(axis=1))).astype(np.int64)
        multiple = np.minimum(multiple, wanted)
    return weights * multiple[:, None]


def even(n: int, parts: int) -> np.ndarray:
    """Sizes that sum to n and differ by at most one."""
    sizes = np.full(parts, n // parts)
    sizes[: n % parts] += 1
    return sizes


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
            # Masks [donors, classes] of what could be given to this client.
            on_offer = (counts > 0) & allowed[client] & (sizes > least)[:, None]
            familiar = on_offer & (counts[client] > 0)
            if familiar.any():
                on_offer = familiar
            if not on_offer.any():
                raise InputError(
                    f"The classes of client {client} have too few samples to give it {least}. "
                    "Lower m or least, or raise k."
                )
            # The largest client with something on offer gives from its largest such class.
            donor = np.argmax(np.where(on_offer.any(axis=1), sizes, 0))
            c = np.argmax(np.where(on_offer[donor], counts[donor], 0))
            moved = min(least - sizes[client], sizes[donor] - least, counts[donor, c])
            counts[donor, c] -= moved
            counts[client, c] += moved
            sizes[donor] -= moved
            sizes[client] += moved
    return counts
