"""What notebooks train: for each subject its settings, its job and its result."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedlib.experiments.starting import start

__all__ = ["start"]


def __getattr__(name: str) -> Any:
    # Workers import this package too, and have no use for pandas or matplotlib.
    if name == "start":
        from fedlib.experiments.starting import start

        return start
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
