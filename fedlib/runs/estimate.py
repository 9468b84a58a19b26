"""What a reproduction would cost, without its data. Times come from a short trial here."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlib.cohort import Network, Pool, cohort_size, default_device, sgd, train
from fedlib.data import DataUnavailable, outline
from fedlib.data.sources.fetch import offline
from fedlib.errors import InputError, RunFailed
from fedlib.files import csv_text
from fedlib.models import build
from fedlib.plugins import short_name
from fedlib.runs import machine
from fedlib.runs.compute import cache_entries, forward_flops
from fedlib.runs.job import Cost, Job, map_jobs
from fedlib.runs.tasks import Task
from fedlib.seeds import stream, torch_stream

# The trial that times a network: its batch size, about how long it lasts, and its most updates.
_BATCH = 32
_SECONDS = 1.0
_MOST_UPDATES = 50
_PASSES = 3  # a training step costs about three forward passes
_COLUMNS = [
    "notebook",
    "job",
    "dataset",
    "model",
    "samples",
    "cached",
    "seconds",
    "megabytes",
    "partition",
    "method",
    "clients",
    "seed",
    "memory_mb",
    "part",
    "flops",
    "timed_on",
]
_networks: dict[tuple[str, tuple[int, ...]], Network] = {}


def dry_run(tasks: Sequence[Task]) -> tuple[str, str]:
    """The jobs as CSV, and their sums in words: for each row of a table, and for all."""
    jobs, workers = estimate(tasks), machine.workers()
    if jobs.empty:
        return csv_text(jobs), "0 job(s): these notebooks train nothing through the cache."
    # The workers share the jobs, but cannot end before the longest one does.
    minutes = max(jobs["seconds"].sum() / workers, jobs["seconds"].max()) / 60
    duration = f"{minutes:,.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    return csv_text(jobs), (
        f"{_by_row(jobs)}\n"
        f"{len(jobs)} job(s), {jobs['cached'].sum()} of them cached. Training the rest needs about "
        f"{duration} on {workers} worker(s) and {jobs['megabytes'].sum():,.0f} MB of disk. "
        f"The largest job holds about {jobs['memory_mb'].max():,} MB in memory. "
        "Analysis and drawing come on top.\n"
        f"Hours are those of one worker on {_device()}, where each network was just timed. "
        "For another device, run this command there."
    )


def _by_row(jobs: pd.DataFrame) -> str:
    """A row of a paper's table is one dataset, network, number of clients and method."""
    # A job need not name its clients or its method, and `groupby` would drop a row with a gap.
    clients = jobs["clients"].astype("Int64")  # a gap has turned 10 into 10.0
    method = jobs["method"].astype("string").fillna("")
    # Paths and settings are left out: "FedAvg (lr=0.1 momentum=0)" becomes "FedAvg".
    named = jobs.assign(
        model=jobs["model"].map(short_name),
        clients=clients.astype("string").fillna(""),
        method=method.str.replace(r" \(lr=.*", "", regex=True),
    )
    rows = named.groupby(["notebook", "part", "dataset", "model", "clients", "method"], sort=False)
    sums = {
        "jobs": rows.size(),
        "samples": rows["samples"].sum().map("{:.2e}".format),
        "FLOPs": rows["flops"].sum().map("{:.2e}".format),
        "memory MB": rows["memory_mb"].max(),
        "disk MB": rows["megabytes"].sum().round(1),
        "hours": (rows["seconds"].sum() / 3600).map("{:,.3f}".format),
    }
    return pd.DataFrame(sums).reset_index().to_string(index=False)


def estimate(tasks: Sequence[Task]) -> pd.DataFrame:
    """Every job once, under the first notebook to need it, with its time and disk to come."""
    rows = {}
    for task in tasks:
        if task.listing.failure:
            raise RunFailed(f"{task.notebook.name} failed with {task.listing.failure}.")
        for part, job in _named(task):
            identity = (type(job), repr(job))
            if identity not in rows:
                rows[identity] = _row(job) | {"notebook": task.notebook.name, "part": part}
    return pd.DataFrame(list(rows.values()), columns=_COLUMNS)


