"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), from either official archive or from PNG files.

Folders of PNG files have lost the official order of the images. So every form is sorted, and a seed
gives the same clients whichever form a reader has.
"""

import hashlib
import tarfile
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch

# torchvision cannot read these archives. They are never downloaded, but are used if present.
BINARY = {
    10: fetch.Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    100: fetch.Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}
# The SHA-256 of each part's sorted rows, joined. They were computed from the PNG files.
CHECKSUMS = {
    10: {
        "train": "72083841cd0fa633f09b24c0833cf6d6a1809caff400317117334e0aa6b0ed46",
        "test": "f1bbb931260cda782c84c1948c82d910e2c193cb1d56756293f445027090946b",
    },
    100: {
        "train": "37a2b72bd30f9438ff20798c661450f58f138c034f556846cd744a56bbb09967",
        "test": "b9ad4d741ee82873becf8846c246715e789a57766586a9677a8bbe26c8b30279",
    },
}

Rows = list[bytes]  # each is one byte of label, and then an image's pixels, channel by channel
Contents = tuple[Rows, Rows, list[str]]  # the training rows, the test rows and the classes' names


def read(label: str, classes: int) -> Dataset:
    folder, clone = f"cifar{classes}", f"CIFAR-{classes}-dataset"
    # Any dataset's images may lie in `train` and `test`, so these need a folder with CIFAR's name.
    named = [place for place in fetch.places(folder, clone) if place.name in (folder, clone)]
    if binary := fetch.find(BINARY[classes].copy_in, folder, fetch.places(folder)):
        train, test, names = _read_binary(binary, classes)
    elif pictures := fetch.find(partial(_read_pictures, classes), folder, named):
        train, test, names = pictures
    else:
        train, test, names = _read_pickles(label, folder, classes)
    return Dataset.pooled(label, [_in_order(train), _in_order(test)], names)


def _in_order(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The images and their labels, sorted by label and then by pixels."""
    table = np.frombuffer(b"".join(sorted(rows)), np.uint8).reshape(len(rows), -1)
    return table[:, 1:].reshape(-1, 3, 32, 32), table[:, 0]


def _row(label: int, image: np.ndarray) -> bytes:
    """The row of an image that is [height, width, channels]."""
    return bytes([label]) + image.transpose(2, 0, 1).tobytes()


def _read_pickles(label: str, folder: str, classes: int) -> Contents:
    from torchvision.datasets import CIFAR10, CIFAR100, utils

    kind = CIFAR10 if classes == 10 else CIFAR100
    # Loading a pickle can run code, and the batches are pickles. So the archive's checksum is
    # checked here, and torchvision checks each batch's before it loads that batch.
    path = fetch.Remote(kind.url, md5=kind.tgz_md5).obtain(label, folder)
    with TemporaryDirectory() as root:
        utils.extract_archive(path, root)
        train, test = kind(root), kind(root, train=False)
    train_rows = list(map(_row, train.targets, train.data))
    test_rows = list(map(_row, test.targets, test.data))
    return train_rows, test_rows, train.classes


def _read_binary(path: Path, classes: int) -> Contents:
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            file = archive.extractfile(member)
            if file:  # a folder has none
                contents[PurePosixPath(member.name).name] = file.read()
    skipped = 0 if classes == 10 else 1  # CIFAR-100 has a byte of coarse label before each row
    length = skipped + 1 + 3 * 32 * 32
    names_file = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"

    def rows(*prefixes: str) -> Rows:
        data = b"".join(contents[name] for name in contents if name.startswith(prefixes))
        return [data[at + skipped : at + length] for at in range(0, len(data), length)]

    return rows("data_batch", "train"), rows("test"), contents[names_file].decode().split()


def _read_pictures(classes: int, place: Path) -> Contents | None:
    """The files `train/<class>/*.png` and `test/<class>/*.png`, if this folder has such files."""
    # Names that start with a dot are an operating system's, such as macOS's `._cat.png`.
    files = {part: list(place.glob(f"{part}/[!.]*/[!.]*.png")) for part in ("train", "test")}
    if not files["train"]:
        return None
    # The official labels number the classes in alphabetical order.
    names = sorted({file.parent.name for file in files["train"] + files["test"]})
    rows = {}
    for part, checksum in CHECKSUMS[classes].items():
        rows[part] = sorted(
            _row(names.index(file.parent.name), _pixels(file)) for file in files[part]
        )
        if hashlib.sha256(b"".join(rows[part])).hexdigest() != checksum:
            raise fetch.WrongFile(
                f"{place / part} is not CIFAR-{classes}'s {part} part: some of its "
                f"{len(files[part]):,} images are missing, added, changed or in another class"
            )
    return rows["train"], rows["test"], names


def _pixels(file: Path) -> np.ndarray:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return np.asarray(image.convert("RGB"))
    except OSError:
        raise fetch.WrongFile(f"{file} cannot be read as a PNG image") from None
