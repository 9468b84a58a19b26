"""What `personalize` returns: a model for each client, to use and to save."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from fedlib import personal
from fedlib.cohort.devices import deterministic
from fedlib.errors import naming, unknown
from fedlib.files import csv_text
from fedlib.userfiles import modules
from fedlib.userfiles.personalizing import choice, scores
from fedlib.userfiles.personalizing.features import recipes
from fedlib.userfiles.personalizing.features.likeness import checked_input
from fedlib.userfiles.personalizing.saving import export, loader
from fedlib.userfiles.personalizing.training import Outcome


@dataclass(frozen=True, eq=False)
class Personalized:
    """A model for each client. Printing it gives a summary in words.

    Attributes:
        table: The rows of clients.csv: each client's test `accuracy` (0..1) and the other scores.
        predictions: Each test sample's label and class probabilities.
        summary: The accuracies' plain `mean`, their `weighted` mean, and the `worst_tenth`.
        classes: The label that each output of a model stands for.
        notes: What was warned of: held-out data, clients that diverged, and the like.
        method: The method that made these models.
        comparison: With several methods, a row for each method and client; otherwise None.
        curves: With several methods, their mean validation accuracy and loss by round.
    """

    table: pd.DataFrame = field(repr=False)
    predictions: pd.DataFrame = field(repr=False)
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    method: str
    _outcome: Outcome = field(repr=False)
    comparison: pd.DataFrame | None = field(repr=False)
    curves: pd.DataFrame | None = field(repr=False)
    _shared: Tensor | None = field(repr=False)
    _recipe: recipes.Recipe = field(repr=False)
    _constants: dict[str, Tensor] = field(repr=False)
    _split: str = field(repr=False)

    @property
    def summary(self) -> dict[str, float]:
        count = self.table["n_test"].to_numpy()
        return personal.summarise(np.rint(self.table["accuracy"].to_numpy() * count), count)

    def __str__(self) -> str:
        lines = [f"{self.method}, after round {self._outcome.progress.round}"]
        if self.comparison is not None:
            lines[0] += ", had the lowest validation loss"
            helped = (self.table["gain"] > 0).sum()
            if helped or self.method != "Local":
                lines.append(f"It beat training alone for {helped} of {len(self.table)} clients")
        means = (
            "Test accuracy: mean {mean:.4f}, weighted {weighted:.4f}, worst tenth {worst_tenth:.4f}"
        )
        return (
            ".\n".join([*lines, means.format(**self.summary), *scores.cautions(self.table)]) + "."
        )

    @deterministic()
    def model(self, client: str | int) -> nn.Module:
        """One client's model, on the CPU and ready to predict."""
        names = self.table["client"].tolist()
        if str(client) not in names:
            raise unknown("client", str(client), names[:50])
        module = self._outcome.federation.net.module(self._outcome.row(names.index(str(client))))
        return modules.with_constants(module, self._constants, saved=True).cpu()

    def prepare(self, images: Any) -> Tensor:
        """New samples as the models expect them: arrays like `x_train`, raw rows or image files."""
        with naming("The new data"):
            return checked_input(images, self._recipe)

    @deterministic()
    def save(self, out: str | Path) -> None:
        """Write clients.csv, models/<client>.safetensors, and what is needed to load those."""
        federation, net = self._outcome.federation, self._outcome.federation.net
        terms = ("epochs", "batch_size", "participation", "seed")
        layers = loader.spelt_layers(net.template)
        about = {
            "method": self._outcome.method.label,
            "settings": asdict(self._outcome.method),
            "rounds": self._outcome.progress.round,
            **{term: getattr(federation, term) for term in terms},
            "split": self._split,
            "classes": self.classes,
            "layers": layers,
            **self._recipe,
        }
        others = {
            export.SOURCE: loader.loader_source(layers).encode(),
            export.PREDICTIONS: csv_text(self.predictions).encode(),
        }
        if self.comparison is not None:
            others.update(choice.report_files(self.comparison, self.curves))
        if self._shared is not None:
            others[export.SHARED] = export.model_file(net.unflatten(self._shared) | self._constants)
        states = (net.unflatten(row) | self._constants for row in self._outcome.rows())
        export.write_models(Path(out).expanduser(), self.table, states, others, about)
