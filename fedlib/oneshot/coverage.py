"""Coverage: select for what the team knows, and vote accordingly. Ours, not the paper's.

Both steps read `counts`, an [m, C] matrix of how many samples of each class each model was
trained on. `shares.smoothed_counts` makes it, from estimated or declared class shares.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedlib.oneshot.select import check_team_size


def select_by_coverage(counts: Tensor, K: int) -> NDArray[np.int64]:
    """The K models, in order of choice, that greedily maximise Σ_c log(1 + Σ_team N_ic).

    The objective is monotone and submodular, so the team reaches at least 1 - 1/e of the best
    team's value. The first k members are the team for K = k. Ties go to the lowest index.
    """
    K = check_team_size(K, len(counts))
    N = counts.double().cpu().numpy()
    held = np.ones(N.shape[1])  # 1 + Σ_team N_ic, for each class c
    team = np.empty(K, dtype=np.int64)
    for turn in range(K):
        value = np.log(held + N).sum(axis=1)
        value[team[:turn]] = -np.inf  # no model joins twice
        team[turn] = value.argmax()
        held += N[team[turn]]
    return team


def select_by_pairs(counts: Tensor, K: int) -> NDArray[np.int64]:
    """The same over pairs of classes, of which a model has N_c N_d / (N_c + N_d).

    Only a member that has seen both of two classes can tell them apart.
    """
    classes = counts.shape[1]
    c, d = torch.triu_indices(classes, classes, offset=1)  # every pair with c < d
    first, second = counts[:, c], counts[:, d]
    return select_by_coverage(first * second / (first + second), K)


def coverage_gains(counts: Tensor, team: NDArray[np.int64]) -> Tensor:
    """[K, C]: what each member added to each class's term of the objective when it joined."""
    covered = counts[team].cumsum(dim=0).log1p()
    return covered.diff(dim=0, prepend=torch.zeros_like(covered[:1]))


def coverage_vote(probabilities: Tensor, counts: Tensor, iterations: int = 30) -> Tensor:
    """[N, C]: the prediction f that a model of balanced data would give.

    `probabilities` is the members' softmax, [K, N, C], and `counts` their rows, [K, C]. Member i
    is taken to report p_i(c) ∝ π_ic f_c (Luce's choice model), and f is fitted to each sample by
    minorise-maximise steps. So a member has no say on a class that it never saw. With uniform
    shares this is size-weighted soft voting.
    """
    counts = counts.to(probabilities)
    sizes = counts.sum(dim=1)
    shares = counts / sizes[:, None]
    support = torch.tensordot(sizes, probabilities, dims=1)
    f = torch.full_like(support, 1 / support.shape[1])
    for _ in range(iterations):
        f = support / ((f @ shares.T).reciprocal() @ counts)
        f = f / f.sum(dim=1, keepdim=True)
    return f
