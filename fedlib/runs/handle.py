"""A notebook's handle on its settings, its jobs and its outputs."""

import ast
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, overload

import pandas as pd
from matplotlib.figure import Figure

from fedlib import report
from fedlib.data import load_dataset
from fedlib.errors import InputError, plain_warnings, unknown
from fedlib.files import csv_text, safe_name
from fedlib.report.figures import Picture
from fedlib.report.tables import Table
from fedlib.runs import manifest
from fedlib.runs.compute import compute
from fedlib.runs.job import Job
from fedlib.runs.parameters import meant
from fedlib.runs.places import default_out
from fedlib.runs.profile import Profile, load_profile, override

Key = TypeVar("Key")
Result = TypeVar("Result")


def start(notebook: str, sections: Sequence[str] = (), **parameters: Any) -> "Run":
    """Resolve a notebook's parameters against its profile, and set the figure style.

    A parameter that is not None replaces every setting of its name in the profile's `sections`.
    """
    for name in _injected():
        if name not in parameters:
            raise unknown("parameter", name, parameters)
    changes = {name: meant(name, value) for name, value in parameters.items()}
    profile, out = load_profile(changes.pop("profile", None)), changes.pop("out", None)
    folder = Path(out).expanduser() if out else default_out(profile.name, changes)
    run = Run(notebook, sections, override(profile, sections, changes), changes, folder.resolve())
    manifest.read(run.out)  # a folder that cannot take the results should fail before training
    report.use_style()
    plain_warnings()
    return run


def _injected() -> list[str]:
    """The names that papermill set. It would only warn about a misspelt one."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cells = shell.user_ns.get("In", []) if shell else []
    return [
        node.id
        for cell in cells
        if cell.startswith("# Parameters\n")
        for node in ast.walk(ast.parse(cell))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


class Run:
    """One run of a notebook. Nothing reaches `out` until `finish`.

    Attributes:
        profile: The settings, with the parameters applied.
        parameters: The parameters as they were meant: `false` is False and `1e-3` a number.
        out: The results folder.
    """

    def __init__(
        self,
        notebook: str,
        sections: Sequence[str],
        profile: Profile,
        parameters: dict[str, Any],
        out: Path,
    ) -> None:
        self.profile, self.parameters, self.out = profile, parameters, out
        self._notebook, self._sections, self._began = notebook, sections, time.monotonic()
        self._files: dict[str, bytes] = {}
        self._outputs: dict[str, dict[str, str]] = {}
        self._datasets: set[str] = set()
        self._jobs: set[str] = set()
        self._trained = 0

    def __repr__(self) -> str:
        return f"<{self._notebook} under the {self.profile.name} profile>"

    @overload
    def compute(self, jobs: Mapping[Key, Job[Result]]) -> dict[Key, Result]: ...  # type: ignore[overload-overlap]
    @overload
    def compute(self, jobs: Iterable[Job[Result]]) -> list[Result]: ...
    def compute(self, jobs: Any) -> Any:
        """The jobs' results, from the cache or computed in parallel, in the shape they came in."""
        if isinstance(jobs, Mapping):
            return dict(zip(jobs, self.compute(jobs.values()), strict=True))
        jobs = list(jobs)
        results, trained = compute(jobs, self._notebook)
        self._datasets |= {job.cost().dataset for job in jobs}
        self._jobs |= {repr(job) for job in jobs}
        self._trained += len(trained)
        return results

    def table(
        self,
        id: str,
        tidy: pd.DataFrame,
        caption: str,
        rows: Sequence[str] | None = None,
        columns: str | Sequence[str] | None = None,
        digits: int = 2,
    ) -> Table:
        """Keep a table: tidy as CSV, and as a paper would print it in Markdown and LaTeX.

        Each cell holds the mean of `value` over seeds. Without `rows`, `columns` print as they are.
        """
        table = Table.of(id, tidy, caption, rows, columns, digits)
        texts = {"csv": csv_text(tidy), "md": table.markdown(), "tex": table.latex()}
        self._keep(id, "table", caption, {f"tables/{id}.{k}": v.encode() for k, v in texts.items()})
        return table

    def figure(self, id: str, fig: Figure, plotted: pd.DataFrame | None, caption: str) -> Picture:
        """Keep a figure with its plotted numbers, or None if `table` keeps them under this id."""
        picture = Picture.of(fig, caption)
        files = {f"figures/{id}.png": picture.png, f"figures/{id}.pdf": picture.pdf}
        if plotted is not None:
            files[f"tables/{id}.csv"] = csv_text(plotted).encode()
        self._keep(id, "figure", caption, files)
        return picture

    def tables(self, ids: Iterable[str]) -> dict[str, pd.DataFrame]:
        """Those of these tables that finished notebooks have written to `out`."""
        made = {id for record in manifest.read(self.out).values() for id in record["outputs"]}
        return {id: pd.read_csv(self.out / "tables" / f"{id}.csv") for id in made & set(ids)}

    def _keep(self, id: str, kind: str, caption: str, files: dict[str, bytes]) -> None:
        if safe_name(id) != id:
            raise InputError(f"{id!r} cannot name a file. Use letters, digits and underscores.")
        self._files |= files
        self._outputs.setdefault(id, {})[kind] = caption

    def finish(self) -> None:
        """Write the outputs, the manifest and the index page."""
        datasets = [load_dataset(name) for name in sorted(self._datasets or [self.profile.dataset])]
        settings = self.profile.model_dump(mode="json", include={"dataset", *self._sections})
        given = {name: value for name, value in self.parameters.items() if value is not None}
        record = {
            "profile": self.profile.name,
            "parameters": _portable(given),
            "seeds": list(self.profile.seeds),
            "settings": _portable(settings),
            "data": {dataset.name: dataset.checksum for dataset in datasets},
            "outputs": self._outputs,
            "jobs": len(self._jobs),
            "trained": self._trained,
            **manifest.provenance(),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._began, 1),
        }
        manifest.publish(self.out, self._notebook, record, self._files)
        print(f"Wrote {', '.join(self._outputs) or 'the manifest'}.")


def _portable(value: Any) -> Any:
    """Plain values, with files by name only: a manifest is shared, and a checksum says which."""
    if isinstance(value, Mapping):
        return {str(name): _portable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    if isinstance(value, str | Path):
        return Path(value).name if Path(value).is_absolute() or ".npz" in str(value) else str(value)
    return value if isinstance(value, bool | int | float | None) else repr(value)
