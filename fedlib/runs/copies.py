"""Copies of the notebooks for people: to edit, and with their outputs to read."""

from pathlib import Path

import nbformat

from fedlib.errors import InputError
from fedlib.files import write_text, write_together
from fedlib.runs.folders import notebook_folder
from fedlib.runs.notebook import Notebook


def export(folder: Path) -> list[Path]:
    """Copy the notebooks into a folder, never over a notebook that is there."""
    files = [path for path in notebook_folder().iterdir() if path.suffix in (".ipynb", ".py")]
    sources = {folder / path.name: path for path in sorted(files)}
    taken = [target for target in sources if target.exists()]
    if taken:
        raise InputError(f"{taken[0]} exists and may hold your edits. Choose another folder.")
    write_together((target, source.read_bytes()) for target, source in sources.items())
    return list(sources)


def keep_outputs(notebook: Notebook, out: Path) -> None:
    """Put a run's outputs into the notebook itself, without its parameters, times or progress."""
    source = nbformat.read(notebook.path, as_version=4)
    executed = nbformat.read(out / "notebooks" / notebook.path.name, as_version=4)
    ran = [
        cell
        for cell in executed.cells
        if cell.cell_type == "code" and "injected-parameters" not in cell.metadata.get("tags", ())
    ]
    cells = [cell for cell in source.cells if cell.cell_type == "code"]
    if [cell.source for cell in ran] != [cell.source for cell in cells]:
        raise InputError(f"{notebook.name} was edited while it ran. Run it again.")
    for count, (cell, copy) in enumerate(zip(cells, ran, strict=True), 1):
        cell.execution_count = count  # nbval compares no cell that lacks one
        cell.outputs = [output for output in copy.outputs if not _is_progress(output)]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = count
    write_text(notebook.path, nbformat.writes(source) + "\n")


def _is_progress(output: nbformat.NotebookNode) -> bool:
    return output.get("name") == "stderr" and ("\r" in output.text or not output.text.strip())
