"""Verdicts on made-up results whose answers are known."""

import math

import pandas as pd
import pytest

from fedlib.experiments.papers import GUIDE
from fedlib.report import Claim, forest, gap, make_ledger


def judged(claims, tables):
    return make_ledger(claims, tables, GUIDE)


def judge(gains, table="made_up", **options):
    """A beats B by each gain in one seed. Seeds differ by far more, which pairing must remove."""
    rows = [
        {"partition": partition, "seed": seed, "method": method, "value": 20.0 * seed + lead}
        for seed, gain in enumerate(gains)
        for partition, sign in (("noniid-l3", 1), ("homo", -5))
        for method, lead in (("A", sign * gain), ("B", 0))
    ]
    claim = Claim("X", "A beats B", "", table, gap("A", "B", partition="noniid"), **options)
    tables = {"made_up": pd.DataFrame(rows).assign(metric="accuracy_pct")}
    return judged([claim], tables).iloc[0]


@pytest.mark.parametrize(
    ("gains", "options", "expected"),
    [
        ([3, 4, 5], {}, "holds"),
        ([-3, -4, -5], {}, "contradicted"),
        ([1, 2, 3], {}, "undecided"),  # 2 ± 2.48
        ([1, 2, 3], {"margin": -1}, "holds"),
        ([3, 4, 5], {"margin": 7, "below": True}, "holds"),
        ([3, 4, 5], {"margin": 1, "below": True}, "contradicted"),
        ([0, 0, 0], {}, "undecided"),
        ([9, 9.01], {}, "undecided"),  # too few seeds, however clear
        ([9], {}, "undecided"),
        ([9], {"exact": True}, "holds"),
    ],
)
def test_verdicts(gains, options, expected):
    assert judge(gains, **options).verdict == expected


@pytest.mark.parametrize(
    ("gains", "negligible"),
    [([-0.2, 0, 0.2], True), ([-0.5, 0, 0.5], False), ([0.5, 0.51, 0.52], False), ([0, 0], False)],
)
def test_only_an_undecided_claim_within_a_point_of_zero_is_negligible(gains, negligible):
    assert judge(gains).negligible == negligible


@pytest.mark.parametrize(
    ("gains", "options", "needed"),
    [
        ([1, 2, 3], {}, 4),  # 3.182 / √4 is the first half-interval under 2
        ([-2, 0, 2], {}, 18),  # 2 * 2.110 / √18 is the first under one point
        ([-2, 0, 2], {"unit": "ranks"}, None),  # no effect, and nothing counts as negligible
        ([3, 4, 5], {}, None),
        ([-0.2, 0, 0.2], {}, None),
        ([9], {}, None),
    ],
)
def test_the_seeds_that_an_unsettled_claim_needs(gains, options, needed):
    found = judge(gains, **options).seeds_needed
    assert pd.isna(found) if needed is None else found == needed


def test_the_effect_and_interval_by_hand():
    row = judge([3, 4, 5])
    assert [row.effect, row.low, row.high] == pytest.approx([4, 1.51586, 6.48414], abs=1e-5)
    assert row.setting == "seeds 0, 1, 2"


def test_a_verdict_must_survive_the_correction_within_its_own_family():
    """With three seeds, p = 1 - t / √(t² + 2)."""
    gains = {"clear": [9, 10, 11], "narrow": [2, 3, 4], "none": [-1, 0, 1], "B": [0, 0, 0]}
    table = pd.DataFrame(gains).rename_axis("seed").reset_index().melt("seed", var_name="method")
    families = [("clear", "a"), ("narrow", "a"), ("none", "a"), ("narrow", "b")]
    claims = [Claim("", "", "", "t", gap(name, "B"), family=family) for name, family in families]
    rows = judged(claims, {"t": table.assign(metric="accuracy_pct")})
    clear, narrow = 1 - math.sqrt(300 / 302), 1 - math.sqrt(27 / 29)
    assert rows.p_adjusted.tolist() == pytest.approx([3 * clear, 1.5 * narrow, 1, narrow])
    assert rows.verdict.tolist() == ["holds", "undecided", "undecided", "holds"]


def test_a_verdict_that_needs_the_pooling_says_so():
    gains = {"one": [0, 4, 2], "other": [4, 0.1, 2]}
    table = pd.DataFrame(gains).rename_axis("seed").reset_index().melt("seed", var_name="model")
    table = pd.concat([table.assign(method="A"), table.assign(method="B", value=0)])
    rows = judged(
        [Claim("", "", "", "t", gap("A", "B"))], {"t": table.assign(metric="accuracy_pct")}
    )
    assert (rows.verdict[0], rows.settings_agreeing[0]) == ("holds", "0 of 2")


def test_a_claim_without_its_table_says_so():
    row = judge([3, 4, 5], table="absent")
    assert (row.verdict, row.setting, math.isnan(row.effect)) == ("not run", "not run", True)


def test_the_published_effect_is_the_same_statistic_on_the_papers_table():
    claim = Claim("X", "", "", "dedes_table8", gap("Model Ensemble", "DENSE", partition="homo"))
    assert judged([claim], {}).published[0] == pytest.approx(62.15 - 58.84)


@pytest.mark.parametrize("text", ["Short", "MANY WIDE WORDS " * 4])
def test_a_claims_text_ends_just_before_the_plot(text):
    claim = Claim("X", text, "", "absent", gap("A", "B"), unit="% of weight")
    figure = forest(judged([claim], {}))
    figure.draw_without_rendering()
    (ax,) = figure.axes
    label = ax.get_yticklabels()[0].get_window_extent()
    assert label.x0 >= 0
    assert 0 < ax.get_window_extent().x0 - label.x1 < figure.dpi / 4


def test_each_unit_has_its_own_axis():
    units = {"A": "points", "B": "ranks", "C": "points"}
    claims = [Claim(id, "", "", "absent", gap("A", "B"), unit=unit) for id, unit in units.items()]
    points, ranks = forest(judged(claims, {})).axes
    assert [label.get_text()[0] for label in points.get_yticklabels()] == ["A", "C"]
    assert [label.get_text()[0] for label in ranks.get_yticklabels()] == ["B"]
    assert "points" in points.get_xlabel() and ranks.get_xlabel() == "Effect (ranks)"
