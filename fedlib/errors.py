"""The errors that users see without a traceback, and helpers that word them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Bad input. The message names the file or value, the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows."""
        return [f"Error: {self}"]


class NoEffect(InputError):
    """The parameter `name` would change nothing in a notebook."""

    def __init__(self, message: str, name: str = "", valid: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.name, self.valid = name, list(valid)

    @classmethod
    def unknown(cls, name: str, valid: Iterable[str]) -> "NoEffect":
        """For a name that is not among the notebook's `valid` ones."""
        names = list(valid)
        return cls(str(unknown("parameter", name, names)), name, names)


class RunFailed(RuntimeError):
    """Work stopped before its end. The message says where to look."""


def plain_warnings() -> None:
    """From now on, show a warning's message without the path and line that raised it."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Turn a `ValueError` in this block into an `InputError` whose message begins with `source`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a name that is not among the valid ones."""
    names = list(valid)
    close = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """Look a name up, listing the valid ones if it is not there."""
    if name not in options:
        raise unknown(kind, name, options)
    return options[name]
