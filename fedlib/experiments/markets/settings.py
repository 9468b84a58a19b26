"""The profile's `oneshot` and `coverage` sections: which markets are trained, and how."""

from collections.abc import Collection
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from fedlib.data.partitions import ALPHA, SCHEMES
from fedlib.errors import InputError, choose
from fedlib.models import label
from fedlib.oneshot.represent import Kernel
from fedlib.oneshot.search import MOST_ENUMERATED
from fedlib.plugins import load_plugin
from fedlib.runs.profile import BaseProfile, Section, SeedCount
from fedlib.validation import Count, Positive, Rate, check


def _known_partition(name: str) -> str:
    return choose("partition", name, {scheme: scheme for scheme in SCHEMES})


Partition = Annotated[str, AfterValidator(_known_partition)]
Partitions = Annotated[tuple[Partition, ...], Field(min_length=1)]

PARTITIONS: tuple[Partition, ...] = ("homo", "iid-dq", "noniid-lds", "noniid-lk")
SETUPS = (
    "main",
    "filtering",
    "layers",
    "reductions",
    "clusterings",
    "team_sizes",
    "shared_start",
    "ensembles",
    "timing",
)


def _known(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        label(name)
    return names


def _loadable(name: str) -> str:
    load_plugin(name)
    return name


Models = Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(_known)]


class MarketTraining(Section):
    """How every market is trained and kept. These are `MarketJob`'s fields."""

    epochs: PositiveInt = 200
    batch_size: Annotated[int, Field(ge=2)] = 128
    lr: Positive = 0.1
    momentum: Annotated[Rate, Field(lt=1)] = 0.9
    weight_decay: Rate = 5e-4
    samples: PositiveInt | None = None
    least: PositiveInt | None = None
    test_images: PositiveInt | None = None
    validation_images: NonNegativeInt | None = None  # only the grid search's markets predict any
    probabilities: bool = False  # `main`'s markets always keep them, for Coverage's vote
    checkpoints: bool = True
    alpha: Positive = ALPHA
    loss: Annotated[str, AfterValidator(_loadable)] | None = None  # `file.py:function`


class MarketSetup(Section):
    """A row of a table: one market for each partition and seed, and the size of its teams."""

    dataset: str | None = None
    model: Models = ("lenet",)  # several make a mixed market
    m: Annotated[int, Field(ge=2)] | None = None  # None: as in `main`
    K: PositiveInt | None = None  # None: half of m
    partitions: Partitions = PARTITIONS


class ClientSweep(Section):
    """The same amount of data dealt to different numbers of clients, with K = m / 2."""

    dataset: str | None = None
    model: Models = ("lenet",)  # here each has markets of its own
    clients: Annotated[tuple[Annotated[int, Field(ge=2)], ...], Field(min_length=1)]
    partitions: Partitions = PARTITIONS


class Enumeration(Section):
    """Table 7's market, small enough to try every team. Overriding m or K leaves it alone."""

    dataset: str | None = None
    model: Models = ("lenet",)
    clients: Annotated[int, Field(ge=2, le=MOST_ENUMERATED)] = 10
    members: PositiveInt = 5
    partitions: Partitions = ("noniid-lds",)
    seed_count: SeedCount | None = None  # seeds from 0 up, in place of the section's

    def setup(self) -> MarketSetup:
        common = self.model_dump(include={"dataset", "model", "partitions"})
        return MarketSetup(m=self.clients, K=self.members, **common)


