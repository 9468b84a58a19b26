"""What each of the user's values changes in one notebook, and which parts it does not reach."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedlib.errors import InputError
from fedlib.experiments.parts import Part, parts_of
from fedlib.experiments.profile import PLACES, Profile, hidden_by, keys_of, override, subjects_of
from fedlib.runs.parameters import asked_parts
from fedlib.runs.profile import Key, leaves, value_at

_LISTED = 3  # at most this many replaced values are named, and the rest are only counted


@dataclass(frozen=True)
class Changes:
    """A profile before and after the user's values, as one notebook uses it.

    `sections` gives the section of the profile behind each of the notebook's parts, by name.
    """

    before: Profile
    after: Profile
    sections: Mapping[str, str]

    @classmethod
    def of(
        cls, profile: Profile, sections: Mapping[str, str], values: Mapping[str, Any]
    ) -> "Changes":
        """Apply parameters. `clients` asks for one federation, in place of the few and the many."""
        if "clients" in values and "personal.many" in sections.values() and profile.personal.few:
            by_dataset = {
                dataset: {key: value for key, value in own.items() if key != "many"}
                for dataset, own in profile.personal.by_dataset.items()
            }
            one_size = profile.personal.model_copy(update={"many": None, "by_dataset": by_dataset})
            profile = profile.model_copy(update={"personal": one_size})
        after = override(profile, sections.values(), values)
        before = override(profile, sections.values(), {"row": values.get("row")})
        return cls(before, after, sections)

    def only(self, parts: Any) -> "Changes":
        """The same, for a notebook that runs only these of its parts."""
        asked = asked_parts(parts, self.sections)
        runnable = [name for name in self.sections if parts_of(self.after, self._chosen([name]))]
        if not set(asked) & set(runnable):
            raise InputError(
                f"parts is {parts!r}, which has nothing to run under these settings. "
                f"Choose from: {', '.join(runnable)}."
            )
        return Changes(self.before, self.after, self._chosen(asked))

    def _chosen(self, names: list[str]) -> dict[str, str]:
        return {name: self.sections[name] for name in names}

    @cached_property
    def parts(self) -> list[Part]:
        return parts_of(self.after, self.sections)

    @cached_property
    def _subjects(self) -> list[str]:
        return subjects_of(self.sections.values())

    @cached_property
    def _old(self) -> dict[str, Any]:
        return self.before.model_dump()

    def settings(self) -> list[str]:
        """Every name that a parameter can have in these sections."""
        names = {"row"}
        for subject in self._subjects:
            names.update(self._old[subject], PLACES[subject])
        return sorted(name for name in names if self._keys(name))

    def _keys(self, name: str) -> list[Key]:
        """The keys of the profile that a parameter sets."""
        if name == "row" and "oneshot" in self._subjects:
            return [("oneshot", "ensembles")]
        return keys_of(name, self._old, self._subjects)

    def _reached(self, part: Part, name: str, value: Any) -> list[Key]:
        """Those of a parameter's keys that this part reads."""
        if _keeps_its_own(part, name, value):
            return []
        keys = (leaf for key in self._keys(name) for leaf in leaves(value, key=key))
        return [key for key in keys if part.takes(key)]

    def reaches(self, name: str, value: Any) -> bool:
        """Whether a parameter sets something that a part of the notebook reads.

        If the value is a dict, every one of its entries must.
        """
        parts = [part for part in self.parts if not _keeps_its_own(part, name, value)]
        for entry in leaves(value, key=(name,)):
            inside = entry[1:]  # the way to it within the dict; () for a single value
            keys = [(*key, *inside) for key in self._keys(name)]
            if not any(part.takes(key) for part in parts for key in keys):
                return False
        return True

    def missed(self, name: str, value: Any) -> str:
        """The parts that a parameter does not reach, each with the reason if there is one."""
        by_reason = defaultdict(list)
        for part in self.parts:
            if not self._reached(part, name, value):
                by_reason[_why_not(part, name)].append(part.name)
        phrases = []
        for reason, names in by_reason.items():
            listed = ", ".join(names)
            phrases.append(f"{listed} ({reason})" if reason else listed)
        return "; ".join(phrases)

    def of_parameter(self, name: str, value: Any) -> list[str]:
        """The lines that say what a parameter changed."""
        if name in ("dataset", "seeds"):
            return self._lines((name,))
        if name == "row" and self._keys(name):
            return [f"oneshot.ensembles: every row → only row {value}, which is now its first"]
        if not self.reaches(name, value):  # the notebook itself reads it
            return [f"{name}: the default → {_shown(value)}"]
        keys = []
        for part in self.parts:
            keys += self._reached(part, name, value)
        lines = []
        for key in dict.fromkeys(keys):  # each once, in order
            lines += self._lines(key)
        missed = self.missed(name, value)
        if missed:
            lines.append(f"  {name} does not reach {missed}")
        return lines

    def of_key(self, key: Key) -> list[str]:
        """The same for a key in the user's profile. It may be meant for other notebooks."""
        if key in (("dataset",), ("seeds",)):
            return self._lines(key)
        if key[0] not in self._subjects or key[-1] == "origin":
            return []
        lines = self._lines(key)
        missed = [part.name for part in self.parts if not part.takes(key)]
        is_left_out = _in_force(self.after, key) is None  # as by `many: null`
        if missed and not is_left_out:
            lines.append(f"  {key[-1]} does not reach {', '.join(missed)}")
        return lines

    def _lines(self, key: Key) -> list[str]:
        """The key's old and new value, and the narrower settings that the new one overrides."""
        old = _shown(_in_force(self.before, key))
        new = _shown(_in_force(self.after, key))
        lines = [f"{_named(key)}: {old} → {new}"]
        old_values = leaves(self._old, rows=True)
        old_parts = parts_of(self.before, self.sections)
        replaced = []
        for other in hidden_by(key, self._old, self.after.dataset):
            was_set = old_values[other] not in ((), {})
            if was_set and any(part.takes(other) for part in old_parts):
                replaced.append(f"{_named(other)} = {_shown(old_values[other])}")
        if len(replaced) > _LISTED:
            replaced[_LISTED:] = [f"and {len(replaced) - _LISTED} more"]
        if replaced:
            lines.append(f"  in place of {', '.join(replaced)}")
        return lines


