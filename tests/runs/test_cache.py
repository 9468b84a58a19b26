import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import Walk, steps_taken, walked

from fedlib.errors import InputError
from fedlib.experiments import start
from fedlib.experiments.markets import MarketJob
from fedlib.files import cache_root
from fedlib.runs import keys, manifest, sources, store
from fedlib.runs.cache import CacheEntry
from fedlib.runs.compute import compute
from fedlib.runs.job import CHECKPOINT

pytestmark = pytest.mark.usefixtures("hold")


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_tree_comes_back_as_it_was(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    plain = {1: (None, "é", 2.5), "empty": [], ("a", 2): {"dict": True}}
    arrays = [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array(["x", "y"]), np.zeros((0, 2))]
    store.save(tmp_path / "tree", {"plain": plain, "tensors": [shared, shared.T], "arrays": arrays})
    tree = store.load(tmp_path / "tree")
    assert tree["plain"] == plain
    torch.testing.assert_close(tree["tensors"], [shared, shared.T])
    for loaded, saved in zip(tree["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(loaded, saved, strict=True)


def test_a_newer_format_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 2)
        store.save(tmp_path / "tree", [1])
    with pytest.raises(InputError, match="newer fedlib"):
        store.load(tmp_path / "tree")


def test_a_job_runs_once_after_those_it_needs():
    jobs = [Walk(2, after=Walk(1)), Walk(1), Walk(1)]
    results, trained = compute(jobs)
    assert results == pytest.approx([walked(1) + walked(2), walked(1), walked(1)], abs=1e-5)
    assert (len(trained), len(steps_taken())) == (2, 8)
    assert compute(jobs) == (results, [])


def test_a_job_from_a_cell_is_never_cached():
    class InACell(Walk): ...

    for _ in range(2):
        assert compute([InACell()])[0] == pytest.approx([walked(0)], abs=1e-5)
    assert len(steps_taken()) == 8
    assert not cache_root().exists()


@pytest.mark.parametrize("name", ["position", "entry.json"])
@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: path.write_bytes(b"")])
def test_a_damaged_entry_is_recomputed_with_a_warning(name, damage):
    expected, (entry,) = compute([Walk()])
    damage(entry.folder / name)
    with pytest.warns(UserWarning, match="damaged"):
        assert compute([Walk()])[0] == expected


def test_a_damaged_checkpoint_restarts_the_job():
    checkpoint = CacheEntry.of(Walk(), cache_root()).folder / CHECKPOINT
    store.save(checkpoint, {"step": 3, "position": torch.tensor(5.0)})
    flip_last_byte(checkpoint)
    with pytest.warns(UserWarning, match="damaged"):
        assert compute([Walk()])[0] == pytest.approx([walked(0)], abs=1e-5)


def test_the_key_follows_settings_and_the_contents_of_the_data(tmp_path):
    def key_of(folder, pixel):
        path = tmp_path / folder / "data.npz"
        path.parent.mkdir(exist_ok=True)
        images = np.arange(4 * 64, dtype=np.uint8).reshape(4, 8, 8)
        images[0, 0, 0] = pixel
        np.savez(path, x_train=images, y_train=[0, 1, 0, 1])
        return keys.key(Walk(dataset=str(path)))

    assert key_of("here", 0) == key_of("moved", 0) != key_of("here", 9)
    assert len({keys.key(job) for job in (Walk(), Walk(steps=5), Walk(after=Walk(1)))}) == 3


@pytest.mark.parametrize(
    ("file", "edit", "retrains"),
    [
        *((file, b"edited = 1", True) for file in ("cohort/trainer.py", "cohort/kernels.py")),
        *((file, b"edited = 1", True) for file in ("oneshot/training.py", "models/lenet.py")),
        *((file, b"edited = 1", True) for file in ("data/partitions.py", "data/dataset.py")),
        *((file, b"edited = 1", True) for file in ("experiments/markets/job.py", "seeds.py")),
        *((file, b"edited = 1", False) for file in ("oneshot/select.py", "personal/loop.py")),
        ("report/figures.py", b"edited = 1", False),
        ("cohort/trainer.py", b"# a comment", False),
    ],
)
def test_only_the_code_that_it_reaches_changes_a_key(monkeypatch, file, edit, retrains):
    job, path = MarketJob("digits", 0, "homo", 4), sources.PACKAGE / file
    before = keys.key(job)
    monkeypatch.setitem(sources._SOURCES, path, sources._SOURCES[path] + edit)
    monkeypatch.setattr(sources, "reach", sources.reach.__wrapped__)
    assert (keys.key(job) != before) == retrains


def test_code_is_hashed_as_plain_source_which_every_python_writes_alike():
    source = b"def twice(x):  # a comment\n    return (2 *\n        x)\n"
    assert sources._hash(source) == hashlib.sha256(b"def twice(x):\n    return 2 * x").hexdigest()


def test_a_field_that_was_added_later_changes_a_spec_only_when_it_is_set():
    job = MarketJob("digits", 0, "homo", 4)
    assert keys.spec(job) == "7bfd2cf97b92649dfd1d2b53"  # as it was before there was a precision
    assert keys.spec(replace(job, precision="bfloat16")) != keys.spec(job)


def test_an_edit_under_a_live_kernel_is_refused_not_served_stale(monkeypatch):
    job, path = MarketJob("digits", 0, "homo", 4), sources.PACKAGE / "cohort/trainer.py"
    keys.key(job)
    monkeypatch.setitem(sources._SOURCES, path, sources._SOURCES[path] + b"as_imported = 1")
    with pytest.raises(InputError, match=r"trainer\.py has changed.*Restart"):
        compute([job])


def test_the_manifest_names_the_pytorch_that_trained_and_not_a_later_one(tmp_path, monkeypatch):
    def record():
        run = start("toy", out=tmp_path / "out")
        run.compute([Walk()])
        run.finish()
        return manifest.read(tmp_path / "out")["toy"]

    first, trained_with = record(), str(torch.__version__)
    assert (first["versions"]["torch"], "reported_with" in first) == (trained_with, False)
    monkeypatch.setattr(torch, "__version__", "99.0.0")
    later = record()
    assert (later["versions"]["torch"], later["reported_with"]) == (
        trained_with,
        {"torch": "99.0.0"},
    )

    (seal,) = cache_root().glob("*/*/entry.json")  # as the first release wrote it
    seal.write_text(
        json.dumps({k: v for k, v in json.loads(seal.read_text()).items() if k != "versions"})
    )
    assert (record()["trained"], record()["versions"]["torch"]) == (0, "unrecorded")
