"""The profile's `oneshot` section: which markets notebooks 02 to 06 and 08 train, and how."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from fedlib.models import label
from fedlib.oneshot.represent import Kernel
from fedlib.oneshot.search import MOST_ENUMERATED
from fedlib.runs.section import Section

Partition = Literal["homo", "iid-dq", "noniid-lds", "noniid-lk", "natural"]
Partitions = Annotated[tuple[Partition, ...], Field(min_length=1)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]

PARTITIONS: tuple[Partition, ...] = ("homo", "iid-dq", "noniid-lds", "noniid-lk")


def _known(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        label(name)
    return names


Models = Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(_known)]


class Training(Section):
    """How every market is trained and kept. These are `MarketJob`'s fields."""

    epochs: PositiveInt = 200
    batch_size: Annotated[int, Field(ge=2)] = 128
    lr: Annotated[Rate, Field(gt=0)] = 0.1
    momentum: Annotated[Rate, Field(lt=1)] = 0.9
    weight_decay: Rate = 5e-4
    samples: PositiveInt | None = None
    least: PositiveInt | None = None
    test_images: PositiveInt | None = None
    validation_images: NonNegativeInt | None = None  # only the grid search's markets predict any
    probabilities: bool = False
    checkpoints: bool = True


class Setup(Section):
    """A row of a table: one market for each partition and seed, and the size of its teams."""

    dataset: str | None = None
    model: Models = ("lenet",)  # several make a mixed market
    m: Annotated[int, Field(ge=2)] | None = None  # None: as in `main`
    K: PositiveInt | None = None  # None: half of m
    partitions: Partitions = PARTITIONS


class Sweep(Section):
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


class Oneshot(Section):
    """An experiment whose setup is left out uses the `main` markets."""

    training: Training = Training()
    main: Setup  # notebooks 02 and 05
    filtering: Setup | None = None  # Figure 1, Table 9, the grid search
    layers: Setup | None = None  # Figure 4
    reductions: Setup | None = None  # Figure 5
    team_sizes: Setup | None = None  # Figure 3
    shared_start: Setup | None = None  # the control with one initial model for all
    ensembles: tuple[Setup, ...] = ()  # Table 6
    timing: tuple[Setup, ...] = ()  # Tables 2 to 4
    enumeration: Enumeration = Enumeration()
    sweeps: Annotated[tuple[Sweep, ...], Field(min_length=1)]
    shared_oracle: bool = False  # homo's Oracle, on homo's test set, stands for every partition
    kernels: tuple[Kernel, ...] = ("linear", "rbf")
    timed_images: PositiveInt = 1000

    def sizes(self, setup: Setup) -> tuple[int, int]:
        """A setup's m and K, with the defaults filled in."""
        m = setup.m or self.main.m
        if m is None:
            raise ValueError("main has no m. Give the number of clients.")
        return m, setup.K or m // 2

    @model_validator(mode="after")
    def _teams_fit(self) -> Self:
        single = [self.main, self.filtering, self.layers, self.reductions, self.team_sizes]
        setups = [*single, self.shared_start, *self.ensembles, *self.timing]
        sizes = [self.sizes(setup) for setup in setups if setup]
        for m, K in [*sizes, (self.enumeration.clients, self.enumeration.members)]:
            if m < K:
                raise ValueError(f"K is {K}, but there are {m} clients. Give a K from 1 to {m}.")
        return self
