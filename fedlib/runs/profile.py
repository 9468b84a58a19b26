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
    """Frozen, validated settings. An unknown name is an error.

    The text under each field is its entry in docs/profiles.md, which scripts/profile_keys.py makes.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in given:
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
    """The version of the profile's file format. There is only one so far."""
    name: str = Field(json_schema_extra={"readOnly": True})
    """Names the results folder. It is taken from the file's name, whatever the file says."""
    dataset: str
    """A dataset's name, or the path of an `.npz` file. A section may name another for itself."""
    seeds: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1, max_length=_MOST_SEEDS)
    """Each experiment is repeated once for each of these random seeds, which must differ. A single
    number is a count, so `3` means `[0, 1, 2]`."""
    notebooks: tuple[str, ...] = ()
    """The notebooks that `fedlib reproduce` runs without `--only`, such as `[09_pfedla]`. An empty
    list means all the numbered ones."""

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_or_list(cls, seeds: Any) -> Any:
        if isinstance(seeds, str) and "," in seeds:
            return seeds.strip(",").split(",")
        if isinstance(seeds, str) and seeds.isdecimal():
            seeds = int(seeds)
        if type(seeds) is not int:  # `isinstance` would take True for a count
            return seeds
        if not 0 < seeds <= _MOST_SEEDS:
            raise ValueError(f"Give a count from 1 to {_MOST_SEEDS}, or a list such as [{seeds}]")
        return range(seeds)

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
    settings: dict[str, Any] = {}
    for file in files:
        settings.update(file)
    settings["name"] = label
    return settings


def users_keys(name: str | Path | None = None) -> tuple[str | None, list[Key]]:
    """The built-in profile that this one extends, if any, and the keys that it then sets."""
    files = _read(_or_default(name), Path(), ())
    built_in = [source for source, _ in files if source in NAMES]
    extended = built_in[-1] if built_in else None
    users_files = files[len(built_in) :]  # the built-in ones come first
    keys = [key for _, settings in users_files for key in leaves(settings)]
    return extended, list(dict.fromkeys(keys))


def _or_default(name: str | Path | None) -> str:
    return str(name or os.environ.get("FEDLIB_PROFILE") or "quick")


def _read(name: str, beside: Path, seen: tuple[Path, ...]) -> list[tuple[str, dict[str, Any]]]:
    """The name and settings of each file that this one extends, and lastly its own."""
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
    if isinstance(value, list):
        return [_unshared(item) for item in value]
    return value


def leaves(settings: Any, rows: bool = False, key: Key = ()) -> dict[Key, Any]:
    """Every value under its key. With `rows`, a list of sections is opened too."""
    is_empty_section = bool(key) and isinstance(settings, dict) and not settings
    if isinstance(settings, dict) and not is_empty_section:
        items = list(settings.items())
    elif rows and _is_list_of_sections(settings):
        items = list(enumerate(settings))
    else:
        return {key: settings}
    found: dict[Key, Any] = {}
    for name, item in items:
        found.update(leaves(item, rows, (*key, name)))
    return found


def _is_list_of_sections(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], dict)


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
    would_erase_a_section = value == {} and isinstance(settings.get(name), dict)
    if not would_erase_a_section:
        settings[name] = value
