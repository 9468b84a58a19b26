"""python -m benchmarks.defaults select | personalize [heart.csv]: how good the defaults are.

`select` took its constants from seeds 0 to 2 and validation images. This reports on other seeds and
on test images, with each class weighted as it is in the market.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import save_file
from sklearn import datasets

from benchmarks.practice_markets import NETWORKS, market, splits_of
from fedlib import personalize, select
from fedlib.files import csv_text, write_text
from fedlib.seeds import stream
from fedlib.userfiles.personalizing.features import recipes
from fedlib.userfiles.selecting.ensemble import Ensemble
from fedlib.userfiles.selecting.team import METHODS, VOTES

SEEDS, K = (11, 12, 13), 4


class Recorded(torch.nn.Module):
    """A member that gives the logits that it gave when it was trained."""

    def __init__(self, logits: np.ndarray) -> None:
        super().__init__()
        self.logits = torch.from_numpy(logits)

    def forward(self) -> torch.Tensor:
        return self.logits


def teams() -> Iterator[dict[str, Any]]:
    """Each market's test accuracy (%) under every method, with a column for each vote."""
    for network, seed in product(NETWORKS, SEEDS):
        for split in splits_of(network):
            found = market(network, split, seed)
            y, sizes = found["y_test"], found["counts"].sum(axis=1)
            worth = (found["counts"].sum(axis=0) / sizes.sum() / np.bincount(y))[y]
            with TemporaryDirectory() as folder:
                files = [f"{i}.safetensors" for i in range(len(sizes))]
                for file, w, b in zip(files, found["weights"], found["biases"], strict=True):
                    save_file({"fc.weight": w, "fc.bias": b}, Path(folder, file))
                listed = pd.DataFrame({"file": files, "score": found["scores"], "size": sizes})
                listed.to_csv(Path(folder, "market.csv"), index=False)
                for method in METHODS:
                    row = {"network": network, "split": split, "seed": seed, "method": method}
                    for vote in VOTES:
                        team = select(folder, K, method, seed=seed, vote=vote)
                        ids = team.members.index
                        members = [Recorded(logits) for logits in found["test"][ids]]
                        answers = Ensemble(members, sizes[ids].tolist(), team._counts).predict()
                        row[vote] = round(100 * worth @ (answers.numpy() == y), 2)
                    yield row


def clients(heart: str | None) -> Iterator[dict[str, Any]]:
    """The default beside each method that it chooses among, and beside plain standardising."""
    for seed in range(5):
        for name, table in _tables(heart, seed):
            for numbers, fit in (("ranks", nullcontext()), ("standardised", _standardising())):
                with fit:
                    result = personalize(table, label="target", client="site", seed=seed)
                each = result.comparison.groupby("method", sort=False).accuracy.mean()
                row = {"table": name, "seed": seed, "numbers": numbers, "chosen": result.method}
                yield (
                    row
                    | (100 * pd.Series({"default": result.summary["mean"], **each}))
                    .round(2)
                    .to_dict()
                )


def _tables(heart: str | None, seed: int) -> Iterator[tuple[str, pd.DataFrame]]:
    if heart:
        yield "heart", pd.read_csv(heart).rename(columns={"disease": "target", "hospital": "site"})
    for name in ("iris", "wine", "breast_cancer", "digits"):
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        rows, sites = (500, 10) if name == "digits" else (len(frame), 3)
        chosen = stream(seed, name).permutation(len(frame))[:rows]
        yield name, frame.iloc[chosen].assign(site=np.arange(rows) % sites)


def _standardising() -> Any:
    def fit(name: str, values: np.ndarray, ranked: Any = recipes.fit_number) -> dict[str, Any]:
        straight, column = [-1e9, 1e9], ranked(name, values)
        filled = np.nan_to_num(values, nan=column["fill"])
        moments = {"mean": filled.mean(), "std": filled.std() or 1}
        return column | {"quantiles": straight, "ranks": straight, **moments}

    return patch.object(recipes, "fit_number", fit)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    part, *heart = sys.argv[1:]
    rows = teams() if part == "select" else clients(heart[0] if heart else None)
    write_text(
        Path(__file__).parent / "results" / f"default-{part}.csv", csv_text(pd.DataFrame(rows))
    )
