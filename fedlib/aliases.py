"""Where the names of 0.1.0 are now, so that their old import paths keep working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# An old module, and the homes of its names: "new.module", or "Old=new.module:New" for one name.
# A module that still exists looks here for the names that it lost. A package that moved whole
# brings along those of its modules that have no row.
MOVED: dict[str, list[str]] = {
    "fedlib.own": ["fedlib.userfiles"],
    "fedlib.own.clients": ["fedlib.userfiles.clients", "fedlib.userfiles.preparation"],
    "fedlib.own.export": [
        "fedlib.userfiles.export",
        "fedlib.userfiles.output_folder",
        "fedlib.legacy.export",
    ],
    "fedlib.own.market": ["fedlib.userfiles.last_layers"],
    "fedlib.report": ["band=fedlib.legacy.plots:band", "fedlib.experiments.papers"],
    "fedlib.report.coverage": ["fedlib.legacy.plots"],
    "fedlib.report.dense": ["gallery=fedlib.experiments.papers.diagrams:draw_gallery"],
    "fedlib.report.figures": ["fedlib.report.style", "fedlib.legacy.plots"],
    "fedlib.report.hypernetwork": [
        "parts=fedlib.experiments.papers.diagrams:hypernetwork_parts",
        "fedlib.experiments.papers.diagrams",
        "fedlib.experiments.federations.tidy",
        "fedlib.legacy.plots",
    ],
    "fedlib.report.ledger": [
        "compare=fedlib.report.claims:paired",
        "fedlib.legacy.report",
        "fedlib.report.claims",
    ],
    "fedlib.report.oneshot": [
        "stacking=fedlib.experiments.papers.diagrams:draw_stacking",
        "fedlib.legacy.plots",
    ],
    "fedlib.report.page": ["fedlib.legacy.report"],
    "fedlib.report.personal": ["fedlib.experiments.federations.tidy", "fedlib.legacy.plots"],
    "fedlib.report.privacy": ["fedlib.legacy.plots"],
    "fedlib.report.tables": ["fedlib.legacy.report", "fedlib.experiments.papers"],
    "fedlib.runs": ["start=fedlib.legacy.runs:start"],
    "fedlib.runs.cache": ["Entry=fedlib.runs.cache:CacheEntry"],
    "fedlib.runs.compute": ["work=fedlib.runs.compute:job_flops", "fedlib.runs.workers"],
    "fedlib.runs.handle": ["fedlib.legacy.runs", "fedlib.experiments.run"],
    "fedlib.runs.jobs": [],
    "fedlib.runs.jobs.dense": ["fedlib.experiments.distillation"],
    "fedlib.runs.jobs.market": ["fedlib.experiments.markets.job"],
    "fedlib.runs.jobs.personal": [
        "Case=fedlib.experiments.federations:FederationCase",
        "fedlib.experiments.federations.job",
    ],
    "fedlib.runs.jobs.privacy": ["fedlib.experiments.privacy"],
    "fedlib.runs.keys": [
        "meaning=fedlib.runs.sources:source_hash",
        "fedlib.legacy.runs",
        "fedlib.runs.sources",
    ],
    "fedlib.runs.manifest": ["publish=fedlib.legacy.runs:publish", "fedlib.runs.provenance"],
    "fedlib.runs.parameters": ["meant=fedlib.runs.parameters:parse_value"],
    "fedlib.runs.places": ["fedlib.runs.folders"],
    "fedlib.runs.plans": ["planned=fedlib.legacy.plans:planned"],
    "fedlib.runs.plans.coverage": ["fedlib.legacy.plans"],
    "fedlib.runs.plans.dense": ["fedlib.legacy.plans"],
    "fedlib.runs.plans.oneshot": [
        "Case=fedlib.experiments.markets:MarketCase",
        "fedlib.legacy.market_plans",
        "fedlib.experiments.markets.cases",
    ],
    "fedlib.runs.plans.personal": [
        "Case=fedlib.experiments.federations:FederationCase",
        "fedlib.legacy.federation_plans",
    ],
    "fedlib.runs.plans.privacy": [
        "market=fedlib.experiments.privacy:undefended_market",
        "fedlib.legacy.plans",
    ],
    "fedlib.runs.profile": ["fedlib.experiments.profile"],
    "fedlib.runs.section": ["fedlib.runs.profile"],
    "fedlib.runs.settings": [],
    "fedlib.runs.settings.coverage": ["Coverage=fedlib.experiments.profile:CoverageSection"],
    "fedlib.runs.settings.dense": ["Dense=fedlib.experiments.profile:DenseSection"],
    "fedlib.runs.settings.oneshot": [
        "Oneshot=fedlib.experiments.markets.settings:OneshotSection",
        "Setup=fedlib.experiments.markets.settings:MarketSetup",
        "Sweep=fedlib.experiments.markets.settings:ClientSweep",
        "Training=fedlib.experiments.markets.settings:MarketTraining",
        "fedlib.experiments.markets.settings",
    ],
    "fedlib.runs.settings.personal": [
        "Personal=fedlib.experiments.federations.settings:PersonalSection",
        "Scale=fedlib.experiments.federations.settings:FederationSetup",
        "fedlib.experiments.federations.settings",
    ],
    "fedlib.runs.settings.privacy": [
        "Privacy=fedlib.experiments.privacy:PrivacySection",
        "fedlib.experiments.privacy",
    ],
    "fedlib.runs.tuning": [
        "Settings=fedlib.experiments.search:Candidate",
        "Trial=fedlib.experiments.search:TuningTrial",
        "first_candidates=fedlib.legacy.federation_plans:first_candidates",
        "fedlib.experiments.tuning",
        "fedlib.experiments.search",
    ],
}


def install() -> None:
    """Make `import` consult the table."""
    sys.meta_path.insert(0, _Finder())


def _look_up(old: str, name: str) -> Any:
    for home in () if name.startswith("__") else MOVED[old]:
        if "=" not in home and hasattr(module := import_module(home), name):
            return getattr(module, name)
        if home.startswith(f"{name}="):
            path, _, new = home.removeprefix(f"{name}=").partition(":")
            return getattr(import_module(path), new)
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


def _new_name(package: str) -> str | None:
    """The new name of an imported package that moved whole."""
    now = getattr(sys.modules.get(package), "__name__", package)
    return now if package in MOVED and now != package else None


class _Finder:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if name not in MOVED and (home := _new_name(package)) and PathFinder.find_spec(last, path):
            MOVED[name] = [f"{home}.{last}"]
        if name not in MOVED:
            return None
        spec = None if _new_name(package) else PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _StillHere(name, spec.origin)
            return spec
        return ModuleSpec(name, _Gone(), is_package=True)  # type: ignore[arg-type]


class _StillHere(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", lambda name: _look_up(module.__name__, name))


class _Gone:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        homes = MOVED[old]
        if len(homes) == 1 and "=" not in homes[0]:  # moved whole, so it is the very same module
            sys.modules[old] = import_module(homes[0])
        else:
            vars(module)["__getattr__"] = lambda name: _look_up(old, name)
