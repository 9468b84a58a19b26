"""python -m benchmarks.precision speed | densenet | lenet: training in bfloat16 against float32."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import large
from benchmarks.training import LARGE, seconds
from fedlib.data import Split
from fedlib.experiments.markets import MarketJob, market_case, market_job, packing
from fedlib.experiments.profile import load_profile
from fedlib.files import csv_text, write_text
from fedlib.models import label
from fedlib.oneshot.market import Market
from fedlib.runs import keys
from fedlib.runs.compute import compute
from fedlib.runs.machine import hardware, keep_freed_memory
from fedlib.runs.notebook import find

HERE = Path(__file__).parent
SHIPPED = HERE.parent / "results/paper-cpu/runs/18_published_row"
PRECISIONS = ("float32", "bfloat16")
CLIENTS = 4
EVERY = 4  # only every fourth of the row's test images is used, to save time


@dataclass(frozen=True)
class FirstClients(MarketJob):
    """A market's first clients. They are tested on images of all of its clients."""

    def splits(self) -> list[Split]:
        everyone = super().splits()
        test = np.concatenate([split.test for split in everyone])[::EVERY]
        pairs = zip(everyone[:CLIENTS], np.array_split(test, CLIENTS), strict=True)
        return [Split(split.train, split.val, share) for split, share in pairs]


def rows_of(market: Market, precision: str, images: np.ndarray) -> pd.DataFrame:
    """How each client ended. Their accuracy is on the given images of the dataset."""
    right = market.test.labels == market.test.truth
    test_pct = 100 * right[:, np.isin(market.test.indices, images)].mean(axis=1)
    rows = {
        "client": market.clients,
        "precision": precision,
        "training_images": market.sizes,
        "first_loss": market.loss_curves[:, 0].round(4),
        "last_loss": market.loss_curves[:, -1].round(4),
        "validation_pct": (100 * market.scores).round(2),
        "test_pct": test_pct.round(2),
    }
    return pd.DataFrame(rows)


def densenet() -> pd.DataFrame:
    """Train the first clients of DeDES's published row again, in bfloat16.

    They have the same initial weights and batches as in the shipped market, which is in float32.
    """
    (job,) = find("18").listing({"profile": "paper-cpu"}).jobs
    files = {path.name: path.read_bytes() for path in (SHIPPED / keys.spec(job)).iterdir()}
    shipped = packing.unpack(job, files)
    changes = {"precision": "bfloat16", "validation_images": 0}
    (short,), _ = compute([FirstClients(**vars(job) | changes)])
    images = short.test.indices
    usual = rows_of(shipped, "float32", images).head(CLIENTS)
    return pd.concat([usual, rows_of(short, "bfloat16", images)])


def lenet() -> pd.DataFrame:
    """Train one of the `standard` profile's markets, of 100 small networks, in both precisions."""
    profile = load_profile("standard")
    case = market_case(profile, None, "noniid-lds", seed=0)
    jobs = [market_job(profile, case, precision=precision) for precision in PRECISIONS]
    markets, _ = compute(jobs)
    pairs = zip(markets, PRECISIONS, strict=True)
    return pd.concat(rows_of(market, precision, market.test.indices) for market, precision in pairs)


def speed() -> pd.DataFrame:
    """Images a second on one core, for a step of each large network and of one small one."""
    torch.set_num_threads(1)
    rows = []
    for name in [*LARGE, "lenet"]:
        given = large.with_batch(name)
        steps = [large.ours(*given, precision)["training"] for precision in PRECISIONS]
        # In turns, so that a slow moment costs both alike. The first turn compiles.
        turns = [[seconds(step, 1) for step in steps] for _ in range(1 + large.REPEATS)]
        usual, short = large.BATCH / np.min(turns[1:], axis=0)
        row = {"network": label(name), "float32": usual, "bfloat16": short, "ratio": short / usual}
        rows.append(row)
    return pd.DataFrame(rows).round(2).assign(hardware=hardware())


if __name__ == "__main__":
    parts = {"speed": speed, "densenet": densenet, "lenet": lenet}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    keep_freed_memory()
    table = parts[sys.argv[1]]()
    write_text(HERE / "results" / f"precision-{sys.argv[1]}.csv", csv_text(table))
    print(table.to_string(index=False))
