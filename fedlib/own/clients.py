"""Personalized federated learning on data that is already split by client."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm import tqdm

from fedlib import personal
from fedlib.cohort import Network, Pool, default_device, evaluate
from fedlib.cohort.devices import deterministic
from fedlib.data import Dataset, Split, load_dataset
from fedlib.data.partitions import groups
from fedlib.data.sources import npz
from fedlib.errors import InputError, unknown
from fedlib.models import build
from fedlib.own import export
from fedlib.personal import Federation, Method, Progress, Round
from fedlib.seeds import stream

LR = 0.05  # the published 0.01 is for hundreds of rounds, and barely moves in thirty
HELD_OUT = 0.3  # pFedLA's test share
OUTLYING = 100  # catches 0..255 among 0..1
MAX_PIXELS = 1024 * 1024  # for the built-in networks, whose first linear layer grows with the image


@dataclass(frozen=True, eq=False)
class Personalized:
    """A model for each client.

    Attributes:
        table: `client`, `n_train`, `n_test` and test `accuracy` (0..1) after the last round.
        summary: The accuracies' plain `mean`, their `weighted` mean, and the `worst_tenth`.
        classes: The label that each output of a model stands for.
        notes: What was warned of: held-out data, clients that diverged, and the like.
    """

    table: pd.DataFrame = field(repr=False)
    summary: dict[str, float]
    classes: tuple[str, ...] = field(repr=False)
    notes: tuple[str, ...]
    _scale: export.Scale = field(repr=False)
    _run: tuple[Method, Federation, Progress] = field(repr=False)

    @deterministic()
    def model(self, client: str | int) -> nn.Module:
        """One client's model, on the CPU and ready to predict."""
        names = self.table["client"].tolist()
        if str(client) not in names:
            raise unknown("client", str(client), names[:50])
        method, federation, progress = self._run
        now = Round(federation, progress.round, np.array([names.index(str(client))]), "evaluate")
        return federation.net.module(method.models(progress.state, now)[0]).cpu()

    def prepare(self, images: ArrayLike) -> Tensor:
        """New images, laid out and typed like `x_train`, as the models expect them."""
        return self._scale(npz.channels_first("images", np.asarray(images)))

    @deterministic()
    def save(self, out: str | Path) -> None:
        """Write clients.csv, models/<client>.safetensors, and what is needed to load those."""
        method, federation, progress = self._run
        about = {
            "method": method.label,
            "settings": asdict(method) if is_dataclass(method) else {},
            "rounds": progress.round,
            **{
                k: getattr(federation, k) for k in ("epochs", "batch_size", "participation", "seed")
            },
            "classes": self.classes,
            "notes": self.notes,
        }
        network = federation.net.template
        export.write(
            Path(out).expanduser(), self.table, self._states(), network, self._scale, about
        )

    def _states(self) -> Iterator[dict[str, Tensor]]:
        for now, rows in _models("Saving", *self._run):
            yield from map(now.net.unflatten, rows)


