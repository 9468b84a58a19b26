"""A user's labelled samples, and the mistakes in them that would silently give a wrong number."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlib.errors import InputError

MAX_CLASSES = 10_000
MAX_CLIENTS = 100_000
FEATURES = ("number", "category")  # the roles of the columns that a model reads
LEFT_OUT = ""  # the part of a sample that is not used
ONLY_CLASSIFIES = "fedlib only classifies. Sort the values into a few classes, such as low and high"
_MANY_CLASSES = 12  # beyond this, numbers as labels may be a measurement
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)
_OTHER_SCALE = 50  # catches 0..255 beside 0..1
_ENOUGH = 20  # samples; among fewer, a part can lie outside another's range by chance
_PART = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validate|validation|dev)"
    r"|(?P<test>test|testing|holdout))(?:[ _-]?(?:set|data))?",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Samples:
    """What a reader found. Each array has an entry for each sample."""

    x: Any  # images [N, C, H, W], rows [N, F], or a table's columns
    part: np.ndarray  # "train", "val", "test" or LEFT_OUT
    y: np.ndarray  # indices into class_names
    class_names: tuple[str, ...]
    client: np.ndarray | None  # indices into client_names
    client_names: tuple[str, ...]
    form: dict[str, Any]  # how the samples were given, so that new ones can be read alike
    notes: list[str]
    places: dict[str, np.ndarray] = field(default_factory=dict)  # such as {"row": [2, 3]}
    subject: np.ndarray | None = None  # numbered from 0; by default each sample is its own
    roles: dict[str, str] = field(default_factory=dict)  # of a table's columns
    group: str | None = None  # the column, or the level of folders, that tells subjects apart
    position: np.ndarray | None = None  # in the user's own order, where that is not this one
    copies: int = 0  # how many samples are identical to an earlier one

    @property
    def subjects(self) -> np.ndarray:
        """Each sample's subject, whether or not any is known."""
        return np.arange(len(self.y)) if self.subject is None else self.subject


