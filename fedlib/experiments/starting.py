"""`start`: from a notebook's parameters to its run. Each value changes the run, or is refused."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedlib import report
from fedlib.errors import InputError, NoEffect, plain_warnings
from fedlib.experiments.changes import Changes
from fedlib.experiments.papers import GUIDE
from fedlib.experiments.profile import load_profile, subjects_of
from fedlib.experiments.run import Run
from fedlib.runs import cells, kernel, listing, manifest, startup
from fedlib.runs.folders import default_out, is_committed
from fedlib.runs.machine import keep_freed_memory
from fedlib.runs.parameters import dotted, parse_value
from fedlib.runs.profile import users_keys
from fedlib.runs.watch import CellWatch

if TYPE_CHECKING:
    from fedlib.runs.notebook import Notebook


def start(
    notebook: str,
    sections: Sequence[str] | Mapping[str, str] = (),
    variables: Mapping[str, Any] | None = None,
    **parameters: Any,
) -> Run:
    """Apply a notebook's parameters to its profile, say what they change, and set the figure style.

    Args:
        notebook: Its name in the manifest.
        sections: What it uses of the profile, as `experiments.parts` lists them. A dict names each
            after its part of the notebook's `jobs`.
        variables: Give `globals()`, and the parameters are those of the cell tagged `parameters`.
        parameters: Or give them here. None means the profile's value.
    """
    named_parts = isinstance(sections, Mapping)
    if isinstance(sections, Mapping):
        sections = dict(sections)
    else:
        sections = {section: section for section in sections}
    dry_run = listing.current.get()
    history = (variables or {}).get("In") or kernel.history()
    if dry_run:
        history = dry_run.code

    # Collect the parameters: those that the notebook declares, and those that papermill injects.
    declared, injected = cells.parameter_names(history)
    if variables is not None:
        if not declared:  # nbval keeps no history of cells, so there the notebook's file is read
            declared = list(_saved(notebook).parameters)
        parameters = {name: variables.get(name) for name in [*declared, *injected]} | parameters
    else:
        declared = list(parameters)
    for name in injected:
        if name not in parameters and not kernel.is_interactive():
            raise NoEffect.unknown(name, parameters)

    # Apply them to the profile.
    given = {name: parse_value(name, value) for name, value in parameters.items()}
    if variables and "methods" in given:
        given["methods"] = _from_cell(given["methods"], variables)
    chosen, out = given.pop("profile", None), given.pop("out", None)
    subjects = subjects_of(sections.values())
    values = {name: value for name, value in given.items() if value is not None}
    if "personal" in subjects:
        values = dotted(values)
        if "settings" in values:  # `dotted` could not take it apart
            raise InputError(
                f"settings is {given['settings']!r}. Write {{method: {{name: value}}}}."
            )
    profile = load_profile(chosen, values.get("dataset"))
    changes = Changes.of(profile, sections, values)
    if named_parts and "parts" in declared and "parts" in values:
        changes = changes.only(values["parts"])
    unread = _refuse_idle(notebook, values, changes, declared, history)

    folder = (Path(out).expanduser() if out else default_out(profile.name, given)).resolve()
    # Committed results are replaced only if `out` names them, and no person is running the cells.
    # An executed copy of a notebook has that `out` too, and may be opened and run by hand.
    committed = None
    if is_committed(folder) and (not out or kernel.is_interactive()):
        committed = folder
        folder = folder.with_name(f"{folder.name}-draft")
    said = _account(notebook, chosen, changes, values)
    if dry_run:
        dry_run.profile, dry_run.changes = changes.after, said
    else:
        manifest.check_usable(folder)
        sys.stderr.write(said)
    if kernel.is_ours():
        keep_freed_memory()
        startup.libraries_are_loaded()
    report.use_style(GUIDE.colours)
    plain_warnings()
    watch = CellWatch(variables or {}, [*declared, *injected], history, unread)
    return Run(notebook, subjects, changes.after, given, folder, committed, watch)


def _refuse_idle(
    notebook: str,
    values: Mapping[str, Any],
    changes: Changes,
    declared: Sequence[str],
    history: Sequence[str],
) -> dict[str, NoEffect]:
    """Refuse a value that reaches no setting of the notebook, and that its code does not read.

    A kernel cannot see the cells still to come, and the saved file may lack them. So an unknown
    name that resembles no other is only returned, with its error, for `finish` to look at again.
    """
    idle = [
        name
        for name, value in values.items()
        if name not in cells.COMMON and not changes.reaches(name, value)
    ]
    if not idle:
        return {}
    read = cells.names_read(history)
    sees_every_cell = listing.current.get() is not None  # a listing's history is the whole notebook
    if not sees_every_cell:
        with suppress(InputError):  # no file may have that name
            saved = _saved(notebook)
            read.update(cells.names_read(saved.code))
            sees_every_cell = set(declared) <= set(saved.parameters)
    settings = changes.settings()
    unread = {}
    for name in idle:
        if name in declared and (name in read or cells.EVERY_NAME in read):
            continue
        if name in settings or "." in name:
            missed = changes.missed(name, values[name]) or "this notebook's runs"
            message = f"{name} = {values[name]!r} would change nothing: it does not reach {missed}."
            raise NoEffect(f"{message} Leave it out.", name)
        known = [other for other in dict.fromkeys([*declared, *settings]) if other != name]
        unread[name] = NoEffect.unknown(name, known)
        passed_in = name not in declared and not kernel.is_interactive()
        looks_misspelt = bool(get_close_matches(name, known, cutoff=0.8))
        if sees_every_cell or passed_in or looks_misspelt:
            raise unread[name]
    return unread


def _saved(notebook: str) -> "Notebook":
    """The notebook's file. Most runs need none, and so are spared Jupyter's slow imports."""
    from fedlib.runs.notebook import find

    return find(notebook)


def _account(notebook: str, chosen: str | None, changes: Changes, values: Mapping[str, Any]) -> str:
    """What the user's profile changes in the built-in one, and then what the parameters change."""
    built_in, keys = users_keys(chosen)
    lines = []
    if built_in and keys:
        from_file = Changes(load_profile(built_in), load_profile(chosen), changes.sections)
        for key in keys:
            lines += from_file.of_key(key)
    for name, value in values.items():
        lines += changes.of_parameter(name, value)
    if not lines:
        return ""
    heading = f"{notebook} changes the {built_in or changes.after.name} profile:"
    return "\n  ".join([heading, *lines]) + "\n"


def _from_cell(name: Any, variables: Mapping[str, Any]) -> Any:
    """The class of that name if a cell has defined one, and else the name. A list gives a list."""
    if isinstance(name, list):
        return [_from_cell(each, variables) for each in name]
    found = variables.get(str(name).removeprefix("__main__:"))
    return found if isinstance(found, type) else name
