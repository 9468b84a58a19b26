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
DOMINANCE = 4
GROUPS = 4

FEWEST = 4  # two samples to train BatchNorm on, one to validate on and one to test on

# The shares of a client's samples that are held out of training.
_VALIDATION_SHARE = 0.1
_DEDES_TEST_SHARE = 0.2
_PFEDLA_TEST_SHARE = 0.3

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
    dominance: int = DOMINANCE,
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
        dominance: in "split2", a dominant class has this many times the samples of another.
    """
    if scheme not in SCHEMES:
        raise unknown("partition", scheme, SCHEMES)
    sizes = {"m": m, "k": k, "least": least, "samples": samples}
    for name, value in {**sizes, "alpha": alpha, "dominance": dominance}.items():
        if value is not None and not 0 < value < np.inf:
            raise InputError(f"{name} must be positive, not {value}.")
    if scheme == "natural":
        return _natural(dataset, m, rng)
    if m is None:
        raise InputError(f"The partition {scheme!r} needs m, the number of clients.")
    if scheme in _PERSONAL:
        clients = _personal(dataset, scheme, m, k, samples, dominance, rng)
    elif scheme in _GROUPED:
        clients = _one_shot(dataset, "homo", m, k, least, samples, alpha, rng)
    else:
        clients = _one_shot(dataset, scheme, m, k, least, samples, alpha, rng)
    test = _DEDES_TEST_SHARE if scheme in _ONE_SHOT else _PFEDLA_TEST_SHARE
    return [hold_out(own, dataset.y, rng, val=_VALIDATION_SHARE, test=test) for own in clients]


def as_dealt(dataset: Dataset, scheme: str, splits: Sequence[Split]) -> Dataset:
    """The dataset as these clients see it. Only "rotated" and "permuted" change it.

    Their clients form four consecutive groups. Group g's images make g quarter turns, or its labels
    move on by g classes. All have the same mix of classes, so label skew cannot imitate this.
    """
    if scheme not in _GROUPED:
        return dataset
    if scheme == "rotated" and (len(dataset.shape) != 3 or dataset.shape[1] != dataset.shape[2]):
        raise InputError(f"{dataset.name} has no square images to rotate. Use permuted.")
    pixels = dataset.pixels.copy() if scheme == "rotated" else dataset.pixels
    y = dataset.y.copy()
    for client, split in enumerate(splits):
        own = np.concatenate([split.train, split.val, split.test])
        group = client * GROUPS // len(splits)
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
    n_val = max(1, round(val * len(indices))) if val else 0
    n_test = max(1, round(test * len(indices))) if test else 0
    n_train = len(indices) - n_val - n_test
    # Training takes the front, so move the first sample of each class there.
    _, first_of_each_class = np.unique(y[indices], return_index=True)
    indices = np.concatenate(
        [indices[np.sort(first_of_each_class)], np.delete(indices, first_of_each_class)]
    )
    train_part, val_part, test_part = np.split(indices, [n_train, n_train + n_val])
    return Split(train_part, val_part, test_part)


def default_k(dataset: Dataset) -> int:
    """noniid-lk's classes per client: the published number, or else three classes in ten."""
    return _PUBLISHED_K.get(dataset.name, max(2, round(0.3 * dataset.classes)))


def partition_label(scheme: str, k: int | None = None, alpha: float = ALPHA) -> str:
    """The partition's name as tables print it, such as "noniid-l3"."""
    if scheme in ("iid-dq", "noniid-lds") and alpha != ALPHA:
        return f"{scheme} (α = {alpha:g})"
    if scheme == "noniid-lk" and k is not None:
        return f"noniid-l{k}"
    return scheme


def class_counts(dataset: Dataset, splits: Sequence[Split], part: str = "train") -> np.ndarray:
    """Samples by client and class, [m, classes], in the "train", "val" or "test" part."""
    parts = ("train", "val", "test")
    if part not in parts:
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
    """Each client's samples under one of DeDES's schemes."""
    pool = rng.permutation(len(dataset))
    if samples is not None:
        pool = pool[: m * samples]
    n = len(pool)
    if least is None:
        least = _default_least(scheme, n, m)
    least = max(least, FEWEST)
    _check_room(dataset, n, m, least)

    if scheme == "homo":
        return _cut_into(pool, shares.even(n, m))
    if scheme == "iid-dq":
        return _cut_into(pool, shares.quantity_skew(n, m, least, alpha, rng))
    class_sizes = np.bincount(dataset.y[pool], minlength=dataset.classes)
    if scheme == "noniid-lds":
        counts = shares.label_skew(class_sizes, m, least, alpha, rng)
    else:
        k = _classes_per_client(dataset, k, default_k(dataset))
        counts = shares.k_classes(class_sizes, m, least, k, rng)
    return _deal(pool, dataset.y, counts)


