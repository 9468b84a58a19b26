"""MNIST (LeCun et al. 1998), from the mirror that torchvision uses."""

from functools import partial

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch, idx

FOLDER = "mnist"
URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
FILES = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


def read(label: str) -> Dataset:
    # Loose files of these names are taken for Fashion-MNIST's, so MNIST needs a folder of its own.
    places = [path for path in fetch.places(FOLDER, "MNIST/raw") if path.name in (FOLDER, "raw")]
    load, download = partial(idx.load, FILES), partial(idx.download, FILES, URL)
    parts = fetch.find(load, FOLDER, places)
    if not parts:
        wanted = f"a folder {FOLDER} with " + ", ".join(f"{name}.gz" for name in FILES)
        parts = fetch.fetched(label, wanted, load, FOLDER, [download])
    return idx.pooled(label, parts, "0123456789")
