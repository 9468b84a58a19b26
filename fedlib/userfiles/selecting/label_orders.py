"""The order of a model's outputs, where its own files state one."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedlib.errors import InputError
from fedlib.userfiles.checkpoints import Checkpoint

Order = list[int] | None
"""The output of a model that stands for each of the team's classes. None is 0, 1, 2..."""

_NAME = r"(label|class)(s|es)?(_?names?)?"
_NUMBER = r"(ids?|idx|index|indices|int)"
_TO = r"_?(2|to)_?"
# How an entry's key must end, for that entry to state labels.
_BY_NUMBER = re.compile(f"{_NUMBER}{_TO}{_NAME}$")  # id2label, idx_to_class
_BY_NAME = re.compile(f"{_NAME}{_TO}{_NUMBER}$")  # label2id, class_to_idx
_EITHER_WAY = re.compile(  # classes, label_names, class_map; not class_counts or size_per_class
    f"(?<!per_)(?<!by_)({_NAME}|^names)(_?(list|map|mapping|dict|order|{_NUMBER}))?_?$"
)


def stated_labels(checkpoint: Checkpoint, classes: int | None) -> list[str] | None:
    """Each output's label, from a list or map of names beside the weights or in their config.json.

    `classes` is the number of outputs, if that is known.
    """
    entries = dict(checkpoint.notes)
    with suppress(OSError, ValueError, TypeError):
        config = checkpoint.path.with_name("config.json")
        entries.update(json.loads(config.read_bytes()))
    for key_pattern, read in ((_BY_NUMBER, _by_number), (_BY_NAME, _by_name), (_EITHER_WAY, _any)):
        for key, value in entries.items():
            labels = read(value) if key_pattern.search(str(key).lower()) else []
            if len(labels) > 1 and classes in (None, len(labels)):
                # Transformers writes LABEL_0 and so on when it was told no names.
                unnamed = labels == [f"LABEL_{c}" for c in range(len(labels))]
                return None if unnamed else labels
    return None


def _by_number(value: object) -> list[str]:
    """The labels of ["cat", "dog"] or {0: "cat", 1: "dog"}."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    return _in_order(list(value.items())) if isinstance(value, Mapping) else []


def _by_name(value: object) -> list[str]:
    """The labels of {"cat": 0, "dog": 1}."""
    if not isinstance(value, Mapping):
        return []
    return _in_order([(number, name) for name, number in value.items()])


def _any(value: object) -> list[str]:
    """The labels of any of those forms. The side that is text holds the names."""
    if not isinstance(value, list | tuple | Mapping):
        return []
    items = value.values() if isinstance(value, Mapping) else value
    if all(isinstance(item, str) for item in items):
        return _by_number(value) or _by_name(value)
    if all(isinstance(key, str) for key in value):
        return _by_name(value)
    return []


def _in_order(pairs: Sequence[tuple[object, object]]) -> list[str]:
    """The names by their numbers; none unless each of 0, 1, 2... has a name of its own."""
    names = {str(number): str(name) for number, name in pairs}
    numbers = [str(c) for c in range(len(pairs))]
    if names.keys() != set(numbers) or len(set(names.values())) < len(pairs):
        return []
    return [names[number] for number in numbers]


def aligned(stated: Sequence[list[str] | None], paths: Sequence[Path]) -> list[Order]:
    """Each model's `Order`. The team's classes follow the first model that states its labels."""
    known = [(labels, path) for labels, path in zip(stated, paths, strict=True) if labels]
    if all(labels == known[0][0] for labels, _ in known):
        return [None] * len(stated)
    first, source = known[0]
    orders: list[Order] = []
    for labels, path in zip(stated, paths, strict=True):
        if labels is None or set(labels) != set(first):
            raise InputError(
                f"The models order their labels differently, and those of {path} "
                f"({labels or 'not stated'!s:.200}) cannot be matched with those of {source} "
                f"({first!s:.200}). Give each the same names, or remove it from market.csv."
            )
        orders.append(None if labels == first else [labels.index(label) for label in first])
    return orders