def numbered(what: str, values: np.ndarray, limit: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the distinct labels or client ids from 0, in sorted order, and keep their names."""
    names, codes = np.unique(values, return_inverse=True)
    if len(names) > limit:
        raise InputError(
            f"{what} has {len(names):,} distinct values, beyond the limit of {limit:,}. "
            "Merge some, or check that you gave the right one."
        )
    return codes.astype(np.int64), tuple(map(str, names))


def from_text(
    x: Any,
    unit: str,
    places: Iterable[object],
    labels: Iterable[str],
    clients: Iterable[str],
    form: dict[str, Any],
    notes: list[str],
) -> Samples:
    """Training samples whose labels and clients were typed, as cells or as folders' names.

    Each has a place, such as 12, in a `unit`, such as "row".
    """
    coded = []
    for what, texts, limit in (("label", labels, MAX_CLASSES), ("client", clients, MAX_CLIENTS)):
        values = np.array([unicodedata.normalize("NFC", text) for text in texts], object)
        if what == "label":
            check_labels(Counter(values))
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in set(values)):
            values = values.astype(np.int64)  # so that 10 sorts after 9
        coded.append(numbered(f"The {what}", values, limit))
    (y, classes), (client, client_names) = coded
    where = np.array(list(places))
    _check_spellings("client", client_names)
    check_classes(classes)
    class_sizes = np.bincount(y)
    lone = np.flatnonzero(class_sizes[y] == 1)
    if len(lone):
        remedy = "Mend the label, or remove that sample."
        if _many_numbers(classes):
            remedy += f" If the label is a measurement: {ONLY_CLASSIFIES}."
        raise InputError(
            f"Only {unit} {where[lone[0]]} has the label {classes[y[lone[0]]]!r:.40}, so it cannot "
            f"be both learnt and tested. {remedy}"
        )
    part = np.full(len(y), "train")
    return Samples(x, part, y, classes, client, client_names, form, notes, {unit: where})


def check_labels(counts: Mapping[str, int]) -> None:
    """Refuse labels, given with their counts, that are a measurement or spell a class two ways."""
    labels = list(counts)
    if _many_numbers(labels):
        fractions = [label for label in labels if re.search(r"[.,]\d*[1-9]", label)]
        lone = [label for label in labels if counts[label] == 1]
        if fractions or len(lone) > len(labels) / 2:
            raise InputError(
                f"The label has {len(labels):,} different numbers, such as "
                f"{(fractions or lone)[0]}, so it is a measurement, and {ONLY_CLASSIFIES}. If they "
                "are codes for classes, put a letter before each."
            )
    _check_spellings("label", sorted(labels))


def _many_numbers(labels: Sequence[str]) -> bool:
    return len(labels) > _MANY_CLASSES and all(map(_NUMBER.fullmatch, labels))


def _check_spellings(what: str, names: Iterable[str]) -> None:
    if pairs := lookalikes(names):
        raise InputError(
            f"The {what}s {pairs[0][0]!r} and {pairs[0][1]!r} look like one. Spell them alike, or "
            "rename one."
        )


def check_subjects_whole(
    group: str, names: Iterable[str], parts: Iterable[str], remedy: str
) -> None:
    """Refuse a user's own split that divides a subject. A blank name is no subject's."""
    first_part: dict[str, str] = {}
    for name, part in zip(names, parts, strict=True):
        if name and first_part.setdefault(name, part) != part:
            raise InputError(
                f"{group} {name!r:.40} has samples in both {first_part[name]} and {part}, which "
                f"flatters the models. Move them to one part, or {remedy}."
            )


def part_named(word: str) -> str | None:
    """The part, "train", "val" or "test", that a cell or a folder's name stands for."""
    found = _PART.fullmatch(word)
    return found.lastgroup if found else None


def check_classes(names: tuple[str, ...]) -> None:
    """Refuse labels that leave nothing to learn."""
    if len(names) < 2:
        raise InputError(f"Every label is {names[0]!r}. Give at least two classes.")


def lookalikes(names: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs that differ only in case, spacing, quotes, a final stop or a final ".0".

    A single letter's case does count, and so does a sign, as in the blood groups A+ and A-.
    """
    first: dict[str, str] = {}
    pairs = []
    for name in names:
        plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip()
        plain = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])", " ", plain)  # non-smoker, non smoker
        plain = re.sub(r" ?([^\w ]) ?", r"\1", plain)  # > 50K, >50K
        unquoted = re.sub(r"^(['\"])(.+)\1$", r"\2", plain)
        plain = unquoted.rstrip(".,;:") or plain  # a name of only punctuation stays as it is
        if len(plain) > 1:
            plain = plain.casefold()
        plain = re.sub(r"^(-?[0-9]+)\.0+$", r"\1", plain)  # 3.0, 3
        if first.setdefault(plain, name) != name:
            pairs.append((first[plain], name))
    return pairs


def compare_labels(parts: Mapping[str, np.ndarray]) -> list[str]:
    """Refuse parts that spell their labels differently, and return notes on lesser doubts."""
    known = [str(label) for label in np.unique(parts["y_train"])]
    notes = []
    if alike := lookalikes(known):
        a, b = alike[0]
        notes.append(
            f"The labels {a!r} and {b!r} count as two classes. If they are one, spell them alike."
        )
    for key, labels in parts.items():
        given = {str(label) for label in np.unique(labels)}
        unseen = sorted(given - set(known))
        pairs = [(a, b) for a, b in lookalikes(known + unseen) if a in known and b in unseen]
        other_type = (labels.dtype.kind == "U") != (parts["y_train"].dtype.kind == "U")
        if len(unseen) == len(given) and (other_type or len(given) > 1):
            pairs.append((known[0], unseen[0]))
        if pairs:
            a, b = pairs[0]
            raise InputError(
                f"y_train has labels such as {a!r}, but {key} has {b!r}, which no model could "
                "predict. Spell the labels alike in both."
            )
        if unseen:
            notes.append(
                f"{key} has labels that y_train lacks ({', '.join(map(repr, unseen[:5]))}), so "
                "no model will get those right. Check that both use the same labels."
            )
    return notes


def compare_scales(train: np.ndarray, key: str, other: np.ndarray) -> list[str]:
    """Refuse a part on a far other scale than x_train, and return a note on a milder shift."""
    peaks = typical_peak(train), typical_peak(other)
    if min(peaks) > 0 and max(peaks) > _OTHER_SCALE * min(peaks):
        raise InputError(
            f"x_train's samples typically reach {peaks[0]:.3g}, but {key}'s {peaks[1]:.3g}. "
            "Put both on one scale."
        )
    if min(len(train), len(other)) < _ENOUGH:
        return []
    if not _beyond(train, other) and not _beyond(other, train):
        return []
    return [
        f"Most samples of x_train or of {key} hold values that the other never does, which can "
        "ruin the accuracy. Check that both were scaled alike."
    ]


def typical_peak(x: np.ndarray) -> float:
    """The median, over samples, of a sample's largest magnitude."""
    lows, highs = _ranges(x)
    return float(np.median(np.maximum(-lows, highs).max(axis=1)))


def _beyond(x: np.ndarray, other: np.ndarray) -> bool:
    """Whether, in some channel, most samples of `x` go lower or higher than any of `other`."""
    (lows, highs), (other_lows, other_highs) = _ranges(x), _ranges(other)
    below = np.median(lows, axis=0) < other_lows.min(axis=0)
    above = np.median(highs, axis=0) > other_highs.max(axis=0)
    return bool((below | above).any())


def _ranges(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's least and greatest value in each channel."""
    flat = x.reshape(len(x), x.shape[1], -1)
    return flat.min(axis=2).astype(np.float32), flat.max(axis=2).astype(np.float32)
