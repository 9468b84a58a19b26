"""The `oneshot` section of the profiles, and the markets that follow from it."""

from dataclasses import replace
from functools import cache, partial

import pytest

from fedlib.experiments import papers
from fedlib.experiments.markets import cases
from fedlib.experiments.markets.settings import OneshotSection
from fedlib.experiments.profile import load_profile, override
from fedlib.oneshot import Settings
from fedlib.oneshot.search import GRID, TABLE_9
from fedlib.oneshot.select import rs
from fedlib.runs.job import map_jobs
from fedlib.runs.notebook import find
from fedlib.runs.profile import NAMES

COLUMNS = ["dataset", "model", "partition", "m", "K"]


@pytest.fixture
def paper():
    return load_profile("paper")


@cache
def listed(notebook, profile="paper", **parameters):
    """The notebook's own variable `jobs`."""
    return find(notebook).listing({"profile": profile, **parameters}).parts


def every_market(profile):
    found = []
    map_jobs(found.append, [listed(n, profile) for n in ("02", "03", "04", "05", "06", "08", "11")])
    return set(found)


def settings_of(markets, columns=COLUMNS):
    return {tuple(case.columns()[name] for name in columns) for case in markets}


def published(id, columns=COLUMNS):
    return set(map(tuple, papers.published(id)[columns].values))


def test_paper_has_the_published_settings_of_every_table(paper):
    assert list(map(settings_of, listed("05"))) == [published(f"dedes_table{n}") for n in (1, 10)]
    timing = listed("08")
    assert settings_of(timing) == published("dedes_table2") == published("dedes_table4")
    assert settings_of(timing, COLUMNS[:3]) == published("dedes_table3", COLUMNS[:3])
    assert settings_of(listed("06")["table6"]) == published("dedes_table6")
    unnamed = ["dataset", "partition", "m", "K"]
    assert settings_of(listed("06")["table7"], unnamed) == published("dedes_table7", unnamed)
    assert settings_of(listed("03")) == published("dedes_table9")


def test_table_9s_settings_are_the_published_ones():
    ours = {
        (id, *(getattr(Settings(**changes), name) for name in GRID))
        for id, changes in TABLE_9.items()
    }
    assert ours == published("dedes_table9", ["id", *GRID])


def test_paper_sweeps_every_m_of_table_5(paper):
    table = papers.published("dedes_table5")
    expected = set()
    for dataset, rows in table.groupby("dataset"):
        models, sizes = (rows.value[rows.field == field] for field in ("model", "m"))
        expected |= {(dataset, model, int(m)) for model in models for m in sizes if len(sizes) > 1}
    assert settings_of(listed("06")["clients"], ["dataset", "model", "m"]) == expected


def test_paper_has_the_published_settings_of_the_figures(paper):
    def found(markets, columns=("dataset", "model", "m", "K")):
        return settings_of(markets, columns)

    assert found(listed("06")["figure3"], ["dataset", "m"]) == {("EMNIST Balanced", 400)}
    assert found(listed("04")["layers"]) == {("EMNIST Letters", "VGG-5 (Spinal FC)", 200, 120)}
    assert found(listed("04")["reductions"]) == {("CIFAR10", "ResNet-50", 50, 30)}


def test_paper_trains_as_published_on_all_the_data(paper):
    jobs = [job for job in every_market("paper") if not job.official_test]
    field = {(j.m, j.epochs, j.batch_size, j.lr) for j in every_market("paper") if j.official_test}
    assert field == {(10, 200, 64, 0.01)}  # FedLPA's
    recipes = {(j.epochs, j.batch_size, j.lr, j.momentum, j.weight_decay, j.l1) for j in jobs}
    assert recipes == {(200, 128, 0.1, 0.9, 5e-4, 0)}
    assert {(j.samples, j.least, j.k, j.test_images) for j in jobs} == {(None,) * 4}
    assert len({job.seed for job in jobs}) == 3
    assert all(job.partition == case.partition for case, (_, job) in listed("06")["table6"].items())


@pytest.mark.parametrize("name", NAMES)
def test_no_market_is_trained_twice_just_to_keep_something_else(name):
    jobs = every_market(name)
    assert len({replace(job, layers=(), validation_images=0) for job in jobs}) == len(jobs)


def test_the_sweep_of_m_keeps_the_amount_of_data():
    jobs = listed("06", "quick")["clients"].values()
    assert len({job.m for job in jobs}) > 1
    assert len({job.m * job.samples for job in jobs}) == 1


def test_overriding_m_moves_K_and_leaves_table_7_alone():
    jobs = listed("06", "quick", m=30)
    assert {(c.m, c.K) for c in jobs["table6"]} == {(30, 15)}
    assert {(c.m, c.K) for c in jobs["table7"]} == {(10, 5)}


@pytest.mark.parametrize(
    ("main", "message"),
    [
        ({"m": 40, "K": 500}, "K is 500"),
        ({"m": 40, "model": ["lenett"]}, "Did you mean 'lenet'"),
        ({"m": 40, "partitions": ["iid"]}, "iid-dq"),
        ({}, "main has no m"),
    ],
)
def test_bad_settings_are_refused_before_training(main, message):
    with pytest.raises(ValueError, match=message):
        OneshotSection(main=main, sweeps=[{"clients": [10]}])


def test_a_random_selector_is_drawn_again_and_a_fixed_one_is_not():
    case = cases.MarketCase("digits", ("lenet",), "homo", 10, 5, seed=0, draws=4)
    rng = case.rng("RS")
    expected = [rs(10, 5, rng).tolist() for _ in range(4)]
    assert [team.tolist() for team in case.teams(partial(rs, 10, 5), "RS")] == expected
    assert len(set(map(tuple, expected))) == 4
    assert case.teams(lambda rng: "fixed") == ["fixed"]


@pytest.mark.parametrize(
    ("sections", "seeds", "expected"),
    [
        (["oneshot.main"], None, (10, 30)),
        (["oneshot", "privacy"], None, (3, 30)),
        (["oneshot.ensembles"], 2, (2, 2)),
    ],
)
def test_standards_markets_have_more_seeds_unless_some_are_asked_for(sections, seeds, expected):
    profile = override(load_profile("standard"), sections, {"seeds": seeds})
    table7 = profile.seeds_of(profile.oneshot.enumeration)
    assert (profile.seeds, table7) == tuple(tuple(range(count)) for count in expected)


def test_a_profiles_own_seeds_replace_the_counts_that_it_inherits(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: standard\nseeds: [7]\n")
    profile = override(load_profile(tmp_path / "mine.yaml"), ["oneshot.main"], {})
    assert profile.seeds == profile.seeds_of(profile.oneshot.enumeration) == (7,)
