"""A market's model as a module, made by the user's factory or loader."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fedlib.cohort.layout import copied
from fedlib.errors import InputError
from fedlib.userfiles.checkpoints import Checkpoint
from fedlib.userfiles.selecting import adapters

Factory = Callable[[], nn.Module]
Loader = Callable[[Path], nn.Module]

_CONFIGS = ("config.json", adapters.CONFIG)
_FACTORY_FAILED = (
    "It is called with nothing, as lambda: MyNet(10) can be. If it loads a member from its path, "
    "give it as loader=."
)
_FACTORY_DOES_NOT_FIT = (
    "Give the factory of the model that was saved. If a library such as Transformers or PEFT saved "
    "it, give a loader instead, which is called with each member's path: "
    "loader=AutoModelForImageClassification.from_pretrained, or "
    "loader=lambda path: PeftModel.from_pretrained(make_base(), path)."
)


class Stored(NamedTuple):
    """Where a model is kept."""

    listed: Path  # the file or folder that market.csv names
    weights: Path  # that file, or the one in that folder

    @property
    def configs(self) -> list[Path]:
        """The files beside the weights that say which model they make."""
        return [path for path in map(self.weights.with_name, _CONFIGS) if path.is_file()]


@dataclass(frozen=True)
class Maker:
    """The user's code: a factory or a loader, or a dict of either by architecture."""

    factory: Factory | Mapping[str, Factory] | None
    loader: Loader | Mapping[str, Loader] | None

    def __post_init__(self) -> None:
        if (self.factory is None) == (self.loader is None):
            raise InputError(
                "Give either a factory, which makes an empty model, or loader=, which is called "
                "with a member's path and returns it with its weights."
            )

    def module(self, model: Stored, architecture: str, layer: str) -> nn.Module:
        """The model with its weights. It is a copy, since the user's code may reuse its parts."""
        if not model.weights.is_file():
            raise InputError(f"{model.weights} is missing. Put it back, or select again.")
        if self.loader is not None:
            return _from_loader(_chosen(self.loader, "loaders", model, architecture), model)
        return _from_factory(_chosen(self.factory, "factories", model, architecture), model, layer)


def _chosen(given: Any, kind: str, model: Stored, architecture: str) -> Any:
    if not isinstance(given, Mapping):
        return given
    if architecture not in given:
        raise InputError(
            f"{model.listed} has the architecture {architecture!r}, but there are only {kind} for "
            f"{', '.join(map(repr, given))}. Add one, or mend market.csv."
        )
    return given[architecture]


def _from_loader(loader: Loader, model: Stored) -> nn.Module:
    remedy = "It must take the file or folder that market.csv lists, and return that model."
    return _copy_from("loader", lambda: loader(model.listed.absolute()), model, remedy)


def _from_factory(factory: Factory | nn.Module, model: Stored, layer: str) -> nn.Module:
    if isinstance(factory, nn.Module):
        module = copied(factory)
    else:
        module = _copy_from("factory", factory, model, _FACTORY_FAILED)
    Checkpoint(model.weights, layer).load_into(module, _FACTORY_DOES_NOT_FIT)
    return module


def _copy_from(role: str, make: Factory, model: Stored, remedy: str) -> nn.Module:
    """A copy of the module that the user's code returns."""
    try:
        made = make()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"The {role} failed on {model.listed} ({type(error).__name__}: {error}). {remedy}"
        ) from error
    if not isinstance(made, nn.Module):
        raise InputError(
            f"The {role} gave a {type(made).__name__} for {model.listed}. Return an nn.Module."
        )
    return copied(made)
