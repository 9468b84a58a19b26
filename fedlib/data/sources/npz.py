"""The user's own images or rows, from an .npz file or from arrays with the same names."""

import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from numpy.typing import ArrayLike

from fedlib.data.dataset import Dataset
from fedlib.data.sources import samples
from fedlib.data.sources.samples import MAX_CLASSES, MAX_CLIENTS, Samples
from fedlib.errors import InputError

PARTS = ("train", "val", "test")
ARRAYS = tuple(f"{kind}_{part}" for part in PARTS for kind in ("x", "y", "client"))
MEDMNIST = {
    f"{kind}_{part}": f"{part}_{word}"
    for part in PARTS
    for kind, word in (("x", "images"), ("y", "labels"))
}
MAX_VALUES = 2**32  # in one array: 16 GiB as float32, over six times all of FEMNIST
MAX_BYTES = 2**34


def read(path: Path, name: str) -> Dataset:
    """An .npz file for the experiments, which pool its parts and split them again."""
    found = read_samples(path)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    n_train = int(np.sum(found.part != "test"))
    clients = found.client, found.client_names
    return Dataset(name, found.x, found.y, n_train, found.class_names, *clients)


def read_samples(path: Path, validation: bool = False) -> Samples:
    """Read an .npz file's labelled samples."""
    with opened(path) as archive, _wanted(list(archive), validation) as names:
        return _samples(loaded(archive, names))


def loaded(archive: NpzFile, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The arrays {our name: the user's}. Sizes and types are checked before any is loaded."""
    for key, name in names.items():
        _check_header(archive.zip, key, f"{name}.npy")
    return {key: archive[name] for key, name in names.items()}


@contextmanager
def opened(path: Path) -> Iterator[NpzFile]:
    """An .npz file, which any error in the block then names."""
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use fewer or smaller images.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} cannot be read as an .npz file, or is cut short ({error}). "
            "Write it again with numpy.savez(path, x_train=..., y_train=...)."
        ) from None


def samples_of(arrays: Mapping[str, ArrayLike], validation: bool = False) -> Samples:
    """Read arrays that are named as in an .npz file."""
    given = {}
    with _wanted([name for name in arrays if arrays[name] is not None], validation) as names:
        for key, name in names.items():
            try:
                array = np.asarray(arrays[name])
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"{key} is not an array ({error}). Give a NumPy array.") from None
            _check_size(key, array.shape, array.dtype)
            # pandas keeps text as objects; missing values there are None or NaN.
            given[key] = _plain(key, array) if array.dtype.hasobject else array
        return _samples(given)


@contextmanager
def _wanted(found: list[str], validation: bool) -> Iterator[dict[str, str]]:
    """The arrays to read, as {our name: the user's}. Errors in the block use the user's names.

    x_val is read only if `validation` asks for it. MedMNIST's three parts always are.
    """
    theirs = MEDMNIST if "train_images" in found and "x_train" not in found else {}
    keys = ARRAYS if validation or theirs else [key for key in ARRAYS if "val" not in key]
    names = {key: theirs.get(key, key) for key in keys}
    try:
        _check_names(found, names)
        yield {key: name for key, name in names.items() if name in found}
    except InputError as error:
        message = re.sub(r"\b[xy]_[a-z]+", lambda key: theirs.get(key[0], key[0]), str(error))
        raise InputError(message) from None


def _check_names(found: list[str], names: dict[str, str]) -> None:
    for name in found:  # other arrays are ignored, but X_test is surely meant for us
        intended = name.lower().replace("clients", "client").replace("_valid", "_val")
        if intended in names.values() and intended not in found:
            raise InputError(f"There is an array {name}, but no {intended}. Rename it.")
    present = [key.split("_") for key, name in names.items() if name in found]
    parts = dict.fromkeys(["train", *(part for _, part in present)])
    kinds = dict.fromkeys(["x", "y", *(kind for kind, _ in present)])
    needed = [f"{kind}_{part}" for kind in kinds for part in parts]
    for key in needed:
        if names[key] not in found:
            raise InputError(
                f"The array {key} is missing (found: {', '.join(found[:12]) or 'none'}). "
                f"Give {', '.join(needed)}."
            )


