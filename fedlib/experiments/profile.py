"""A whole profile, and the one way in which a file or a parameter changes it.

A later value wins. It also removes the narrower values that would hide it, so a learning rate that
the user gives takes the place of the rates that were tuned for each method.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedlib.errors import InputError, choose
from fedlib.experiments.distillation import DenseProfile
from fedlib.experiments.federations.settings import (
    BY_HAND,
    NOT_TUNED,
    FederationProfile,
    FederationSetup,
)
from fedlib.experiments.markets.settings import SETUPS, MarketTraining
from fedlib.experiments.privacy import PrivacyProfile, Watermark
from fedlib.oneshot.dense import Recipe
from fedlib.oneshot.select import check_team_size
from fedlib.plugins import short_name
from fedlib.runs.parameters import as_list
from fedlib.runs.profile import Key, leaves, put, read_files, value_at

_MARKETS = (*SETUPS, "enumeration", "sweeps")
_SCALES = ("few", "many", "heatmap")
_IN_TRAINING = dict.fromkeys(MarketTraining.model_fields, ("training",))
_THE_SECTION_ITSELF = ""
_BY_DATASET = ("personal", "by_dataset")

# For each section, the places within it that hold a parameter's setting. For example, the parameter
# `epochs` sets oneshot.training.epochs. Any other parameter is the section's own setting of that
# name. A parameter goes to all of its places, so that notebooks which are given the same ones still
# share their markets.
PLACES: dict[str, dict[str, tuple[str, ...]]] = {
    "oneshot": {
        **_IN_TRAINING,
        "m": SETUPS,
        "K": SETUPS,
        "model": _MARKETS,
        "partitions": _MARKETS,
    },
    "coverage": dict.fromkeys(("epochs", "test_images"), ("field.training", "other_data.training")),
    "dense": {**_IN_TRAINING, **dict.fromkeys(vars(Recipe()), ("recipe",))},
    "privacy": dict.fromkeys(Watermark.model_fields, ("watermark",)),
    "protocols": {},
    "personal": {
        **dict.fromkeys(FederationSetup.model_fields, _SCALES),
        "methods": (_THE_SECTION_ITSELF, *_SCALES),
        "partitions": (_THE_SECTION_ITSELF, "tuning", *_SCALES),
    },
}
# A subject is a top-level section. A notebook's name for what it reads usually begins with its
# subject, as "oneshot.main" does. These names are the exceptions.
_OTHER_SUBJECTS = {
    "partitions": ["oneshot"],
    "plug-ins.main": ["oneshot"],
    "privacy": ["oneshot", "privacy"],
    "protocols": ["personal", "protocols"],
}


class Profile(FederationProfile, DenseProfile, PrivacyProfile):
    """Everything that decides a reproduction's results: a section for each subject."""

    def on(self, dataset: str) -> "Profile":
        """The profile for pFedLA's experiments on one dataset, with its `by_dataset` values."""
        settings = self.model_dump()
        own = settings["personal"].pop("by_dataset").get(dataset, {})
        settings["personal"]["dataset"] = [dataset]
        # A section is left empty once a later value has replaced all that it held.
        values = {key: v for key, v in leaves(own, key=("personal",)).items() if v != {}}
        _replace(settings, values, dataset)
        return self.checked(settings, f"Profile {self.name}, by_dataset.{dataset}", "overriding")

    def on_each_dataset(self) -> dict[str, "Profile"]:
        """`on`, for each dataset of pFedLA's experiments."""
        return {name: self.on(name) for name in self.personal.dataset or [self.dataset]}

    def origin_of_compared(self) -> str:
        """The sentence `personal.origin`, followed by any dataset's untuned methods."""
        untuned = []
        for profile in self.on_each_dataset().values():
            untuned += profile.personal.untuned()
        if not untuned:
            return self.personal.origin
        return f"{self.personal.origin} Not tuned: {', '.join(dict.fromkeys(untuned))}."


def load_profile(name: str | Path | None = None, dataset: str | None = None) -> Profile:
    """A profile by name or file; by default `FEDLIB_PROFILE`'s, else `quick`.

    Give the `dataset` that will replace the profile's, since a file may have a rate for it.
    """
    label, (settings, *extensions) = read_files(name)
    last_file = extensions[-1] if extensions else settings
    states_rate = ("personal", "lr") in leaves(last_file)
    for extension in extensions:
        _change(settings, leaves(extension), dataset)
    source = f"Profile {name or label}"
    profile = Profile.checked(settings | {"name": label}, source)
    for name in profile.personal.by_dataset:
        profile.on(name)  # to refuse a bad value now
    if states_rate and profile.personal.every_method_has_a_rate():
        raise InputError(
            f"{source}: personal.lr would change nothing, since the same file gives every method "
            "an lr under `tuned` or `fixed`. Change those, or put lr in a file that `extends` it."
        )
    return profile


