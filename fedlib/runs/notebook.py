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

_LONGEST_SOCKET_FOLDER = 70  # bytes, since a socket's whole path is limited to about 100


class ThisPython(AsyncKernelManager):
    """Ignores installed kernels, since a user's `python3` may be another environment's."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

    environment = Dict(config=True)  # variables for this kernel alone

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        arguments = [*options.get("extra_arguments", ()), startup.FOR_A_KERNEL]
        options["env"] = {**os.environ, **self.environment, WHOLE_RUN: "1"}
        options["extra_arguments"] = arguments
        await super().start_kernel(**options)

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
            document = nbformat.read(path, as_version=4)
            cells = [cell for cell in document.cells if cell.cell_type == "code"]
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
        given = nest(parameters)
        up_to_jobs = self._cells_up_to("jobs")
        to_run: list[str | Mapping[str, Any]] = []
        history = []  # every cell, as a kernel would have seen them under papermill
        for i, (code, tags) in enumerate(zip(self.code, self.tags, strict=True)):
            history.append(code)
            if "parameters" in tags:
                history.append(INJECTED + "".join(f"{name} = ...\n" for name in given))
            if i < up_to_jobs:
                to_run.append(code)
                if "parameters" in tags:
                    to_run.append(given)
        listing = Listing(alone=any("alone" in tags for tags in self.tags), code=history)
        variables: dict[str, Any] = {}
        try:
            self._refuse_undeclared(name for name in parameters if not _is_a_name(name))
            run_cells(to_run, listing, variables)
            if listing.profile is None:  # no `start` has looked at them
                self._refuse_undeclared(parameters)
            if up_to_jobs and not (listing.jobs or listing.failure or "jobs" in variables):
                raise InputError("The cell tagged `jobs` must leave them in a variable `jobs`.")
        except InputError as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return listing

    def _cells_up_to(self, tag: str) -> int:
        """How many cells there are up to and including the last with this tag. 0 if none has it."""
        numbers = [number for number, tags in enumerate(self.tags, start=1) if tag in tags]
        return max(numbers, default=0)

    def _refuse_undeclared(self, names: Iterable[str]) -> None:
        for name in names:
            if nested_name(name) not in self.parameters:
                raise NoEffect.unknown(name, self.parameters)

    def typed(self) -> dict[str, Any]:
        """The values other than None that the parameters cell gives its names."""
        variables: dict[str, Any] = {}
        run_cells(self.code[: self._cells_up_to("parameters")], Listing(alone=False), variables)
        return {
            name: variables[name] for name in self.parameters if variables.get(name) is not None
        }

    def execute(
        self, parameters: Mapping[str, Any], out: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        """Run it into `out`. Only a run that reached its last cell gets the notebook's own name."""
        import papermill  # here, since it is slow to import and a dry run does without it

        failed = out / "notebooks" / f"{self.name}.failed.ipynb"
        given = nest(parameters)
        if "out" in self.parameters:
            given["out"] = str(out)
        own = {"environment": dict(environment or {})}
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        # Any account can reach a TCP port, but not a socket in our own temporary folder.
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER
        parent = "/tmp" if too_long else None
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
                # Papermill reports success if a cell calls `sys.exit(0)`, but the rest did not run.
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
