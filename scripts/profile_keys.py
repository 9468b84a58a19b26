"""Write the reference in docs/profiles.md from the settings classes: python scripts/profile_keys.py

A key's meaning is the text under its field in the source. The page's text above `MARK` is written
by hand, and is kept.
"""

import inspect
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from fedlib.experiments.profile import Profile
from fedlib.files import write_text
from fedlib.personal import METHODS

PAGE = Path(__file__).parents[1] / "docs" / "profiles.md"
MARK = "<!-- scripts/profile_keys.py writes the rest of this page from the source. -->"

# pydantic describes the classes as a JSON Schema, and each piece of that is a dict.
Schema = dict[str, Any]
WHOLE = Profile.model_json_schema()
CLASSES: dict[str, Schema] = WHOLE["$defs"]

TYPES = {"integer": "whole number", "number": "number", "string": "text"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def class_of(field: Schema) -> str | None:
    """The name of the settings class that a field holds, alone or in a list."""
    if "$ref" in field:
        return field["$ref"].rpartition("/")[2]
    if "anyOf" in field:
        return class_of(field["anyOf"][0])
    if "items" in field:
        return class_of(field["items"])
    return None


def keys_by_class(section: Schema, prefix: str = "") -> dict[str, list[str]]:
    """Each settings class under this section, with all the keys at which it stands."""
    found: dict[str, list[str]] = {}
    for name, field in section["properties"].items():
        if kind := class_of(field):
            found.setdefault(kind, []).append(prefix + name)
            for inner, keys in keys_by_class(CLASSES[kind], f"{prefix}{name}.").items():
                found.setdefault(inner, []).extend(keys)
    return found


KEYS = keys_by_class(WHOLE)


def type_of(field: Schema) -> str:
    """What a field accepts, in words."""
    if "anyOf" in field:
        return ", or ".join(type_of(option) for option in field["anyOf"])
    if "$ref" in field:
        heading = KEYS[class_of(field) or ""][0]
        return f"[section](#{heading.replace('.', '')})"
    if "const" in field:
        return f"`{field['const']}`"
    if "enum" in field:
        return "one of " + ", ".join(f"`{word}`" for word in field["enum"])
    match field.get("type", "string"):  # only a method's name has no type, since it may be a class
        case "null":
            return "`null`"
        case "boolean":
            return "`true` or `false`"
        case "array":
            return f"{list_in_words(field)} ({type_of(field['items'])})"
        case "object":
            return mapping_in_words(field)
        case simple:
            limits = [
                f"{sign} {field[bound]:g}" for bound, sign in BOUNDS.items() if bound in field
            ]
            return f"{TYPES[simple]} {' and '.join(limits)}".strip()


def list_in_words(field: Schema) -> str:
    if field.get("maxLength") == 1:  # pydantic's word for a limit that is added after a validator
        return "list of one"
    if "maxItems" in field:
        return f"list of {field.get('minItems', 0)} to {field['maxItems']}"
    if "minItems" in field:
        return f"list of {field['minItems']} or more"
    return "list"


def mapping_in_words(field: Schema) -> str:
    values = field.get("additionalProperties")
    if isinstance(values, dict):
        return f"mapping (name: {type_of(values)})"
    return "settings"


def as_yaml(value: Any) -> str:
    """A value as one would write it in a profile."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {as_yaml(item)}" for name, item in value.items()) + "}"
    return json.dumps(value)


def default_of(name: str, section: Schema) -> str:
    """What a key is if no file gives it."""
    field = section["properties"][name]
    if field.get("readOnly"):
        return "automatic"
    if name in section.get("required", []):
        return "required"
    default = field.get("default", {})  # the schema leaves out the default of an empty mapping
    kind = class_of(field)
    if kind and isinstance(default, dict):
        own = CLASSES[kind]["properties"]
        default = {
            key: value for key, value in default.items() if value != own[key].get("default", {})
        }
        if not default:
            return "its keys' defaults"
    return f"`{as_yaml(default)}`"


def meaning_of(described: Schema, name: str) -> str:
    """The docstring of a field or class, on one line."""
    if not described.get("description"):
        raise ValueError(f"{name} has no description. Write a docstring under it in the source.")
    return " ".join(described["description"].split())


def table_of(section: Schema) -> str:
    lines = ["| Key | Meaning | Type | Default |", "|---|---|---|---|"]
    for name, field in section["properties"].items():
        meaning = meaning_of(field, f"{section['title']}.{name}").replace("|", "\\|")
        lines.append(f"| `{name}` | {meaning} | {type_of(field)} | {default_of(name, section)} |")
    return "\n".join(lines)


def methods_table() -> str:
    lines = ["| Method | Its settings, with their defaults |", "|---|---|"]
    for name, method in METHODS.items():
        source = f"../fedlib/personal/methods/{Path(inspect.getfile(method)).name}"
        own = [field for field in fields(method) if field.name != "lr"]
        settings = ", ".join(f"`{field.name}: {as_yaml(field.default)}`" for field in own)
        lines.append(f"| [`{name}`]({source}) | {settings or 'none'} |")
    return "\n".join(lines)


def reference() -> str:
    """A table for each settings class, under the first key at which it stands."""
    blocks = ["### The top level", table_of(WHOLE)]
    for kind, (first, *others) in KEYS.items():
        blocks += [f"### `{first}`", meaning_of(CLASSES[kind], kind)]
        if others:
            blocks.append(f"The same keys go under {', '.join(f'`{key}`' for key in others)}.")
        blocks.append(table_of(CLASSES[kind]))
    blocks += [
        "### The methods' settings",
        "These go under `personal.fixed`, a scale's `tuned`, or a schedule's `settings`. Every "
        "method also has `lr`, the clients' learning rate. [The page on the methods]"
        "(personalized.md#methods) explains the main settings, and each name links to its source.",
        methods_table(),
    ]
    return "\n\n".join(blocks)


def page() -> str:
    """The page as it should be."""
    by_hand, _ = PAGE.read_text(encoding="utf-8").split(MARK)
    return f"{by_hand}{MARK}\n\n{reference()}\n"


if __name__ == "__main__":
    write_text(PAGE, page())
