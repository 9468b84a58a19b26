from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import cohen_kappa_score

from fedlib.errors import InputError
from fedlib.oneshot import dedes, vote
from fedlib.oneshot.diversity import diversity
from fedlib.oneshot.market import Predictions
from fedlib.oneshot.search import (
    Trial,
    every_team,
    extra_downloads,
    federated_score,
    grid_search,
    rank,
)
from fedlib.oneshot.timing import Timing, run_team, run_team_lazily


def predictions(labels, truth, owners):
    return Predictions(np.array(labels), np.array(truth), np.arange(len(truth)), np.array(owners))


def test_eq_6_weights_members_by_validation_samples_and_ignores_the_rest():
    # The team always says 0: right on 1 of member 0's 1, and on 1 of member 1's 3.
    validation = predictions(np.zeros((3, 6), int), [0, 0, 1, 1, 0, 0], [0, 1, 1, 1, 2, 2])
    assert federated_score(np.array([0, 1]), np.ones(3), validation) == 50


@pytest.mark.filterwarnings("ignore::fedlib.oneshot.SelectionWarning")
def test_the_grid_search_gives_each_point_the_team_that_dedes_would():
    rng = np.random.default_rng(0)
    market = rng.normal(size=(16, 8)), rng.random(16), rng.integers(10, 200, 16), 4
    validation = predictions(
        rng.integers(3, size=(16, 80)), rng.integers(3, size=80), np.arange(80) % 16
    )
    trials = grid_search(*market, validation, np.random.default_rng(1))
    assert len({trial.settings for trial in trials}) == 1620
    assert len({trial.team for trial in trials}) > 3
    for trial in trials[::37]:
        team = dedes(*market, np.random.default_rng(1), trial.settings).team
        assert trial.team == tuple(team)
        assert trial.score == federated_score(team, market[2], validation)


def test_the_grid_search_refuses_to_run_without_validation_data():
    with pytest.raises(InputError, match="validation_images"):
        grid_search(np.eye(2), [1, 1], [1, 1], 1, predictions([], [], []), np.random.default_rng(0))


def test_extra_downloads_counts_each_model_once_per_receiver():
    trials = [Trial(None, team, 0) for team in [(0, 1, 2), (0, 1, 2), (0, 1, 3)]]
    assert extra_downloads(trials) == 6 + 4


def test_every_team_is_ranked_with_ties_sharing_the_better_rank():
    class Ten(SimpleNamespace):
        def __len__(self):
            return self.m

    teams = every_team(Ten(m=10, accuracy=len))
    assert len(teams) == 1024
    assert [rank(accuracy, teams) for accuracy in (10, 9, 8, 0)] == [1, 2, 12, 1024]
    with pytest.raises(InputError, match="at most 16"):
        every_team(Ten(m=17))


def test_diversity_by_hand():
    assert diversity([[0, 0, 1, 1], [0, 1, 1, 1]]) == (0.25, 0.5)
    assert diversity([[2, 2], [2, 2]]) == (0, 1)


def test_diversity_is_the_mean_over_pairs():
    labels = np.random.default_rng(0).integers(4, size=(5, 600)).astype(np.uint8)
    pairs = [(np.mean(a != b), cohen_kappa_score(a, b)) for a, b in combinations(labels, 2)]
    assert diversity(labels) == pytest.approx(np.mean(pairs, axis=0))


@pytest.mark.parametrize(
    ("timing", "break_even", "totals", "saving"),
    [
        (Timing(400, 200, 36.73, 2.12e-5, 2.2216e-4), 826.66, (4479.93, 8886.40), 0.4959),
        (Timing(3597, 100, 70.2, 2.13e-5, 1.7291e-4), 116.09, (1799.3, 62195.73), 0.971),
    ],
)
def test_the_time_formulas_give_the_published_figures(timing, break_even, totals, saving):
    assert timing.break_even == pytest.approx(break_even, abs=0.01)
    assert (timing.dedes(1e5), timing.everyone(1e5)) == pytest.approx(totals, abs=0.01)
    assert timing.saving(1e5) == pytest.approx(saving, abs=1e-4)


def test_a_team_of_everyone_never_breaks_even():
    assert Timing(5, 5, 1, 0, 1).break_even == np.inf


def test_running_a_team_lazily_changes_no_answer():
    generator = torch.Generator().manual_seed(0)
    x, *matrices = (torch.randn(n, 4, generator=generator) for n in [300, *[3] * 7])
    members = [lambda x, w=w: x @ (w + 2 * matrices[0]).T for w in matrices]
    weights = np.arange(1, 8)
    expected = vote([member(x).argmax(1).numpy() for member in members], weights)
    lazy, needed = run_team_lazily(members, weights, x, 3)
    assert run_team(members, weights, x).tolist() == lazy.tolist() == expected.tolist()
    assert needed.mean() < 5
