"""The profile's `personal` and `protocols`: what notebooks 09, 10 and 17 run."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
)

from fedlib.data.partitions import ALPHA
from fedlib.experiments.markets.settings import Partition, Partitions
from fedlib.models import label
from fedlib.personal import make_method
from fedlib.runs.profile import BaseProfile, Section, SeedCount


def _known_method(name: Any) -> Any:
    make_method(name)
    return name


def _known_model(name: str) -> str:
    label(name)
    return name


def _valid(by_method: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    for name, settings in by_method.items():
        make_method(name, **settings)
    return by_method


# A name, or the class itself if a cell defines it.
MethodName = Annotated[
    Any,
    AfterValidator(_known_method),
    PlainSerializer(lambda name: getattr(name, "__name__", name), when_used="json"),
]
ByMethod = Annotated[dict[str, dict[str, Any]], AfterValidator(_valid)]
NOT_TUNED, BY_HAND = "Settings are not tuned.", "Set by hand:"
COMPARED = (
    *("pfedla", "heurpfedla", "pfedla-auto", "local", "fedavg", "fedavg-ft", "per-fedavg"),
    *("per-fedavg-hf", "pfedme", "pfedhn", "fedbn", "fedrep", "fedfomo"),
)


class FederationSetup(Section):
    """The size and schedule of a federation."""

    clients: Annotated[int, Field(ge=2)]
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    rounds: PositiveInt
    epochs: PositiveInt = 1
    samples: PositiveInt | None = None
    """Images per client, before the 60/10/30 split. None deals out the whole dataset."""
    train: Annotated[int, Field(ge=2)] | None = None
    """A cap on each client's training images."""
    alpha: PositiveFloat = ALPHA
    """The Dirichlet partitions' concentration."""
    evaluations: PositiveInt = 10
    """Points on a curve."""
    tuned: ByMethod = Field(default_factory=dict)
    """What `fedlib tune` chose at this scale."""
    methods: tuple[MethodName, ...] = ()
    """These and `partitions` replace the section's, at a scale where all would take too long."""
    partitions: tuple[Partition, ...] = ()
    seed_count: SeedCount | None = None
    """Seeds from 0 up, in place of the profile's."""


class Tuning(Section):
    """The federations whose validation data `fedlib tune` uses."""

    partitions: tuple[Partition, ...] = ()
    """By default, those that are reported."""
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (100,)


class PersonalSection(Section):
    """Within one file, the narrower of a method's settings wins: `tuned`, `fixed`, `rates`, `lr`.

    A file that extends it, or a parameter, wins over all of them.
    """

    dataset: tuple[str, ...] = ()
    """A panel for each. By default, the profile's dataset."""
    model: Annotated[str, AfterValidator(_known_model)] = "lenet"
    batch_size: Annotated[int, Field(ge=2)] = 32
    partitions: Partitions = ("split1", "split2")
    methods: Annotated[tuple[MethodName, ...], Field(min_length=1)] = COMPARED
    readings: tuple[MethodName, ...] = ()
    """Other readings of pFedLA, which run beside it where only some clients take part."""
    lr: PositiveFloat = 0.1
    rates: dict[str, PositiveFloat] = Field(default_factory=dict)
    """By dataset, where it differs from `lr`."""
    client_images: dict[str, Annotated[int, Field(ge=10)]] = Field(default_factory=dict)
    """By dataset, a client's images at any scale that sets no `samples`, split 70/30 as published.
    Its validation images come on top."""
    fixed: ByMethod = Field(default_factory=dict)
    origin: str = NOT_TUNED
    """Where the methods' settings come from. Captions repeat it."""
    few: FederationSetup | None = None
    """Figures 2 and 4, and the sweep of HeurpFedLA's k."""
    many: FederationSetup | None = None
    """Figures 3 and 5, and Table 1."""
    heatmap: FederationSetup
    heatmap_rate: PositiveFloat | None = None
    """Figure 6's η_h, in place of a tuned one that would leave only a diagonal to look at."""
    calibration: tuple[Annotated[int, Field(ge=2)], ...] = ()
    """The training images a client at which Local is set beside its published accuracy."""
    M: tuple[PositiveInt, ...] = (4, 5, 7, 9)
    k: tuple[NonNegativeInt, ...] = (0, 1, 2, 3, 4, 5)
    tuning: Tuning = Tuning()

    def methods_at(self, setup: FederationSetup) -> list[Any]:
        """The methods that are compared at one scale."""
        names = setup.methods or self.methods
        readings = self.readings if "pfedla" in names and setup.participation < 1 else ()
        return list(dict.fromkeys([*names, *readings]))

    def origin_of_compared(self) -> str:
        """`origin`, and which of the compared methods it is not true of."""
        untuned = dict.fromkeys(
            make_method(name).label
            for setup in filter(None, (self.few, self.many))
            for name in self.methods_at(setup)
            if setup.tuned and name not in setup.tuned
        )
        return f"{self.origin} Not tuned: {', '.join(untuned)}." if untuned else self.origin

    def set_by_hand(self) -> str:
        """The end of `origin`, which names the settings that the user gave. It may be empty."""
        _, heading, settings = self.origin.partition(BY_HAND)
        return heading + settings

    def has_own_rate(self, setup: FederationSetup, name: Any) -> bool:
        """Whether `lr` and `rates` are hidden for this method at this scale."""
        return "lr" in self.fixed.get(name, {}) | setup.tuned.get(name, {})

    def every_method_has_a_rate(self) -> bool:
        """Whether methods are compared, and `lr` is hidden for all of them."""
        setups = filter(None, (self.few, self.many))
        own = [
            self.has_own_rate(setup, name) for setup in setups for name in self.methods_at(setup)
        ]
        return bool(own) and all(own)

    def partitions_at(self, setup: FederationSetup) -> tuple[str, ...]:
        """The partitions that they are compared on."""
        return setup.partitions or self.partitions


class Schedule(Section):
    """How notebook 17 runs one method at one scale, with one local epoch a round."""

    clients: Annotated[int, Field(ge=2)]
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    method: MethodName
    settings: dict[str, Any]
    rounds: PositiveInt
    rounds_if_larger: PositiveInt
    """A larger client's epoch has more steps, so it needs fewer."""


class ProtocolSection(Section):
    """The candidates for the published protocol. Without `schedules`, none is run."""

    schedules: tuple[Schedule, ...] = ()
    """The free values are fitted on the first."""
    made_for: str = "fashion-mnist"
    """The sizes here suit one dataset. With any other, none is run."""
    images: Annotated[int, Field(ge=10)] = 100
    """A client's, split 70/30."""
    pool: PositiveInt = 50
    """Images a class in the shared pool: the one of `pools` that fits best."""
    pools: tuple[PositiveInt, ...] = ()
    larger: Annotated[int, Field(ge=6)] = 416
    """A larger client's training images: the one of `sizes` that fits best."""
    sizes: tuple[Annotated[int, Field(ge=6)], ...] = ()
    swapped: str | None = None
    """The dataset that may have been loaded in place of the named one."""


class FederationProfile(BaseProfile):
    personal: PersonalSection
    protocols: ProtocolSection = ProtocolSection()
