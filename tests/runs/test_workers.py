"""When local workers start, and how long they live."""

import os

import psutil
import pytest

from fedlib.runs import workers


def processes(pool):
    return {pool.submit(os.getpid).result() for _ in range(4)}


def test_kept_workers_serve_short_waves_too_and_end_with_a_failure(monkeypatch):
    monkeypatch.setenv("FEDLIB_WORKERS", "2")
    with workers.LOCAL.kept():
        with workers.executor(2, long=False) as pool:
            assert pool is None
        with workers.executor(2) as pool:
            first = processes(pool)
        assert all(map(psutil.pid_exists, first))
        with pytest.raises(ZeroDivisionError), workers.executor(2, long=False) as pool:
            assert len(first | processes(pool)) <= 2
            pool.submit(divmod, 1, 0).result()
        assert not any(map(psutil.pid_exists, first))
