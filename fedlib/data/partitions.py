"""Dealing a dataset out to clients, each with its own training, validation and test samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedlib.data import shares
from fedlib.data.dataset import Dataset
from fedlib.errors import InputError, unknown

_ONE_SHOT = ("homo", "iid-dq", "noniid-lds", "noniid-lk")
_PERSONAL = ("split1", "split2", "overlap", "twins")
_GROUPED = ("rotated", "permuted")
SCHEMES = (*_ONE_SHOT, "natural", *_PERSONAL, *_GROUPED)

ALPHA = 0.4
GROUPS = 4

FEWEST = 4  # two samples to train BatchNorm on, one to validate on and one to test on

_PUBLISHED_K = {
    "EMNIST Digits": 3,
    "EMNIST Letters": 8,
    "EMNIST Balanced": 18,
    "SVHN": 3,
    "CIFAR10": 4,
    "CIFAR100": 45,
}


@dataclass(frozen=True, eq=False)
class Split:
    """One client's samples, as indices into the pooled dataset."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def partition(
    dataset: Dataset,
    scheme: str,
    m: int | None,
    rng: np.random.Generator,
    *,
    k: int | None = None,
    least: int | None = None,
    samples: int | None = None,
    alpha: float = ALPHA,
) -> list[Split]:
    """Deal `dataset` out to m clients. No sample is dealt twice.

    DeDES's schemes split each client 70/10/20 and pFedLA's 60/10/30. "natural" takes m of the
    dataset's own clients (None: all), and keeps their test samples if they have any. "rotated"
    and "permuted" deal as "homo" does, and `as_dealt` then makes their groups differ.

    Args:
        k: classes per client; in "split2", dominant classes. None is the published number.
        least: the smallest client of DeDES's schemes. None is the published minimum, or half
            the mean client where that is less.
        samples: the mean client's size, if the data allows it. None deals out everything.
        alpha: the Dirichlet concentration of "iid-dq" and "noniid-lds".
    """
    if scheme not in SCHEMES:
        raise unknown("partition", scheme, SCHEMES)
    for name, value in {"m": m, "k": k, "least": least, "samples": samples, "alpha": alpha}.items():
        if value is not None and not 0 < value < np.inf:
            raise InputError(f"{name} must be positive, not {value}.")
    if scheme == "natural":
        return _natural(dataset, m, rng)
    if m is None:
        raise InputError(f"The partition {scheme!r} needs m, the number of clients.")
    if scheme in _PERSONAL:
        clients, test = _personal(dataset, scheme, m, k, samples, rng), 0.3
    elif scheme in _GROUPED:
        clients, test = _one_shot(dataset, "homo", m, k, least, samples, alpha, rng), 0.3
    else:
        clients, test = _one_shot(dataset, scheme, m, k, least, samples, alpha, rng), 0.2
    return [hold_out(indices, dataset.y, rng, val=0.1, test=test) for indices in clients]


def as_dealt(dataset: Dataset, scheme: str, splits: Sequence[Split]) -> Dataset:
    """The dataset as these clients see it. Only "rotated" and "permuted" change it.

    Their clients form four consecutive groups. Group g's images make g quarter turns, or its labels
    move on by g classes. All have the same mix of classes, so label skew cannot imitate this.
    """
    if scheme not in _GROUPED:
        return dataset
    if scheme == "rotated" and (len(dataset.shape) != 3 or dataset.shape[1] != dataset.shape[2]):
        raise InputError(f"{dataset.name} has no square images to rotate. Use permuted.")
    pixels, y = dataset.pixels.copy() if scheme == "rotated" else dataset.pixels, dataset.y.copy()
    for client, split in enumerate(splits):
        own, group = (
            np.concatenate([split.train, split.val, split.test]),
            client * GROUPS // len(splits),
        )
        if scheme == "rotated":
            pixels[own] = np.rot90(pixels[own], group, axes=(2, 3))
        else:
            y[own] = (y[own] + group) % dataset.classes
    return replace(dataset, pixels=pixels, y=y)


def hold_out(
    indices: np.ndarray, y: np.ndarray, rng: np.random.Generator, *, val: float, test: float
) -> Split:
    """Split one client at random, keeping a sample of each of its classes for training.

    A share above zero gets at least one sample.
    """
    indices = rng.permutation(indices).astype(np.int64)
    n_val, n_test = (max(1, round(share * len(indices))) if share else 0 for share in (val, test))
    n_train = len(indices) - n_val - n_test
    repeat = np.ones(len(indices), bool)
    repeat[np.unique(y[indices], return_index=True)[1]] = False
    indices = indices[np.argsort(repeat, kind="stable")]
    return Split(*np.split(indices, [n_train, n_train + n_val]))


def default_k(dataset: Dataset) -> int:
    """noniid-lk's classes per client: the published number, or else three classes in ten."""
    return _PUBLISHED_K.get(dataset.name, max(2, round(0.3 * dataset.classes)))


def partition_label(scheme: str, k: int | None = None, alpha: float = ALPHA) -> str:
    """The partition's name as tables print it, such as "noniid-l3"."""
    if scheme in ("iid-dq", "noniid-lds") and alpha != ALPHA:
        return f"{scheme} (α = {alpha:g})"
    return f"noniid-l{k}" if scheme == "noniid-lk" and k is not None else scheme


