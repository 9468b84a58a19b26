"""Verdicts on made-up results whose answers are known."""

import math
from dataclasses import replace

import pandas as pd
import pytest

from fedlib.experiments.papers import GUIDE
from fedlib.report import Claim, by_setting, count_claims, forest, gap, make_ledger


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


def test_a_tie_stays_a_tie_after_its_table_was_saved_to_ten_digits():
    # Both methods have the same mean over the two splits, but thirds are rounded in a saved table.
    saved = {"A": (90.66666667, 89.66666667), "B": (90.33333333, 90.0)}
    rows = [
        {"partition": partition, "seed": seed, "method": method, "value": value}
        for seed in range(3)
        for method, values in saved.items()
        for partition, value in zip(("split1", "split2"), values, strict=True)
    ]
    tables = {"made_up": pd.DataFrame(rows).assign(metric="accuracy_pct")}
    row = judged([Claim("X", "A beats B", "", "made_up", gap("A", "B"))], tables).iloc[0]
    assert (row.effect, row.verdict) == (0, "undecided")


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


def made_up(leads, first="pFedLA", second="pFedHN"):
    """A table in which `first` leads by so much, in each (dataset, partition, seed)."""
    rows = [
        {"dataset": data, "partition": split, "seed": seed, "method": method, "value": value}
        for (data, split, seed), lead in leads.items()
        for method, value in ((first, 50.0 + lead), (second, 50.0))
    ]
    return pd.DataFrame(rows).assign(clients=10, metric="accuracy_pct")


OVER_PFEDHN = Claim("P1e", "", "", "pfedla_main_table1", gap("pFedLA", "pFedHN"))


@pytest.mark.parametrize(
    ("datasets", "expected"),
    [
        (["FashionMNIST"], 94.34 - 94.83),
        (["EMNIST sample"], 90.65 - 93.94),
        (["FashionMNIST", "CIFAR10"], (94.34 - 94.83 + 61.43 - 46.98) / 2),
        (["Digits"], math.nan),
        (["FashionMNIST", "Digits"], math.nan),
    ],
)
def test_the_published_effect_is_that_of_our_own_settings_or_is_blank(datasets, expected):
    table = made_up({(data, "split1", 0): 1 for data in datasets})
    (row,) = judged([OVER_PFEDHN], {OVER_PFEDHN.table: table}).itertuples()
    assert row.published == pytest.approx(expected, nan_ok=True)


def test_each_dataset_gets_its_own_verdict_and_each_setting_its_own_row():
    leads = {("FashionMNIST", "split1", seed): 1 + seed / 10 for seed in range(3)}
    leads |= {("FashionMNIST", "split2", seed): 13 + seed / 10 for seed in range(3)}
    leads |= {("CIFAR10", "split1", 0): -4}
    claim = replace(OVER_PFEDHN, by_dataset=True)
    tables = {claim.table: made_up(leads)}
    rows = judged([claim], tables)
    assert rows[["dataset", "verdict", "seeds"]].values.tolist() == [
        ["CIFAR10", "undecided", 1],
        ["FashionMNIST", "holds", 3],
    ]
    assert rows.effect.tolist() == pytest.approx([-4, 7.1])
    apart = by_setting([claim], tables, GUIDE)
    assert apart.effect.tolist() == pytest.approx([-4, 1.1, 13.1])
    assert apart.published.tolist() == pytest.approx([14.45, -0.49, math.nan], nan_ok=True)


def test_a_seed_that_lacks_a_setting_is_not_averaged_with_those_that_have_it():
    leads = {("Digits", "split1", seed): 1 for seed in range(3)} | {("Digits", "split2", 0): 13}
    (row,) = judged([OVER_PFEDHN], {OVER_PFEDHN.table: made_up(leads)}).itertuples()
    assert (row.effect, row.seeds) == (7, 1)


def test_a_timed_claim_changes_no_other_claims_adjusted_p():
    table = made_up({("Digits", "split1", seed): 1 + seed for seed in range(4)})
    timed = replace(OVER_PFEDHN, id="T", table="dedes_timing", margin=2.5)
    rows = judged([OVER_PFEDHN, timed], {OVER_PFEDHN.table: table, timed.table: table})
    assert rows.p_adjusted.tolist() == rows.p.tolist()


def test_claims_are_counted_once_however_many_checks_they_have():
    checks = {
        **{"P1a-few": "holds", "P1b-few": "holds", "P1a-many": "contradicted"},
        **{"P2a": "holds", "P2b": "undecided", "P3": "not run", "P4": "undecided"},
        **{"D1a": "contradicted", "D1b": "not run", "D10": "holds"},
    }
    counted = count_claims(pd.DataFrame(checks.items(), columns=["id", "verdict"]))
    assert counted[["id", "verdict", "checks"]].values.tolist() == [
        ["P1", "mixed", 3],
        ["P2", "holds in part", 2],
        ["P4", "undecided", 1],
        ["D1", "contradicted", 1],
        ["D10", "holds", 1],
    ]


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
