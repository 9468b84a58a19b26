"""One run of a notebook: its settings, its jobs and its outputs."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib import report
from fedlib.data import outline
from fedlib.data.sources.outlines import checksum
from fedlib.errors import InputError
from fedlib.experiments.papers import GUIDE
from fedlib.experiments.profile import Profile
from fedlib.files import csv_text, safe_name
from fedlib.report import Folder, Picture, Table, readme
from fedlib.runs import kernel, listing, manifest, workers
from fedlib.runs.compute import cache_entries, train_missing
from fedlib.runs.folders import checkout, notebook_folder
from fedlib.runs.job import Job, map_jobs
from fedlib.runs.parameters import asked_parts
from fedlib.runs.provenance import provenance, requirements
from fedlib.runs.watch import CellWatch


class Run:
    """One run of a notebook. Nothing reaches `out` until `finish`."""

    def __init__(
        self,
        notebook: str,
        subjects: Sequence[str],
        profile: Profile,
        parameters: dict[str, Any],
        out: Path,
        committed: Path | None,
        watch: CellWatch,
    ) -> None:
        self._profile, self._parameters, self._out, self._watch = profile, parameters, out, watch
        self._notebook, self._subjects, self._began = notebook, subjects, time.monotonic()
        self._files: dict[str, bytes] = {}
        self._outputs: dict[str, dict[str, str]] = {}
        self._datasets: set[str] = set()
        self._committed = committed  # the folder that `out` is a draft of
        self._read: dict[str, str | None] = {}
        self._trained_on: dict[str, str] = {}  # by job
        self._trained_with: list[Mapping[str, str]] = []
        self._trained = 0

    @property
    def profile(self) -> Profile:
        """The settings, with the parameters applied."""
        self._watch.check()
        return self._profile

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters as values: `false` is False and `1e-3` a number."""
        self._watch.check()
        return self._parameters

    @property
    def out(self) -> Path:
        """The results folder."""
        self._watch.check()
        return self._out

    @property
    def notebook(self) -> str:
        """The notebook's name in the manifest."""
        return self._notebook

    def __repr__(self) -> str:
        return f"<{self._notebook} under the {self._profile.name} profile>"

    def only_parts(self, jobs: Mapping[str, Any]) -> dict[str, Any]:
        """Empty those parts of `jobs` that the parameter `parts`, a name or a list, leaves out."""
        value = self.parameters.get("parts")
        asked = asked_parts(value, jobs) if value else jobs
        return {name: part if name in asked else {} for name, part in jobs.items()}

    def compute(self, jobs: Any, hold: bool = True) -> Any:
        """The results of jobs in any nesting of dicts and lists, in the same nesting.

        They come from the cache, or are computed in parallel. Without `hold`, a dict reads a result
        each time that it is asked for one, so that they need not all fit in memory.
        """
        flat: list[Job[Any]] = []

        def note(job: Job[Any]) -> Job[Any]:
            flat.append(job)
            return job

        jobs = map_jobs(note, jobs)  # lists now, so that they can be walked again
        if dry_run := listing.current.get():
            dry_run.jobs += flat
            raise listing.Listed
        self._watch.check()
        entries = cache_entries(flat)
        self._trained += len(train_missing(entries, self._notebook))
        self.note_training(flat, [entry.trained_with() for entry in entries])
        self._trained_on |= {repr(entry.job): entry.trained_on() for entry in entries}
        by_job = {id(job): entry for job, entry in zip(flat, entries, strict=True)}
        distinct = {entry.folder: entry for entry in entries}

        @lru_cache(maxsize=None if hold else 0)  # a size of 0 holds nothing
        def read(folder: Path) -> Any:
            return distinct[folder].load()

        return map_jobs(lambda job: read(by_job[id(job)].folder), jobs, lazily=not hold)

    def note_training(
        self, jobs: Iterable[Job[Any]], versions: Iterable[Mapping[str, str]]
    ) -> None:
        """Name these jobs' datasets in the manifest, and the libraries that trained them."""
        self._trained_with += versions
        self._datasets |= {job.cost().dataset for job in jobs}

    def table(
        self,
        id: str,
        tidy: pd.DataFrame,
        caption: str,
        rows: Sequence[str] | None = None,
        columns: str | Sequence[str] | None = None,
        digits: int = 2,
    ) -> Table | None:
        """Keep a table: tidy as CSV, and as a paper would print it in Markdown and LaTeX.

        Each cell holds the mean of `value` over seeds. Without `rows`, `columns` print as they are.
        An empty table, as of a part that was left out, is not kept.
        """
        if tidy.empty:
            return None
        table = Table.of(id, tidy, caption, rows, columns, digits, GUIDE)
        files = table.files() | {f"tables/{id}.csv": csv_text(tidy).encode()}
        self._keep(id, "table", caption, files)
        return table

    def figure(self, id: str, fig: Any, plotted: pd.DataFrame | None, caption: str) -> Picture:
        """Keep a figure with its plotted numbers, or None if `table` keeps them under this id.

        `fig` is a matplotlib figure, or the axes or grid that seaborn returned.
        """
        picture = Picture.of(fig, caption)
        files = picture.files(id)
        if plotted is not None:
            files[f"tables/{id}.csv"] = csv_text(plotted).encode()
        self._keep(id, "figure", caption, files)
        return picture

    def attach(self, name: str, content: str | bytes) -> None:
        """Keep a file that is neither a table nor a figure, under its path within `out`."""
        self._files[name] = content.encode() if isinstance(content, str) else content

    def tables(self, ids: Iterable[str]) -> dict[str, pd.DataFrame]:
        """Those of these tables that finished notebooks have written.

        A draft folder falls back on the committed one. The manifest marks this notebook's outputs
        as stale once one of the tables changes in `out`.
        """
        ids, tables = list(ids), {}
        self._read |= dict.fromkeys(ids)
        for folder in self._folders():
            for id in manifest.origins(manifest.read(folder)).keys() & ids:
                path = folder / "tables" / f"{id}.csv"
                if path.exists():
                    text = path.read_bytes().decode()
                    tables[id] = pd.read_csv(StringIO(text))
                    self._read[id] = manifest.table_checksum(text) if folder == self.out else None
        return tables

    def origins(self, ids: Iterable[str]) -> dict[str, dict[str, Any]]:
        """The notebook, profile, parameters, seeds and data behind each of `tables(ids)`."""
        found: dict[str, dict[str, Any]] = {}
        for folder in self._folders():
            found |= manifest.origins(manifest.read(folder))
        return {id: found[id] for id in ids if id in found}

    def _folders(self) -> list[Path]:
        """Where other notebooks' results are. Those in a later folder replace the earlier's."""
        return [self._committed, self.out] if self._committed else [self.out]

    def _keep(self, id: str, kind: str, caption: str, files: dict[str, bytes]) -> None:
        self._watch.check()
        if safe_name(id) != id:
            raise InputError(f"{id!r} cannot name a file. Use letters, digits and underscores.")
        self._files |= files
        self._outputs.setdefault(id, {})[kind] = caption

    def finish(self) -> None:
        """Write the outputs, the manifest and the folder's pages, and say where they went."""
        workers.stop()
        self._watch.check_all_read()
        datasets = sorted(self._datasets or [self.profile.dataset])
        settings = self.profile.model_dump(mode="json", include={"dataset", *self._subjects})
        given = {name: value for name, value in self.parameters.items() if value is not None}
        record = {
            "profile": self.profile.name,
            "parameters": _portable(given),
            "seeds": list(self.profile.seeds),
            "settings": _portable(settings),
            "data": {outline(name).name: checksum(name) for name in datasets},
            "outputs": self._outputs,
            "read": self._read,
            "jobs": len(self._trained_on),
            "trained": self._trained,
            "trained_on": dict(sorted(Counter(self._trained_on.values()).items())),
            **provenance(self._trained_with),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._began, 1),
        }
        files = self._files | {"requirements.txt": requirements().encode()}
        # A run by hand may have skipped cells, and `parts` skips jobs: neither replaces everything.
        partial = not kernel.is_ours() or "parts" in given
        manifest.add_record(self.out, self._notebook, record, files, pages, keep_earlier=partial)
        root = checkout() or Path.cwd()
        shown = self.out.relative_to(root) if self.out.is_relative_to(root) else self.out
        written = ", ".join(self._outputs) or "the manifest"
        print(f"Wrote {written} to {shown}: open its {readme.free_name(self.out)}.")
        if self._committed:
            print(f"The committed {self._committed.name} results are unchanged.")
        if not kernel.is_ours():  # `reproduce` says so once, at its end
            warn_if_stale(self.out)


def warn_if_stale(out: Path) -> None:
    """Name the outputs in a results folder that were made from tables that have since changed."""
    for warning in Folder(out, manifest.read(out)).stale():
        print(warning, file=sys.stderr)


def pages(out: Path, records: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A folder's Markdown page and its index.html, as they will be once `files` are written."""
    return report.folder_pages(Folder(out, records, files), GUIDE, notebook_folder())


def _portable(value: Any) -> Any:
    """Plain values, with files by name only: a manifest is shared, and a checksum says which."""
    if isinstance(value, Mapping):
        return {str(name): _portable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    if isinstance(value, str | Path):
        is_file = Path(value).is_absolute() or ".npz" in str(value)
        return Path(value).name if is_file else str(value)
    if isinstance(value, bool | int | float | None):
        return value
    return getattr(value, "__name__", repr(value))  # a class or function from a cell has a name
