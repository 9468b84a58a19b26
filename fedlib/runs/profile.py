"""Profiles: the settings of a whole reproduction, and a user's changes to them."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedlib.errors import InputError, unknown
from fedlib.runs.parameters import read_yaml
from fedlib.validation import explain

FOLDER = Path(__file__).parents[1] / "profiles"
NAMES = tuple(sorted(path.stem for path in FOLDER.glob("*.yaml")))
_MOST_SEEDS = 1000
SeedCount = Annotated[int, Field(gt=0, le=_MOST_SEEDS)]
Key = tuple[Any, ...]
"""The way to a setting, through names and the numbers of rows: ("oneshot", "ensembles", 0, "K")."""


class Section(BaseModel):
    """Frozen, validated settings. An unknown name is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name not in cls.model_fields:
                raise unknown("setting", name, cls.model_fields)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _no_flag_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError("Input should be a number")
        return value


class BaseProfile(Section):
    """What every profile has. A subclass adds a `Section` for each subject."""

    format: Literal[1] = 1
    name: str
    dataset: str
    seeds: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1, max_length=_MOST_SEEDS)
    notebooks: tuple[str, ...] = ()
    """Those that `reproduce` runs unless others are asked for. By default, all."""

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_or_list(cls, seeds: Any) -> Any:
        if isinstance(seeds, str) and "," in seeds:
            return seeds.strip(",").split(",")
        if isinstance(seeds, str) and seeds.isdecimal():
            seeds = int(seeds)
        if type(seeds) is int and not 0 < seeds <= _MOST_SEEDS:
            raise ValueError(f"Give a count from 1 to {_MOST_SEEDS}, or a list such as [{seeds}]")
        return range(seeds) if type(seeds) is int else seeds

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("A repeated seed would narrow the intervals; give each once")
        return seeds

    def seeds_of(self, part: Any) -> tuple[int, ...]:
        """The seeds of a part of the profile, which may have a `seed_count` of its own."""
        return tuple(range(part.seed_count)) if part.seed_count else self.seeds

    @classmethod
    def checked(cls, settings: dict[str, Any], source: str, context: object = None) -> Self:
        """The profile, or an error that names its `source` and the first bad setting."""
        try:
            return cls.model_validate(settings, context=context)
        except ValidationError as error:
            first = error.errors()[0]
            cause = explain(".".join(map(str, first["loc"])), first)
            raise InputError(f"{source}: {cause}") from None


def read_files(name: str | Path | None = None) -> tuple[str, list[dict[str, Any]]]:
    """A profile's name, and the settings of each of its files: first the one that extends none.

    By default it is `FEDLIB_PROFILE`'s, else `quick`.
    """
    name = _or_default(name)
    label = name if name in NAMES else Path(name).stem
    if label in NAMES and name not in NAMES:
        label += "-custom"  # a user's file never writes over a built-in profile's results
    return label, [settings for _, settings in _read(name, Path(), ())]


def read_profile(name: str | Path | None = None) -> dict[str, Any]:
    """A profile's `name` and its other single values, such as `dataset`."""
    label, files = read_files(name)
    return {key: value for file in files for key, value in file.items()} | {"name": label}


def users_keys(name: str | Path | None = None) -> tuple[str | None, list[Key]]:
    """The built-in profile that this one extends, if any, and the keys that it then sets."""
    files = _read(_or_default(name), Path(), ())
    built_in = [source for source, _ in files if source in NAMES]
    keys = [key for _, settings in files[len(built_in) :] for key in leaves(settings)]
    return (built_in[-1] if built_in else None), list(dict.fromkeys(keys))


def _or_default(name: str | Path | None) -> str:
    return str(name or os.environ.get("FEDLIB_PROFILE") or "quick")


def _read(name: str, beside: Path, seen: tuple[Path, ...]) -> list[tuple[str, dict[str, Any]]]:
    path = FOLDER / f"{name}.yaml" if name in NAMES else beside / Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise unknown("profile", name, [*NAMES, "or the path of a YAML file"])
    if path.resolve() in seen:
        raise InputError(f"Profile {path} extends itself. Point `extends` at another profile.")
    settings = _unshared(read_yaml(path))
    parent = settings.pop("extends", None)
    earlier = _read(str(parent), path.parent, (*seen, path.resolve())) if parent else []
    return [*earlier, (name, settings)]


def _unshared(value: Any) -> Any:
    """A copy in which a change of one place changes no other, as it would after a YAML alias."""
    if isinstance(value, dict):
        return {name: _unshared(item) for name, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def leaves(settings: Any, rows: bool = False, key: Key = ()) -> dict[Key, Any]:
    """Every value under its key. With `rows`, a list of sections is opened too."""
    if isinstance(settings, dict) and (settings or not key):
        items = list(settings.items())
    elif rows and isinstance(settings, list | tuple) and settings and isinstance(settings[0], dict):
        items = list(enumerate(settings))
    else:
        return {key: settings}
    return {k: v for name, item in items for k, v in leaves(item, rows, (*key, name)).items()}


def value_at(settings: Any, key: Key) -> Any:
    """The value under a key, or None."""
    for step in key:
        try:
            settings = settings[step]
        except (KeyError, IndexError, TypeError):
            return None
    return settings


def put(settings: Any, key: Key, value: Any) -> None:
    """Set a key, and make any section on the way to it. An empty section erases none."""
    *sections, name = key
    for step in sections:
        if isinstance(settings, dict) and not isinstance(settings.get(step), dict | tuple):
            settings[step] = {}
        settings = settings[step]
    if not (value == {} and isinstance(settings.get(name), dict)):
        settings[name] = value