def subjects_of(sections: Iterable[str]) -> list[str]:
    """The profile's top-level sections behind names such as "dense" and "oneshot.ensembles"."""
    subjects: list[str] = []
    for name in sections:
        first_word = name.partition(".")[0]
        subjects += _OTHER_SUBJECTS.get(name, [first_word])
    for subject in subjects:
        choose("section", subject, PLACES)
    return list(dict.fromkeys(subjects))  # each once, in order


def override(profile: Profile, sections: Collection[str], values: Mapping[str, Any]) -> Profile:
    """The profile with each parameter's setting changed, in the given sections. None is no change.

    `row` keeps one row of Table 6. K goes to the markets that are large enough for it.
    """
    subjects = subjects_of(sections)
    values = {name: value for name, value in values.items() if value is not None}
    if "oneshot" in subjects and "row" in values:
        profile = profile.model_copy(update={"oneshot": profile.oneshot.with_row(values["row"])})
    settings = profile.model_dump()
    changes: dict[Key, Any] = {}
    for name, value in values.items():
        for key in keys_of(name, settings, subjects):
            # A single number of `seeds` is a count, so it must not become a list of one seed.
            takes_a_list = isinstance(value_at(settings, key), tuple) and name != "seeds"
            changes |= leaves(as_list(value) if takes_a_list else value, key=key)
    team_size = None
    for key in list(changes):
        if key[0] == "oneshot" and key[-1] == "K":  # it must wait until each market's m is known
            team_size = changes.pop(key)
    _change(settings, changes)
    given = ", ".join(f"{name} = {value!r}" for name, value in values.items())
    changed = Profile.checked(settings, f"Profile {profile.name} with {given}", "overriding")

    named = {word for section in sections for word in section.split(".")}
    used = [name for name in SETUPS if "oneshot" in sections or name in named]
    if not used:  # this notebook picks no team of K
        team_size = None
    oneshot = changed.oneshot.with_team_size(team_size, used)
    if ("coverage", "K") in changes:
        m, _ = oneshot.sizes(oneshot.main)
        check_team_size(max(changed.coverage.K), m)
    # Only notebooks that name a setup study the markets; the others borrow a few settings.
    of_markets = any(name.startswith("oneshot.") for name in sections)
    seeds = changed.seeds_of(oneshot) if of_markets else changed.seeds
    return changed.model_copy(update={"oneshot": oneshot, "seeds": seeds})


def keys_of(name: str, settings: Mapping[str, Any], subjects: Collection[str]) -> list[Key]:
    """The keys that a parameter stands for. `ditto.lam` is one method's setting."""
    if name in ("dataset", "seeds"):
        return [(name,)]
    if "." in name:
        if "personal" not in subjects:
            return []
        method, _, setting = name.rpartition(".")
        return [("personal", "fixed", method, setting)]
    if name == "K" and "coverage" in subjects:  # Coverage has its own list of team sizes
        return [("coverage", "K")]
    keys: list[Key] = []
    for section in subjects:
        for place in PLACES[section].get(name, [_THE_SECTION_ITSELF]):
            for holder in _holders(settings, section, place):
                if name in (value_at(settings, holder) or {}):
                    keys.append((*holder, name))
    return keys


def _holders(settings: Mapping[str, Any], section: str, place: str) -> list[Key]:
    """The keys of a place in a section. If it lies in a list of setups, each setup has one."""
    if place == _THE_SECTION_ITSELF:
        return [(section,)]
    first, *rest = place.split(".")
    found = value_at(settings, (section, first))
    if isinstance(found, tuple):
        return [(section, first, row, *rest) for row in range(len(found))]
    return [(section, first, *rest)]


def hidden_by(key: Key, settings: Mapping[str, Any], dataset: str | None = None) -> list[Key]:
    """The narrower keys that would hide a new value of this one."""
    by_dataset = value_at(settings, _BY_DATASET) or {}
    if key[:2] == _BY_DATASET:  # it competes only with the other values for its own dataset
        return _hidden_in(by_dataset, key[2], key[3:]) if len(key) > 3 else []
    hidden = _hidden_in_general(key, settings, dataset)
    if key[0] == "personal":
        for name in by_dataset:
            hidden += _hidden_in(by_dataset, name, key[1:], same_too=True)
    return hidden


def _hidden_in(
    by_dataset: Mapping[str, Any], dataset: str, key: Key, same_too: bool = False
) -> list[Key]:
    """Those of one dataset's own values that would hide a new value of `personal.<key>`.

    With `same_too`, the dataset's value of that very key is among them.
    """
    # The dataset's values are laid out as a profile of their own, so that the usual rules apply.
    alone = {"personal": by_dataset.get(dataset, {})}
    key = ("personal", *key)
    hidden = _hidden_in_general(key, alone, dataset)
    if same_too:
        hidden += [other for other in leaves(alone) if other[: len(key)] == key]
    return [(*_BY_DATASET, dataset, *other[1:]) for other in hidden]