def _default_least(scheme: str, n: int, m: int) -> int:
    """The smallest client when m share n samples: as published, but at most half the mean."""
    if scheme == "noniid-lk":  # the authors set no minimum for it
        return 0
    published = 120 if m < 500 else 12
    return min(published, n // (2 * m))


def _personal(
    dataset: Dataset,
    scheme: str,
    m: int,
    k: int | None,
    samples: int | None,
    dominance: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Each client's samples under one of pFedLA's schemes.

    A scheme is a table of `weights`, [clients, classes]: each client's ratio between its classes.
    """
    to_deal = len(dataset) if samples is None else min(len(dataset), m * samples)
    _check_room(dataset, to_deal, m, FEWEST)
    classes = dataset.classes
    scale = 3 if classes >= 100 else 1  # CIFAR-100's clients have three times the classes
    if scheme == "split1":
        k = _classes_per_client(dataset, k, default=4 * scale)
        weights = shares.random_classes(m, classes, k, rng).astype(int)
    elif scheme == "split2":
        k = _classes_per_client(dataset, k, default=2 * scale)
        dominant = shares.random_classes(m, classes, k, rng)
        weights = np.where(dominant, dominance, 1)
    elif scheme == "twins":
        k = _classes_per_client(dataset, k, default=4)
        weights = shares.twin_classes(m, classes, k).astype(int)
    else:
        k = _classes_per_client(dataset, k, default=4)
        weights = shares.neighbouring_classes(m, classes, k).astype(int)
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
    """m of the dataset's own clients, drawn at random."""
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
        own = owned[client]
        train, test = own[own < dataset.n_train], own[own >= dataset.n_train]
        needed = FEWEST - 1 if len(test) else FEWEST  # it may have its test sample already
        if len(train) < needed:
            raise InputError(
                f"Client {dataset.client_names[client]!r} of {dataset.name} has {len(train)} "
                f"training and {len(test)} test samples. It needs two to train on, one to "
                "validate on and one to test on: remove it, or merge it with another."
            )
        if len(test):
            split = hold_out(train, dataset.y, rng, val=_VALIDATION_SHARE, test=0)
            splits.append(Split(split.train, split.val, test))
        else:
            split = hold_out(train, dataset.y, rng, val=_VALIDATION_SHARE, test=_DEDES_TEST_SHARE)
            splits.append(split)
    return splits


def groups(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """For each key in range(count), the ascending positions at which it occurs."""
    return _cut_into(np.argsort(keys, kind="stable"), np.bincount(keys, minlength=count))


def _cut_into(items: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Consecutive pieces of these sizes."""
    return np.split(items, np.cumsum(sizes)[:-1])


def _deal(pool: np.ndarray, y: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Give client i `counts[i, c]` samples of class c from the shuffled pool."""
    m, classes = counts.shape
    dealt, owners = [], []
    for c, positions in enumerate(groups(y[pool], classes)):
        dealt.append(pool[positions[: counts[:, c].sum()]])
        owners.append(np.repeat(np.arange(m), counts[:, c]))
    samples = np.concatenate(dealt)
    return [samples[positions] for positions in groups(np.concatenate(owners), m)]


def _classes_per_client(dataset: Dataset, k: int | None, default: int) -> int:
    if k is not None and k > dataset.classes:
        raise InputError(f"k = {k}, but {dataset.name} has {dataset.classes} classes. Lower k.")
    return k or min(default, dataset.classes)


def _check_room(dataset: Dataset, n: int, m: int, least: int) -> None:
    if m * least > n:
        raise InputError(
            f"{m:,} clients of at least {least} samples need {m * least:,}, and there are {n:,} "
            f"of {dataset.name} to deal out. Lower m or least, or raise samples."
        )
