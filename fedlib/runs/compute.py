"""The one place that caches and distributes jobs."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, wait
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedlib.data import outline
from fedlib.files import cache_root, writable_cache
from fedlib.models import build, flops
from fedlib.runs import keys, machine, sources, workers
from fedlib.runs.cache import FOLDER, CacheEntry, fill, fill_on_worker
from fedlib.runs.job import Job
from fedlib.seeds import stream

_WORTH_WORKERS = 5e10  # fewer FLOPs than this are done before workers would have started
_SAMPLE_OVERHEAD = 500_000  # in FLOPs, a sample's cost besides arithmetic: most of a small model's
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} so far"


class Stopped(KeyboardInterrupt):
    """Ctrl-C during training, which a notebook shows without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped. Finished jobs are kept, and the others resume when you run this again."]


def compute(
    jobs: Sequence[Job[Any]], label: str = "training"
) -> tuple[list[Any], list[CacheEntry]]:
    """Each job's result, and the entries that had to be computed."""
    entries = cache_entries(jobs)
    trained = train_missing(entries, label)
    return [entry.load() for entry in entries], trained


def cache_entries(jobs: Iterable[Job[Any]]) -> list[CacheEntry]:
    """Where each job's result is, or will be."""
    return [CacheEntry.of(job, cache_root(), workers.training_device()) for job in jobs]


def in_order(jobs: Iterable[Job[Any]]) -> list[list[CacheEntry]]:
    """The jobs and all that they need, once each, in waves that need only earlier waves."""
    return _waves(cache_entries(jobs))


def _waves(entries: Iterable[CacheEntry]) -> list[list[CacheEntry]]:
    waves: dict[int, dict[Path, CacheEntry]] = {}

    def visit(entry: CacheEntry) -> int:
        # A job that needs nothing is in wave 0. Any other follows the last wave that it needs.
        depth = max(map(visit, entry.needs), default=-1) + 1
        waves.setdefault(depth, {})[entry.folder] = entry
        return depth

    for entry in entries:
        visit(entry)
    return [list(wave.values()) for wave in waves.values()]


def train_missing(entries: Iterable[CacheEntry], label: str) -> list[CacheEntry]:
    """Fill the entries that are not whole, and those that they need. Returns all of these."""
    waves = _waves(entries)
    files = keys.files_of(entry.job for wave in waves for entry in wave)
    waves = [_unfinished(wave) for wave in waves]
    missing = [entry for wave in waves for entry in wave]
    if not missing:
        return []
    if any(entry.cached for entry in missing):
        writable_cache(FOLDER)
    sizes = {entry.folder: job_flops(entry.job) for entry in missing}
    done: set[Path] = set()
    noun = "job" if len(missing) == 1 else "jobs"
    title = f"{label} ({len(missing)} {noun})"
    total = sum(sizes.values())
    for_workers = [entry for entry in missing if entry.cached]  # the others' code is in a cell
    users_code = sources.users_code(files)

    def flops_done(entry: CacheEntry) -> float:
        fraction = 1.0 if entry.folder in done else entry.fraction()
        return sizes[entry.folder] * fraction

    def watch() -> None:
        fraction = min(sum(map(flops_done, missing)) / total, 1.0)
        # The time left is shown only once it no longer reflects mostly the time taken to start.
        if fraction > 0.1 or bar.format_dict["elapsed"] > 60:
            bar.bar_format = _BAR + ", {remaining} left"
        bar.update(max(0.0, fraction - bar.n))

    try:
        with (
            tqdm(desc=title, total=1.0, bar_format=_BAR, smoothing=0, miniters=0) as bar,
            workers.executor(len(for_workers), is_long(sizes.values()), users_code) as executor,
        ):
            for wave in waves:
                # The largest go first, so that no worker is left with a long job at the end.
                wave.sort(key=lambda entry: -sizes[entry.folder])
                for stack, messages in _fill(wave, executor, watch):
                    done.update(entry.folder for entry in stack)
                    watch()
                    for message in messages:
                        warnings.warn(message, stacklevel=1)
    except KeyboardInterrupt:
        raise Stopped from None
    return missing


def _unfinished(entries: list[CacheEntry]) -> list[CacheEntry]:
    return [entry for entry in entries if not entry.whole()]


def is_long(sizes: Iterable[float]) -> bool:
    """Whether this many FLOPs are worth starting workers for."""
    return sum(sizes) > _WORTH_WORKERS


def job_flops(job: Job[Any]) -> float:
    """A job's size in forward FLOPs, to compare it with others."""
    cost = job.cost()
    return max(1.0, cost.samples * (_SAMPLE_OVERHEAD + forward_flops(cost.model, cost.dataset)))


@cache
def forward_flops(model: str, dataset: str) -> int:
    """The FLOPs of one forward pass on one sample of the dataset."""
    data = outline(dataset)
    return flops(build(model, data.shape, data.classes, stream(0)), data.shape)


def _fill(
    entries: list[CacheEntry], executor: Executor | None, watch: Callable[[], None]
) -> Iterator[tuple[list[CacheEntry], list[str]]]:
    """Run the jobs on the workers or here. Yields each stack as it ends, with its warnings."""
    here = entries
    pending = {}
    if executor:
        here = [entry for entry in entries if not entry.cached]  # a worker lacks a cell's code
        for stack in _stacks([entry for entry in entries if entry.cached]):
            pending[executor.submit(fill_on_worker, stack)] = stack
    for stack in _stacks(here):
        yield stack, fill(stack, watch)
    while pending:
        for future in wait(pending, timeout=0.5).done:
            yield pending.pop(future), future.result()
        watch()
        workers.await_workers()


def _stacks(entries: list[CacheEntry]) -> list[list[CacheEntry]]:
    """Group the jobs into stacks, each of which trains as one cohort.

    A stack has up to `FEDLIB_STACK` jobs of one model and dataset. By default each job is alone.
    """
    most = machine.count_from("FEDLIB_STACK") or 1
    stacks: list[list[CacheEntry]] = []
    latest: dict[tuple[str, str], list[CacheEntry]] = {}
    for entry in entries:
        cost = entry.job.cost()
        kind = cost.model, cost.dataset
        if kind not in latest or len(latest[kind]) == most:
            latest[kind] = []
            stacks.append(latest[kind])
        latest[kind].append(entry)
    return stacks
