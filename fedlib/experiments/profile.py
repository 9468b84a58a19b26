"""A whole profile, with a section for each subject."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedlib.errors import InputError, unknown
from fedlib.experiments.distillation import DenseSection
from fedlib.experiments.federations.settings import PersonalSection
from fedlib.experiments.markets.settings import SETUPS, CoverageSection, OneshotSection
from fedlib.experiments.privacy import PrivacySection
from fedlib.runs.profile import BaseProfile, changed_settings, read_profile


class Profile(BaseProfile):
    """Everything that decides a reproduction's results."""

    oneshot: OneshotSection
    dense: DenseSection
    privacy: PrivacySection
    coverage: CoverageSection
    personal: PersonalSection


def load_profile(name: str | Path | None = None) -> Profile:
    """A profile by name or file; by default `FEDLIB_PROFILE`'s, else `quick`."""
    settings = read_profile(name)
    return Profile.checked(settings, f"Profile {name or settings['name']}")


def section_names(sections: Sequence[str]) -> list[str]:
    """The sections behind names such as "dense" and "oneshot.ensembles"."""
    valid = [name for name in Profile.model_fields if name not in BaseProfile.model_fields]
    valid += [f"oneshot.{name}" for name in SETUPS]
    for name in sections:
        if name not in valid:
            raise unknown("section", name, valid)
    return list(dict.fromkeys(name.partition(".")[0] for name in sections))


def override(profile: Profile, sections: Sequence[str], changes: Mapping[str, Any]) -> Profile:
    """Replace every setting of each name in the given sections. None is no change.

    A section such as "oneshot.ensembles" names the setup that K is meant for. Other changes reach
    all of `oneshot`, so that notebooks given the same changes still share their markets.
    `row` keeps one row of Table 6, and `settings` changes methods' own, as {method: {name: value}}.
    """
    names = section_names(sections)
    if "oneshot" in names and changes.get("row") is not None:
        profile = profile.model_copy(update={"oneshot": profile.oneshot.with_row(changes["row"])})
    settings, K = changed_settings(profile, names, changes), changes.get("K")
    if "oneshot" in names and type(K) is int and K > 0:
        settings["oneshot"] = changed_settings(profile, names, {**changes, "K": None})["oneshot"]
    else:
        K = None  # validation deals with any other value
    if "personal" in names and changes.get("settings") is not None:
        _set_methods(settings["personal"], changes["settings"])
    given = ", ".join(f"{name} = {value!r}" for name, value in changes.items() if value is not None)
    changed = Profile.checked(settings, f"Profile {profile.name} with {given}", "overriding")
    used = [name for name in SETUPS if "oneshot" in sections or f"oneshot.{name}" in sections]
    # Only notebooks that name a setup study the markets; the others borrow a few settings.
    of_markets = any(name.startswith("oneshot.") for name in sections)
    seeds = changed.seeds_of(changed.oneshot) if of_markets else changed.seeds
    oneshot = changed.oneshot.with_team_size(K, used)
    return changed.model_copy(update={"oneshot": oneshot, "seeds": seeds})


def _set_methods(section: dict[str, Any], by_method: Any) -> None:
    """Put these settings over the tuned ones, at every scale."""
    if not isinstance(by_method, dict) or not all(isinstance(v, dict) for v in by_method.values()):
        raise InputError(f"settings is {by_method!r}. Write it as {{method: {{name: value}}}}.")
    setups = list(filter(None, (section["few"], section["many"], section["heatmap"])))
    names = [name for part in (section, *setups) for name in part["methods"]]
    names += section["readings"]
    for method, values in by_method.items():
        if method not in names:
            raise unknown("method to set", method, names)
        for setup in setups:
            setup["tuned"][method] = setup["tuned"].get(method, {}) | values
