"""Profiles, the cache and parallel jobs. A notebook needs only `start`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedlib.runs.handle import start

__all__ = ["start"]


def __getattr__(name: str) -> Any:
    # Workers import this package too, and have no use for pandas or matplotlib.
    if name == "start":
        from fedlib.runs.handle import start

        return start
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
