"""The models that `select` chose: to run, to evaluate and to save."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedlib import oneshot
from fedlib.errors import InputError
from fedlib.files import sha256, write_text
from fedlib.userfiles.selecting.ensemble import Ensemble
from fedlib.userfiles.selecting.label_orders import Order
from fedlib.userfiles.selecting.members import Factory, Loader, Maker, Stored

FORMAT = 3
METHODS = ("auto", *oneshot.SELECTORS)
VOTES = ("auto", "coverage", "soft", "hard")


@dataclass(frozen=True, eq=False)
class Team:
    """The chosen models.

    Attributes:
        files: The members' checkpoints, in the order of market.csv.
        table: A row for every model of the market, with the reason why it was chosen or not.
            `weight` is a member's share of the team's training samples, and 0 for the others.
        vote: How the members vote. It is "soft" where "auto" was asked for and had to fall back.
    """

    method: str
    files: list[Path]
    table: pd.DataFrame = field(repr=False)
    _counts: Tensor | None = field(default=None, repr=False)
    _models: list[Stored] = field(default_factory=list, repr=False)  # the whole market's
    vote: str = "hard"
    _orders: list[Order] = field(default_factory=list, repr=False)

    @property
    def members(self) -> pd.DataFrame:
        """The chosen rows of `table`."""
        return self.table[self.table["weight"] > 0]

    def module(
        self,
        factory: Factory | Mapping[str, Factory] | None = None,
        *,
        loader: Loader | Mapping[str, Loader] | None = None,
    ) -> Ensemble:
        """The team as one `nn.Module`, whose `predict(x)` gives classes.

        Give one of the two. For a mixed market, give a dict with one for each name in the
        `architecture` column.

        Args:
            factory: `factory()` makes an empty model, which is then filled from a checkpoint.
            loader: `loader(path)` returns a member with its weights, as `from_pretrained` does.
                The path is the file or folder that market.csv lists.
        """
        return self._ensemble(self.members.index, Maker(factory, loader), self._counts)

    def _ensemble(self, ids: Iterable[int], maker: Maker, counts: Tensor | None = None) -> Ensemble:
        rows = self.table.loc[ids]
        members = [
            maker.module(self._models[i], row["architecture"], row["layer"])
            for i, row in rows.iterrows()
        ]
        orders = [self._orders[i] for i in rows.index]
        return Ensemble(members, rows["size"].tolist(), counts, orders)

    def evaluate(
        self,
        factory: Factory | Mapping[str, Factory] | None = None,
        x: Any = None,
        y: ArrayLike | None = None,
        batch_size: int = 256,
        *,
        loader: Loader | Mapping[str, Loader] | None = None,
    ) -> dict[str, float]:
        """The accuracy (0..1) of the "team", its "best member" and "all models", on labelled data.

        Call it as `evaluate(factory, x, y)` or `evaluate(loader=load, x=x, y=y)`: see `module`.
        `x` may be a dict of the models' keyword arguments, as a tokenizer or a processor returns.
        `y` holds class indices. The best member is the best on this very data, which flatters it.
        All models cast the hard vote, and are loaded one at a time.
        """
        if x is None or y is None:
            raise InputError(
                "Give x and y, as in evaluate(factory, x, y) or evaluate(loader=load, x=x, y=y)."
            )
        maker, samples = Maker(factory, loader), _count(x)
        truth = np.asarray(y)
        if truth.shape != (samples,) or truth.dtype.kind not in "iub" or not len(truth):
            raise InputError(
                f"y has the shape {truth.shape} and type {truth.dtype}. Give one whole number for "
                f"each of the {samples} samples: the index of its class among the models' outputs."
            )

        @torch.no_grad()
        def answers(voters: Ensemble) -> np.ndarray:
            batches = [slice(i, i + batch_size) for i in range(0, samples, batch_size)]
            shares = torch.cat([_shares(voters, x, batch) for batch in batches])
            if not 0 <= truth.min() <= truth.max() < shares.shape[1]:
                raise InputError(
                    f"y runs from {truth.min()} to {truth.max()}, but the models know "
                    f"{shares.shape[1]} classes. Number them from 0, as the models do."
                )
            return shares.argmax(dim=1).cpu().numpy()

        team = answers(self.module(factory, loader=loader))
        alone = np.stack([answers(self._ensemble([i], maker)) for i in self.table.index])
        member_accuracies = (alone[self.members.index] == truth).mean(axis=1)
        everyone = oneshot.vote(alone, self.table["size"].to_numpy())
        return {
            "team": float(np.mean(team == truth)),
            "best member": float(member_accuracies.max()),
            "all models": float(np.mean(everyone == truth)),
        }

    def save(self, path: str | Path) -> None:
        """Write the choice to a JSON file, which names the checkpoints and copies none."""
        path = Path(path).expanduser()
        models = [_seen_from(path.parent, model) for model in self._models]
        checksums = {}
        for i in self.members.index:
            for file in (self._models[i].weights, *self._models[i].configs):
                checksums[models[i].weights.with_name(file.name).as_posix()] = sha256(file)
        record = {
            "format": FORMAT,
            "method": self.method,
            "vote": self.vote,
            "table": self.table.to_dict("list"),
            "listed": [model.listed.as_posix() for model in models],
            "models": [model.weights.as_posix() for model in models],
            "checksums": checksums,
            "counts": None if self._counts is None else self._counts.tolist(),
            "orders": self._orders,
        }
        write_text(path, json.dumps(record, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> "Team":
        """A saved team. A member whose weights or configuration have changed since is refused."""
        path = Path(path).expanduser()
        try:
            saved = _upgraded(json.loads(path.read_bytes()))
            table = pd.DataFrame(saved["table"])
            models = [
                Stored(path.parent / listed, path.parent / weights)
                for listed, weights in zip(saved["listed"], saved["models"], strict=True)
            ]
            files = [models[i].weights for i in table.index[table["weight"] > 0]]
            checksums = {
                path.parent / file: saved["checksums"][file] for file in saved["checksums"]
            }
            counts = torch.tensor(saved["counts"]) if saved["counts"] else None
            team = cls(
                saved["method"], files, table, counts, models, saved["vote"], saved["orders"]
            )
        except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
            raise InputError(f"{path} cannot be read as a saved team ({error}).") from None
        for file in (*files, *checksums.keys() - files):
            if not file.is_file() or sha256(file) != checksums.get(file):
                raise InputError(
                    f"{file} is missing, or has changed since the team was saved. Put it back, or "
                    "select again."
                )
        return team


def _count(x: Any) -> int:
    """The number of samples in an array, or in each array of a dict."""
    if not isinstance(x, Mapping):
        return len(x)
    lengths = {name: len(values) for name, values in x.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"The lengths in x are {lengths}. Give each a row for every sample.")
    return max(lengths.values())


def _shares(voters: Ensemble, x: Any, batch: slice) -> Tensor:
    """Each class's share of the vote, for some of the samples."""
    if isinstance(x, Mapping):
        return voters(**{name: values[batch] for name, values in x.items()})
    return voters(x[batch])


