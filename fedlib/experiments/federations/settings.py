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

from fedlib.data import DATASETS
from fedlib.data.partitions import ALPHA, DOMINANCE
from fedlib.errors import unknown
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


def _known_dataset(name: str) -> str:
    if name not in DATASETS and not name.lower().endswith(".npz"):
        raise unknown("dataset", name, [*DATASETS, "FILE.npz"])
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
RoundsByMethod = dict[Annotated[str, AfterValidator(_known_method)], PositiveInt]
NOT_TUNED = "Settings are not tuned."
BY_HAND = "Set by hand:"
COMPARED = (
    "pfedla",
    "heurpfedla",
    "pfedla-auto",
    "local",
    "fedavg",
    "fedavg-ft",
    "per-fedavg",
    "per-fedavg-hf",
    "pfedme",
    "pfedhn",
    "fedbn",
    "fedrep",
    "fedfomo",
)


class FederationSetup(Section):
    """A scale: how large a federation is, and how long it trains."""

    clients: Annotated[int, Field(ge=2)]
    """The number of clients."""
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the clients that is drawn to train in each round."""
    rounds: PositiveInt
    """The number of rounds."""
    rounds_of: dict[Partition, RoundsByMethod] = Field(default_factory=dict)
    """Another number of rounds for a method that is slow to level off under some partition, such as
    `{split1: {fedbn: 600}}`. Only notebook 09 reads it."""
    epochs: PositiveInt = 1
    """The passes that a client makes over its training images in one round."""
    samples: PositiveInt | None = None
    """The mean number of images that a client gets, before some are set aside for validation and
    testing. `null` follows `personal.client_images`, or else deals out the whole dataset."""
    train: Annotated[int, Field(ge=2)] | None = None
    """The most images that a client trains on, so that a cheap run can still have many test
    images. `null` sets no limit."""
    alpha: PositiveFloat = ALPHA
    """α, which sets how uneven the partitions `iid-dq` and `noniid-lds` are. Lower is more
    uneven."""
    dominance: PositiveInt = DOMINANCE
    """Under `split2`, a client's dominant classes have this many times the images of its other
    classes. The paper does not give the number."""
    evaluations: PositiveInt = 10
    """How often the clients are tested, at evenly spaced rounds. Each test is a point on a
    curve."""
    tuned: ByMethod = Field(default_factory=dict)
    """Each method's settings at this scale, such as `{local: {lr: 0.1}}`. `fedlib tune` writes
    these."""
    methods: tuple[MethodName, ...] = ()
    """The methods to compare at this scale, if all would take too long. An empty list takes
    `personal.methods`. Notebook 10 does not read it."""
    partitions: tuple[Partition, ...] = ()
    """The partitions to compare them on at this scale. An empty list takes `personal.partitions`.
    Notebook 10 does not read it."""
    seed_count: SeedCount | None = None
    """Use this many seeds, counted from 0, at this scale. `null` takes the profile's `seeds`."""
    one_seed: tuple[MethodName, ...] = ()
    """The methods that run only the first of those seeds, to save time. Notebook 10 does not read
    it."""


class Tuning(Section):
    """The federations on whose validation images `fedlib tune` chooses settings."""

    partitions: tuple[Partition, ...] = ()
    """The partitions to tune on. An empty list takes those on which the methods are compared."""
    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (100,)
    """The seeds to tune with. Keep them apart from the seeds whose results you report."""


