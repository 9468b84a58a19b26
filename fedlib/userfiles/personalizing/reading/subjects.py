"""Whether the rows that share a column's value are one subject's, judged by the values alone.

Rows of age 50 resemble those of age 51 as much as they resemble each other. The rows of patient 50
resemble only each other. So pairs of rows with the same value are compared with pairs that have
neighbouring values.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binom, hypergeom

from fedlib.seeds import stream

FEW_VALUES = 12  # up to this many, a column looks like codes, such as 1, 2, 2a and 3
_FEW_ROWS = 15  # a patient has about this many rows at most; a ward or a diagnosis has more
_CROWD = 0.25  # no one subject among many has this share of the rows
_APART = 0.15  # two numbers differ if over this share of the rows lies between them
_CHANCE = 1e-6  # small, since every column is tested against every other
_ROWS_A_VALUE = 5  # so that a common value counts no more than a rare one
_PAIRS = 2000  # enough for any of the tests


@dataclass(frozen=True)
class Signs:
    """What the rows with one value of a column have in common. Each rule below reads these."""

    many_values: bool = False
    few_rows_each: bool = False
    one_client: bool = False
    one_label: bool = False
    several_columns: bool = False  # they are alike in at least two other columns
    most_columns: bool = False  # and in at least half of them


def surely_subjects(signs: Signs) -> bool:
    """Whether the column names subjects beyond doubt.

    An example is sixty patients, each at one hospital, whose visits are alike in most columns.
    """
    return signs.many_values and signs.one_client and signs.most_columns


def perhaps_subjects(signs: Signs) -> bool:
    """Whether only the user can tell. One sign alone is ordinary in a column of large groups.

    A ward lies in one hospital, a diagnosis decides the label, and a drug fixes its dose and price.
    """
    agreeing = sum([signs.one_client, signs.one_label, signs.several_columns])
    if not signs.many_values:
        # Eight volunteers, each at one laboratory and with one outcome.
        return signs.one_client and agreeing >= 2
    if signs.few_rows_each:
        # Sixty numbers with eight rows each, and one outcome for each number.
        return agreeing >= 1
    # Forty speakers with a hundred recordings each, which are alike.
    return agreeing >= 2 or (signs.several_columns and signs.most_columns)


def ignored_subjects(signs: Signs) -> bool:
    """An id that the user leaves out of the features still keeps its rows together."""
    return signs.many_values and (signs.one_client or signs.most_columns or perhaps_subjects(signs))


def signs_of(name: str, ranks: pd.DataFrame, y: np.ndarray, clients: np.ndarray) -> Signs:
    """The signs of one column. `ranks` has numbers as ranks on 0..1, and texts as whole numbers."""
    rows = pd.DataFrame({"client": clients, "value": ranks[name].to_numpy()}).dropna()
    sizes = rows["value"].value_counts()
    many_values = len(sizes) > FEW_VALUES
    if len(sizes) == len(rows) or (many_values and sizes.max() > _CROWD * len(rows)):
        return Signs()  # nothing repeats, or one value is everywhere, as 0 is in a capital gain

    rows = rows.iloc[stream(0, "subjects").permutation(len(rows))]
    # A column with one value for each client, such as its beds, describes the client.
    one_client = len(sizes) > rows["client"].nunique() and _stays_at_one_client(rows)
    if not (many_values or one_client):
        return Signs()  # a few values that the clients share, such as sex, are no subjects

    same, neighbours, strangers = _pairs(rows)
    others = ranks.drop(columns=name).to_numpy()
    alike = _alike(others, same, neighbours, strangers).sum()
    return Signs(
        many_values=many_values,
        few_rows_each=rows["value"].map(sizes).median() <= _FEW_ROWS,
        one_client=one_client,
        one_label=_alike(y[:, None], same, neighbours, strangers)[0],
        several_columns=alike >= 2,
        most_columns=alike >= max(1, others.shape[1] / 2),
    )


def _stays_at_one_client(rows: pd.DataFrame) -> bool:
    """Whether rows with the same value lie at one client, more often than chance explains.

    Over nine in ten rows must have the same client as the previous row with their value.
    """
    last_client = rows.groupby("value")["client"].shift().dropna()
    stays = last_client == rows["client"][last_client.index]
    by_chance = (rows["client"].value_counts(normalize=True) ** 2).sum()
    return stays.mean() > 0.9 and binom.sf(stays.sum() - 1, len(stays), by_chance) < _CHANCE


def _pairs(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of one client's rows: with the same value, with neighbouring values, and with any."""

    def each_with_the_next(ordered: pd.DataFrame, within: list[str]) -> np.ndarray:
        following = ordered.groupby(within)["row"].shift(-1)
        pairs = np.column_stack([ordered["row"], following])[following.notna()]
        return pairs[:_PAIRS].astype(int)

    rows = rows.assign(row=rows.index, turn=rows.groupby(["client", "value"]).cumcount())
    by_value = rows[rows["turn"] < _ROWS_A_VALUE].sort_values(["client", "value", "turn"])
    return (
        each_with_the_next(by_value, ["client", "value"]),
        each_with_the_next(by_value, ["client", "turn"]),
        each_with_the_next(rows, ["client"]),
    )


def _alike(
    columns: np.ndarray, same: np.ndarray, neighbours: np.ndarray, strangers: np.ndarray
) -> np.ndarray:
    """For each column, whether rows with the same value differ in it far less than neighbours."""
    if not (len(same) and len(neighbours)):
        return np.zeros(columns.shape[1], bool)
    in_same, in_neighbours, in_strangers = (
        np.abs(columns[pairs[:, 0]] - columns[pairs[:, 1]]) > _APART
        for pairs in (same, neighbours, strangers)
    )
    half_as_often = in_same.mean(axis=0) <= in_neighbours.mean(axis=0) / 2
    # A column that merely rises with this one, as tax does with income, is alike in neighbours too.
    no_trend = in_neighbours.mean(axis=0) >= in_strangers.mean(axis=0) / 2
    alike = half_as_often & no_trend
    differing = in_same.sum(axis=0)[alike]
    in_all = differing + in_neighbours.sum(axis=0)[alike]
    fishers_test = hypergeom.cdf(differing, len(same) + len(neighbours), in_all, len(same))
    alike[alike] = fishers_test < _CHANCE
    return alike
