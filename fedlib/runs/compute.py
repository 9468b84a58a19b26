"""The one place that caches and distributes jobs."""

import atexit
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedlib.data import load_dataset
from fedlib.errors import InputError
from fedlib.files import cache_root
from fedlib.models import build, flops
from fedlib.runs import machine
from fedlib.runs.cache import Entry, fill
from fedlib.runs.job import Job
from fedlib.runs.keys import check_unedited
from fedlib.seeds import stream

_WORTH_WORKERS = 5e10  # less work than this is done before workers would have started
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} so far, {remaining} left"


def compute(jobs: Sequence[Job[Any]], label: str = "training") -> tuple[list[Any], list[Entry]]:
    """Each job's result, and the entries that had to be computed."""
    for kind in {type(job) for job in jobs if job.cacheable()}:
        check_unedited(kind)
    waves = [[entry for entry in wave if not entry.whole()] for wave in in_order(jobs)]
    missing = [entry for wave in waves for entry in wave]
    if missing:
        sizes = {entry.folder: work(entry.job) for entry in missing}
        done: set[Path] = set()
        title = f"{label} ({len(missing)} job{'s' * (len(missing) > 1)})"
        total = sum(sizes.values())
        with (
            tqdm(desc=title, total=1.0, bar_format=_BAR, smoothing=0, miniters=0) as bar,
            _executor(len(missing) if is_long(sizes.values()) else 1) as executor,
        ):

            def watch() -> None:
                parts = (sizes[e.folder] * (e.folder in done or e.fraction()) for e in missing)
                bar.update(max(0.0, min(sum(parts) / total, 1.0) - bar.n))

            for wave in waves:
                wave.sort(key=lambda entry: -sizes[entry.folder])  # so that none ends long after
                for stack, messages in _fill(wave, executor, watch):
                    done.update(entry.folder for entry in stack)
                    watch()
                    for message in messages:
                        warnings.warn(message, stacklevel=1)
    folders = {id(e.job): e.folder for e in missing}
    return [job.load(folders.get(id(job)) or _entry(job).folder) for job in jobs], missing


def in_order(jobs: Iterable[Job[Any]]) -> list[list[Entry]]:
    """The jobs and all that they need, once each, in waves that need only earlier waves."""
    depths: dict[Path, tuple[int, Entry]] = {}

    def visit(job: Job[Any]) -> int:
        entry = _entry(job)
        if entry.folder not in depths:
            depths[entry.folder] = (max(map(visit, job.needs()), default=-1) + 1, entry)
        return depths[entry.folder][0]

    deepest = max(map(visit, jobs), default=-1)
    return [[e for depth, e in depths.values() if depth == d] for d in range(deepest + 1)]


def is_long(sizes: Iterable[float]) -> bool:
    """Whether this much `work` is worth starting workers for."""
    return sum(sizes) > _WORTH_WORKERS


def work(job: Job[Any]) -> float:
    """A job's size in forward FLOPs, to compare it with others."""
    cost = job.cost()
    return max(1.0, cost.samples * _flops(cost.model, cost.dataset))


@cache
def _flops(model: str, dataset: str) -> int:
    data = load_dataset(dataset)
    overhead = 500_000  # what a sample costs besides arithmetic, which decides for small models
    return overhead + flops(build(model, data.shape, data.classes, stream(0)), data.shape)


def _entry(job: Job[Any]) -> Entry:
    if job.cacheable():
        return Entry.of(job, cache_root())
    return Entry(job, Path(tempfile.mkdtemp(dir=_scratch())))


@cache
def _scratch() -> str:
    folder = tempfile.mkdtemp(prefix="fedlib-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _fill(
    entries: list[Entry], executor: Executor | None, watch: Callable[[], None]
) -> Iterator[tuple[list[Entry], list[str]]]:
    away = [entry for entry in entries if executor and entry.job.cacheable()]
    here = [entry for entry in entries if not (executor and entry.job.cacheable())]
    pending = {executor.submit(fill, stack): stack for stack in _stacks(away)} if executor else {}
    for stack in _stacks(here):
        yield stack, fill(stack, watch)
    while pending:
        for future in wait(pending, timeout=0.5).done:
            yield pending.pop(future), future.result()
        watch()


def _stacks(entries: list[Entry]) -> list[list[Entry]]:
    """Jobs of one model and dataset, `FEDLIB_STACK` at a time. By default each is alone."""
    most = machine.count_from("FEDLIB_STACK") or 1
    stacks: list[list[Entry]] = []
    latest: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        cost = entry.job.cost()
        kind = cost.model, cost.dataset
        if kind not in latest or len(latest[kind]) == most:
            latest[kind] = []
            stacks.append(latest[kind])
        latest[kind].append(entry)
    return stacks


@contextmanager
def _executor(jobs: int) -> Iterator[Executor | None]:
    """The cluster named by `FEDLIB_SCHEDULER`, else local processes, else nothing."""
    if address := os.environ.get("FEDLIB_SCHEDULER"):
        with cluster(address) as client:
            yield client.get_executor(pure=False)
    elif (count := min(jobs, machine.workers())) > 1:
        from joblib.externals.loky import ProcessPoolExecutor

        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        pool = ProcessPoolExecutor(
            count, initializer=machine.start_worker, initargs=(os.getpid(),), env=threads
        )
        try:
            yield pool
        finally:
            pool.shutdown(kill_workers=True)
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
