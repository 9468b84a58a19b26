"""Tests and nbval's kernels alike run the smoke profile, away from the user's cache and results."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from forked import Forked

ROOT = Path(__file__).parent


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it, and share one cache
        scratch = Path(tempfile.mkdtemp(prefix="fedlib-tests-"))
        config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
        os.environ.pop("FEDLIB_SCHEDULER", None)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles fedlib again
        if not shutil.which("nvidia-smi"):  # Triton then runs the card's kernels on the CPU
            os.environ["TRITON_INTERPRET"] = "1"
        paths = [str(ROOT), str(ROOT / "tests" / "runs"), os.environ.get("PYTHONPATH")]
        os.environ.update(
            FEDLIB_CACHE=str(scratch / "cache"),
            FEDLIB_RESULTS=str(scratch / "results"),
            FEDLIB_PROFILE="smoke",
            FEDLIB_WORKERS="1",
            PYTHONPATH=os.pathsep.join(filter(None, paths)),
            OMP_NUM_THREADS="1",
            MALLOC_MMAP_MAX_="0",  # these two are `keep_freed_memory`, for every process
            MALLOC_TRIM_THRESHOLD_=str(2**30),
        )


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker is left with one at the end."""
    slow = {"test_notebooks", "test_faults", "test_plugins", "test_promises", "test_paper_steps"}
    items.sort(key=lambda item: item.path.stem not in slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            launcher = "jupyter_client.provisioning.local_provisioner.launch_kernel"
            patch.setattr(launcher, Forked)
        return (yield)
