"""EMNIST Digits, Letters and Balanced (Cohen et al. 2017), from NIST's one archive."""

import gzip
import zipfile
from pathlib import Path
from string import ascii_uppercase, digits
from tempfile import TemporaryDirectory

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch

CLASSES = {
    "digits": digits,
    "letters": ascii_uppercase,
    "balanced": digits + ascii_uppercase + "abdefghnqrt",
}


def read(label: str, split: str) -> Dataset:
    from torchvision.datasets import EMNIST

    path = fetch.obtain(label, fetch.Remote(EMNIST.url, md5=EMNIST.md5), "emnist", "EMNIST/raw")
    # torchvision would unpack all six splits for good, and trust those files unchecked.
    with zipfile.ZipFile(path) as archive, TemporaryDirectory() as root:
        raw = Path(root, "EMNIST", "raw")
        raw.mkdir(parents=True)
        for member in archive.namelist():
            if member.startswith(f"gzip/emnist-{split}-") and member.endswith(".gz"):
                (raw / Path(member).stem).write_bytes(gzip.decompress(archive.read(member)))
        parts = [EMNIST(root, split, train=train) for train in (True, False)]
    first = 1 if split == "letters" else 0
    upright = [(part.data.mT[:, None].numpy(), part.targets.numpy() - first) for part in parts]
    return Dataset.pooled(label, upright, CLASSES[split])
