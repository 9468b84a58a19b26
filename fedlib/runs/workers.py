"""Where jobs run: in the caller, in local processes, or on a Dask cluster."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import cache
from typing import Any

from fedlib.cohort import default_device
from fedlib.errors import InputError
from fedlib.runs import machine

_IDLE_SECONDS = 30  # after this, a worker leaves and gives its memory back


def training_device() -> str:
    """The kind of device that jobs will train on: the cluster's if there is one, else ours."""
    address = os.environ.get("FEDLIB_SCHEDULER")
    return _cluster_device(address) if address else _own_device()


def _own_device() -> str:
    return default_device().type


@cache
def _cluster_device(address: str) -> str:
    with cluster(address) as client:
        client.wait_for_workers(1)
        kind, *others = set(client.run(_own_device).values())
    if others:
        raise InputError("Only some Dask workers have a GPU. Give one to each, or to none.")
    return kind


class LocalWorkers:
    """This process's workers. They take seconds to start, so they can be kept between waves.

    Keep them only where no code can be edited meanwhile: a worker never imports a file again.
    """

    def __init__(self) -> None:
        self.keep = False
        self._pool: Any = None

    @property
    def started(self) -> bool:
        return self._pool is not None

    @contextmanager
    def pool(self, count: int) -> Iterator[Executor]:
        from joblib.externals.loky import get_reusable_executor

        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        start = {"initializer": machine.start_worker, "initargs": (os.getpid(),), "env": threads}
        self._pool = get_reusable_executor(count, timeout=_IDLE_SECONDS, **start)
        try:
            yield self._pool
        except BaseException:
            self.stop()
            raise
        if not self.keep:
            self.stop()

    @contextmanager
    def kept(self) -> Iterator[None]:
        before, self.keep = self.keep, True
        try:
            yield
        finally:
            self.keep = before
            self.stop()

    def stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=True)


LOCAL = LocalWorkers()


@contextmanager
def executor(jobs: int, long: bool = True) -> Iterator[Executor | None]:
    """The cluster named by `FEDLIB_SCHEDULER`, else local processes, else nothing.

    Work that is not `long` starts no process, but it uses those that were kept.
    """
    if address := os.environ.get("FEDLIB_SCHEDULER"):
        with cluster(address) as client:
            yield client.get_executor(pure=False)
    elif (long or LOCAL.started) and (count := min(jobs, machine.workers())) > 1:
        with LOCAL.pool(count) as pool:
            yield pool
    else:
        yield None


def cluster(address: str) -> Any:
    """A client of a Dask scheduler."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask. Install it: pip install '.[dask]'") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r}. Start one with `dask scheduler`, and pass "
            "the address that it prints."
        ) from error
    if any(threads > 1 for threads in client.nthreads().values()):
        client.close()
        raise InputError("A Dask worker has several threads. Start workers with `--nthreads 1`.")
    return client
