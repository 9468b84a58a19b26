import itertools
import math

import numpy as np
import pytest
import torch

from fedlib.errors import InputError
from fedlib.oneshot.coverage import coverage_gains, coverage_vote, select_by_coverage
from fedlib.oneshot.shares import smoothed_counts


def objective(counts, team):
    return sum(math.log(1 + sum(float(counts[i, c]) for i in team)) for c in range(counts.shape[1]))


def random_counts(seed, m=9, classes=5):
    rng = np.random.default_rng(seed)
    shares = torch.tensor(rng.dirichlet(np.full(classes, 0.3), m))
    return smoothed_counts(shares, rng.integers(20, 400, m))


def test_a_small_model_with_a_new_class_beats_a_large_duplicate():
    counts = torch.tensor([[100.0, 100, 0], [90, 90, 0], [0, 0, 10], [0, 0, 10]])
    assert select_by_coverage(counts, 4).tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize("seed", range(10))
def test_selection_is_plain_greedy_and_within_its_bound(seed):
    counts, plain = random_counts(seed), []
    for _ in range(4):
        rest = [i for i in range(9) if i not in plain]
        plain.append(max(rest, key=lambda i: objective(counts, [*plain, i])))
    team = select_by_coverage(counts, 4)
    assert team.tolist() == plain
    best = max(objective(counts, other) for other in itertools.combinations(range(9), 4))
    assert objective(counts, team) >= (1 - 1 / math.e) * best
    assert float(coverage_gains(counts, team).sum()) == pytest.approx(objective(counts, team))


@pytest.mark.parametrize("K", [0, 10, 2.5])
def test_a_team_must_fit_the_market(K):
    with pytest.raises(InputError, match="from 1 to 9"):
        select_by_coverage(random_counts(0), K)


def test_uniform_shares_give_size_weighted_soft_voting():
    p = torch.rand(3, 7, 4, generator=torch.Generator().manual_seed(0))
    p /= p.sum(dim=2, keepdim=True)
    counts = torch.tensor([10.0, 30, 60])[:, None].expand(3, 4)
    torch.testing.assert_close(coverage_vote(p, counts), 0.1 * p[0] + 0.3 * p[1] + 0.6 * p[2])


@pytest.mark.parametrize("seed", range(5))
def test_the_vote_recovers_f_from_members_that_follow_the_model(seed):
    counts = random_counts(seed)
    f = torch.tensor(np.random.default_rng(seed).dirichlet(np.ones(5), 6))
    p = counts[:, None, :] * f
    p /= p.sum(dim=2, keepdim=True)
    torch.testing.assert_close(coverage_vote(p, counts, iterations=500), f, atol=1e-4, rtol=0)


def test_the_vote_is_the_written_iteration():
    counts = random_counts(1, m=3).numpy()
    p = np.random.default_rng(1).dirichlet(np.ones(5), 3)
    n, f = counts.sum(axis=1), np.full(5, 0.2)
    pi = counts / n[:, None]
    for _ in range(30):
        f = sum(n[i] * p[i] for i in range(3)) / sum(n[i] * pi[i] / (pi[i] @ f) for i in range(3))
        f /= f.sum()
    found = coverage_vote(torch.tensor(p[:, None]), torch.tensor(counts))
    np.testing.assert_allclose(found[0], f)


def test_certain_members_give_a_finite_vote():
    counts = smoothed_counts(torch.eye(3)[:2], [1e7, 1])
    f = coverage_vote(torch.eye(3)[:2, None], counts)
    assert f.sum() == pytest.approx(1) and f[0, 2] == 0