def _check_header(archive: Any, key: str, member: str) -> None:
    with archive.open(member) as file:
        if npy.read_magic(file) == (1, 0):  # the version of NumPy's format
            shape, _, dtype = npy.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            f"{key} holds Python objects, which are never unpickled. Save text as "
            f"np.asarray({key}, dtype=str), and images as one array of equal sizes."
        )
    _check_size(key, shape, dtype)
    if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
        raise EOFError(f"{key} is smaller than its shape {shape}")


def _check_size(key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if math.prod(shape) > MAX_VALUES or math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise InputError(
            f"{key} has the shape {shape}, beyond the limit of {MAX_VALUES:,} values or "
            f"{MAX_BYTES >> 30} GiB. Use fewer or smaller images."
        )


def _plain(key: str, array: np.ndarray) -> np.ndarray:
    for i, value in enumerate(array.flat):
        is_plain = isinstance(value, str | bytes | int | float | np.generic)
        if not is_plain or value != value:  # only NaN differs from itself
            raise InputError(f"{key}[{i}] is {value!r:.40}. Give a number or text for each sample.")
    return np.array(array.tolist())


def _samples(arrays: dict[str, np.ndarray]) -> Samples:
    for key, array in arrays.items():
        inputs = "x_" + key.partition("_")[2]
        if array.ndim == 0:
            raise InputError(f"{key} is a single value. Give one entry for each sample.")
        if len(array) != len(arrays[inputs]):
            raise InputError(
                f"{key} has {len(array):,} entries, but {inputs} has {len(arrays[inputs]):,}. "
                "Give one for each sample."
            )
    if not len(arrays["x_train"]):
        raise InputError("x_train is empty. Give some samples to train on.")
    lengths = {part: len(arrays.get(f"x_{part}", ())) for part in PARTS}
    sizes = {part: length for part, length in lengths.items() if length > 0}
    x, notes = _pixels({f"x_{part}": arrays[f"x_{part}"] for part in sizes})

    ids = {key: _ids(key, a) for key, a in arrays.items() if len(a) and not key.startswith("x")}
    labels = {key: column for key, column in ids.items() if key.startswith("y")}
    y, class_names = samples.numbered("y_train", _joined(labels.values()), MAX_CLASSES)
    samples.check_classes(class_names)
    notes += samples.compare_labels(labels)
    client: np.ndarray | None = None
    client_names: tuple[str, ...] = ()
    if "client_train" in arrays:
        owners = _joined([ids[f"client_{part}"] for part in sizes])
        client, client_names = samples.numbered("client_train", owners, MAX_CLIENTS)
        if alike := samples.lookalikes(client_names):
            a, b = alike[0]
            notes.append(
                f"{a!r} and {b!r} count as two clients. If they are one, spell them alike."
            )
    part = np.repeat(list(sizes), list(sizes.values()))
    form = {"inputs": "arrays", "channels_last": _channels_last(arrays["x_train"].shape)}
    places = {"sample": places_in({f"x_{part}": n for part, n in sizes.items()})}
    return Samples(x, part, y, class_names, client, client_names, form, notes, places)


def places_in(lengths: Mapping[str, int]) -> np.ndarray:
    """Each sample of these arrays, as in "x_test[3]"."""
    return np.array([f"{name}[{i}]" for name, length in lengths.items() for i in range(length)])


def _pixels(given: dict[str, np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """All the parts' samples in one array, with notes on what is doubtful about them."""
    parts = {key: _channels_first(key, x) for key, x in given.items()}
    train, notes = parts["x_train"], []
    _check_axes(given["x_train"].shape)
    for key, x in parts.items():
        if x.shape[1:] != train.shape[1:]:
            raise InputError(
                f"x_train's samples are {train.shape[1:]} (channels first), but {key}'s are "
                f"{x.shape[1:]}. Make them the same."
            )
        if (x.dtype == np.uint8) != (train.dtype == np.uint8):
            raise InputError(
                f"x_train is {train.dtype}, but {key} is {x.dtype}, so their scales may differ. "
                "Save both as uint8, or both as floats."
            )
    ends = np.cumsum([len(x) for x in parts.values()])
    pixels = np.empty((ends[-1], *train.shape[1:]), "u1" if train.dtype == np.uint8 else "f4")
    with np.errstate(over="ignore"):
        np.concatenate(list(parts.values()), out=pixels, casting="unsafe")
    for key, x in zip(parts, np.split(pixels, ends[:-1]), strict=True):
        flat = x.reshape(len(x), -1)
        finite = np.isfinite(flat.min(axis=1)) & np.isfinite(flat.max(axis=1))
        if not finite.all():
            i = np.flatnonzero(~finite)[0]
            gaps = " For rows with missing values, give a CSV table." if x.ndim == 2 else ""
            raise InputError(f"{key}[{i}] holds NaN or an infinite value. Mend or remove it.{gaps}")
        if key != "x_train":
            notes += samples.compare_scales(pixels[: len(train)], key, x)
    return pixels, notes


def _channels_first(key: str, x: np.ndarray) -> np.ndarray:
    if x.ndim not in (2, 3, 4) or x.dtype.kind not in "buif" or 0 in x.shape:
        raise InputError(
            f"{key} is {x.dtype} of shape {x.shape}. Give numbers, shaped (N, F), (N, H, W), "
            "(N, H, W, C) or (N, C, H, W)."
        )
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if _channels_last(x.shape) else x


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] <= shape[1]  # an image has fewer channels than rows


def _check_axes(shape: tuple[int, ...]) -> None:
    """The channel axis is clear if it has at most four entries, or leaves a square image."""
    if len(shape) != 4:
        return
    channels, side = sorted((shape[1], shape[3]))
    is_clear = channels < side and (channels <= 4 or side == shape[2])
    if not is_clear:
        raise InputError(
            f"x_train has the shape {shape}, so its channel axis is unclear. Pad or resize the "
            "images to squares with more pixels a side than channels."
        )


def _joined(columns: Collection[np.ndarray]) -> np.ndarray:
    mixed = len({column.dtype.kind for column in columns}) > 1
    return np.concatenate([column.astype(str) if mixed else column for column in columns])


def _ids(key: str, values: np.ndarray) -> np.ndarray:
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif":
        several_ones = (values == 1).sum(axis=1) > 1
        if several_ones.any():
            i = np.flatnonzero(several_ones)[0]
            raise InputError(
                f"{key}[{i}] has several ones, so this is a multi-label task. Each sample must "
                f"have one class: train on one column at a time, such as {key}[:, 0]."
            )
    if values.size != len(values) or values.dtype.kind not in "buifSU":
        raise InputError(
            f"{key} is {values.dtype} of shape {values.shape}. Give one integer or string for "
            "each sample (for one-hot rows, their argmax)."
        )
    values = values.ravel()
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "backslashreplace")
    if values.dtype.kind == "U":
        blank = np.char.strip(values) == ""
        if blank.any():
            i = np.flatnonzero(blank)[0]
            raise InputError(f"{key}[{i}] is blank. Fill it in, or remove that sample.")
        return values
    if values.dtype.kind == "f":
        whole = (np.abs(values) < 2.0**63) & (values == np.rint(values))  # false for NaN
        if not whole.all():
            i = np.flatnonzero(~whole)[0]
            remedy = "Give integers or strings."
            if key.startswith("y") and np.isfinite(values[i]):
                remedy += f" If the label is a measurement: {samples.ONLY_CLASSIFIES}."
            raise InputError(f"{key}[{i}] is {values[i]}. {remedy}")
    return values.astype(np.int64 if values.max() < 2.0**63 else np.uint64)  # type: ignore[misc,operator]