class PersonalSection(Section):
    """pFedLA and its rivals. A learning rate can be written in four places. Within one file,
    `tuned` beats `fixed`, which beats `rates`, which beats `lr`. A file that extends it, or a
    parameter, wins over all four."""

    dataset: tuple[str, ...] = ()
    """The datasets, each of which gets its own panel in a figure. An empty list takes the one at
    the top of the profile."""
    model: Annotated[str, AfterValidator(_known_model)] = "lenet"
    """The architecture that all clients use."""
    batch_size: Annotated[int, Field(ge=2)] = 32
    """Images in one step of SGD."""
    partitions: Partitions = ("split1", "split2")
    """The ways of dealing the data out to the clients."""
    methods: Annotated[tuple[MethodName, ...], Field(min_length=1)] = COMPARED
    """The methods that notebook 09 compares. Name your own as `file.py:Name`."""
    readings: tuple[MethodName, ...] = ()
    """Methods that run beside `pfedla` wherever only some clients take part in a round. The paper
    does not say whose models are then mixed, and `pfedla-topm` and `pfedla-uploads` are two other
    ways to read it."""
    lr: PositiveFloat = 0.1
    """The clients' learning rate, for every method."""
    rates: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The learning rate for each dataset that needs another than `lr`, such as
    `{cifar10: 0.01}`."""
    client_images: dict[str, Annotated[int, Field(ge=10)]] = Field(default_factory=dict)
    """A client's images for each dataset, such as `{cifar10: 300}`, at any scale that sets no
    `samples`. As in the paper, 70% train and 30% test. Validation images come on top."""
    fixed: ByMethod = Field(default_factory=dict)
    """Each method's settings at every scale, such as `{ditto: {lam: 1}}`."""
    origin: str = NOT_TUNED
    """A sentence on how the methods' settings were chosen, which captions repeat."""
    few: FederationSetup | None = None
    """The small federation of notebook 09 (Figures 2 and 4). `null` leaves it out."""
    many: FederationSetup | None = None
    """The large federation of notebook 09 (Figures 3 and 5). `null` leaves it out."""
    heatmap: FederationSetup
    """The federation whose mixing weights notebook 10 draws (Figure 6)."""
    heatmap_rate: PositiveFloat | None = None
    """pFedLA's `hyper_lr` in notebook 10. The tuned value can give each client nearly all its
    weight, which leaves nothing to see of its peers. `null` takes the tuned value."""
    calibration: tuple[Annotated[int, Field(ge=2)], ...] = ()
    """Numbers of training images for a client. Notebook 09 trains clients alone at each, to infer
    how many the paper's clients had. An empty list leaves that out."""
    dominances: tuple[PositiveInt, ...] = ()
    """Values of `dominance`. Notebook 09 trains clients alone at each, to infer the paper's. An
    empty list leaves that out."""
    M: tuple[PositiveInt, ...] = (4, 5, 7, 9)
    """The numbers of clients that `pfedla-topm` mixes in notebook 09's Table 1, at the scale `many`
    under `split1`. An empty list leaves that out."""
    k: tuple[NonNegativeInt, ...] = (0, 1, 2, 3, 4, 5)
    """The numbers of layers that a `heurpfedla` client keeps for itself in notebook 09, at the
    scale `few` under `split1`. An empty list leaves that out."""
    tuning: Tuning = Tuning()
    """The data that `fedlib tune` uses."""
    by_dataset: dict[Annotated[str, AfterValidator(_known_dataset)], dict[str, Any]] = Field(
        default_factory=dict
    )
    """For one dataset, other values of any of the keys above, such as
    `{cifar100: {few: {rounds: 60}, many: null}}`. They win over this file's. A file that extends
    it, or a parameter, wins over them."""

    def methods_at(self, setup: FederationSetup) -> list[Any]:
        """The methods that are compared at one scale."""
        names = list(setup.methods or self.methods)
        if "pfedla" in names and setup.participation < 1:
            names += self.readings
        return list(dict.fromkeys(names))  # each once, in order

    def _compared_scales(self) -> list[FederationSetup]:
        return [setup for setup in (self.few, self.many) if setup is not None]

    def untuned(self) -> list[str]:
        """The compared methods that have no tuned settings, at a scale where others have."""
        return [
            make_method(name).label
            for setup in self._compared_scales()
            for name in self.methods_at(setup)
            if setup.tuned and name not in setup.tuned
        ]

    def set_by_hand(self) -> str:
        """The end of `origin`, which names the settings that the user gave. It may be empty."""
        _, heading, settings = self.origin.partition(BY_HAND)
        return heading + settings

    def has_own_rate(self, setup: FederationSetup, name: Any) -> bool:
        """Whether `lr` and `rates` are hidden for this method at this scale."""
        return "lr" in self.fixed.get(name, {}) or "lr" in setup.tuned.get(name, {})

    def every_method_has_a_rate(self) -> bool:
        """Whether methods are compared, and `lr` is hidden for all of them."""
        own = [
            self.has_own_rate(setup, name)
            for setup in self._compared_scales()
            for name in self.methods_at(setup)
        ]
        return bool(own) and all(own)

    def partitions_at(self, setup: FederationSetup) -> tuple[str, ...]:
        """The partitions that they are compared on."""
        return setup.partitions or self.partitions


class Schedule(Section):
    """How notebook 17 runs one method on one size of federation. A client trains for one epoch in
    each round."""

    clients: Annotated[int, Field(ge=2)]
    """The number of clients."""
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the clients that is drawn to train in each round."""
    method: MethodName
    """The method."""
    settings: dict[str, Any]
    """The method's settings, such as `{lr: 0.1}`."""
    rounds: PositiveInt
    """The number of rounds."""
    rounds_if_larger: PositiveInt | None = None
    """The number of rounds under the protocol with larger clients. Their epochs have more steps,
    so they need fewer. `null` takes `rounds`."""


class ProtocolSection(Section):
    """A protocol is a way in which pFedLA's authors may have set up their experiment. Notebook 17
    tries several, to see which would give the published accuracies."""

    schedules: tuple[Schedule, ...] = ()
    """The runs to make under each protocol. `pools` and `sizes` are tried on the first alone. With
    an empty list, nothing is trained."""
    made_for: str = "fashion-mnist"
    """The dataset that the sizes below suit. If the profile has another, nothing is trained."""
    images: Annotated[int, Field(ge=10)] = 100
    """A client's images, of which 70% train and 30% test."""
    pool: PositiveInt = 50
    """Under one protocol all clients draw their images from one small pool, and so share some.
    This is the pool's number of images of each class. Set it to the value in `pools` that came
    nearest to the paper."""
    pools: tuple[PositiveInt, ...] = ()
    """Values of `pool` to try, to see which comes nearest to the published accuracies."""
    larger: Annotated[int, Field(ge=6)] = 416
    """Under another protocol the clients have more data. This is their number of training images.
    Set it to the value in `sizes` that came nearest to the paper."""
    sizes: tuple[Annotated[int, Field(ge=6)], ...] = ()
    """Values of `larger` to try, to see which comes nearest to the published accuracies."""
    swapped: str | None = None
    """A dataset that may have been loaded in place of the named one. `null` leaves that protocol
    out."""
    swapped_images: Annotated[int, Field(ge=10)] | None = None
    """A client's images under that protocol. Set it to the value in `swapped_sizes` that came
    nearest to the paper. `null` takes `images`."""
    swapped_sizes: tuple[Annotated[int, Field(ge=10)], ...] = ()
    """Values of `swapped_images` to try, with the first schedule of `local`."""
    controls: dict[str, tuple[Schedule, ...]] = Field(default_factory=dict)
    """Other datasets of the paper's, each with the runs to make on it. They show whether a protocol
    would fit those columns too. A client's size there comes from `personal.client_images`."""


class FederationProfile(BaseProfile):
    personal: PersonalSection
    """pFedLA's experiments, in notebooks 09 and 10."""
    protocols: ProtocolSection = ProtocolSection()
    """Other ways in which pFedLA's experiment may have been run, in notebook 17."""
