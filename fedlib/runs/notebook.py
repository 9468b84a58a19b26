"""Find a notebook, read what it takes, and execute it with papermill."""

import ast
import logging
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from fedlib.errors import InputError, RunFailed, unknown
from fedlib.files import atomic
from fedlib.runs.places import notebook_folder
from fedlib.runs.profile import Profile, load_profile, override


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernels, since a user's `python3` may be another environment's."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


@dataclass(frozen=True)
class Notebook:
    """A notebook's code, the names in its `parameters` cell, and the profile sections it uses."""

    path: Path
    code: tuple[str, ...]
    parameters: tuple[str, ...]
    sections: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.path.stem

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            cells = [c for c in nbformat.read(path, 4).cells if c.cell_type == "code"]
            tagged = [c.source for c in cells if "parameters" in c.metadata.get("tags", ())]
            nodes = list(ast.walk(ast.parse("\n".join(tagged))))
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
        names = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        code = tuple(cell.source for cell in cells)
        call = re.search(r"runs\.start\([^,]+,\s*[\[(]([^\])]*)", "\n".join(code))
        return cls(path, code, tuple(names), tuple(re.findall(r"\w+", call[1])) if call else ())

    def resolve(self, parameters: Mapping[str, Any]) -> Profile:
        """The profile that these parameters would give it, or an error before anything runs."""
        for name in parameters:
            if name not in self.parameters:
                raise unknown(f"parameter of {self.name}", name, self.parameters)
        changes = {name: value for name, value in parameters.items() if name != "profile"}
        return override(load_profile(parameters.get("profile")), self.sections, changes)

    def execute(self, parameters: Mapping[str, Any], out: Path) -> None:
        """Run it into `out`. Only a run that reached its last cell gets the notebook's own name."""
        failed = out / "notebooks" / f"{self.name}.failed.ipynb"
        given = {**parameters, "out": str(out)} if "out" in self.parameters else dict(parameters)
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        with atomic(out / "notebooks" / self.path.name) as scratch:
            try:
                executed = papermill.execute_notebook(
                    self.path,
                    scratch,
                    given,
                    kernel_name="python3",
                    kernel_manager_class=_ThisPython,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    stderr_file=sys.stderr,
                    extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                )
                outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
                if any(output.output_type == "error" for output in outputs):
                    raise papermill.PapermillExecutionError(0, 0, "", "SystemExit", "early", [])
            except (papermill.PapermillExecutionError, DeadKernelError) as error:
                if scratch.exists():
                    scratch.replace(failed)
                raise self._explain(error, failed) from error
        failed.unlink(missing_ok=True)

    def _explain(self, error: Exception, failed: Path) -> Exception:
        if not isinstance(error, papermill.PapermillExecutionError):
            return RunFailed(f"{self.name} lost its kernel, perhaps for want of memory.")
        if error.ename in ("InputError", "DataUnavailable"):
            return InputError(f"{self.name}: {error.evalue}")
        return RunFailed(f"{self.name} failed with {error.ename}: {error.evalue}. See {failed}")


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