def _keeps_its_own(part: Part, name: str, value: Any) -> bool:
    """A market with fewer clients than the K that was given keeps its own K."""
    return name == "K" and part.K is not None and value != part.K


def _why_not(part: Part, name: str) -> str:
    method, _, setting = name.rpartition(".")
    if setting in part.ignores:
        return part.ignores[setting]
    if name == "K" and part.K:
        return f"it has only {part.m} clients, and keeps K = {part.K}"
    return f"{method} is not run there" if method else ""


def _in_force(profile: Profile, key: Key) -> Any:
    """A key's value. Where the profile leaves it open, the one that is used instead."""
    match key:
        case ("oneshot", name, *row, "m" | "K" as size) if getattr(profile.oneshot, name):
            setups = getattr(profile.oneshot, name)
            m, K = profile.oneshot.sizes(setups[row[0]] if row else setups)
            return m if size == "m" else K
        case ("personal", "few" | "many", "methods" | "partitions" as name):
            return value_at(profile.model_dump(), key) or getattr(profile.personal, name)
    return value_at(profile.model_dump(), key)


def _named(key: Key) -> str:
    """A key as text, such as oneshot.ensembles[2].m. Rows count from 1, as in `row`."""
    steps = [f"[{step + 1}]" if type(step) is int else f".{step}" for step in key]
    return "".join(steps).removeprefix(".")


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict):
        stated = (f"{name}: {_shown(item)}" for name, item in value.items() if item is not None)
        return f"{{{', '.join(stated)}}}"
    return "none" if value is None else str(getattr(value, "__name__", value))
