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
    waves = [[entry for entry in wave if not entry.whole()] for wave in waves]
    missing = [entry for wave in waves for entry in wave]
    if not missing:
        return []
    if any(entry.cached for entry in missing):
        writable_cache(FOLDER)
    sizes = {entry.folder: job_flops(entry.job) for entry in missing}
    done: set[Path] = set()
    title = f"{label} ({len(missing)} job{'s' * (len(missing) > 1)})"
    total = sum(sizes.values())
    away, code = sum(entry.cached for entry in missing), sources.users_code(files)

    def watch() -> None:
        parts = (sizes[e.folder] * (e.folder in done or e.fraction()) for e in missing)
        part = min(sum(parts) / total, 1.0)
        if part > 0.1 or bar.format_dict["elapsed"] > 60:  # sooner, start-up swamps a forecast
            bar.bar_format = _BAR + ", {remaining} left"
        bar.update(max(0.0, part - bar.n))

    try:
        with (
            tqdm(desc=title, total=1.0, bar_format=_BAR, smoothing=0, miniters=0) as bar,
            workers.executor(away, is_long(sizes.values()), code) as executor,
        ):
            for wave in waves:
                wave.sort(key=lambda entry: -sizes[entry.folder])  # so that none ends long after
                for stack, messages in _fill(wave, executor, watch):
                    done.update(entry.folder for entry in stack)
                    watch()
                    for message in messages:
                        warnings.warn(message, stacklevel=1)
    except KeyboardInterrupt:
        raise Stopped from None
    return missing


def is_long(sizes: Iterable[float]) -> bool:
    """Whether this many FLOPs are worth starting workers for."""
    return sum(sizes) > _WORTH_WORKERS


def job_flops(job: Job[Any]) -> float:
    """A job's size in forward FLOPs, to compare it with others."""
    cost = job.cost()
    overhead = 500_000  # what a sample costs besides arithmetic, which decides for small models
    return max(1.0, cost.samples * (overhead + forward_flops(cost.model, cost.dataset)))


@cache
def forward_flops(model: str, dataset: str) -> int:
    """The FLOPs of one forward pass on one sample of the dataset."""
    data = outline(dataset)
    return flops(build(model, data.shape, data.classes, stream(0)), data.shape)


def _fill(
    entries: list[CacheEntry], executor: Executor | None, watch: Callable[[], None]
) -> Iterator[tuple[list[CacheEntry], list[str]]]:
    away = [entry for entry in entries if executor and entry.cached]
    here = [entry for entry in entries if not (executor and entry.cached)]
    pending = {executor.submit(fill_on_worker, s): s for s in _stacks(away)} if executor else {}
    for stack in _stacks(here):
        yield stack, fill(stack, watch)
    while pending:
        for future in wait(pending, timeout=0.5).done:
            yield pending.pop(future), future.result()
        watch()
        workers.await_workers()


def _stacks(entries: list[CacheEntry]) -> list[list[CacheEntry]]:
    """Jobs of one model and dataset, `FEDLIB_STACK` at a time. By default each is alone."""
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
