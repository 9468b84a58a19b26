"""Cells can be run in any order. This stops a run from going on with values that were replaced."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedlib.errors import InputError
from fedlib.runs import cells
from fedlib.runs.job import Job

_AGAIN = "and then each cell below it."


class CellWatch:
    """A notebook's variables and history, and the parameters with which its run was started.

    Args:
        unread: The parameters that no code was seen to read, each with its error.
    """

    def __init__(
        self,
        variables: Mapping[str, Any],
        names: Iterable[str],
        history: Sequence[str],
        unread: Mapping[str, InputError],
    ) -> None:
        self._variables, self._history, self._unread = variables, history, unread
        self._values, self._checked = self._now(names), len(history)
        self._jobs: list[Job[Any]] = []
        self._outdated: list[Job[Any]] = []
        if earlier := getattr(variables.get("run"), "_watch", None):
            changed = earlier._values != self._values
            self._outdated = earlier._outdated + earlier._jobs if changed else earlier._outdated
            self._jobs = [] if changed else earlier._jobs

    def _now(self, names: Iterable[str]) -> dict[str, str]:
        values = {name: self._variables.get(name) for name in names}
        return {name: repr(value) for name, value in values.items() if value is not None}

    def check_parameters(self) -> None:
        """Refuse to go on if the parameters cell has been run again with other values.

        Any other cell may use a parameter's name as it likes, if a history tells them apart.
        """
        since = self._history[self._checked :]
        if not self._history or any(map(cells.is_parameters_cell, since)):
            declared, injected = cells.parameter_names(self._history)
            now = self._now([*declared, *injected, *self._values])
            for name in {**self._values, **now}:
                if now.get(name) != self._values.get(name):
                    raise InputError(
                        f"{name} is now {now.get(name)}, but this run was started with "
                        f"{self._values.get(name)}. Run the cell that calls `start` again, {_AGAIN}"
                    )
        self._checked = len(self._history)

    def check_jobs(self, jobs: Sequence[Job[Any]]) -> None:
        """Refuse the very jobs that were listed for an earlier run with other parameters."""
        if {*map(id, jobs)} & {*map(id, self._outdated)}:
            raise InputError(
                "These jobs were listed before the parameters changed. Run the cell that lists "
                f"`jobs` again, {_AGAIN}"
            )
        self._jobs += jobs

    def check_all_read(self) -> None:
        """Refuse a parameter that none of the cells which have run has read."""
        if self._unread and any(self._history):
            read = cells.names_read(self._history)
            for name, error in self._unread.items():
                if not read & {name, cells.EVERY_NAME}:
                    raise error