def _named(task: Task) -> Iterator[tuple[str, Job[Any]]]:
    """Each job after those that it needs, with its name in the notebook's `jobs` if it has one."""

    def with_needs(job: Job[Any]) -> Iterator[Job[Any]]:
        for needed in job.needs():
            yield from with_needs(needed)
        yield job

    parts = task.listing.parts
    if not (isinstance(parts, Mapping) and all(isinstance(name, str) for name in parts)):
        parts = {"": task.jobs()}
    for name, nested in parts.items():
        jobs: list[Job[Any]] = []
        map_jobs(jobs.append, nested)
        for job in jobs:
            for each in with_needs(job):
                yield name, each


def _row(job: Job[Any]) -> dict[str, Any]:
    cost = job.cost()
    name, cached = _in_cache(job)
    models = [cost.model, *cost.mixed_with]
    forward = fmean(forward_flops(model, cost.dataset) for model in models)
    seconds = 0 if cached else fmean(cost.samples / speed(m, cost.dataset) for m in models)
    return job.describe() | {
        "job": name,
        "dataset": outline(cost.dataset).name,
        "model": " + ".join(models),
        "samples": round(cost.samples),
        "flops": _PASSES * forward * cost.samples,
        "cached": cached,
        "seconds": round(seconds, 1),
        "timed_on": "" if cached else _device(),
        "megabytes": 0 if cached else round(cost.bytes / 1e6, 1),
        "memory_mb": math.ceil(max(memory(cost, model) for model in models) / 1e6),
    }


def _in_cache(job: Job[Any]) -> tuple[str, bool]:
    """The name of the job's entry, and whether it is in the cache.

    The real name holds a checksum of the data, so without the data another name stands in.
    """
    try:
        with offline():
            (entry,) = cache_entries([job])
    except DataUnavailable:
        return f"{type(job).__name__}-without-data", False
    name = entry.folder.name if entry.cached else f"{type(job).__name__}-uncached"
    return name, entry.whole()


@cache
def _device() -> str:
    device = default_device()
    return torch.cuda.get_device_name(device) if device.type == "cuda" else machine.hardware()


def memory(cost: Cost, model: str) -> float:
    """The bytes of a job's tensors at their peak, on this machine's device."""
    net, held = _network(model, cost.dataset), cost.memory
    in_training = net.training_floats(held.batch)
    cohort = min(held.clients, _cohort(net, held.batch))
    image = math.prod(outline(cost.dataset).shape)
    floats = cohort * in_training + held.models * net.size + held.images * image
    return floats * torch.float32.itemsize


def _cohort(net: Network, batch: int) -> int:
    """How many clients train at once. If none fits it is 1, to report the memory that one needs."""
    try:
        return cohort_size(net, batch)
    except InputError:
        return 1


def _network(model: str, dataset: str) -> Network:
    """One for all datasets of a shape, since the number of classes hardly changes its cost."""
    data = outline(dataset)
    if (model, data.shape) not in _networks:
        example = torch.zeros(2, *data.shape, device=default_device())
        module = build(model, data.shape, data.classes, stream(0))
        _networks[model, data.shape] = Network(module, example)
    return _networks[model, data.shape]


def speed(model: str, dataset: str) -> float:
    """The samples per second at which one worker trains this model."""
    return _timed(_network(model, dataset), outline(dataset).shape)


@cache
def _timed(net: Network, shape: tuple[int, ...]) -> float:
    shard = np.arange(2 * _BATCH)
    noise = torch.randn(len(shard), *shape, generator=torch_stream(stream(0)))
    pool = Pool(noise.to(net.device), torch.from_numpy(shard % net.classes).to(net.device))
    clients = min(10, cohort_size(net, _BATCH))
    models = net.flatten(net.template).expand(clients, -1)
    rngs = [stream(0, client) for client in range(clients)]

    def seconds(updates: int) -> float:
        began, shards = time.perf_counter(), [shard] * clients
        out = train(net, models, pool, shards, rngs, sgd(0.01), batch_size=_BATCH, updates=updates)
        out.loss.sum().item()  # waits for the device
        return time.perf_counter() - began

    with machine.one_thread():
        seconds(1)  # the first step also builds kernels
        step = seconds(1)
        updates = min(_MOST_UPDATES, int(_SECONDS / step))
        if updates > 1:
            step = seconds(updates) / updates
    return clients * _BATCH / step
