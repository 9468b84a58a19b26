"""Values as users type them, in YAML files and on the command line."""

import os
import re
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from fedlib.errors import InputError, unknown

# These name a file or a column, so they stay as typed, however they look.
TEXT = {
    "profile", "dataset", "out", "resume", "file", "market", "save_to", "label", "client", "group",
}  # fmt: skip
# These name layers or columns, one or a list, and `1` may be such a name.
NAMES = ("layer", "ignore", "category", "number")
# These take several values, so `a,b` is a list. So it is for any of a profile's lists.
LISTS = ("method", "methods", "parts", "selectors", "votes")
_MOST_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: `1e-3` is a number, `010` is ten, and a key appears once."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
# More spellings of each type, each with the characters that it can start with.
for _tag, _pattern, _first in (
    ("int", r"[-+]?\d+$", "-+0123456789"),
    ("float", r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$", "-+.0123456789"),
    ("null", r"None$", "N"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), list(_first))


def read_yaml(path: Path) -> dict[str, Any]:
    """A file of `name: value` lines, in UTF-8 or UTF-16."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over 1 MB, too large for settings. Check the path.")
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        problem = f"Cannot read {path.absolute()}: {error.strerror}."
        raise InputError(f"{problem} Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line}: {error.problem}. Write `name: value` lines, using plain spaces, "
            "not tabs or non-breaking ones."
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} holds no settings. Write `name: value` lines.")
    return {str(name): value for name, value in content.items()}


def parse_value(name: str, value: Any) -> Any:
    """What a parameter means. Papermill leaves `false`, `1e-3` and `[1, 2]` as text."""
    if name in TEXT:
        return None if value is None else str(value)
    if name in NAMES and value is not None:
        if isinstance(value, str) and value.startswith("["):
            with suppress(yaml.YAMLError):
                value = yaml.load(value, yaml.BaseLoader)  # which reads every item as text
        return list(map(str, value)) if isinstance(value, list | tuple) else str(value)
    value = _parsed(value)
    if name in LISTS and len(as_list(value)) > 1:
        return as_list(value)
    return value


def as_list(value: Any) -> list[Any]:
    """One value, a list of them, or text that parts them by commas."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [value]
    path, _, name = value.rpartition(":")
    if name.isidentifier() and os.path.exists(path):  # noqa: PTH110
        return [value]  # one plug-in, whose path may hold a comma
    return [_parsed(word.strip()) for word in value.split(",") if word.strip()]


def asked_parts(value: Any, parts: Collection[str]) -> list[str]:
    """The names that the parameter `parts` gives, as a list or parted by commas or spaces."""
    asked = [word for item in as_list(value) for word in str(item).split()]
    for name in asked:
        if name not in parts:
            raise unknown("part", name, parts)
    return asked


def _parsed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parsed(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_parsed(item) for item in value]
    if isinstance(value, str):
        try:
            parsed = yaml.load(value, _Loader)
        except yaml.YAMLError:
            return value
        # Any other result would spoil plain text, such as "a: b", a date or an empty string.
        is_plain_value = isinstance(parsed, bool | int | float | list)
        if is_plain_value or value in ("null", "None") or value.startswith("{"):
            return parsed
    return value


def nest(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Gather dotted names: `ditto.lam: 1` becomes `settings: {ditto: {lam: 1}}`."""
    nested = {name: value for name, value in parameters.items() if "." not in name}
    for name, value in parameters.items():
        if "." in name:
            method, _, setting = name.rpartition(".")
            by_method = nested.get("settings") or {}
            if not _is_by_method(by_method):
                raise InputError(f"settings is {by_method!r}. Write {{method: {{name: value}}}}.")
            # These are new dicts, so that the caller's stay as they are.
            own = {**by_method.get(method, {}), setting: value}
            nested["settings"] = {**by_method, method: own}
    return nested


def _is_by_method(settings: Any) -> bool:
    """Whether it has the form {method: {name: value}}."""
    return isinstance(settings, dict) and all(isinstance(own, dict) for own in settings.values())


def nested_name(name: str) -> str:
    """The parameter under which `nest` puts this one."""
    return "settings" if "." in name else name


def dotted(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `nest`."""
    flat = dict(parameters)
    if _is_by_method(flat.get("settings")):
        for method, settings in flat.pop("settings").items():
            for name, value in settings.items():
                flat[f"{method}.{name}"] = value
    return flat