@deterministic()
def personalize(
    data: str | Path | Mapping[str, ArrayLike],
    method: str | Method = "pfedla",
    *,
    model: str | nn.Module = "cnn",
    rounds: int = 30,
    epochs: int = 2,
    batch_size: int = 32,
    participation: float = 1.0,
    seed: int = 0,
    standardise: bool = True,
    out: str | Path | None = None,
    **settings: Any,
) -> Personalized:
    """Train a model for each client of an .npz file, or of a dict with the same arrays.

    Args:
        method: A name from `fedlib.personal.METHODS`, or a `Method` of your own.
        model: A built-in architecture, sized to the images, or your own module. That is copied,
            and every client starts from its weights.
        epochs: Local epochs in each round.
        participation: The share of clients that take part in a round.
        standardise: Whether to give each channel mean 0 and deviation 1 on the training images.
        out: A folder to save to, which is checked before training.
        settings: The method's own, such as `lr`, which is 0.05 for all but pFedHN.
    """
    _check(participation, seed, rounds=rounds, epochs=epochs, batch_size=batch_size)
    if isinstance(method, str):
        method = personal.make_method(method, **settings)
        if "lr" not in settings and method.lr == Method.lr:  # pFedHN has a rate of its own
            method = replace(method, lr=LR)
    elif settings:
        raise InputError(f"Give {', '.join(settings)} to the method itself when you make it.")
    dataset = npz.from_arrays(data) if isinstance(data, Mapping) else load_dataset(data)
    source = "The data" if isinstance(data, Mapping) else str(data)
    splits, held = _splits(dataset, source, seed)
    _check_size(dataset, source, built_in=isinstance(model, str))
    if isinstance(model, str):
        model = build(model, dataset.shape, dataset.classes, stream(seed, "initial"))
    elif not isinstance(model, nn.Module):
        raise InputError(f"model is {model!r}. Give an nn.Module itself, or a built-in one's name.")

    outliers = _outliers(dataset, splits)
    scale = _scale(dataset, [s for i, s in enumerate(splits) if i not in outliers], standardise)
    x = scale(dataset.pixels).to(default_device())
    net = Network(model, x[:1])
    y, classes = _labels(dataset, net.classes)
    pool = Pool(x, torch.from_numpy(y).to(x.device))
    federation = Federation(
        net,
        net.flatten(model),
        pool,
        splits,
        epochs=int(epochs),
        batch_size=int(batch_size),
        participation=float(participation),
        seed=int(seed),
    )
    if not federation.initial.isfinite().all():
        raise InputError("The module holds NaN or infinite weights. Initialise it again.")
    if out is not None:
        export.check_folder(Path(out).expanduser())

    said = (_held_note(held, dataset), _outlier_note(outliers, dataset), method.note(federation))
    notes = [note for note in said if note]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    played = personal.run_rounds(method, federation, rounds)
    shown = tqdm(played, method.label, rounds, leave=False, unit="round", delay=5)
    (progress,) = deque(shown, maxlen=1)

    correct, diverged = [], {client for _, client in progress.diverged}
    for now, rows in _models("Testing", method, federation, progress):
        correct += evaluate(net, rows, pool, [splits[i].test for i in now.clients]).correct.tolist()
        diverged |= now.diverged
    if diverged:
        notes.append(
            f"Training diverged for {_clients(sorted(diverged), dataset)}. Those updates were "
            "dropped, never averaged in. Lower lr, or look for extreme values in their images."
        )
        warnings.warn(notes[-1], stacklevel=2)
    n_test = np.array([len(split.test) for split in splits])
    table = pd.DataFrame(
        {
            "client": dataset.client_names,
            "n_train": [len(split.train) for split in splits],
            "n_test": n_test,
            "accuracy": correct / n_test,
        }
    )
    summary = personal.summarise(np.array(correct), n_test)
    run = (method, federation, progress)
    result = Personalized(table, summary, classes, tuple(notes), scale, run)
    if out is not None:
        result.save(out)
    return result


def _models(
    purpose: str, method: Method, federation: Federation, progress: Progress
) -> Iterator[tuple[Round, Tensor]]:
    """The final models, with a progress bar: mixing thousands of them takes a while."""
    with tqdm(desc=purpose, total=len(federation), leave=False, unit="client", delay=5) as bar:
        for now, rows in personal.client_models(method, federation, progress):
            yield now, rows
            bar.update(len(rows))


