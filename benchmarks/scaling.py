"""Time and peak memory of whole jobs, at their usual size and with ten times the work."""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from fedlib.experiments.federations import FederationCase, PersonalJob
from fedlib.experiments.markets import MarketJob
from fedlib.personal import make_method
from fedlib.runs.compute import compute
from fedlib.seeds import stream


def measure() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        data = str(Path(folder) / "noise.npz")
        x = stream(0).integers(256, size=(100_000, 28, 28), dtype=np.uint8)
        np.savez(data, x_train=x, y_train=np.arange(len(x)) % 10)
        market = MarketJob(
            data, 0, "homo", 100, samples=100, epochs=1, batch_size=32, lr=0.01, test_images=100
        )
        case = FederationCase(data, "split1", 100, 0.1, "cnn", 5, 1, 32, seed=0, samples=100)
        personal = PersonalJob(case, make_method("pfedla"))
        families = {
            "A market of 100 LeNets": (market, lambda **more: replace(market, **more), "m"),
            "pFedLA with 100 clients": (
                personal,
                lambda **more: replace(personal, case=replace(case, **more)),
                "clients",
            ),
        }
        rows = []
        for title, (job, grown, clients) in families.items():
            usual = in_a_new_process(job, folder)
            for what, name in (("clients", clients), ("samples", "samples")):
                larger = in_a_new_process(grown(**{name: 1000}), folder)
                quadratic = job is personal and what == "clients"
                rows += [
                    {
                        "work": f"{title}: ten times the {what}",
                        "baseline": "the usual size",
                        "baseline_value": before,
                        "ours_value": after,
                        "unit": unit,
                        "ratio": after / before,
                        "target": 100 if quadratic else 10,
                        "note": "mixing N models for N clients is quadratic" if quadratic else "",
                    }
                    for unit, before, after in zip(("s", "peak MB"), usual, larger, strict=True)
                ]
    return rows


def in_a_new_process(job: Any, cache: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, job, cache).result()


def _measure(job: Any, cache: str) -> tuple[float, float]:
    """The peak is the whole process's, with PyTorch and the dataset."""
    os.environ.update(FEDLIB_CACHE=cache, FEDLIB_WORKERS="1")
    job.cost()  # loads the data
    began = time.perf_counter()
    compute([job], "scaling")
    seconds = time.perf_counter() - began
    # Linux only. `getrusage` would report the parent's peak if that were higher.
    return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
