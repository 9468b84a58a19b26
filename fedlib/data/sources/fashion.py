"""Fashion-MNIST (Xiao et al. 2017), from its makers' files or from Debian's package of them."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch, idx
from fedlib.data.sources.fetch import WrongFile
from fedlib.files import write_together

FOLDER = "fashion-mnist"
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
PACKAGE = "dataset-fashion-mnist"
INSTALLED = Path("/usr/share/datasets/fashion-mnist")

# Sums of the unpacked bytes, since Debian compresses them differently.
FILES = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def read(label: str) -> Dataset:
    load, from_makers = partial(idx.load, FILES), partial(idx.download, FILES, URL)
    parts = fetch.find(load, FOLDER, [*fetch.places(FOLDER, "FashionMNIST/raw"), INSTALLED])
    if not parts:
        wanted = ", ".join(f"{name}.gz" for name in FILES)
        parts = fetch.fetched(label, wanted, load, FOLDER, [from_makers, _from_debian])
    return idx.pooled(label, parts, CLASSES)


def _from_debian(target: Path) -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise WrongFile(f"there is no apt-get to fetch Debian's {PACKAGE} with")
    print(f"Fetching Fashion-MNIST from Debian's {PACKAGE} (31 MB)...", file=sys.stderr)
    with TemporaryDirectory() as scratch:
        try:
            folder = _extract_package(Path(scratch))
            write_together(
                (target / name, idx.unpack(FILES, name, folder / f"{name}.gz")) for name in FILES
            )
        except (subprocess.SubprocessError, WrongFile) as error:
            said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
            reason = said.splitlines()[-1] if said else error
            raise WrongFile(f"fetching Debian's {PACKAGE} failed ({reason})") from None


def _extract_package(scratch: Path) -> Path:
    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=scratch, check=True, capture_output=True, timeout=600)

    apt = ["apt-get", "-o", f"Acquire::http::Timeout={fetch.TIMEOUT}", "-o", "Acquire::Retries=1"]
    try:
        run(*apt, "download", PACKAGE)
    except subprocess.CalledProcessError:
        # A fresh machine has no package lists, and only root may write the system's.
        for option, folder in (("Dir::State::Lists", "lists"), ("Dir::Cache", "cache")):
            (scratch / folder / "partial").mkdir(parents=True)
            apt += ["-o", f"{option}={scratch / folder}"]
        run(*apt, "update")
        run(*apt, "download", PACKAGE)
    for package in scratch.glob("*.deb"):
        run("dpkg-deb", "--extract", package, "root")
    return scratch / "root/usr/share/datasets/fashion-mnist"