def _check(participation: object, seed: object, **counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
            raise InputError(f"{name} is {value!r}. Give a whole number, at least 1.")
    if not isinstance(participation, Real) or not 0 < float(participation) <= 1:
        raise InputError(f"participation is {participation!r}. Give a share above 0, at most 1.")
    if not isinstance(seed, Integral):
        raise InputError(f"seed is {seed!r}. Give a whole number.")


def _check_size(dataset: Dataset, source: str, built_in: bool) -> None:
    _, height, width = dataset.shape
    if built_in and height * width > MAX_PIXELS:
        raise InputError(
            f"{source} has images of {height} x {width}, beyond the built-in networks' limit of "
            f"{MAX_PIXELS:,} pixels. Shrink them, or give your own module."
        )
    if 4 * dataset.pixels.size > (free := psutil.virtual_memory().available):
        raise InputError(
            f"{source} takes {dataset.pixels.size / 2**28:.1f} GiB as float32, and "
            f"{free / 2**30:.1f} GiB are free. Use fewer or smaller images."
        )


def _splits(dataset: Dataset, source: str, seed: int) -> tuple[list[Split], list[int]]:
    """Each client's samples, and the clients that had to hold some out to be tested on."""
    if dataset.client is None:
        raise InputError(
            f"{source} has no array client_train. Add it, with the client's id for each image."
        )
    splits, held = [], []
    for client, owned in enumerate(groups(dataset.client, len(dataset.client_names))):
        name = dataset.client_names[client]
        train, test = np.split(owned, [np.searchsorted(owned, dataset.n_train)])
        if len(train) < (2 if len(test) else 3):
            raise InputError(
                f"{source}: client {name!r} has {len(train)} training and {len(test)} test "
                "samples, but needs two to train on and one to test on. Remove it, or merge it "
                "with another."
            )
        if not len(test):
            shuffled = stream(seed, "held out", name).permutation(train)
            test, train = np.split(shuffled, [round(HELD_OUT * len(train))])
            held.append(client)
        splits.append(Split(train, train[:0], test))
    return splits, held


def _outliers(dataset: Dataset, splits: Sequence[Split]) -> list[int]:
    """Clients on another scale, who would flatten everyone's images if they helped to set it."""
    if dataset.pixels.dtype == np.uint8:
        return []
    peaks = np.array([np.abs(dataset.pixels[split.train]).max() for split in splits], np.float64)
    typical = np.quantile(peaks[peaks > 0], 0.5, method="lower") if peaks.any() else 0
    return np.flatnonzero(peaks > OUTLYING * typical).tolist()


def _scale(dataset: Dataset, splits: Sequence[Split], standardise: bool) -> export.Scale:
    channels, white = dataset.shape[0], 255 if dataset.pixels.dtype == np.uint8 else 1
    if not standardise:
        return export.Scale(dataset.shape, white, [0.0] * channels, [1.0] * channels)
    train = np.concatenate([split.train for split in splits])
    if len(train) < dataset.n_train:  # held-out images must not shape the inputs either
        dataset = replace(dataset, pixels=dataset.pixels[train], n_train=len(train))
    return export.Scale(dataset.shape, white, dataset.mean.tolist(), dataset.std.tolist())


def _labels(dataset: Dataset, outputs: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each sample's output, and each output's label. A module may know classes that are absent."""
    names = dataset.class_names
    if outputs == len(names):
        return dataset.y, names
    if set(names) <= set(numbers := tuple(map(str, range(outputs)))):
        return np.array(names).astype(np.int64)[dataset.y], numbers
    raise InputError(
        f"The module has {outputs} outputs, but the data has {len(names)} classes. "
        f"Give its last layer {len(names)}."
    )


def _held_note(held: list[int], dataset: Dataset) -> str | None:
    if not held:
        return None
    who = "any client" if len(held) == len(dataset.client_names) else _clients(held, dataset)
    return (
        f"There are no test arrays for {who}, so a random {HELD_OUT:.0%} of each one's samples "
        "was held out for testing."
    )


def _outlier_note(outliers: list[int], dataset: Dataset) -> str | None:
    if not outliers:
        return None
    return (
        f"The pixels of {_clients(outliers, dataset)} reach over {OUTLYING} times a typical "
        "client's, which can ruin training. Put all images on one scale."
    )


def _clients(clients: list[int], dataset: Dataset) -> str:
    names = ", ".join(repr(dataset.client_names[client]) for client in clients[:100])
    more = f" and {len(clients) - 100:,} more" if len(clients) > 100 else ""
    return f"client{'s' if len(clients) > 1 else ''} {names}{more}"
