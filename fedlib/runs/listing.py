"""What a notebook would train, found by running its first cells in this process."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedlib.errors import InputError
from fedlib.runs.job import Job, map_jobs


@dataclass
class Listing:
    """A notebook's settings and jobs under some parameters.

    Attributes:
        alone: The notebook runs after the others, and beside none of them.
        code: All of its cells, as a kernel would have run them by the end.
        changes: What `start` would print.
        parts: The variable `jobs`, as the notebook nests it.
        failure: What went wrong, if a cell raised an error that is not about the user's input.
    """

    alone: bool
    code: Sequence[str] = ()
    profile: Any = None
    changes: str = ""
    parts: Any = ()
    jobs: list[Job[Any]] = field(default_factory=list)
    failure: str | None = None


class Listed(BaseException):
    """Ends a listing in the middle of a cell. A cell's `except Exception` lets it through."""


class _NoShell:
    """Stands in for IPython's shell, so that magics and shell commands do nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


current: ContextVar[Listing | None] = ContextVar("listing", default=None)
"""The listing under way, during which a run neither trains nor writes."""


def run_cells(
    cells: Iterable[str | Mapping[str, Any]], listing: Listing, variables: dict[str, Any]
) -> None:
    """Fill the listing from cells of code, and from mappings that set variables between them.

    What the cells print or draw is dropped.
    """
    import matplotlib.pyplot as plt
    from IPython.core.inputtransformer2 import TransformerManager

    variables.update({"__name__": "__main__", "get_ipython": _NoShell, "display": print})
    plt.switch_backend("agg")  # so that `show` opens no window
    figures = set(plt.get_fignums())
    token = current.set(listing)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.chdir(Path.cwd()),  # which comes back here if a cell changes folder
            warnings.catch_warnings(record=True),
        ):
            for cell in cells:
                if isinstance(cell, str):
                    exec(TransformerManager().transform_cell(cell), variables)
                else:
                    variables.update(cell)
        listing.parts = variables.get("jobs", ())
        map_jobs(listing.jobs.append, listing.parts)
    except Listed:
        pass
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        listing.failure = f"{type(error).__name__}: {error}"
    finally:
        current.reset(token)
        for number in set(plt.get_fignums()) - figures:
            plt.close(number)
