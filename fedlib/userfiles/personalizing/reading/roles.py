"""What each column of a table is for. The values decide, or the user must; a name never does."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from tqdm import tqdm

from fedlib.data.sources.samples import FEATURES
from fedlib.errors import InputError
from fedlib.userfiles.personalizing.reading import subjects
from fedlib.userfiles.personalizing.reading.copies import original_rows
from fedlib.userfiles.personalizing.reading.kinds import (
    IDENTIFIER,
    Column,
    counts_up,
    doubt_about,
    kind_of,
)
from fedlib.userfiles.personalizing.reading.subjects import Signs, signs_of

_DOUBTS_SHOWN = 5


def column_roles(
    words: pd.DataFrame,
    y: np.ndarray,
    clients: np.ndarray,
    given: Mapping[str, str],
    group: str | None,
) -> tuple[dict[str, str], str | None]:
    """Each column's role, and the column that tells subjects apart. Refuses what is unclear.

    A role is "number", "category", "split", "group", or "ignored" with the reason.
    """
    # 1. Each column gets a role from its own values.
    columns = {name: Column(words[name], y, clients) for name in words}
    roles = {name: given.get(name) or kind_of(columns[name]) for name in _bar(words)}
    features = [name for name in words if roles[name] in FEATURES]
    undecided = [name for name in features if name not in given and name != group]
    ignored = [name for name in words if roles[name] == "ignored"]

    # 2. Copies of rows are set aside, since they would make any column look like a subject's.
    judged = original_rows(words[features]) == np.arange(len(words))
    compared = _bar([*features, *ignored])
    ranks = pd.DataFrame({name: columns[name].ranks for name in compared}, range(len(words)))

    def signs_in(rows: np.ndarray, names: list[str]) -> dict[str, Signs]:
        chosen = ranks[rows]
        return {name: signs_of(name, chosen, y[rows], clients[rows]) for name in _bar(names)}

    # 3. The column of subjects is the one that the user names, or else one that is evident.
    signs: dict[str, Signs] = {}
    if group is not None:
        _check_repeats(columns[group])
        roles[group] = given.get(group, "group")
    else:
        signs = signs_in(judged, undecided + ignored)
        group = _evident_group(columns, signs, ignored)
        if group and group in undecided and not columns[group].is_fractional:
            roles[group] = "group"

    # 4. A subject's age is in each of its rows, so the rest are judged by one row of each.
    undecided = [name for name in undecided if name != group]
    if group is not None:
        seen_before = pd.Series(subject_numbers(words, group)).duplicated().to_numpy()
        judged = judged & ~seen_before
        signs = signs_in(judged, undecided)
    doubts = []
    for name in _bar(undecided):
        column = columns[name].at(judged)
        if kind_of(column) == IDENTIFIER:
            roles[name] = IDENTIFIER
        elif doubt := _doubt(column, roles[name], signs[name]):
            doubts.append(doubt)
    if doubts:
        raise InputError(" ".join(doubts[:_DOUBTS_SHOWN]))

    # 5. An identifier that repeats at all, as when a few patients came twice, names subjects.
    identifiers = [name for name in words if roles[name] == IDENTIFIER]
    repeating = [name for name in identifiers if _returns(columns[name])]
    if group is None and repeating:
        group = repeating[0]
        roles[group] = "group"
    return roles, group


def subject_numbers(words: pd.DataFrame, group: str | None) -> np.ndarray:
    """Each row's subject, from 0. A row that names none is a subject of its own."""
    alone = np.arange(len(words))
    if group is None:
        return alone
    named = pd.factorize(words[group])[0]
    unnamed = -1 - alone  # below 0, so that none equals a named subject's number
    return pd.factorize(np.where(words[group] == "", unnamed, named))[0]


def _evident_group(
    columns: Mapping[str, Column], signs: Mapping[str, Signs], ignored: list[str]
) -> str | None:
    """The column that tells subjects apart beyond doubt, if there is one."""
    found = []
    for name, its in signs.items():
        if name in ignored:
            evident = subjects.ignored_subjects(its)
        elif columns[name].is_fractional:
            # A weight of 71.35 in all of a patient's rows. It stays a feature, so nothing is lost.
            evident = its.many_values and its.most_columns
        else:
            evident = subjects.surely_subjects(its)
        if evident:
            found.append(name)
    if not found:
        return None

    def fitness(name: str) -> tuple[int, bool, bool]:
        """A patient's income is as much their own as their id is, so ties go to an id."""
        column = columns[name]
        each_once = column.at(~column.cells.duplicated().to_numpy())
        is_id = name in ignored or column.is_text or counts_up(each_once)
        return len(column.words), is_id, not column.is_fractional

    # The column with the most values names the subjects: an age has fewer, since some share it.
    # But an ignored column that holds those subjects whole, as a case holds its slides, wins.
    finest = max(found, key=fitness)
    wider = [name for name in found if name in ignored and _holds(columns[name], columns[finest])]
    return min(wider, key=lambda name: len(columns[name].words), default=finest)


def _holds(outer: Column, inner: Column) -> bool:
    """Whether all rows with one value of `inner` have one value of `outer`, and not a blank."""
    cells = outer.cells[inner.filled.cells.index]
    return bool((cells != "").all() and cells.groupby(inner.filled.cells).nunique().max() == 1)


def _doubt(column: Column, kind: str, signs: Signs) -> str | None:
    name = column.cells.name
    if doubt := doubt_about(column, kind):
        return doubt
    if subjects.perhaps_subjects(signs) and not column.is_fractional:
        return (
            f"Rows with the same {name} belong together, as one subject's do. If it names "
            f"subjects, such as patients, keep each on one side of the split with --group {name}. "
            f"If it is a feature, say so with --{kind} {name}."
        )
    return None


def _repeats(column: Column) -> bool:
    return len(column.words) < len(column.filled.cells)


def _returns(identifier: Column) -> bool:
    """Whether a subject comes again. Row numbers that start anew at each client are no sign."""
    filled = identifier.filled
    at_one_client = pd.MultiIndex.from_arrays([filled.clients, filled.cells]).has_duplicates
    return at_one_client or (identifier.is_text and _repeats(identifier))


def _check_repeats(group: Column) -> None:
    name = group.cells.name
    if not _repeats(group):
        raise InputError(
            f"No two rows have the same {name}, so --group {name} would keep nothing together. "
            f"Give a column that holds only the subject, or drop this one with --ignore {name}."
        )


def _bar(names: Iterable[str]) -> Iterable[str]:
    return tqdm(list(names), "Judging", leave=False, unit="column", delay=1)
