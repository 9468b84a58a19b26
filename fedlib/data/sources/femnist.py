"""FEMNIST by writer (Caldas et al. 2018), from LEAF's JSON files or from Flower's copy."""

import io
import json
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch
from fedlib.errors import InputError

FOLDER = "femnist"
PARQUET = fetch.Remote(
    "https://huggingface.co/datasets/flwrlabs/femnist/resolve/"
    "df739a2b09df2b5cc1ec93107659b9a9a8566487/data/train-00000-of-00001.parquet",
    "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b",
)
CLASSES = tuple(digits + ascii_uppercase + ascii_lowercase)


def read(label: str) -> Dataset:
    for folder in fetch.places(FOLDER, "femnist/data"):
        train, test = (sorted((folder / part).glob("*.json")) for part in ("train", "test"))
        # `places` also lists the top data folders, where a train folder may be another dataset's.
        is_femnists = FOLDER in folder.parts[-2:]
        if train and test and is_femnists:
            return _from_leaf(label, train, test)
    return _from_parquet(label)


def _from_leaf(label: str, train: list[Path], test: list[Path]) -> Dataset:
    """What LEAF's scripts write, which keeps their split into training and test samples."""
    pixels, y, writers, tested = [], [], [], []
    for path in train + test:
        try:
            for writer, data in json.loads(path.read_bytes())["user_data"].items():
                x = np.asarray(data["x"], np.float32).reshape(len(data["y"]), 1, 28, 28)
                pixels.append(np.rint(255 * x).astype(np.uint8))
                y += data["y"]
                writers += [writer] * len(x)
                tested += [path in test] * len(x)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is not a whole FEMNIST file of LEAF's ({error!r}). Make it again."
            ) from None
    return _dataset(label, np.concatenate(pixels), np.array(y), writers, np.array(tested))


def _from_parquet(label: str) -> Dataset:
    """Flower's copy has no test part, so a fixed tenth of each writer becomes one, as in LEAF."""
    try:
        import pyarrow.parquet as parquet
    except ImportError:
        raise fetch.DataUnavailable(
            "Reading FEMNIST needs pyarrow: pip install pyarrow. Or put LEAF's train and "
            f"test folders in {fetch.cache_folder(FOLDER)}."
        ) from None
    from PIL import Image

    table = parquet.read_table(PARQUET.obtain(label, FOLDER))
    pixels = np.empty((len(table), 1, 28, 28), np.uint8)
    for i, image in enumerate(table["image"]):
        pixels[i, 0] = np.asarray(Image.open(io.BytesIO(image["bytes"].as_py())).convert("L"))
    writers = table["writer_id"].to_pylist()
    shuffled = np.random.RandomState(0).permutation(len(table))  # a stream that NumPy never changes
    by_writer = shuffled[np.argsort(np.array(writers)[shuffled], kind="stable")]
    tested = np.zeros(len(table), bool)
    tested[by_writer[9::10]] = True  # every tenth sample
    return _dataset(label, pixels, table["character"].to_numpy(), writers, tested)


def _dataset(
    label: str, pixels: np.ndarray, y: np.ndarray, writers: list[str], tested: np.ndarray
) -> Dataset:
    order = np.argsort(tested, kind="stable")  # the training samples, then the test samples
    names, client = np.unique(writers, return_inverse=True)
    return Dataset(
        label,
        pixels[order],
        y[order].astype(np.int64),
        int((~tested).sum()),
        CLASSES,
        client[order].astype(np.int64),
        tuple(map(str, names)),
    )
