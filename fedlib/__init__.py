"""DeDES and pFedLA, reproduced independently. `select` and `personalize` take your files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedlib import plugins
from fedlib.errors import InputError

if TYPE_CHECKING:
    from fedlib.userfiles.personalizing.clients import personalize
    from fedlib.userfiles.personalizing.prediction import predict
    from fedlib.userfiles.selecting.selection import select
    from fedlib.userfiles.selecting.team import Team

__all__ = ["InputError", "Team", "personalize", "predict", "select"]
_HOMES = {
    "Team": "selecting.team",
    "select": "selecting.selection",
    "personalize": "personalizing.clients",
    "predict": "personalizing.prediction",
}

plugins.install()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `fedlib --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"fedlib.userfiles.{_HOMES[name]}"), name)
