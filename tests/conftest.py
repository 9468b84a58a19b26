import os

os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def isolated_cache(tmp_path_factory):
    """No test reads or writes the user's trained models, or depends on the user's settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDLIB_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("FEDLIB_PROFILE", "FEDLIB_SCHEDULER", "FEDLIB_WORKERS"):
            patch.delenv(name, raising=False)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
