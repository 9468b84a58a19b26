"""Where jobs run: in the caller, in local processes, or on a Dask cluster."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedlib.cohort.devices import device_kind
from fedlib.errors import InputError
from fedlib.runs import machine, startup
from fedlib.runs.threads import ONE_THREAD

_IDLE_SECONDS = 30  # with no work for so long, the workers leave and give their memory back
# The first two lists each hold one item or none.
_idle: list[threading.Timer] = []  # the timer that counts those seconds
_started: list[Any] = []  # the pool of local workers
_clients: list[Any] = []  # the open connections to a cluster


def training_device() -> str:
    """The kind of device that jobs will train on: the cluster's if there is one, else ours."""
    address = os.environ.get("FEDLIB_SCHEDULER")
    return _cluster_device(address) if address else device_kind()


@cache
def _cluster_device(address: str) -> str:
    with dask_client(address) as client:
        kind, *others = set(client.run(device_kind).values())
    if others:
        raise InputError("Only some Dask workers have a GPU. Give one to each, or to none.")
    return kind


@contextmanager
def executor(jobs: int, long: bool, user_code: object = None) -> Iterator[Executor | None]:
    """The cluster named by `FEDLIB_SCHEDULER`, else local processes, else nothing.

    Processes take seconds to start, so they are kept between waves, and work that is not `long`
    starts none, unless it needs a card: the caller would hold a CUDA context until it ended.
    A worker never imports a file again, so they are replaced if `user_code` changes.
    """
    from joblib.externals.loky import get_reusable_executor

    _stop_counting()
    count = min(jobs, machine.workers())
    use_cores = count > 1 and (long or bool(_started))
    if address := os.environ.get("FEDLIB_SCHEDULER"):
        with dask_client(address) as client:
            yield client.get_executor(pure=False)
    elif use_cores or (count > 0 and device_kind() == "cuda"):
        # loky replaces its workers when `env` changes, which is all that FEDLIB_CODE is for.
        code = repr((user_code, Path.cwd(), sys.path))
        env = {**os.environ, **ONE_THREAD, "FEDLIB_CODE": code}
        start = {"initializer": startup.start_worker, "initargs": (os.getpid(),), "env": env}
        if _started:  # asking for fewer would end some, which a later wave would start again
            count = max(count, _started[0]._max_workers)
        try:
            with machine.deaf_children():
                _started[:] = [get_reusable_executor(count, timeout=None, **start)]
                _started[0].submit(int)  # the workers start with their first task, however empty
            yield _started[0]
        except BaseException:
            stop()
            raise
    else:
        yield None
    if _started:
        timer = threading.Timer(_IDLE_SECONDS, _end_workers)
        timer.daemon = True
        _idle.append(timer)
        timer.start()


def _stop_counting() -> None:
    while _idle:
        timer = _idle.pop()
        timer.cancel()
        timer.join()  # it may be ending the workers at this moment


def stop() -> None:
    """End this process's workers, if it has any."""
    _stop_counting()
    _end_workers()


def _end_workers() -> None:
    while _started:
        pool = _started.pop()
        # On shutdown loky drops the waiting jobs but not their ids, and fails when it looks one up.
        waiting = pool._work_ids
        with waiting.mutex:
            waiting.queue.clear()
        pool.shutdown(kill_workers=True)


@contextmanager
def dask_client(address: str) -> Iterator[Any]:
    """A client of a scheduler that has workers. Only one on loopback may do without TLS."""
    try:
        from distributed import Client, Security
    except ImportError:
        raise InputError("A scheduler needs Dask. Install it: pip install '.[dask]'") from None
    try:
        url = urlsplit(address if "://" in address else f"tls://{address}")
        local = url.scheme == "tcp" and url.hostname in ("127.0.0.1", "::1", "localhost")
        client = Client(url.geturl(), security=Security(not local), set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"Cannot use a Dask scheduler at {address!r} ({error}). It must be running, and use "
            "TLS with your certificate: see 'Many machines' in docs/running.md."
        ) from error
    _clients.append(client)
    try:
        await_workers()
        if any(threads > 1 for threads in client.nthreads().values()):
            raise InputError("A Dask worker has several threads. Start each with `--nthreads 1`.")
        yield client
    finally:
        _clients.pop().close()


def await_workers() -> None:
    """Wait until the cluster in use, if any, has a worker. Without one, jobs never start."""
    seconds = machine.count_from("FEDLIB_WAIT") or 120
    for client in _clients:
        try:
            client.wait_for_workers(1, timeout=seconds)
        except TimeoutError:
            raise InputError(
                f"The scheduler at {client.scheduler.address} has had no worker for {seconds} s. "
                "Start some with `dask worker`, or set FEDLIB_WAIT to more seconds."
            ) from None
