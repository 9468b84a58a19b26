"""Find a notebook, read what it takes, and execute it with papermill."""

import keyword
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets import Dict
from traitlets.config import Config

from fedlib.errors import InputError, NoEffect, RunFailed, unknown
from fedlib.files import atomic
from fedlib.runs import startup
from fedlib.runs.cells import INJECTED, names_bound
from fedlib.runs.folders import notebook_folder
from fedlib.runs.kernel import WHOLE_RUN
from fedlib.runs.listing import Listing, run_cells
from fedlib.runs.parameters import nest, nested_name


class ThisPython(AsyncKernelManager):
    """Ignores installed kernels, since a user's `python3` may be another environment's."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

    environment = Dict(config=True)  # variables for this kernel alone

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        arguments = [*options.get("extra_arguments", ()), startup.FOR_A_KERNEL]
        ours = {
            "env": os.environ | self.environment | {WHOLE_RUN: "1"},
            "extra_arguments": arguments,
        }
        await super().start_kernel(**options | ours)

    async def shutdown_kernel(self, **options: Any) -> None:  # type: ignore[override]
        """Without Jupyter's interrupt beforehand, which an idle kernel may log as an error."""
        await self.request_shutdown()
        await self.finish_shutdown()


@dataclass(frozen=True)
class Notebook:
    """A notebook's code cells, their tags, and the names in its `parameters` cell."""

    path: Path
    code: tuple[str, ...]
    parameters: tuple[str, ...]
    tags: tuple[frozenset[str], ...]

    @property
    def name(self) -> str:
        return self.path.stem

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            cells = [c for c in nbformat.read(path, 4).cells if c.cell_type == "code"]
            tagged = [c.source for c in cells if "parameters" in c.metadata.get("tags", ())]
            names = names_bound("\n".join(tagged))
        except (
            OSError,
            ValueError,
            AttributeError,
            SyntaxError,
            nbformat.ValidationError,
        ) as error:
            raise InputError(
                f"Cannot read {path} as a notebook: {error}. Save it again."
            ) from error
        tags = tuple(frozenset(cell.metadata.get("tags", ())) for cell in cells)
        return cls(path, tuple(cell.source for cell in cells), tuple(names), tags)

    def listing(self, parameters: Mapping[str, Any]) -> Listing:
        """Its profile and jobs under these parameters, or an error before anything trains."""
        ends = [i for i, tags in enumerate(self.tags) if "jobs" in tags]
        given = nest(parameters)
        cells: list[str | Mapping[str, Any]] = []
        history = []
        for code, tags in zip(self.code, self.tags, strict=True):
            history.append(code)
            if "parameters" in tags:
                history.append(INJECTED + "".join(f"{name} = ...\n" for name in given))
        for i in range(max(ends, default=-1) + 1):
            cells += [self.code[i], given] if "parameters" in self.tags[i] else [self.code[i]]
        listing = Listing(any("alone" in tags for tags in self.tags), history)
        variables: dict[str, Any] = {}
        try:
            self._refuse_undeclared(name for name in parameters if not _is_a_name(name))
            run_cells(cells, listing, variables)
            if listing.profile is None:  # no `start` has looked at them
                self._refuse_undeclared(parameters)
            if ends and not (listing.jobs or listing.failure or "jobs" in variables):
                raise InputError("The cell tagged `jobs` must leave them in a variable `jobs`.")
        except InputError as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return listing

    def _refuse_undeclared(self, names: Iterable[str]) -> None:
        for name in names:
            if nested_name(name) not in self.parameters:
                raise NoEffect.unknown(name, self.parameters)

    def typed(self) -> dict[str, Any]:
        """The values other than None that the parameters cell gives its names."""
        variables: dict[str, Any] = {}
        ends = [i for i, tags in enumerate(self.tags) if "parameters" in tags]
        run_cells(self.code[: max(ends, default=-1) + 1], Listing(False), variables)
        return {
            name: variables[name] for name in self.parameters if variables.get(name) is not None
        }

    def execute(
        self, parameters: Mapping[str, Any], out: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        """Run it into `out`. Only a run that reached its last cell gets the notebook's own name."""
        import papermill  # here, since it is slow to import and a dry run does without it

        failed = out / "notebooks" / f"{self.name}.failed.ipynb"
        given = nest(parameters) | ({"out": str(out)} if "out" in self.parameters else {})
        own = {"environment": dict(environment or {})}
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        # Any account can reach a TCP port, but not a socket in our folder. Its path must be short.
        parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > 70 else None
        with (
            atomic(out / "notebooks" / self.path.name) as scratch,
            tempfile.TemporaryDirectory(prefix="fedlib-", dir=parent) as private,
        ):
            sockets = {"transport": "ipc", "ip": f"{private}/kernel"} if os.name == "posix" else {}
            try:
                executed = papermill.execute_notebook(
                    _literal(self.path),
                    _literal(scratch),
                    given,
                    kernel_name="python3",
                    kernel_manager_class=ThisPython,
                    config=Config(KernelManager=sockets, ThisPython=own),
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    stderr_file=sys.stderr,
                )
                outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
                if any(output.output_type == "error" for output in outputs):
                    raise papermill.PapermillExecutionError(0, 0, "", "SystemExit", "early", [])
            except (papermill.PapermillExecutionError, DeadKernelError) as error:
                if scratch.exists():
                    scratch.replace(failed)
                raise self._explain(error, failed) from error
        failed.unlink(missing_ok=True)

    def _explain(self, error: Any, failed: Path) -> Exception:
        if isinstance(error, DeadKernelError):
            return RunFailed(f"{self.name} lost its kernel, perhaps for want of memory.")
        if error.ename in ("InputError", "DataUnavailable", "NoEffect"):
            return InputError(f"{self.name}: {error.evalue}")
        return RunFailed(f"{self.name} failed with {error.ename}: {error.evalue}. See {failed}")


def _is_a_name(name: str) -> bool:
    """Whether a cell could set it. `ditto.lam` goes into `settings`."""
    return "." in name or (name.isidentifier() and not keyword.iskeyword(name))


def _literal(path: Path) -> str:
    """Papermill would fill in any {name} in a path."""
    return str(path).replace("{", "{{").replace("}", "}}")


def all_notebooks() -> list[Notebook]:
    """The numbered notebooks, in order."""
    return [Notebook.read(path) for path in sorted(notebook_folder().glob("[0-9]*.ipynb"))]


def find(name: str) -> Notebook:
    """A notebook by path, name or number."""
    if Path(name).is_file():
        return Notebook.read(Path(name))
    notebooks = all_notebooks()
    for notebook in notebooks:
        if name.strip().zfill(2) in (notebook.name, notebook.path.name, notebook.name[:2]):
            return notebook
    raise unknown("notebook", name, [notebook.name for notebook in notebooks])
