"""The readers, on small files in the official formats, served from this machine only."""

import gzip
import hashlib
import io
import json
import os
import pickle
import shutil
import subprocess
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision.datasets import CIFAR10, CIFAR100, EMNIST, SVHN

from fedlib.data import DataUnavailable, load_dataset, sources
from fedlib.data.sources import cifar, emnist, fashion, femnist, fetch, mnist
from fedlib.errors import InputError

GREY = np.random.default_rng(0).integers(256, size=(7, 28, 28), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(7, 3, 32, 32), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 9, 2], np.uint8)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A machine with no data and no apt, whose only host serves `machine.files`."""
    files, requests = {}, []
    # It sends a burst, pauses, and then sends the rest or hangs up.
    host = SimpleNamespace(burst=0, pause=0, hangs_up=False, ranges=True, asked_from=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(name := self.path[1:])
            if name not in files:
                return self.send_error(404)
            first = (
                int(self.headers.get("Range", "=0-").partition("=")[2][:-1]) if host.ranges else 0
            )
            rest = files[name][first:]
            self.send_response(206 if first else 200)
            self.send_header("Content-Length", len(rest))
            self.end_headers()
            host.asked_from.append(first)
            with suppress(ConnectionError):
                self.wfile.write(rest[: host.burst])
                time.sleep(host.pause)
                if not host.hangs_up:
                    self.wfile.write(rest[host.burst :])

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{server.server_port}/"

    def serve(name, data):
        files[name] = data
        return fetch.Remote(url + name, hashlib.sha256(data).hexdigest(), md5(data))

    for folder in ("by hand", "bin"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("FEDLIB_DATA", str(tmp_path / "by hand"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    system_path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(fashion, "URL", url)
    monkeypatch.setattr(mnist, "URL", url)
    for kind in (CIFAR10, CIFAR100, EMNIST):
        monkeypatch.setattr(kind, "url", url + kind.url.rpartition("/")[2])
    monkeypatch.setattr(fashion, "INSTALLED", tmp_path / "installed")
    yield SimpleNamespace(
        serve=serve,
        files=files,
        host=host,
        requests=requests,
        system_path=system_path,
        by_hand=tmp_path / "by hand",
        kept=lambda: sorted(p.name for p in tmp_path.glob("fedlib/*/*/*") if p.name != ".lock"),
    )
    server.shutdown()
    server.server_close()
    sources._official.cache_clear()


def md5(data):
    return hashlib.md5(data).hexdigest()


def load_again(name):
    sources._official.cache_clear()
    return load_dataset(name)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def tar(members, folder="cifar"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(f"{folder}/{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def check(dataset, name, pixels, n_train, labels=LABELS):
    assert (dataset.name, dataset.n_train) == (name, n_train)
    assert np.array_equal(dataset.pixels, pixels if pixels.ndim == 4 else pixels[:, None])
    assert dataset.y.dtype == np.int64 and dataset.y.tolist() == list(labels)


@pytest.fixture
def fashion_files(monkeypatch):
    parts = map(idx, (GREY[:5], LABELS[:5], GREY[5:], LABELS[5:]))
    raw = dict(zip(fashion.FILES, parts, strict=True))
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in raw.items()}
    monkeypatch.setattr(fashion, "FILES", sums)
    return {f"{name}.gz": gzip.compress(data) for name, data in raw.items()}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def test_digits_are_scikit_learns_enlarged():
    from sklearn.datasets import load_digits

    digits, original = load_dataset("digits"), load_digits()
    assert digits.shape == (1, 16, 16) and np.array_equal(digits.y, original.target)
    shrunk = digits.pixels.reshape(-1, 8, 2, 8, 2).mean(axis=(2, 4))
    assert np.corrcoef(shrunk.ravel(), original.images.ravel())[0, 1] > 0.97


def test_fashion_is_downloaded_once_however_many_ask(machine, fashion_files):
    machine.files.update(fashion_files)
    with ThreadPoolExecutor(3) as pool:
        for dataset in pool.map(fashion.read, ["FashionMNIST"] * 3):
            check(dataset, "FashionMNIST", GREY, 5)
    check(load_dataset("fashion-mnist"), "FashionMNIST", GREY, 5)
    assert machine.requests == list(fashion_files)


@pytest.mark.parametrize("place", ["by hand", "by hand/FashionMNIST/raw", "installed"])
def test_fashion_files_on_the_machine_are_used(machine, fashion_files, tmp_path, place):
    # Compressed differently, as Debian's are.
    files = {name: gzip.compress(gzip.decompress(data), 1) for name, data in fashion_files.items()}
    write(tmp_path / place, files)
    check(load_dataset("fashion-mnist"), "FashionMNIST", GREY, 5)
    assert not machine.requests


def test_mnist_never_stands_in_for_fashion(machine, fashion_files):
    other = {"t10k-images-idx3-ubyte.gz": gzip.compress(idx(255 - GREY[5:]))}
    write(machine.by_hand, fashion_files | other)
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte.gz is not the official") as error:
        load_dataset("fashion-mnist")
    assert not isinstance(error.value, DataUnavailable)
    assert len(list(machine.by_hand.iterdir())) == 4


@pytest.mark.parametrize("place", ["mnist", "MNIST/raw", None])
def test_mnist_is_found_or_fetched_beside_loose_fashion_files(
    machine, fashion_files, monkeypatch, place
):
    other = fashion_files | {"t10k-images-idx3-ubyte.gz": gzip.compress(idx(255 - GREY[5:]))}
    sums = {n[:-3]: hashlib.sha256(gzip.decompress(data)).hexdigest() for n, data in other.items()}
    monkeypatch.setattr(mnist, "FILES", sums)
    write(machine.by_hand, fashion_files)
    write(machine.by_hand / place, other) if place else machine.files.update(other)
    check(load_dataset("mnist"), "MNIST", np.concatenate([GREY[:5], 255 - GREY[5:]]), 5)
    assert bool(machine.requests) == (place is None)


def test_a_damaged_download_is_fetched_again(machine, fashion_files):
    machine.files.update(fashion_files)
    checksum = load_dataset("fashion-mnist").checksum
    (fetch.cache_folder("fashion-mnist") / "train-labels-idx1-ubyte").write_bytes(b"")
    with pytest.warns(UserWarning, match="train-labels-idx1-ubyte is not the official file"):
        assert load_again("fashion-mnist").checksum == checksum


def test_without_any_source_the_error_says_where_to_put_the_files(machine):
    with pytest.raises(DataUnavailable, match=r"404.*no apt-get.*Put train-images.*FEDLIB_DATA"):
        load_dataset("fashion-mnist")
    assert not machine.kept()


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg-deb")
def test_debians_package_is_unpacked_on_a_machine_without_package_lists(
    machine, fashion_files, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{machine.system_path}")
    write(tmp_path / "package/usr/share/datasets/fashion-mnist", fashion_files)
    control = b"Package: data\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    write(tmp_path / "package/DEBIAN", {"control": control})
    (tmp_path / "package/DEBIAN").chmod(0o755)
    subprocess.run(["dpkg-deb", "-Zgzip", "--build", "package"], cwd=tmp_path, check=True)
    apt = tmp_path / "bin/apt-get"
    apt.write_text(
        '#!/bin/sh\ncase "$*" in\n*Lists=*update) touch updated;;\n'
        f"*Lists=*download*) test -e updated && cp '{tmp_path}/package.deb' .;;\n"
        "*) exit 100;;\nesac\n"
    )
    apt.chmod(0o755)
    check(load_dataset("fashion-mnist"), "FashionMNIST", GREY, 5)


def emnist_archive(split, labels):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for part, rows in (("train", slice(5)), ("test", slice(5, None))):
            stem = f"gzip/emnist-{split}-{part}"
            images = idx(GREY[rows].swapaxes(1, 2))
            archive.writestr(f"{stem}-images-idx3-ubyte.gz", gzip.compress(images))
            archive.writestr(f"{stem}-labels-idx1-ubyte.gz", gzip.compress(idx(labels[rows])))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("split", "first", "classes"), [("digits", 0, 10), ("letters", 1, 26), ("balanced", 0, 47)]
)
def test_emnist_is_turned_upright_and_counts_from_zero(machine, monkeypatch, split, first, classes):
    remote = machine.serve("gzip.zip", emnist_archive(split, LABELS + first))
    monkeypatch.setattr(EMNIST, "md5", remote.md5)
    dataset = load_dataset(f"emnist-{split}")
    check(dataset, f"EMNIST {split.title()}", GREY, 5)
    assert dataset.classes == classes and machine.kept() == ["gzip.zip"]


BURST = 2**14
LONG = np.random.default_rng(2).bytes(3 * BURST + 5)


@pytest.mark.parametrize(
    ("host", "asked_from"),
    [
        ({"pause": 0.6}, [0]),  # longer than a server may take to answer at all
        ({"hangs_up": True}, [0, BURST, 2 * BURST, 3 * BURST]),
    ],
)
def test_a_download_that_pauses_or_breaks_off_goes_on(machine, monkeypatch, host, asked_from):
    monkeypatch.setattr(fetch, "TIMEOUT", 0.3)
    vars(machine.host).update(host, burst=BURST)
    assert machine.serve("long", LONG).obtain("Long", "long").read_bytes() == LONG
    assert (machine.host.asked_from, machine.kept()) == (asked_from, ["long"])


@pytest.mark.parametrize("ranges", [True, False])
def test_what_a_failed_download_brought_is_kept_for_the_next(machine, ranges):
    remote = machine.serve("long", LONG)
    vars(machine.host).update(burst=BURST, hangs_up=True, ranges=False)
    with pytest.raises(DataUnavailable, match="another attempt goes on from what came"):
        remote.obtain("Long", "long")
    assert machine.kept() == ["long.part"]
    vars(machine.host).update(hangs_up=False, ranges=ranges)
    assert remote.obtain("Long", "long").read_bytes() == LONG
    assert machine.host.asked_from[-1] == (BURST if ranges else 0)


def test_a_bad_download_is_named_and_not_kept(machine, monkeypatch):
    archive = emnist_archive("digits", LABELS)
    monkeypatch.setattr(EMNIST, "md5", machine.serve("gzip.zip", archive).md5)
    machine.files["gzip.zip"] = b"<html>This page has moved</html>"
    with pytest.raises(DataUnavailable, match=r"EMNIST Digits.*gzip.zip failed.*checksum"):
        load_dataset("emnist-digits")
    assert not machine.kept()

    machine.requests.clear()
    write(machine.by_hand / "EMNIST/raw", {"gzip.zip": archive})
    check(load_dataset("emnist-digits"), "EMNIST Digits", GREY, 5)
    assert not machine.requests


def test_svhn_calls_label_ten_zero(machine, monkeypatch):
    labels = np.array([10, 1, 2, 9, 10, 10, 5], np.uint8)
    for part, rows in (("train", slice(5)), ("test", slice(5, None))):
        buffer = io.BytesIO()
        savemat(buffer, {"X": COLOUR[rows].transpose(2, 3, 1, 0), "y": labels[rows, None]})
        remote = machine.serve(f"{part}_32x32.mat", buffer.getvalue())
        monkeypatch.setitem(SVHN.split_list, part, [remote.url, remote.name, remote.md5])
    check(load_dataset("svhn"), "SVHN", COLOUR, 5, [0, 1, 2, 9, 0, 0, 5])

    write(machine.by_hand, machine.files)
    machine.files.clear()
    shutil.rmtree(fetch.cache_folder("svhn"))
    check(load_again("svhn"), "SVHN", COLOUR, 5, [0, 1, 2, 9, 0, 0, 5])


@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_of_cifar_gives_the_same_data_in_one_order(machine, monkeypatch, classes):
    names = [f"class_{c:02}" for c in range(classes)]
    if classes == 10:
        batches = {f"data_batch_{i + 1}": [i] for i in range(5)} | {"test_batch": [5, 6]}
        coarse, fine, text, meta = [], "", "batches.meta.txt", "batches.meta"
    else:
        batches = {"train": [0, 1, 2, 3, 4], "test": [5, 6]}
        coarse, fine, text, meta = [19], "fine_", "fine_label_names.txt", "meta"
    binary = {text: "\n".join([*names, "", ""]).encode()}
    python = {meta: pickle.dumps({f"{fine}label_names": names})}
    for name, rows in batches.items():
        records = (bytes([*coarse, LABELS[i]]) + COLOUR[i].tobytes() for i in rows)
        binary[f"{name}.bin"] = b"".join(records)
        data = COLOUR[rows].reshape(len(rows), -1)
        python[name] = pickle.dumps({"data": data, f"{fine}labels": LABELS[rows].tolist()})
    kind = CIFAR10 if classes == 10 else CIFAR100
    archive = machine.serve(kind.filename, tar(python, kind.base_folder))
    *train, test = ([name, md5(python[name])] for name in batches)
    official = {"tgz_md5": archive.md5, "train_list": train, "test_list": [test]}
    for name, value in (official | {"meta": kind.meta | {"md5": md5(python[meta])}}).items():
        monkeypatch.setattr(kind, name, value)
    dataset = load_dataset(f"cifar{classes}")
    ones = sorted([1, 3], key=lambda i: COLOUR[i].tobytes())  # which have the same label
    in_order = [*ones, 0, 2, 4, 6, 5]
    check(dataset, f"CIFAR{classes}", COLOUR[in_order], 5, [1, 1, 3, 4, 5, 2, 9])
    assert dataset.class_names == tuple(names) and machine.kept() == [kind.filename]

    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    write(machine.by_hand, {kind.filename: tar(python | {"extra": b""}, kind.base_folder)})
    with pytest.raises(InputError, match=r"python.tar.gz is not the official file"):
        load_again(f"cifar{classes}")

    monkeypatch.setitem(cifar.BINARY, classes, machine.serve("binary.tar.gz", tar(binary)))
    write(machine.by_hand, {"binary.tar.gz": machine.files["binary.tar.gz"]})
    assert load_again(f"cifar{classes}").checksum == dataset.checksum


@pytest.fixture
def cifar_pictures(machine, monkeypatch):
    """Writes five training and two test images of three classes, as files in a given folder."""
    labels, names = [2, 0, 1, 0, 2, 1, 0], ["bird", "cat", "dog"]
    parts = {"train": range(5), "test": range(5, 7)}
    rows = [bytes([label]) + image.tobytes() for label, image in zip(labels, COLOUR, strict=True)]
    sums = {
        part: hashlib.sha256(b"".join(sorted(rows[i] for i in own))).hexdigest()
        for part, own in parts.items()
    }
    monkeypatch.setitem(cifar.CHECKSUMS, 10, sums)

    def write_to(folder):
        for part, own in parts.items():
            for i in own:
                path = machine.by_hand / folder / part / names[labels[i]] / f"{i}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(COLOUR[i].transpose(1, 2, 0)).save(path)
        return machine.by_hand / folder

    return write_to


@pytest.mark.parametrize("folder", ["cifar10", "CIFAR-10-dataset"])
def test_cifar_is_read_from_class_folders_in_that_order(cifar_pictures, folder):
    root = cifar_pictures(folder)
    (root / "train/cat/._2.png").write_bytes(b"what macOS leaves on a foreign disk")
    (root / "train/.DS_Store").touch()
    birds, dogs = (sorted(pair, key=lambda i: COLOUR[i].tobytes()) for pair in ([1, 3], [0, 4]))
    dataset = load_dataset("cifar10")
    check(dataset, "CIFAR10", COLOUR[[*birds, 2, *dogs, 6, 5]], 5, [0, 0, 1, 2, 2, 0, 1])
    assert dataset.class_names == ("bird", "cat", "dog")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "train/dog/0.png").unlink(), "train part: some of its 4 images"),
        (lambda root: (root / "test/cat/5.png").rename(root / "test/bird/5.png"), "test part"),
        (lambda root: shutil.rmtree(root / "test"), "test part: some of its 0 images"),
        (lambda root: (root / "train/dog/0.png").write_bytes(b""), r"0\.png cannot be read"),
    ],
)
def test_class_folders_that_are_not_cifars_are_refused(cifar_pictures, damage, message):
    damage(cifar_pictures("cifar10"))
    with pytest.raises(InputError, match=message):
        load_dataset("cifar10")


def test_class_folders_under_another_name_are_not_taken_for_cifar(cifar_pictures):
    cifar_pictures("")
    with pytest.raises(DataUnavailable):
        load_dataset("cifar10")


def test_the_emnist_sample_has_its_own_name_and_is_never_downloaded(machine, monkeypatch):
    with pytest.raises(DataUnavailable, match="Use the dataset emnist-digits"):
        load_dataset("emnist-digits-sample")
    file = io.BytesIO()
    np.savez(file, x_train=GREY, y_train=[0, 1, 0, 1, 0, 1, 0])
    write(machine.by_hand, {emnist.SAMPLE.name: file.getvalue()})
    with pytest.raises(InputError, match="is not the official file"):
        load_dataset("emnist-digits-sample")
    known = fetch.Remote(emnist.SAMPLE.name, hashlib.sha256(file.getvalue()).hexdigest())
    monkeypatch.setattr(emnist, "SAMPLE", known)
    sample = load_dataset("emnist-digits-sample")
    check(sample, "EMNIST Digits sample", GREY, 7, [0, 1, 0, 1, 0, 1, 0])


def test_leafs_femnist_keeps_its_writers_and_split(machine):
    for part, writers in (("train", {"f1": [0, 1], "f0": [2, 3, 4]}), ("test", {"f0": [5, 6]})):
        users = {
            writer: {"x": (GREY[rows].reshape(-1, 784) / 255).tolist(), "y": LABELS[rows].tolist()}
            for writer, rows in writers.items()
        }
        text = json.dumps({"users": list(users), "user_data": users})
        write(machine.by_hand / "femnist" / part, {"all_data_0.json": text.encode()})
    dataset = load_dataset("femnist")
    check(dataset, "FEMNIST", GREY, 5)
    assert dataset.client.tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert (dataset.client_names, dataset.classes) == (("f0", "f1"), 62)

    write(machine.by_hand / "femnist/test", {"all_data_0.json": text[:100].encode()})
    with pytest.raises(InputError, match=r"all_data_0.json is not a whole FEMNIST file"):
        load_again("femnist")


def test_flowers_femnist_holds_out_a_tenth_of_each_writer(machine, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = []
    for i in range(30):
        Image.fromarray(GREY[i % 7]).save(png := io.BytesIO(), "PNG")
        image = {"bytes": png.getvalue(), "path": None}
        rows.append({"image": image, "writer_id": f"f{i // 20}", "hsf_id": 0, "character": i})
    parquet.write_table(arrow.Table.from_pylist(rows), buffer := io.BytesIO())
    monkeypatch.setattr(femnist, "PARQUET", machine.serve("train.parquet", buffer.getvalue()))
    dataset = load_dataset("femnist")
    assert sorted(dataset.y) == list(range(30)) and dataset.n_train == 27
    assert np.array_equal(dataset.pixels[:, 0], GREY[dataset.y % 7])
    assert np.array_equal(dataset.client, dataset.y // 20)
    assert dataset.client[27:].tolist() == [0, 0, 1]


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(InputError, match=r"Did you mean 'cifar10'.*femnist, FILE.npz"):
        load_dataset("cifar-10")
