"""What a reproduction would cost on this machine, from a short calibration."""

import time
from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from fedlib.cohort import Network, Pool, cohort_size, default_device, sgd, train
from fedlib.data import load_dataset
from fedlib.files import csv_text
from fedlib.models import build
from fedlib.runs import machine
from fedlib.runs.compute import in_order
from fedlib.runs.reproduce import Task
from fedlib.seeds import stream

_BATCH = 32
_SECONDS = 1.0


def dry_run(tasks: Sequence[Task]) -> tuple[str, str]:
    """The jobs as CSV, and a sentence that sums them up."""
    jobs, workers = estimate(tasks), machine.workers()
    minutes = max(jobs["seconds"].sum() / workers, max(jobs["seconds"], default=0)) / 60
    duration = f"{minutes:,.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    return csv_text(jobs), (
        f"{len(jobs)} jobs, {jobs['cached'].sum()} of them cached. Training the rest needs about "
        f"{duration} on {workers} worker(s) and {jobs['megabytes'].sum():,.0f} MB of disk. "
        "Analysis and drawing come on top."
    )


def estimate(tasks: Sequence[Task]) -> pd.DataFrame:
    """Every job once, under the first notebook to need it, with its time and disk to come."""
    rows = {}
    for task in tasks:
        for entry in (entry for wave in in_order(task.jobs()) for entry in wave):
            if entry.folder not in rows:
                cost, cached = entry.job.cost(), entry.whole()
                rows[entry.folder] = (
                    *(task.notebook.name, entry.folder.name, load_dataset(cost.dataset).name),
                    *(cost.model, round(cost.samples), cached),
                    0 if cached else round(cost.samples / speed(cost.model, cost.dataset), 1),
                    0 if cached else round(cost.bytes / 1e6, 1),
                )
    columns = ["notebook", "job", "dataset", "model", "samples", "cached", "seconds", "megabytes"]
    return pd.DataFrame(list(rows.values()), columns=columns)


@cache
def speed(model: str, dataset: str) -> float:
    """The samples per second at which one worker trains this model."""
    data, device = load_dataset(dataset), default_device()
    shard = np.arange(2 * _BATCH) % len(data)
    pool = Pool(data.images(shard).to(device), data.labels(shard).to(device))
    module = build(model, data.shape, data.classes, stream(0))
    net = Network(module, pool.x)
    clients = min(10, cohort_size(net, _BATCH))
    models, rngs = net.flatten(module).expand(clients, -1), [stream(0, i) for i in range(clients)]

    def seconds(updates: int) -> float:
        began, shards = time.perf_counter(), [shard] * clients
        out = train(net, models, pool, shards, rngs, sgd(0.01), batch_size=_BATCH, updates=updates)
        out.loss.sum().item()  # waits for the device
        return time.perf_counter() - began

    with machine.one_thread():
        seconds(1)  # the first step also builds kernels
        updates = max(1, min(50, int(_SECONDS / seconds(1))))
        return clients * updates * _BATCH / seconds(updates)
