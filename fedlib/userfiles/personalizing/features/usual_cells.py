"""How often each column was empty or unknown, which `likeness` compares new rows with.

These numbers change no answer: they only tell `predict` what to refuse. So held-out rows count too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from fedlib.data import Split
from fedlib.userfiles.personalizing.features.column_fits import Column
from fedlib.userfiles.personalizing.features.crowds import CROWD
from fedlib.userfiles.personalizing.features.likeness import Cells, judged

_KINDS = ("empty", "unknown", "held")


def fit_usual(
    values: Sequence[np.ndarray], columns: Sequence[Column], splits: Sequence[Split]
) -> dict[str, Any]:
    """The recipe's "usual", which every client sees, and "usual_by_client", each client's own."""
    owned = [np.concatenate([split.train, split.val, split.test]) for split in splits]
    crowded = [client for client, rows in enumerate(owned) if len(rows) >= CROWD]
    anyone = np.zeros((len(_KINDS), len(columns)))
    own = np.zeros((len(crowded), *anyone.shape))  # by client, kind and column
    for j, (given, column) in enumerate(zip(values, columns, strict=True)):
        cells = judged(given, column)
        for i, client in enumerate(crowded):
            own[i, :, j] = _counted(cells.of(owned[client]))
        empty, unknown, _ = np.fmax.reduce([_counted(cells), *own[:, :, j]])
        if all(len(pd.unique(given[rows])) == 1 for rows in owned):
            unknown = 1  # the column describes the client, so a new client brings a new value
        anyone[:, j] = empty, unknown, 0  # a new client need not have any of the known values
    # Every site sees these shares, so they are too coarse to count rows by.
    anyone = np.nan_to_num(anyone.round(1), nan=1)
    rounded_up = np.ceil(1000 * own) / 1000
    own = np.where(np.isnan(own), anyone, rounded_up)
    by_client = dict(zip(crowded, map(_by_kind, own), strict=True))
    return {
        "usual": _by_kind(anyone),
        "usual_by_client": [by_client.get(client) for client in range(len(owned))],
    }


def _counted(cells: Cells) -> tuple[float, float, float]:
    return _share_at_most(cells.empty), _share_at_most(cells.unknown[~cells.empty]), cells.held()


def _share_at_most(marked: np.ndarray) -> float:
    """An upper bound, at 95% confidence, on the share of marked cells. NaN for too few cells."""
    if len(marked) < CROWD:
        return np.nan
    if marked.all():
        return 1.0
    return betaincinv(marked.sum() + 1, len(marked) - marked.sum(), 0.95)


def _by_kind(numbers: np.ndarray) -> dict[str, list[float]]:
    return dict(zip(_KINDS, numbers.tolist(), strict=True))
