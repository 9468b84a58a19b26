"""Choosing the best K of a folder of checkpoints."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedlib import oneshot
from fedlib.cohort.layout import copied
from fedlib.errors import InputError, unknown
from fedlib.oneshot.coverage import coverage_gains, select_by_coverage
from fedlib.oneshot.select import check_team_size
from fedlib.oneshot.selectors import Uploads
from fedlib.oneshot.shares import estimate_shares, smoothed_counts
from fedlib.seeds import stream
from fedlib.userfiles.checkpoints import Checkpoint
from fedlib.userfiles.ensemble import Ensemble
from fedlib.userfiles.last_layers import Head, read_heads
from fedlib.userfiles.listing import Entry, read_listing
from fedlib.userfiles.saved_teams import read_team, write_team

METHODS = tuple(oneshot.SELECTORS)
Factory = Callable[[], nn.Module]


@dataclass(frozen=True, eq=False)
class Team:
    """The chosen models.

    Attributes:
        files: The members' checkpoints, in the order of market.csv.
        table: A row for every model of the market, with the reason why it was chosen or not.
            `weight` is a member's share of the team's training samples, and 0 for the others.
    """

    method: str
    files: list[Path]
    table: pd.DataFrame = field(repr=False)
    _counts: Tensor | None = field(default=None, repr=False)
    _models: list[Path] = field(default_factory=list, repr=False)  # the whole market's

    @property
    def members(self) -> pd.DataFrame:
        """The chosen rows of `table`."""
        return self.table[self.table["weight"] > 0]

    def module(self, factory: Factory | Mapping[str, Factory]) -> Ensemble:
        """The team as one `nn.Module`, whose `predict(x)` gives classes.

        `factory()` makes an empty model. For a mixed market, give a dict with a factory for each
        name in the `architecture` column.
        """
        rows = self.members.to_dict("records")
        members = [_loaded(*each, factory) for each in zip(self.files, rows, strict=True)]
        return Ensemble(members, self.members["size"].tolist(), self._counts)

    def evaluate(
        self, factory: Factory | Mapping[str, Factory], x: Any, y: ArrayLike, batch_size: int = 256
    ) -> dict[str, float]:
        """The accuracy (0..1) of the "team", its "best member" and "all models", on labelled data.

        `y` holds class indices. The best member is the best on this very data, which flatters it.
        All models vote by size, and are loaded one at a time.
        """
        truth = np.asarray(y)
        if truth.shape != (len(x),) or truth.dtype.kind not in "iub" or not len(truth):
            raise InputError(
                f"y has the shape {truth.shape} and type {truth.dtype}. Give one whole number for "
                f"each of the {len(x)} samples: the index of its class among the models' outputs."
            )

        @torch.no_grad()
        def answers(voters: Ensemble) -> np.ndarray:
            shares = torch.cat(
                [voters(x[i : i + batch_size]) for i in range(0, len(x), batch_size)]
            )
            if not 0 <= truth.min() <= truth.max() < shares.shape[1]:
                raise InputError(
                    f"y runs from {truth.min()} to {truth.max()}, but the models know "
                    f"{shares.shape[1]} classes. Number them from 0, as the models do."
                )
            return shares.argmax(dim=1).cpu().numpy()

        team = answers(self.module(factory))
        models = zip(self._models, self.table.to_dict("records"), strict=True)
        alone = np.stack([answers(Ensemble([_loaded(*each, factory)], [1])) for each in models])
        return {
            "team": float(np.mean(team == truth)),
            "best member": float((alone[self.members.index] == truth).mean(axis=1).max()),
            "all models": float(
                np.mean(oneshot.vote(alone, self.table["size"].to_numpy()) == truth)
            ),
        }

    def save(self, path: str | Path) -> None:
        """Write the choice to a JSON file, which names the checkpoints and copies none."""
        write_team(Path(path).expanduser(), self.method, self.table, self._models, self._counts)

    @classmethod
    def load(cls, path: str | Path) -> "Team":
        """A saved team. A member that has changed since is refused."""
        return cls(*read_team(Path(path).expanduser()))


def _loaded(path: Path, row: Any, factory: Factory | Mapping[str, Factory]) -> nn.Module:
    if isinstance(factory, Mapping) and row["architecture"] not in factory:
        raise InputError(
            f"{path} has the architecture {row['architecture']!r}, but there are only "
            f"factories for {', '.join(map(repr, factory))}. Add one, or mend market.csv."
        )
    make = factory[row["architecture"]] if isinstance(factory, Mapping) else factory
    made = make if isinstance(make, nn.Module) else make()
    if not isinstance(made, nn.Module):
        raise InputError(f"The factory gave a {type(made).__name__}. Return an nn.Module.")
    module = copied(made)  # a factory may hand out one object, or share parts
    Checkpoint(path).load_into(module, row["layer"])
    return module


def select(
    market: str | Path,
    k: int,
    method: str | Callable[..., Any] = "dedes",
    *,
    layer: str | Sequence[str] | None = None,
    seed: int = 0,
    **settings: Any,
) -> Team:
    """Choose k of the checkpoints that `market`/market.csv lists, without data or model code.

    Args:
        method: "dedes"; "coverage", which is ours and not the paper's; or the best scores ("cv"),
            the most data ("ds") or a random draw ("rs"). Or your own function of
            `(market, K, rng)` that returns indices, itself or as `file.py:function`.
        layer: The classifier's name, or one for each architecture. By default it is found.
        settings: DeDES's, as in `fedlib.oneshot.Settings`.
    """
    selector = oneshot.selector(method)
    method = (
        method if isinstance(method, str) and method in METHODS else f"{selector.label} (yours)"
    )
    options = _settings(method, settings)
    entries = read_listing(Path(market).expanduser())
    check_team_size(k, len(entries))
    names = [layer] if isinstance(layer, str) else list(layer or ())
    found = read_heads(entries, names, needed=method not in ("cv", "ds", "rs"))
    heads = [head for head in found if head]
    scores = np.array([entry.score for entry in entries])
    sizes = np.array([entry.size for entry in entries])
    rng, counts = stream(seed, "select"), None

    if method == "dedes":
        team, reasons = _dedes(entries, heads, k, rng, options)
    elif method == "coverage":
        team, reasons, counts = _coverage(entries, heads, sizes, k)
    else:
        layers = [head.weight.numpy() for head in heads], [head.bias.numpy() for head in heads]
        uploads = Uploads(scores, sizes, *layers, [entry.architecture for entry in entries])
        team = np.sort(selector(uploads, k, rng))
        reasons = _reasons(method, team, uploads)

    for i in team:  # the rest of a model matters only if it is going to vote
        Checkpoint(entries[i].path).check()
    weights = np.zeros(len(entries))
    weights[team] = sizes[team] / sizes[team].sum()
    table = pd.DataFrame(
        {
            "file": [entry.file for entry in entries],
            "weight": weights,
            "score": scores,
            "size": sizes,
            "architecture": [entry.architecture for entry in entries],
            "layer": [head.layer if head else "" for head in found],
            "reason": reasons,
        }
    )
    return Team(
        method, [entries[i].path for i in team], table, counts, [entry.path for entry in entries]
    )


def _reasons(method: str, team: np.ndarray, uploads: Uploads) -> list[str]:
    if method in ("cv", "ds"):
        what, values = ("score", uploads.scores) if method == "cv" else ("size", uploads.sizes)
        ranks = 1 + np.argsort(np.argsort(-values, kind="stable"))
        pairs = [(f"number {rank} by {what}",) * 2 for rank in ranks]
    else:
        words = ("drawn at random", "not drawn") if method == "rs" else (f"by {method}",) * 2
        pairs = [words] * len(uploads)
    return [f"chosen: {a}" if i in team else f"passed over: {b}" for i, (a, b) in enumerate(pairs)]


def _settings(method: str, settings: dict[str, Any]) -> oneshot.Settings:
    defaults = {spec.name: spec.default for spec in fields(oneshot.Settings)}
    for name, value in settings.items():
        if name not in defaults:
            raise unknown("setting", name, defaults)
        if method != "dedes":
            raise InputError(f"{name} is a setting of dedes, not of {method}. Leave it out.")
        if isinstance(defaults[name], float) and not isinstance(value, int | float | np.number):
            raise InputError(f"{name} is {value!r}. Give a number.")
    return oneshot.Settings(**settings)


def _dedes(
    entries: list[Entry],
    heads: list[Head],
    k: int,
    rng: np.random.Generator,
    options: oneshot.Settings,
) -> tuple[np.ndarray, list[str]]:
    """The team and every model's reason. The paper skips empty clusters; a user still wants k."""
    scores, sizes = [entry.score for entry in entries], [entry.size for entry in entries]
    vectors = [head.vector for head in heads]
    architectures = [entry.architecture.casefold() for entry in entries]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*short of K", oneshot.SelectionWarning)
        selection = oneshot.dedes(vectors, scores, sizes, k, rng, options, architectures)
    reasons = [selection.reason(i) for i in range(len(entries))]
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


def _coverage(
    entries: list[Entry], heads: list[Head], sizes: np.ndarray, k: int
) -> tuple[np.ndarray, list[str], Tensor]:
    """The team, every model's reason, and the members' estimated class counts."""
    if heads[0].classes < 2:
        raise InputError(
            f"{entries[0].path}: {heads[0].layer} has one output, and coverage needs one for each "
            "class. Use dedes."
        )
    shares = estimate_shares([head.weight for head in heads], [head.bias for head in heads])
    counts = smoothed_counts(shares, sizes)
    order = select_by_coverage(counts, k)
    further = (counts / (1 + counts[order].sum(dim=0))).log1p().sum(dim=1)
    reasons = [
        f"passed over: it would add {gain:,.2f} to the coverage" for gain in further.tolist()
    ]
    for turn, (i, gains) in enumerate(zip(order, coverage_gains(counts, order), strict=True)):
        reasons[i] = (
            f"chosen: pick {turn + 1}, adding {gains.sum():,.2f} to the coverage, "
            f"most in class {gains.argmax()}"
        )
    team = np.sort(order)
    return team, reasons, counts[team]
