"""Cells can be run in any order. This stops a run from going on with values that were replaced."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedlib.errors import InputError
from fedlib.runs import cells

_AGAIN = "again, and then each cell below it."


class CellWatch:
    """A notebook's variables and history, and the parameters with which its run was started.

    Args:
        history: The kernel's own list, which grows. Its last cell is the one that is running.
        unread: The parameters that no code was seen to read, each with its error.
    """

    def __init__(
        self,
        variables: Mapping[str, Any],
        names: Iterable[str],
        history: Sequence[str],
        unread: Mapping[str, InputError],
    ) -> None:
        self._variables = variables
        self._history = history
        self._unread = unread
        self._values = self._now(names)
        self._checked = len(history)  # the cells that `_check_parameters` has seen
        self._followed = max(0, len(history) - 1)  # the cells that `_follow` has seen
        self._derived = {"run"}  # the variables that were worked out from this run's values
        self._outdated: set[str] = set()  # those worked out from an earlier run's other values
        earlier = getattr(variables.get("run"), "_watch", None)
        if earlier:
            self._take_over_from(earlier)

    def _take_over_from(self, earlier: "CellWatch") -> None:
        """`start` was called again. What the earlier run derived holds only if no value changed."""
        earlier._follow()
        self._outdated.update(earlier._outdated)
        if earlier._values == self._values:
            self._derived.update(earlier._derived)
        else:
            self._outdated.update(earlier._derived)
        self._outdated.discard("run")

    def _now(self, names: Iterable[str]) -> dict[str, str]:
        """The values that these variables have now, as text. Those that are None are left out."""
        values = {name: self._variables.get(name) for name in names}
        return {name: repr(value) for name, value in values.items() if value is not None}

    def _follow(self) -> None:
        """Update what is derived and what is outdated, from the cells that have ended since."""
        for cell in self._history[self._followed : -1]:
            uses = cells.uses(cell)
            self._outdated -= uses.sets - uses.reads  # these were made anew
            if uses.reads & self._outdated:
                self._outdated.update(uses.sets)
            if (uses.reads | uses.reads_later | uses.sets) & self._derived:
                self._derived.update(uses.sets)
        self._followed = max(self._followed, len(self._history) - 1)

    def check(self) -> None:
        """Refuse to go on with old parameters, or with a variable that was made from old ones."""
        self._check_parameters()
        if self._outdated and self._history:
            self._follow()
            old = sorted(cells.uses(self._history[-1]).reads & self._outdated)
            if old:
                raise InputError(
                    f"`{old[0]}` is from before the parameters changed. Run the cell that sets it "
                    f"{_AGAIN}"
                )

    def _check_parameters(self) -> None:
        """Compare the values only after the parameters cell has run, since a loop may reuse a name.

        Where the kernel keeps no history, they are compared every time.
        """
        since = self._history[self._checked :]
        if not self._history or any(map(cells.is_parameters_cell, since)):
            declared, injected = cells.parameter_names(self._history)
            now = self._now([*declared, *injected, *self._values])
            for name in {**self._values, **now}:
                if now.get(name) != self._values.get(name):
                    raise InputError(
                        f"{name} is now {now.get(name)}, but this run was started with "
                        f"{self._values.get(name)}. Run the cell that calls `start` {_AGAIN}"
                    )
        self._checked = len(self._history)

    def check_all_read(self) -> None:
        """Refuse a parameter that none of the cells which have run has read."""
        if self._unread and any(self._history):
            read = cells.names_read(self._history)
            for name, error in self._unread.items():
                if name not in read and cells.EVERY_NAME not in read:
                    raise error
