"""The user's own images, from an .npz file or from arrays with the same names."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from fedlib.data.dataset import Dataset
from fedlib.errors import InputError

ARRAYS = ("x_train", "y_train", "x_test", "y_test", "client_train", "client_test")
MAX_VALUES = 2**32  # in one array: 16 GiB as float32, over six times all of FEMNIST
MAX_BYTES = 2**34
MAX_CLASSES = 10_000
MAX_CLIENTS = 100_000


def read(path: Path, name: str) -> Dataset:
    """Read an .npz file. Sizes and types are checked before any array is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            _check_names(list(members))
            wanted = {key: members[key] for key in ARRAYS if key in members}
            for key, member in wanted.items():
                _check_header(archive, key, member)
            arrays = {}
            for key, member in wanted.items():
                with archive.open(member) as file:
                    arrays[key] = npy.read_array(file, allow_pickle=False)
        return _dataset(arrays, name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use fewer or smaller images.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} cannot be read as an .npz file, or is cut short ({error}). "
            "Write it again with numpy.savez(path, x_train=..., y_train=...)."
        ) from None


def from_arrays(arrays: Mapping[str, ArrayLike], name: str = "your data") -> Dataset:
    """A dataset from arrays that are named as in an .npz file."""
    _check_names(list(arrays))
    given = {}
    for key in ARRAYS:
        if arrays.get(key) is None:
            continue
        try:
            array = np.asarray(arrays[key])
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{key} is not an array ({error}). Give a NumPy array.") from None
        _check_size(key, array.shape, array.dtype)
        # pandas keeps text as objects; missing values there are None or NaN.
        given[key] = _plain(key, array) if array.dtype.hasobject else array
    _check_names(list(given))
    return _dataset(given, name)


def _check_names(names: list[str]) -> None:
    for key in names:  # other arrays are ignored, but X_test is surely meant for us
        meant = key.lower().replace("clients", "client")
        if meant in ARRAYS and meant not in names:
            raise InputError(f"There is an array {key}, but no {meant}. Rename it.")
    needed = ["x_train", "y_train"]
    if {"x_test", "y_test", "client_test"} & set(names):
        needed += ["x_test", "y_test"]
        if {"client_train", "client_test"} & set(names):
            needed += ["client_train", "client_test"]
    for key in needed:
        if key not in names:
            raise InputError(
                f"The array {key} is missing (found: {', '.join(names[:12]) or 'none'}). "
                f"Give {', '.join(needed)}."
            )


def _check_header(archive: zipfile.ZipFile, key: str, member: str) -> None:
    with archive.open(member) as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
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
        if not isinstance(value, str | bytes | int | float | np.generic) or value != value:
            raise InputError(f"{key}[{i}] is {value!r:.40}. Give a number or text for each sample.")
    return np.array(array.tolist())


def _dataset(arrays: dict[str, np.ndarray], name: str) -> Dataset:
    parts = ["train", "test"] if "x_test" in arrays else ["train"]
    for key, array in arrays.items():
        images = "x_" + key.partition("_")[2]
        if array.ndim == 0:
            raise InputError(f"{key} is a single value. Give one entry for each image.")
        if len(array) != len(arrays[images]):
            raise InputError(
                f"{key} has {len(array):,} entries, but {images} has {len(arrays[images]):,}. "
                "Give one for each image."
            )
    if not len(arrays["x_train"]):
        raise InputError("x_train is empty. Give some images to train on.")
    parts = [part for part in parts if len(arrays[f"x_{part}"])]
    pixels = _pixels({f"x_{part}": arrays[f"x_{part}"] for part in parts})
    y, class_names = _codes(arrays, "y", parts, MAX_CLASSES)
    if len(class_names) < 2:
        raise InputError(f"Every label is {class_names[0]!r}. Give at least two classes.")
    clients = _codes(arrays, "client", parts, MAX_CLIENTS) if "client_train" in arrays else ()
    return Dataset(name, pixels, y, len(arrays["x_train"]), class_names, *clients)


def _pixels(parts: dict[str, np.ndarray]) -> np.ndarray:
    images = [channels_first(key, x) for key, x in parts.items()]
    train, test = images[0], images[-1]
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"x_train's images are {train.shape[1:]} (channels, height, width), but x_test's are "
            f"{test.shape[1:]}. Make them the same."
        )
    as_bytes = [x.dtype == np.uint8 for x in images]
    if any(as_bytes) and not all(as_bytes):
        raise InputError(
            f"x_train is {train.dtype}, but x_test is {test.dtype}, so their scales may differ. "
            "Save both as uint8, or both as floats."
        )
    pixels = np.empty((sum(map(len, images)), *train.shape[1:]), "u1" if as_bytes[0] else "f4")
    with np.errstate(over="ignore"):
        np.concatenate(images, out=pixels, casting="unsafe")
    if not as_bytes[0]:
        flat = pixels.reshape(len(pixels), -1)
        for i in np.flatnonzero(~(np.isfinite(flat.min(axis=1)) & np.isfinite(flat.max(axis=1)))):
            where = f"x_train[{i}]" if i < len(train) else f"x_test[{i - len(train)}]"
            raise InputError(f"{where} holds NaN or an infinite value. Mend or remove that image.")
    return pixels


def channels_first(key: str, x: np.ndarray) -> np.ndarray:
    if x.ndim not in (3, 4) or x.dtype.kind not in "buif" or 0 in x.shape:
        raise InputError(
            f"{key} is {x.dtype} of shape {x.shape}. Give numbers, shaped (N, H, W), "
            "(N, H, W, C) or (N, C, H, W)."
        )
    if x.ndim == 3:
        return x[:, None]
    return x if x.shape[1] < x.shape[3] else x.transpose(0, 3, 1, 2)  # channels are the fewer


def _codes(
    arrays: dict[str, np.ndarray], kind: str, parts: list[str], limit: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the distinct labels or client ids from 0, in sorted order, and keep their names."""
    columns = [_ids(f"{kind}_{part}", arrays[f"{kind}_{part}"]) for part in parts]
    if len({column.dtype.kind for column in columns}) > 1:
        columns = [column.astype(str) for column in columns]
    names, codes = np.unique(np.concatenate(columns), return_inverse=True)
    if len(names) > limit:
        raise InputError(
            f"{kind}_train has {len(names):,} distinct values, beyond the limit of {limit:,}. "
            "Merge some, or check that it is the right array."
        )
    return codes.astype(np.int64), tuple(map(str, names))


def _ids(key: str, values: np.ndarray) -> np.ndarray:
    if values.size != len(values) or values.dtype.kind not in "buifSU":
        raise InputError(
            f"{key} is {values.dtype} of shape {values.shape}. Give one integer or string for "
            "each image (for one-hot rows, their argmax)."
        )
    values = values.ravel()
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "backslashreplace")
    if values.dtype.kind == "U":
        for i in np.flatnonzero(np.char.strip(values) == ""):
            raise InputError(f"{key}[{i}] is blank. Fill it in, or remove that image.")
        return values
    if values.dtype.kind == "f":
        for i in np.flatnonzero(~(np.abs(values) < 2.0**63) | (values != np.rint(values))):
            raise InputError(f"{key}[{i}] is {values[i]}. Give integers or strings.")
    return values.astype(np.int64 if values.max() < 2.0**63 else np.uint64)  # type: ignore[misc,operator]
