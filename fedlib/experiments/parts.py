"""The settings that each part of a notebook reads, which tell whether a change has any effect.

A key is the path to a setting in the profile, such as ("oneshot", "main", "m"). A test changes
every setting in every notebook, and checks that the jobs change just where this file says they do.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from fedlib.errors import choose
from fedlib.experiments.federations.settings import FederationSetup
from fedlib.experiments.markets.settings import SETUPS
from fedlib.experiments.profile import PLACES, Profile
from fedlib.runs.profile import Key

# Names of settings, parted by spaces.
_DEALING = "samples least alpha"
_TRAINING = f"{_DEALING} epochs batch_size lr momentum weight_decay loss precision test_images"
_SCHEDULE = "clients participation rounds epochs samples train"
_DIRICHLET = {"iid-dq", "noniid-lds"}


@dataclass(frozen=True)
class Part:
    """Some of a notebook's runs.

    Attributes:
        reads: The keys of the profile that decide them, each with all that lies under it.
        ignores: The reason why each of these names has no effect here. A key with such a name
            counts only if `reads` lists that very key.
        m, K: For a market, its numbers of clients and of team members.
    """

    reads: list[Key]
    ignores: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    m: int | None = None
    K: int | None = None

    def takes(self, key: Key) -> bool:
        """Whether a new value of this key changes these runs."""
        if key[-1] in self.ignores:
            return key in self.reads
        # Either may lie under the other: a new oneshot.main changes oneshot.main.m.
        return any(key[: len(read)] == read[: len(key)] for read in self.reads)

    def also(self, reads: Iterable[Key] = (), /, **ignores: str) -> "Part":
        """The same part, with more that it reads or ignores."""
        return replace(self, reads=[*self.reads, *reads], ignores={**self.ignores, **ignores})


def parts_of(profile: Profile, sections: Mapping[str, str]) -> list[Part]:
    """The parts behind a notebook's {name: section}. Each row of a table is one."""
    parts = []
    for name, section in sections.items():
        parts_under = choose("section", section, _SECTIONS)
        if section.startswith("personal."):
            rows = _over_datasets(profile, parts_under)
        else:
            rows = parts_under(profile)
        for number, part in enumerate(rows, 1):
            parts.append(replace(part, name=f"{name} row {number}" if len(rows) > 1 else name))
    return parts


def _over_datasets(profile: Profile, parts_under: Callable[[Profile], list[Part]]) -> list[Part]:
    """One part that reads whatever it does on any dataset, or none if it runs on no dataset."""
    reads: list[Key] = []
    ignores: dict[str, str] = {}
    for dataset, on_it in profile.on_each_dataset().items():
        for part in parts_under(on_it):
            reads += part.reads
            for section, *key in part.reads:
                if section == "personal":  # the dataset may have its own value of that key
                    reads.append(("personal", "by_dataset", dataset, *key))
            ignores.update(part.ignores)
    return [Part(reads, ignores)] if reads else []


def _keys(place: str | Key, names: str) -> list[Key]:
    """The keys of several settings in one place: `_keys("a.b", "x y")` gives a.b.x and a.b.y."""
    holder = tuple(place.split(".")) if isinstance(place, str) else place
    return [(*holder, name) for name in names.split()]


def _without(reads: list[Key], name: str) -> list[Key]:
    return [key for key in reads if key[-1] != name]


def _dealt(reads: list[Key], partitions: Iterable[str]) -> Part:
    """A part whose data is dealt out by these partitions, which decide whether `alpha` matters."""
    if _DIRICHLET & set(partitions):
        return Part(reads)
    why = "only the partitions iid-dq and noniid-lds have one"
    return Part(_without(reads, "alpha"), {"alpha": why})


def _rows(profile: Profile, name: str) -> list[tuple[Key, Any]]:
    """The setups under one name of `oneshot`, with their keys. If it has none, `main` is used."""
    found = getattr(profile.oneshot, name)
    if not found:
        return _rows(profile, "main")
    if isinstance(found, tuple):
        return [(("oneshot", name, row), setup) for row, setup in enumerate(found)]
    return [(("oneshot", name), found)]


