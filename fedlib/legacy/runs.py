"""0.1.0's calls into `fedlib.runs` that have since taken another form."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedlib.experiments import run
from fedlib.legacy.plans import planned
from fedlib.runs import manifest, sources
from fedlib.runs.listing import Listed


def start(notebook: str, sections: Sequence[str] = (), **parameters: Any) -> run.Run:
    """As `experiments.start`, for notebooks that have no `jobs` or `alone` tag."""
    try:
        return run.start(notebook, sections, **parameters)
    except Listed as stop:
        stop.listing.jobs = planned(notebook, stop.listing.profile)
        stop.listing.alone |= notebook in ("08_timing", "15_claims")
        raise


def publish(out: Path, notebook: str, record: dict[str, Any], files: Mapping[str, bytes]) -> None:
    manifest.add_record(out, notebook, record, files, run.page, keep_earlier=False)


def stage(kind: type) -> list[Path]:
    return sorted(sources.reach((kind,)).files)


def check_unedited(kind: type) -> None:
    sources.check_unedited(stage(kind))
