"""What a notebook would train, found by running its first cells in this process."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

from fedlib.errors import InputError
from fedlib.runs.job import Job, map_jobs


@dataclass
class Listing:
    """A notebook's settings and jobs under some parameters.

    Attributes:
        has_jobs_cell: Without one, the listing ends where the notebook starts its run.
        alone: The notebook runs after the others, and beside none of them.
        failure: What went wrong, if a cell raised an error that is not about the user's input.
    """

    has_jobs_cell: bool
    alone: bool
    profile: Any = None
    jobs: list[Job[Any]] = field(default_factory=list)
    failure: str | None = None


class Listed(BaseException):
    """Ends a listing in the middle of a cell. A cell's `except Exception` lets it through."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing


current: ContextVar[Listing | None] = ContextVar("listing", default=None)
"""The listing under way, during which a run neither trains nor writes."""


def run_cells(cells: Iterable[str | Mapping[str, Any]], listing: Listing) -> None:
    """Fill the listing from cells of code, and from mappings that set variables between them.

    Magics and shell commands are skipped, and what the cells print or draw is dropped.
    """
    import matplotlib.pyplot as plt
    from IPython.core.inputtransformer2 import TransformerManager

    variables: dict[str, Any] = {
        "__name__": "__main__",
        "get_ipython": MagicMock(),
        "display": print,
    }
    token, figures = current.set(listing), set(plt.get_fignums())
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.chdir(Path.cwd()),
            warnings.catch_warnings(record=True),
            patch.object(plt, "show"),
        ):
            for cell in cells:
                if isinstance(cell, str):
                    exec(TransformerManager().transform_cell(cell), variables)
                else:
                    variables |= cell
        if listing.has_jobs_cell:
            if "jobs" not in variables:
                raise InputError("The cell tagged `jobs` must leave them in a variable `jobs`.")
            map_jobs(listing.jobs.append, variables["jobs"])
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