def _markets(profile: Profile, name: str, shared: str = "draws", **ignores: str) -> list[Part]:
    """A part for each setup. `shared` names what they read from `oneshot` itself."""
    parts = []
    for key, setup in _rows(profile, name):
        reads = [key, *_keys("oneshot.training", _TRAINING), *_keys("oneshot", shared)]
        reads += _keys("oneshot", "seed_count")
        if not getattr(profile.oneshot, name):  # leaving it out is a setting too
            reads += _keys("oneshot", name)
        if name != "shared_start":
            reads += _keys("oneshot.training", "checkpoints")
        if name == "filtering":
            reads += _keys("oneshot.training", "validation_images")
        m = K = None
        if name in SETUPS:
            m, K = profile.oneshot.sizes(setup)
            follows_main = setup.m is None
        else:  # its clients share as much data as `main`'s have
            follows_main = profile.oneshot.training.samples is not None
        if follows_main:
            reads += _keys("oneshot.main", "m")
        part = _dealt(reads, setup.partitions).also(**ignores)
        parts.append(replace(part, m=m, K=K))
    return parts


def _most_mixed(profile: Profile) -> list[Part]:
    """Figure 2 shows the row of Table 6 that has the most architectures."""
    counts = [len(setup.model) for _, setup in _rows(profile, "ensembles")]
    parts = _markets(profile, "ensembles", shared="")
    return [parts[counts.index(max(counts))]]


def _partitions(profile: Profile) -> list[Part]:
    """Notebook 01 deals `main` out in every way, and lists the other markets."""
    rows = [key for name in (*SETUPS, "sweeps") for key, _ in _rows(profile, name)]
    return [Part(rows + _keys("oneshot.training", _DEALING), {"K": "no team is chosen"})]


def _coverage(profile: Profile) -> list[Part]:
    """Notebook 11 tries several team sizes on the `main` markets."""
    (part,) = _markets(profile, "main")
    return [replace(part, m=None, K=None).also(_keys("coverage", "K"))]


def _one_market(profile: Profile) -> list[Part]:
    (part,) = _markets(profile, "one_market", checkpoints="it never keeps the weights")
    return [replace(part, reads=_without(part.reads, "checkpoints"))]


def _field(profile: Profile, name: str = "field") -> list[Part]:
    if not getattr(profile.coverage, name):
        return []
    ignores = dict.fromkeys(("m", "K", "model", "alpha", "partitions"), "it is set up as published")
    return [Part(_keys("coverage", name), ignores)]


def _dense(profile: Profile) -> list[Part]:
    reads = _keys("dense", "dataset model m partitions recipe")
    reads += _keys("dense.training", f"{_TRAINING} validation_images")
    return [_dealt(reads, profile.dense.partitions)]


def _privacy(profile: Profile) -> list[Part]:
    section = profile.privacy
    reads: list[Key] = [("privacy",), *_keys("oneshot.training", _TRAINING)]
    if section.epochs:  # the section's own epochs take the place of the markets'
        reads = _without(reads, "epochs")
    reads += _keys("oneshot.main", "dataset model")
    if not section.m:
        reads += _keys("oneshot.main", "m")
    return [_dealt(reads, [section.partition])]


def _protocols(profile: Profile) -> list[Part]:
    if not profile.protocols.schedules or profile.protocols.made_for != profile.dataset:
        return []
    sizes = [("personal", "client_images", dataset) for dataset in profile.protocols.controls]
    return [Part([("protocols",), *_keys("personal", "model batch_size"), *sizes])]


def _federation(profile: Profile, scale: str, methods: list[Any]) -> Part:
    """These methods at one scale, with the profile's model and settings."""
    section = profile.personal
    setup: FederationSetup = getattr(section, scale)
    (dataset,) = section.dataset
    reads = _keys(("personal", scale), f"{_SCHEDULE} seed_count")
    reads += _keys("personal", "dataset model batch_size origin")
    if not all(section.has_own_rate(setup, method) for method in methods):
        reads.append(("personal", "rates", dataset))
        if dataset not in section.rates:
            reads += _keys("personal", "lr")
    if setup.samples is None:
        reads.append(("personal", "client_images", dataset))
    for method in methods:
        reads += [("personal", "fixed", method), ("personal", scale, "tuned", method)]
    return Part(reads)


def _compared(profile: Profile, scale: str) -> list[Part]:
    """The comparison of methods at one scale, `few` or `many`."""
    section = profile.personal
    setup = getattr(section, scale)
    if not setup:
        return []
    reads = _federation(profile, scale, section.methods_at(setup)).reads
    reads += _keys(("personal", scale), "evaluations alpha methods partitions")
    for partition, method in product(section.partitions_at(setup), section.methods_at(setup)):
        reads.append(("personal", scale, "rounds_of", partition, method))
    if len(profile.seeds_of(setup)) > 1:
        reads += _keys(("personal", scale), "one_seed")
    if "split2" in section.partitions_at(setup):
        reads += _keys(("personal", scale), "dominance")
    for name in ("methods", "partitions"):
        if not getattr(setup, name):  # the scale takes the section's
            reads.append(("personal", name))
    if setup.participation < 1:
        reads += _keys("personal", "readings")
    return [_dealt(reads, section.partitions_at(setup))]


