"""EMNIST Digits, Letters and Balanced (Cohen et al. 2017), from NIST's one archive."""

import gzip
import zipfile
from string import ascii_uppercase, digits

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch, idx, npz

CLASSES = {
    "digits": digits,
    "letters": ascii_uppercase,
    "balanced": digits + ascii_uppercase + "abdefghnqrt",
}
# 28,000 of the 280,000 digits, in the format of a user's own data. It has no address to download.
SAMPLE = fetch.Remote(
    "emnist-digits-sample.npz", "26b270b00b4d128a6ad549ba8d86c5402788c234de919a861d6d049d1bc13d4b"
)


def read(label: str, split: str) -> Dataset:
    from torchvision.datasets import EMNIST

    path = fetch.Remote(EMNIST.url, md5=EMNIST.md5).obtain(label, "emnist", "EMNIST/raw")
    first_label = 1 if split == "letters" else 0
    parts = []
    # torchvision would unpack all six splits for good, and trust those files unchecked.
    with zipfile.ZipFile(path) as archive:
        for part in ("train", "test"):
            stem = f"gzip/emnist-{split}-{part}"
            x = idx.decode(gzip.decompress(archive.read(f"{stem}-images-idx3-ubyte.gz")))
            y = idx.decode(gzip.decompress(archive.read(f"{stem}-labels-idx1-ubyte.gz")))
            upright = x.mT  # the images are stored transposed
            parts.append((upright[:, None], y - first_label))
    return Dataset.pooled(label, parts, CLASSES[split])


def read_sample(label: str) -> Dataset:
    path = fetch.find(SAMPLE.copy_in, "emnist", fetch.places("emnist"))
    if not path:
        raise fetch.DataUnavailable(
            f"{SAMPLE.name} is not in the folder that FEDLIB_DATA names, and cannot be downloaded. "
            "Use the dataset emnist-digits, of which it is a sample."
        )
    return npz.read(path, label)