def class_counts(dataset: Dataset, splits: Sequence[Split], part: str = "train") -> np.ndarray:
    """Samples by client and class, [m, classes], in the "train", "val" or "test" part."""
    if part not in (parts := ("train", "val", "test")):
        raise unknown("part", part, parts)
    labels = (dataset.y[getattr(split, part)] for split in splits)
    return np.stack([np.bincount(y, minlength=dataset.classes) for y in labels])


def _one_shot(
    dataset: Dataset,
    scheme: str,
    m: int,
    k: int | None,
    least: int | None,
    samples: int | None,
    alpha: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    pool = rng.permutation(len(dataset))[: None if samples is None else m * samples]
    n = len(pool)
    if least is None:  # the authors set no minimum for noniid-lk
        least = 0 if scheme == "noniid-lk" else min(120 if m < 500 else 12, n // (2 * m))
    least = max(least, FEWEST)
    _check_room(dataset, n, m, least)
    if scheme in ("homo", "iid-dq"):
        homo = scheme == "homo"
        sizes = shares.even(n, m) if homo else shares.quantity_skew(n, m, least, alpha, rng)
        return np.split(pool, np.cumsum(sizes)[:-1])
    sizes = np.bincount(dataset.y[pool], minlength=dataset.classes)
    if scheme == "noniid-lds":
        counts = shares.label_skew(sizes, m, least, alpha, rng)
    else:
        counts = shares.k_classes(sizes, m, least, _k(dataset, k, default_k(dataset)), rng)
    return _deal(pool, dataset.y, counts)


def _personal(
    dataset: Dataset,
    scheme: str,
    m: int,
    k: int | None,
    samples: int | None,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    _check_room(dataset, min(len(dataset), m * (samples or len(dataset))), m, FEWEST)
    classes = dataset.classes
    scale = 3 if classes >= 100 else 1  # CIFAR-100's clients have three times the classes
    if scheme == "split1":
        weights = shares.random_classes(m, classes, _k(dataset, k, 4 * scale), rng).astype(int)
    elif scheme == "split2":
        dominant = shares.random_classes(m, classes, _k(dataset, k, 2 * scale), rng)
        weights = np.where(dominant, shares.DOMINANCE, 1)
    elif scheme == "twins":
        weights = shares.twin_classes(m, classes, _k(dataset, k, 4)).astype(int)
    else:
        weights = shares.neighbouring_classes(m, classes, _k(dataset, k, 4)).astype(int)
    sizes = np.bincount(dataset.y, minlength=classes)
    counts = shares.in_proportion(weights, sizes, samples)
    if counts.sum(axis=1).min() < FEWEST:
        client = counts.sum(axis=1).argmin()
        rare = min(np.flatnonzero(weights[client]), key=lambda c: sizes[c])
        raise InputError(
            f"{scheme} leaves client {client} fewer than {FEWEST} samples: class "
            f"{dataset.class_names[rare]!r} of {dataset.name} has only {sizes[rare]} to share. "
            "Lower m, or use more data."
        )
    return _deal(rng.permutation(len(dataset)), dataset.y, counts)


def _natural(dataset: Dataset, m: int | None, rng: np.random.Generator) -> list[Split]:
    if dataset.client is None:
        raise InputError(
            f"{dataset.name} does not say which client each sample is from. Add the array "
            "client_train to it, or choose another partition."
        )
    everyone = len(dataset.client_names)
    if m is not None and m > everyone:
        raise InputError(f"{dataset.name} has {everyone} clients, not {m}. Lower m.")
    owned = groups(dataset.client, everyone)
    splits = []
    for client in np.sort(rng.permutation(everyone)[:m]):
        train, test = np.split(owned[client], [np.searchsorted(owned[client], dataset.n_train)])
        if len(train) + min(len(test), 1) < FEWEST:
            raise InputError(
                f"Client {dataset.client_names[client]!r} of {dataset.name} has {len(train)} "
                f"training and {len(test)} test samples. It needs two to train on, one to "
                "validate on and one to test on: remove it, or merge it with another."
            )
        split = hold_out(train, dataset.y, rng, val=0.1, test=0 if len(test) else 0.2)
        splits.append(Split(split.train, split.val, test) if len(test) else split)
    return splits


def groups(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """For each key in range(count), the ascending positions at which it occurs."""
    ends = np.cumsum(np.bincount(keys, minlength=count))
    return np.split(np.argsort(keys, kind="stable"), ends[:-1])


def _deal(pool: np.ndarray, y: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Give client i `counts[i, c]` samples of class c from the shuffled pool."""
    m, classes = counts.shape
    by_class = zip(groups(y[pool], classes), counts.sum(axis=0), strict=True)
    dealt = pool[np.concatenate([positions[:total] for positions, total in by_class])]
    owner = np.repeat(np.tile(np.arange(m), classes), counts.T.ravel())
    return [dealt[positions] for positions in groups(owner, m)]


def _k(dataset: Dataset, k: int | None, default: int) -> int:
    if k is not None and k > dataset.classes:
        raise InputError(f"k = {k}, but {dataset.name} has {dataset.classes} classes. Lower k.")
    return k or min(default, dataset.classes)


def _check_room(dataset: Dataset, n: int, m: int, least: int) -> None:
    if m * least > n:
        raise InputError(
            f"{m:,} clients of at least {least} samples need {m * least:,}, and there are {n:,} "
            f"of {dataset.name} to deal out. Lower m or least, or raise samples."
        )