def _swept(profile: Profile, scale: str, method: str, setting: str) -> list[Part]:
    """One method on split 1, at each value of a setting."""
    section = profile.personal
    if not (getattr(section, scale) and getattr(section, setting)):
        return []
    if "split1" not in section.partitions:
        return []
    reads = _keys("personal", f"{setting} partitions") + _keys(("personal", scale), "evaluations")
    reads.append(("personal", scale, "rounds_of", "split1", method))
    if section.methods == (method,):  # naming only the method that runs here must not be refused
        reads += _keys("personal", "methods")
    return [_federation(profile, scale, [method]).also(reads, **{setting: "it tries several"})]


def _calibration(profile: Profile) -> list[Part]:
    section = profile.personal
    if not (section.few and (section.calibration or section.dominances)):
        return []
    reads = _keys("personal", "dataset partitions calibration dominances")
    reads += _keys("personal.few", "clients participation alpha seed_count")
    if "split2" in section.partitions:
        reads += _keys("personal.few", "dominance")
    own = "it has a schedule, a size and a rate of its own"
    ignores = dict.fromkeys(("model", "rounds", "epochs", "samples", "train", "lr"), own)
    return [_dealt(reads, section.partitions).also(**ignores)]


def _heatmap(profile: Profile) -> list[Part]:
    part = _federation(profile, "heatmap", ["pfedla", "pfedla-auto"])
    if profile.personal.heatmap_rate:
        autos = [("personal", "fixed", "pfedla-auto", "hyper_lr")]
        part = part.also(autos, hyper_lr="heatmap_rate takes its place")
    return [part.also([("personal", "heatmap_rate"), ("personal", "heatmap", "evaluations")])]


def _tuning(profile: Profile) -> list[Part]:
    """Notebook 16 takes only the federation's size and schedule."""
    scale = "few" if profile.personal.few else "many"
    reads = _keys(("personal", scale), f"{_SCHEDULE} evaluations")
    reads += [*_keys("personal", "dataset batch_size"), ("personal", "tuning", "seeds")]
    return [Part(reads, {"lr": "every method's is tuned there"})]


def _plug_in_markets(profile: Profile) -> list[Part]:
    """Notebook 16 fills `main`'s markets with its own networks, at its own values of α."""
    reads = _keys("oneshot.main", "dataset m K") + _keys("oneshot", "draws")
    reads += _keys("oneshot.training", f"{_TRAINING} checkpoints")
    m, K = profile.oneshot.sizes(profile.oneshot.main)
    return [Part(_without(reads, "alpha"), m=m, K=K)]


def _whole(profile: Profile, section: str) -> list[Part]:
    return [Part([(section,)])]


_OWN_M = "it has its own numbers of clients"
_SECTIONS: dict[str, Callable[[Profile], list[Part]]] = {
    **{section: partial(_whole, section=section) for section in PLACES},
    **{f"oneshot.{name}": partial(_markets, name=name) for name in SETUPS},
    "oneshot.training": partial(_markets, name="main", shared="", K="no team is chosen"),
    "oneshot.reductions": partial(_markets, name="reductions", shared="draws kernels"),
    "oneshot.ensembles": partial(_markets, name="ensembles", shared="draws shared_oracle"),
    "oneshot.ensembles.mixed": _most_mixed,
    "oneshot.team_sizes": partial(_markets, name="team_sizes", K="it tries its own team sizes"),
    "oneshot.timing": partial(_markets, name="timing", shared="timed_images"),
    "oneshot.one_market": _one_market,
    "oneshot.sweeps": partial(
        _markets, name="sweeps", m=_OWN_M, K="its team is always half of its clients"
    ),
    "oneshot.enumeration": partial(
        _markets, name="enumeration", m=_OWN_M, K="it has its own team size"
    ),
    "partitions": _partitions,
    "plug-ins.main": _plug_in_markets,
    "oneshot.coverage": _coverage,
    "coverage.field": _field,
    "coverage.other_data": partial(_field, name="other_data"),
    "dense": _dense,
    "privacy": _privacy,
    "protocols": _protocols,
    "personal.few": partial(_compared, scale="few"),
    "personal.many": partial(_compared, scale="many"),
    "personal.M": partial(_swept, scale="many", method="pfedla-topm", setting="M"),
    "personal.k": partial(_swept, scale="few", method="heurpfedla", setting="k"),
    "personal.calibration": _calibration,
    "personal.heatmap": _heatmap,
    "personal.tuning": _tuning,
}
