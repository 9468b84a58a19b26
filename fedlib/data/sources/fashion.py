"""Fashion-MNIST (Xiao et al. 2017), from its makers' files or from Debian's package of them."""

import gzip
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from fedlib.data.dataset import Dataset
from fedlib.data.sources import fetch, idx
from fedlib.data.sources.fetch import WrongFile
from fedlib.files import atomic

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
    parts = _find()
    if parts is None:
        with fetch.only_fetcher(FOLDER) as target:
            parts = _fetched_meanwhile(target) or _fetch(label, target)
    return Dataset(label, *idx.pooled(parts), CLASSES)


def _find() -> list[bytes] | None:
    for folder in (*fetch.places(FOLDER, "FashionMNIST/raw"), INSTALLED):
        paths = [_file(folder, name) for name in FILES]
        if not all(path.is_file() for path in paths):
            continue
        parts = []
        for path in paths:
            try:
                parts.append(_unpack(path))
            except WrongFile as problem:
                fetch.reject(path, FOLDER, problem)
        if len(parts) == len(FILES):
            return parts
    return None


def _fetched_meanwhile(folder: Path) -> list[bytes] | None:
    try:
        return [_unpack(folder / name) for name in FILES]
    except WrongFile:
        return None


def _fetch(label: str, target: Path) -> list[bytes]:
    problems = []
    for source in (_from_makers, _from_debian):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                parts = source(Path(scratch))
            except WrongFile as problem:
                problems.append(str(problem))
                continue
        for name, data in zip(FILES, parts, strict=True):
            with atomic(target / name) as path:  # unpacked, which loads faster
                path.write_bytes(data)
        return parts
    raise fetch.unavailable(label, FOLDER, ", ".join(f"{name}.gz" for name in FILES), problems)


def _from_makers(scratch: Path) -> list[bytes]:
    parts = []
    for name in (f"{name}.gz" for name in FILES):
        try:
            fetch.download(URL + name, scratch / name)
            parts.append(_unpack(scratch / name))
        except WrongFile as problem:
            raise WrongFile(fetch.failure(URL + name, problem)) from None
    return parts


def _from_debian(scratch: Path) -> list[bytes]:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise WrongFile(f"there is no apt-get to fetch Debian's {PACKAGE} with")
    print(f"Fetching Fashion-MNIST from Debian's {PACKAGE} (31 MB)...", file=sys.stderr)

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=scratch, check=True, capture_output=True, timeout=600)

    apt = ["apt-get", "-o", f"Acquire::http::Timeout={fetch.TIMEOUT}", "-o", "Acquire::Retries=1"]
    try:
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
        unpacked = scratch / "root/usr/share/datasets/fashion-mnist"
        return [_unpack(_file(unpacked, name)) for name in FILES]
    except (subprocess.SubprocessError, WrongFile) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        reason = said.splitlines()[-1] if said else error
        raise WrongFile(f"Debian's {PACKAGE} could not be had ({reason})") from None


def _file(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_file() else folder / f"{name}.gz"


def _unpack(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise WrongFile(f"it cannot be unpacked: {error}") from None
    fetch.expect(hashlib.sha256(data).hexdigest(), FILES[path.name.removesuffix(".gz")])
    return data
