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

from fedlib.cohort.precision import Precision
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
    "one_market",
)


def _known(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        label(name)
    return names


def _loadable(name: str) -> str:
    load_plugin(name)
    return name


Models = Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(_known)]


# `market_job` passes these on by name, so each must be a field of `MarketJob` too.
class MarketTraining(Section):
    """How the clients of a market train, and what is kept of their models."""

    epochs: PositiveInt = 200
    """Passes over a client's training images. The client uploads its model from the epoch that
    was most accurate on its validation images."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Images in one step of SGD."""
    lr: Positive = 0.1
    """The learning rate of the first epoch. It then falls towards zero along a cosine."""
    momentum: Annotated[Rate, Field(lt=1)] = 0.9
    """SGD's momentum."""
    weight_decay: Rate = 5e-4
    """SGD's weight decay."""
    samples: PositiveInt | None = None
    """The mean number of images that a client gets, before some are set aside for validation and
    testing. `null` deals out the whole dataset."""
    least: PositiveInt | None = None
    """The fewest images that a client may get. `null` takes the partition's own minimum."""
    test_images: PositiveInt | None = None
    """Teams are tested on all clients' test images together. This keeps only so many of them,
    drawn at random, and `null` keeps all."""
    validation_images: NonNegativeInt | None = None
    """The same limit for the clients' validation images together. Only notebook 03's search for
    DeDES's settings and DENSE's learning curve use that set."""
    probabilities: bool = False
    """Whether to keep each model's class probabilities as well as its answers. Every vote but
    DeDES's needs them, so the markets of `oneshot.main` and `coverage` always keep them."""
    checkpoints: bool = True
    """Whether to keep each model's weights in a file. `false` saves disk, and keeps only the
    answers and the layers that selection reads. Notebooks 07 and 12 always keep the files."""
    alpha: Positive = ALPHA
    """α, which sets how uneven the partitions `iid-dq` and `noniid-lds` are. Lower is more
    uneven."""
    loss: Annotated[str, AfterValidator(_loadable)] | None = None
    """A training loss of your own, as `file.py:function`. `null` is cross-entropy."""
    precision: Precision = "float32"
    """The kind of number that the layers compute with while a client trains. `bfloat16` is
    shorter, and trains [the large networks faster](performance.md#shorter-numbers) on some CPUs."""


class MarketSetup(Section):
    """A setup says which markets to train: one for each of its partitions and each seed."""

    dataset: str | None = None
    """The dataset. `null` takes the one at the top of the profile."""
    model: Models = ("lenet",)
    """The clients' architecture. If you list several, the clients take them in turn."""
    m: Annotated[int, Field(ge=2)] | None = None
    """The number of clients, and so of models. `null` takes `oneshot.main.m`, which must be
    given."""
    K: PositiveInt | None = None
    """The number of models in a team, at most `m`. `null` is half of `m`, rounded down."""
    partitions: Partitions = PARTITIONS
    """The ways of dealing the data out to the clients."""


class ClientSweep(Section):
    """The same amount of data is dealt to different numbers of clients. A team is half of them."""

    dataset: str | None = None
    """The dataset. `null` takes the one at the top of the profile."""
    model: Models = ("lenet",)
    """The architectures. Here they are not mixed: each gets markets of its own."""
    clients: Annotated[tuple[Annotated[int, Field(ge=2)], ...], Field(min_length=1)]
    """The numbers of clients to try."""
    partitions: Partitions = PARTITIONS
    """The ways of dealing the data out to the clients."""


class Enumeration(Section):
    """A market so small that every possible team can be tried. The parameters `m` and `K` leave
    it alone."""

    dataset: str | None = None
    """The dataset. `null` takes the one at the top of the profile."""
    model: Models = ("lenet",)
    """The clients' architecture. If you list several, the clients take them in turn."""
    clients: Annotated[int, Field(ge=2, le=MOST_ENUMERATED)] = 10
    """The number of clients. Each one more doubles the number of teams."""
    members: PositiveInt = 5
    """The number of models that DeDES and its rivals pick, at most `clients`."""
    partitions: Partitions = ("noniid-lds",)
    """The ways of dealing the data out to the clients."""
    seed_count: SeedCount | None = None
    """Use this many seeds, counted from 0. `null` takes the seeds of the other markets."""

    def setup(self) -> MarketSetup:
        common = self.model_dump(include={"dataset", "model", "partitions"})
        return MarketSetup(m=self.clients, K=self.members, **common)