def _hidden_in_general(key: Key, settings: Mapping[str, Any], dataset: str | None) -> list[Key]:
    """The rules for which key hides which, as if there were no `by_dataset`."""
    present = [other for other, value in leaves(settings, rows=True).items() if value is not None]
    of_methods = [other for other in present if _is_method_setting(other)]
    own_rates = [other for other in of_methods if other[-1] == "lr"]
    match key:
        case ("seeds",):
            return [other for other in present if other[-1] in ("seed_count", "one_seed")]
        case ("dataset",):
            return [other for other in present if other[-1] == "dataset" and other != key]
        case ("personal", scale, "rounds"):
            return [other for other in present if other[:3] == ("personal", scale, "rounds_of")]
        case ("personal", "lr"):
            return own_rates + [other for other in present if other[:2] == ("personal", "rates")]
        case ("personal", "rates", named):
            used = dataset or value_at(settings, ("personal", "dataset")) or settings.get("dataset")
            # The methods' own rates serve every dataset, so they stay if another is run too.
            is_the_only_dataset = as_list(used) == [named]
            return own_rates if is_the_only_dataset else []
        case ("personal", "fixed", method, setting):
            tuned = [other for other in of_methods if other[2:] == ("tuned", method, setting)]
            heatmap_rate = ("personal", "heatmap_rate")
            if (method, setting) == ("pfedla", "hyper_lr") and heatmap_rate in present:
                tuned.append(heatmap_rate)
            return tuned
    return []


def _is_method_setting(key: Key) -> bool:
    """Whether this is one method's setting, under `fixed` or a scale's `tuned`."""
    match key:
        case ("personal", "fixed", _, _) | ("personal", _, "tuned", _, _):
            return True
    return False


def _replace(settings: dict[str, Any], changes: Mapping[Key, Any], dataset: str | None) -> None:
    """Remove what would hide the new values, and then put them in."""
    stated = [key for key, value in changes.items() if value != {}]  # an empty section hides none
    in_the_way = {old for key in stated for old in hidden_by(key, settings, dataset)}
    for *holder, name in in_the_way:
        del value_at(settings, tuple(holder))[name]
    for key, value in changes.items():
        put(settings, key, value)


def _pass_on(settings: dict[str, Any], changes: Mapping[Key, Any], dataset: str) -> None:
    """Copy to a dataset the new values that its own older ones would remove in `Profile.on`.

    Beside its older `lr`, for example, a new rate for one method then wins, as the narrower.
    """
    place = (*_BY_DATASET, dataset)
    own = leaves(value_at(settings, place) or {}, key=("personal",))
    older = [key for key, v in own.items() if v != {} and (*place, *key[1:]) not in changes]
    left_out = [key for key, value in own.items() if value is None]  # such as `many: null`
    new: dict[str, Any] = {}
    for key, value in changes.items():
        if key[0] == "personal" and key[:2] not in [_BY_DATASET, *left_out] and key not in own:
            put(new, key, value)
    for wide in older:
        for key in _hidden_in_general(wide, new, dataset):
            put(settings, (*place, *key[1:]), value_at(new, key))


def _change(
    settings: dict[str, Any], changes: Mapping[Key, Any], dataset: str | None = None
) -> None:
    """`_replace`, and add the methods' settings among them to the sentence on their origin."""
    _replace(settings, changes, dataset or changes.get(("dataset",)))
    for name in value_at(settings, _BY_DATASET) or {}:
        _pass_on(settings, changes, name)
    phrases = [_in_words(key, value) for key, value in changes.items()]
    by_hand = dict.fromkeys(phrase for phrase in phrases if phrase)  # each once, in order
    if by_hand and ("personal", "origin") not in changes:  # captions repeat the origin
        origin = settings["personal"].get("origin", NOT_TUNED)
        settings["personal"]["origin"] = f"{origin} {BY_HAND} {', '.join(by_hand)}."


def _in_words(key: Key, value: Any) -> str | None:
    """What a caption says of a method's setting that the user gave."""
    match key:
        case ("personal", "lr"):
            return f"lr = {value} for every method"
        case ("personal", "rates", dataset):
            return f"lr = {value} on {dataset}"
        case ("personal", "by_dataset", dataset, *rest):
            words = _in_words(("personal", *rest), value)
            return f"{words} on {dataset}" if words else None
    if not _is_method_setting(key):
        return None
    method, setting = key[-2:]
    return f"{short_name(str(method))}'s {setting}"
