"""Choosing the best K of a folder of checkpoints."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlib import oneshot
from fedlib.errors import InputError, unknown
from fedlib.oneshot.checked import checked_shares, trusted_sizes
from fedlib.oneshot.coverage import coverage_gains, select_by_coverage
from fedlib.oneshot.select import check_team_size
from fedlib.oneshot.selectors import Uploads
from fedlib.oneshot.shares import estimate_shares, smoothed_counts
from fedlib.seeds import stream
from fedlib.userfiles.checkpoints import Checkpoint
from fedlib.userfiles.selecting.last_layers import Head, read_heads
from fedlib.userfiles.selecting.market_csv import read_market_csv
from fedlib.userfiles.selecting.members import Stored
from fedlib.userfiles.selecting.team import METHODS, VOTES, Team


def select(
    market: str | Path,
    k: int,
    method: str | Callable[..., Any] | None = None,
    *,
    layer: str | Sequence[str] | None = None,
    seed: int = 0,
    vote: str = "auto",
    **settings: Any,
) -> Team:
    """Choose k of the checkpoints that `market`/market.csv lists, without data or model code.

    Args:
        method: "coverage", which is ours and not the paper's; "auto", the default, which is
            coverage with checks; "pairs", which covers pairs of classes; "dedes"; or the best
            scores ("cv"), the most data ("ds") or a random draw ("rs"). Or your own function of
            `(market, K, rng)` that returns indices, itself or as `file.py:function`.
        layer: The classifier's name, or one for each architecture. By default it is found.
        vote: "hard" is DeDES's, "soft" the mean of probabilities, and "coverage" ours. All weigh
            by size. "auto" is coverage's with checks, or else the soft one.
        settings: DeDES's, as in `fedlib.oneshot.Settings`. They make it the default method.
    """
    if not method:
        method = "dedes" if settings else "auto"
    selector = oneshot.selector("coverage" if method == "auto" else method)
    name = method if isinstance(method, str) and method in METHODS else f"{selector.label} (yours)"
    if vote not in VOTES:
        raise unknown("vote", vote, VOTES)
    options = _settings(name, settings)
    entries = read_market_csv(Path(market).expanduser())
    check_team_size(k, len(entries))
    layers = [layer] if isinstance(layer, str) else list(layer or ())
    needs_heads = name not in ("auto", "cv", "ds", "rs") or vote == "coverage"
    found, orders = read_heads(entries, layers, needed=needs_heads or name == "auto")
    if needs_heads and None in found:
        raise InputError(
            f"{entries[found.index(None)].listed} is an adapter without a classifier of its own, "
            "and this method or vote reads classifiers. Use the default ones, or save each model "
            "whole with merge_and_unload().save_pretrained(path)."
        )
    heads = [head for head in found if head]
    listed = pd.DataFrame(entries)
    scores, sizes = np.array(listed["score"]), np.array(listed["size"])

    # Each vote's class shares. One column stands for equal shares, which make the vote soft.
    shares = {"soft": torch.ones(len(entries), 1)}
    needs_shares = name in ("auto", "coverage", "pairs") or vote in ("auto", "coverage")
    if needs_shares and all(found):
        widened = [head.widened() for head in heads]
        weights = [head.weight for head in widened]
        biases = [head.bias for head in widened]
        shares["coverage"] = estimate_shares(weights, biases)
        checked = checked_shares(shares["coverage"], weights, sizes)
        if checked is not None:
            shares["auto"] = checked
    if vote == "auto" and "auto" not in shares:
        vote = "soft"

    rng = stream(seed, "select")
    if name == "dedes":
        team, reasons = _dedes(listed, heads, k, rng, options)
    elif name in ("auto", "coverage"):
        counted = trusted_sizes(sizes, scores) if name == "auto" else sizes
        team, reasons = _coverage(smoothed_counts(shares.get(name, shares["soft"]), counted), k)
    else:
        last_weights = [head.weight.numpy() for head in heads]
        last_biases = [head.bias.numpy() for head in heads]
        uploads = Uploads(scores, sizes, last_weights, last_biases, list(listed["architecture"]))
        team = np.sort(selector(uploads, k, rng, shares=shares.get("coverage")))
        reasons = _reasons(name, team, listed)

    table = listed.drop(columns=["listed", "path"])
    table.insert(1, "weight", np.where(table.index.isin(team), sizes / sizes[team].sum(), 0.0))
    table = table.assign(layer=[head.layer if head else "" for head in found], reason=reasons)
    models = [Stored(entry.listed, entry.path) for entry in entries]
    for i in team:  # the rest of a model matters only if it is going to vote
        Checkpoint(models[i].weights, table["layer"][i]).check()
    counts = None if vote == "hard" else smoothed_counts(shares[vote], sizes)[team]
    return Team(name, [models[i].weights for i in team], table, counts, models, vote, orders)


def _reasons(method: str, team: np.ndarray, listed: pd.DataFrame) -> list[str]:
    chosen = listed.index.isin(team)
    if method in ("cv", "ds"):
        what = "score" if method == "cv" else "size"
        ranks = listed[what].rank(method="first", ascending=False)
        why = [f"number {rank:.0f} by {what}" for rank in ranks]
    elif method == "rs":
        why = ["drawn at random" if taken else "not drawn" for taken in chosen]
    else:
        why = [f"by {method}"] * len(listed)
    return [f"{'chosen' if chosen[i] else 'passed over'}: {words}" for i, words in enumerate(why)]


def _settings(method: str, settings: dict[str, Any]) -> oneshot.Settings:
    for name in settings:
        if name not in vars(oneshot.Settings()):
            raise unknown("setting", name, vars(oneshot.Settings()))
        if method != "dedes":
            raise InputError(f"{name} is a setting of dedes, not of {method}. Leave it out.")
    return oneshot.Settings(**settings)


def _dedes(
    listed: pd.DataFrame,
    heads: list[Head],
    k: int,
    rng: np.random.Generator,
    options: oneshot.Settings,
) -> tuple[np.ndarray, list[str]]:
    """The team and every model's reason. The paper skips empty clusters; a user still wants k."""
    scores, sizes = listed["score"].tolist(), listed["size"].tolist()
    vectors = [head.vector for head in heads]
    architectures = listed["architecture"].str.casefold().tolist()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*short of K", oneshot.SelectionWarning)
        selection = oneshot.dedes(vectors, scores, sizes, k, rng, options, architectures)
    reasons = [selection.reason(i) for i in range(len(listed))]
    others = sorted(np.setdiff1d(selection.kept, selection.team), key=lambda i: -scores[i])
    added = np.array(others[: k - len(selection.team)], np.int64)
    for i in added:
        reasons[i] = "chosen: the best score left, in place of an empty cluster"
    if len(added):
        message = (
            f"Only {len(selection.team)} of {k} clusters have members, so the best remaining "
            "scores complete the team. That is usual when an architecture has few models."
        )
        warnings.warn(message, oneshot.SelectionWarning, stacklevel=3)
    return np.union1d(selection.team, added), reasons


def _coverage(counts: Tensor, k: int) -> tuple[np.ndarray, list[str]]:
    """The team and every model's reason."""
    order = select_by_coverage(counts, k)
    further = (counts / (1 + counts[order].sum(dim=0))).log1p().sum(dim=1)
    reasons = [
        f"passed over: it would add {gain:,.2f} to the coverage" for gain in further.tolist()
    ]
    for turn, (i, gains) in enumerate(zip(order, coverage_gains(counts, order), strict=True)):
        where = f", most in class {gains.argmax()}" if len(gains) > 1 else " by its size and score"
        reasons[i] = f"chosen: pick {turn + 1}, adding {gains.sum():,.2f} to the coverage{where}"
    return np.sort(order), reasons