class OneshotSection(Section):
    """The markets of DeDES's experiments. An experiment whose setup is `null` or an empty list
    uses the `main` markets."""

    training: MarketTraining = MarketTraining()
    """How the clients of all these markets train."""
    main: MarketSetup
    """The markets of notebooks 02, 05 and 11."""
    filtering: MarketSetup | None = None
    """The markets on which notebook 03 drops weak models and searches for DeDES's settings
    (Figure 1 and Table 9)."""
    layers: MarketSetup | None = None
    """The markets on which notebook 04 asks which layer best describes a model (Figure 4)."""
    reductions: MarketSetup | None = None
    """The markets on which notebook 04 compares ways to shorten that description (Figure 5)."""
    clusterings: MarketSetup | None = None
    """The markets on which notebook 05 compares clustering algorithms (Table 10)."""
    team_sizes: MarketSetup | None = None
    """The markets on which notebook 06 tries teams of several sizes (Figure 3)."""
    shared_start: MarketSetup | None = None
    """The markets that notebook 06 trains again with one initial model for all clients, to give
    the averaging of weights a fair chance."""
    ensembles: tuple[MarketSetup, ...] = ()
    """The markets of the main comparison, in notebook 06 (Table 6). Each setup in the list is a
    row, and the parameter `row` picks one by its place, counted from 1."""
    timing: tuple[MarketSetup, ...] = ()
    """The markets on which notebook 08 times selecting and predicting (Tables 2 to 4)."""
    one_market: MarketSetup = MarketSetup(partitions=("noniid-lds",))
    """The market that notebook 18 studies in depth. Only the first partition and seed are used."""
    enumeration: Enumeration = Enumeration()
    """The small markets in which notebook 06 ranks a team among all possible ones (Table 7)."""
    sweeps: Annotated[tuple[ClientSweep, ...], Field(min_length=1)]
    """The markets on which notebook 06 varies the number of clients."""
    shared_oracle: bool = False
    """The Oracle is a yardstick: one model that is trained on all clients' data. `true` saves time
    by training and testing it only under `homo`, and reusing that score for the others."""
    kernels: tuple[Kernel, ...] = ("linear", "rbf")
    """The kernels with which Figure 5 tries kernel PCA."""
    timed_images: PositiveInt = 1000
    """The most test images on which notebook 08 times a prediction."""
    seed_count: SeedCount | None = None
    """Use this many seeds, counted from 0, for these markets. `null` takes the profile's
    `seeds`."""
    draws: PositiveInt = 20
    """A way of selecting that involves chance picks this many teams, and is scored by their mean
    accuracy."""

    def sizes(self, setup: MarketSetup) -> tuple[int, int]:
        """A setup's m and K, with the defaults filled in."""
        m = setup.m or self.main.m
        if m is None:
            raise ValueError("main has no m. Give the number of clients.")
        return m, setup.K or m // 2

    def samples_each(self, m: int) -> int | None:
        """The mean client's size at which m clients hold as much data in all as `main`'s do."""
        main_clients, _ = self.sizes(self.main)
        if self.training.samples is None:  # the whole dataset is dealt out, whatever m is
            return None
        return max(1, self.training.samples * main_clients // m)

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
        changed: dict[str, tuple[MarketSetup, ...] | MarketSetup] = {}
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
            if isinstance(getattr(self, name), tuple):
                changed[name] = tuple(rows)
            elif rows:  # a single setup, unless the profile leaves it out
                changed[name] = rows[0]
        if too_small and not fitting:
            m, market = max(too_small)
            raise InputError(f"K is {K}, but {market} has {m} clients. Give a K from 1 to {m}.")
        return self.model_copy(update=changed)

    def _setups(self, name: str) -> tuple[MarketSetup, ...]:
        """The setups under one of the names in `SETUPS`: none, one or several."""
        given = getattr(self, name)
        if isinstance(given, MarketSetup):
            return (given,)
        return given or ()

    def _market_name(self, name: str, setup: MarketSetup | Enumeration) -> str:
        return f"the {' + '.join(setup.model)} market of oneshot.{name}"

    @model_validator(mode="after")
    def _teams_fit(self, info: ValidationInfo) -> Self:
        small = self.enumeration
        teams = [(self._market_name("enumeration", small), small.clients, small.members)]
        # Parameters may lower m below a setup's K, which `with_team_size` mends afterwards.
        if info.context != "overriding":
            for name in SETUPS:
                for setup in self._setups(name):
                    teams.append((self._market_name(name, setup), *self.sizes(setup)))
        for market, m, K in teams:
            if m < K:
                raise ValueError(f"K is {K}, but {market} has {m} clients. Give a K from 1 to {m}.")
        return self


class FieldSetup(Section):
    """The setting in which other one-shot papers report: the partition `noniid-lds`, the dataset's
    own test images, and every client in the team."""

    dataset: str | None = None
    """The dataset. `null` takes the one at the top of the profile."""
    model: Models = ("lenet-plain",)
    """The clients' architecture. If you list several, the clients take them in turn."""
    shared_start: bool = False
    """Whether all clients start from one initial model, instead of one each."""
    m: Annotated[int, Field(ge=2)] = 10
    """The number of clients."""
    alphas: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.1, 0.3, 0.5)
    """The values of α to try, in place of `training.alpha`. Lower is more uneven."""
    training: MarketTraining = MarketTraining(batch_size=64, lr=0.01, least=10)
    """How these clients train. Every built-in profile sets this section, so if you extend one,
    the keys that you leave out keep its values."""
    seed_count: SeedCount | None = None
    """Use this many seeds, counted from 0. `null` takes the seeds of the other markets."""


class CoverageSection(Section):
    """Our own method, Coverage. Notebook 11 compares it with DeDES, and notebook 19 tries it on
    data that it was not fitted to."""

    field: FieldSetup | None = None
    """Further markets, for setting Coverage beside other papers' published results. `null` leaves
    them out."""
    other_data: tuple[FieldSetup, ...] = ()
    """The markets of notebook 19, with a setup for each dataset."""
    K: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (3, 5, 10, 20, 50)
    """The team sizes to try on the markets of `oneshot.main`. A size above the number of models
    means all of them."""

    def team_sizes(self, m: int) -> list[int]:
        """A profile's size above the number of models means all of them."""
        return sorted({min(K, m) for K in self.K})


class MarketProfile(BaseProfile):
    oneshot: OneshotSection
    """DeDES's experiments, in notebooks 01 to 06 and 08."""
    coverage: CoverageSection
    """Our own way to pick a team, in notebooks 11 and 19."""