def _seen_from(folder: Path, model: Stored) -> Stored:
    """A model's paths relative to a folder, so that a saved team can move along with its market.

    A link keeps its own name, since a loader goes by that name and by what lies beside it.
    """
    real = model.listed.parent.resolve() / model.listed.name
    listed = Path(os.path.relpath(real, folder.resolve()))
    return Stored(listed, listed / model.weights.relative_to(model.listed))


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved team's record, in the present format."""
    if saved["format"] > FORMAT:
        raise ValueError("a newer fedlib saved it, so upgrade")
    models, table = saved["models"], saved["table"]
    if saved["format"] < 2:
        saved["vote"] = "coverage" if saved["counts"] else "hard"
        saved["orders"] = [None] * len(models)
    if saved["format"] < 3:
        members = [file for file, share in zip(models, table["weight"], strict=True) if share > 0]
        saved["checksums"] = dict(zip(members, saved["checksums"], strict=True))
        saved["listed"] = list(map(_listed, table["file"], models))
    return saved


def _listed(row: str, weights: str) -> Path:
    """What a row of market.csv named: the file of weights, or one of the folders above it."""
    name = PureWindowsPath(row).name  # which takes either kind of slash
    paths = Path(weights), *Path(weights).parents
    return next((path for path in paths if path.name == name), Path(weights))