class OneshotSection(Section):
    """An experiment whose setup is left out uses the `main` markets."""

    training: MarketTraining = MarketTraining()
    main: MarketSetup  # notebooks 02 and 05
    filtering: MarketSetup | None = None  # Figure 1, Table 9, the grid search
    layers: MarketSetup | None = None  # Figure 4
    reductions: MarketSetup | None = None  # Figure 5
    clusterings: MarketSetup | None = None  # Table 10
    team_sizes: MarketSetup | None = None  # Figure 3
    shared_start: MarketSetup | None = None  # the control with one initial model for all
    ensembles: tuple[MarketSetup, ...] = ()  # Table 6
    timing: tuple[MarketSetup, ...] = ()  # Tables 2 to 4
    enumeration: Enumeration = Enumeration()
    sweeps: Annotated[tuple[ClientSweep, ...], Field(min_length=1)]
    shared_oracle: bool = False  # homo's Oracle, on homo's test set, stands for every partition
    kernels: tuple[Kernel, ...] = ("linear", "rbf")
    timed_images: PositiveInt = 1000
    seed_count: SeedCount | None = None  # seeds from 0 up, in place of the profile's
    draws: PositiveInt = 20  # a selector that draws at random is scored by its mean over these

    def sizes(self, setup: MarketSetup) -> tuple[int, int]:
        """A setup's m and K, with the defaults filled in."""
        m = setup.m or self.main.m
        if m is None:
            raise ValueError("main has no m. Give the number of clients.")
        return m, setup.K or m // 2

    def samples_each(self, m: int) -> int | None:
        """The mean client's size at which m clients hold as much data in all as `main`'s do."""
        each, (main, _) = self.training.samples, self.sizes(self.main)
        return each and max(1, each * main // m)

    def sweep_setups(self) -> list[MarketSetup]:
        """A setup for each architecture and number of clients in `sweeps`."""
        return [
            MarketSetup(dataset=sweep.dataset, model=(model,), m=m, partitions=sweep.partitions)
            for sweep in self.sweeps
            for model in sweep.model
            for m in sweep.clients
        ]

    def with_row(self, row: object) -> Self:
        """Keep one row of Table 6, counted from 1."""
        if type(row) is not int or not 1 <= row <= len(self.ensembles):
            rows = len(self.ensembles)
            raise InputError(
                f"row is {row!r}, but oneshot.ensembles has {rows} rows. Give 1 to {rows}."
            )
        return self.model_copy(update={"ensembles": (self.ensembles[row - 1],)})

    def with_team_size(self, K: int | None, used: Collection[str]) -> Self:
        """Give K to the used setups that have so many clients. Smaller ones keep their own K.

        A profile's own K that exceeds a changed m falls back to half of m.
        """
        check("K", K, Count | None)
        used = {name if getattr(self, name) else "main" for name in used}
        changed = {}
        fitting, too_small = [], []
        for name in SETUPS:
            rows = []
            for setup in self._setups(name):
                m, team = self.sizes(setup)
                if team > m:
                    setup = setup.model_copy(update={"K": None})
                if K and name in used and m >= K:
                    setup = setup.model_copy(update={"K": K})
                    fitting.append(setup)
                elif K and name in used:
                    too_small.append((m, self._market_name(name, setup)))
                rows.append(setup)
            several = isinstance(getattr(self, name), tuple)
            changed[name] = tuple(rows) if several else next(iter(rows), None)
        if too_small and not fitting:
            m, market = max(too_small)
            raise InputError(f"K is {K}, but {market} has {m} clients. Give a K from 1 to {m}.")
        return self.model_copy(update=changed)

    def _setups(self, name: str) -> tuple[MarketSetup, ...]:
        given = getattr(self, name)
        return (given,) if isinstance(given, MarketSetup) else given or ()

    def _market_name(self, name: str, setup: MarketSetup | Enumeration) -> str:
        return f"the {' + '.join(setup.model)} market of oneshot.{name}"

    @model_validator(mode="after")
    def _teams_fit(self, info: ValidationInfo) -> Self:
        small = self.enumeration
        teams = [(self._market_name("enumeration", small), small.clients, small.members)]
        for name in () if info.context == "overriding" else SETUPS:  # `with_team_size` mends those
            teams += [(self._market_name(name, s), *self.sizes(s)) for s in self._setups(name)]
        for market, m, K in teams:
            if m < K:
                raise ValueError(f"K is {K}, but {market} has {m} clients. Give a K from 1 to {m}.")
        return self


class FieldSetup(Section):
    """The setting of other one-shot papers: Dirichlet label skew, and every client in the team."""

    m: Annotated[int, Field(ge=2)] = 10
    alphas: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.1, 0.3, 0.5)
    training: MarketTraining = MarketTraining(batch_size=64, lr=0.01, least=10)
    seed_count: SeedCount | None = None  # seeds from 0 up, in place of the markets'


class CoverageSection(Section):
    """The team sizes at which Coverage is compared with DeDES, on the `main` markets."""

    field: FieldSetup | None = None
    K: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (3, 5, 10, 20, 50)

    def team_sizes(self, m: int) -> list[int]:
        """A profile's size above the number of models means all of them."""
        return sorted({min(K, m) for K in self.K})


class MarketProfile(BaseProfile):
    oneshot: OneshotSection
    coverage: CoverageSection
