"""A market: what the clients uploaded, and what an experimenter also knows about them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlib.errors import InputError, choose
from fedlib.oneshot import voting
from fedlib.oneshot.select import PUBLISHED, Selection, Settings, dedes
from fedlib.oneshot.selectors import Uploads
from fedlib.oneshot.votes import voter


@dataclass(frozen=True, eq=False)
class Predictions:
    """Every model's answers on one set of N images, computed once and reused by every team."""

    labels: np.ndarray  # [m, N] predicted classes
    truth: np.ndarray  # [N]
    indices: np.ndarray  # [N] the images' places in the dataset
    owners: np.ndarray  # [N] the model whose client holds each image; -1 if it diverged
    log_probabilities: np.ndarray | None = None  # [m, N, classes] float16, if they were kept

    def accuracy(self, answers: np.ndarray) -> float:
        """The percentage of N answers that are right."""
        return 100 * float(np.mean(answers == self.truth))


@dataclass(frozen=True, eq=False, repr=False)
class Market:
    """m trained models. Every array has a row for each; clients that diverged have none."""

    # What the server sees.
    architectures: tuple[str, ...]
    scores: np.ndarray  # accuracy on the client's validation data, 0..1
    sizes: np.ndarray  # training samples
    head_weights: Sequence[np.ndarray]  # the last layer: [classes, features] each
    head_biases: Sequence[np.ndarray]
    layers: Mapping[str, Sequence[np.ndarray]]  # any other named layers that were kept, flattened
    upload_bytes: np.ndarray
    # What only the experimenter sees.
    clients: np.ndarray  # each model's client in the partition
    counts: np.ndarray  # [m, classes] training samples of each class
    own_accuracy: np.ndarray  # on the client's own test data, 0..1
    loss_curves: np.ndarray  # [m, epochs] training loss
    score_curves: np.ndarray  # [m, epochs] validation accuracy, 0..1
    test: Predictions  # on the union of the clients' test sets, or a random part of it
    validation: Predictions  # likewise, on their validation sets
    averages: Mapping[str, np.ndarray] = field(default_factory=dict)  # FedAvg's and MeanAvg's
    diverged: tuple[int, ...] = ()  # clients that uploaded nothing
    folder: Path | None = None  # the checkpoints and market.csv, if they were kept
    noise_shares: np.ndarray | None = None  # [m, classes] mean softmax on random inputs

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Market({len(self)} models: {', '.join(dict.fromkeys(self.architectures))})"

    @property
    def classes(self) -> int:
        return self.counts.shape[1]

    @property
    def files(self) -> list[Path]:
        """Each model's checkpoint. Empty if the market is kept as representations only."""
        if self.folder is None:
            return []
        return [self.folder / f"client-{client}.safetensors" for client in self.clients]

    def vectors(self, layer: str = "last_layer") -> Sequence[np.ndarray]:
        """Each model's representation: one named layer, flattened."""
        if layer == "last_layer":
            return Uploads.of(self).vectors()
        return choose("layer", layer, {"last_layer": [], **self.layers})

    def dedes(
        self,
        K: int,
        rng: np.random.Generator,
        settings: Settings = PUBLISHED,
        layer: str = "last_layer",
    ) -> Selection:
        """Run DeDES on what the server sees."""
        vectors = self.vectors(layer)
        return dedes(vectors, self.scores, self.sizes, K, rng, settings, self.architectures)

    def accuracy(self, team: Sequence[int] | np.ndarray, vote: Any = None, **given: Any) -> float:
        """A team's test accuracy, in percent.

        `vote` is anything that `voter` takes, and by default DeDES's vote. Pass `shares=` to give
        that vote other class shares than the estimated ones.
        """
        team, test = np.sort(team), self.test
        if vote is None:
            return test.accuracy(voting.vote(test.labels[team], self.sizes[team]))
        if test.log_probabilities is None:
            raise InputError("This market kept no probabilities. Set `probabilities: true`.")
        members = Uploads.of(self, **given).members(team)
        scores = voter(vote)(members, torch.from_numpy(test.log_probabilities[team]).float())
        return test.accuracy(scores.argmax(dim=1).numpy())

    def mean_accuracy(self, teams: Iterable[np.ndarray], vote: Any = None, **given: Any) -> float:
        """The mean of `accuracy` over a selector's draws."""
        return float(np.mean([self.accuracy(team, vote, **given) for team in teams]))

    @classmethod
    def assemble(cls, record: Mapping[str, Any], folder: Path | None = None) -> "Market":
        """The market that a training job recorded, without the clients that diverged."""
        groups = record["groups"]  # one for each cohort, in the order of training
        clients = np.concatenate([group["clients"] for group in groups])
        diverged = np.concatenate([group["diverged"] for group in groups])
        # The recorded rows that become the market's models, sorted by client.
        order = np.array([i for i in np.argsort(clients) if not diverged[i]])
        model_of = np.full(len(clients), -1)  # by client
        model_of[clients[order]] = np.arange(len(order))

        def ragged(name: str) -> list[np.ndarray]:
            """Each model's entry under `name`, as a list, since their shapes may differ."""
            rows = [row for group in groups for row in group[name]]
            return [rows[i] for i in order]

        def stacked(name: str) -> np.ndarray:
            return np.stack(ragged(name))

        def predictions(part: str) -> Predictions:
            known, soft = record[part], f"{part}_log_probabilities"
            return Predictions(
                stacked(f"{part}_labels"),
                known["truth"],
                known["indices"],
                model_of[known["owners"]],
                stacked(soft) if soft in groups[0] else None,
            )

        names = [group["architecture"] for group in groups for _ in group["clients"]]
        return cls(
            architectures=tuple(names[i] for i in order),
            scores=stacked("scores"),
            sizes=stacked("sizes"),
            head_weights=ragged("head_weights"),
            head_biases=ragged("head_biases"),
            layers={name: ragged(f"layer_{name}") for name in record["layers"]},
            upload_bytes=stacked("upload_bytes"),
            clients=stacked("clients"),
            counts=stacked("counts"),
            own_accuracy=stacked("own_accuracy"),
            loss_curves=stacked("loss_curves"),
            score_curves=stacked("score_curves"),
            test=predictions("test"),
            validation=predictions("validation"),
            averages=record["averages"],
            diverged=tuple(sorted(clients[diverged].tolist())),
            folder=folder,
            noise_shares=stacked("noise_shares") if "noise_shares" in groups[0] else None,
        )
