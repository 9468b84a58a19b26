"""Compare other estimators of class shares with Coverage's own. About half an hour of one core.

    python -m benchmarks.estimators

Every market has ten clients and a seed of 100 or more, and is scored on validation images. There
are three kinds of market. An estimator is scored on each kind after being fitted to the other two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from fedlib.experiments.markets import MarketJob, field_job
from fedlib.experiments.profile import load_profile
from fedlib.files import csv_text, write_text
from fedlib.oneshot.coverage import coverage_vote
from fedlib.oneshot.market import Market
from fedlib.oneshot.privacy import share_error
from fedlib.oneshot.shares import (
    FROZEN,
    Calibration,
    power_law_from_signals,
    shares_from_signals,
    signals,
    smoothed_counts,
)
from fedlib.runs.compute import compute

ALPHAS = (0.05, 0.1, 0.3)
FITTED_IMAGES = 800  # a fit to the vote looks at only so many of a market's images, to save time


def market_jobs() -> dict[str, list[MarketJob]]:
    """The markets of each kind. The dearer a kind is to train, the fewer it has."""
    standard, paper_cpu = load_profile("standard"), load_profile("paper-cpu")
    cifar = paper_cpu.coverage.other_data[0]
    scored = {"validation_images": None, "test_images": 1}
    return {
        "FashionMNIST, lenet-plain": [
            field_job(standard, alpha, seed, **scored)
            for seed, alpha in product((100, 101, 102), ALPHAS)
        ],
        "CIFAR10, cnn": [
            field_job(paper_cpu, alpha, seed, cifar, model=("cnn",), **scored)
            for seed, alpha in product((100, 101), ALPHAS)
        ],
        "CIFAR10, cnn-wide, small clients": [
            field_job(paper_cpu, alpha, seed, cifar, samples=1500, **scored)
            for seed, alpha in zip((100, 101, 102), ALPHAS, strict=True)
        ],
    }


@dataclass
class Evidence:
    """A market as tensors: what an estimator reads, and what it is scored against."""

    energy: Tensor
    offset: Tensor
    sizes: Tensor
    true_shares: Tensor
    probabilities: Tensor
    truth: Tensor

    @classmethod
    def of(cls, market: Market) -> "Evidence":
        return cls(
            *signals(market.head_weights, market.head_biases),
            torch.tensor(market.sizes).float(),
            F.normalize(torch.tensor(market.counts).float(), p=1),
            torch.tensor(market.validation.log_probabilities).float().softmax(dim=2),
            torch.tensor(market.validation.truth).long(),
        )

    def vote(self, shares: Tensor, images: int | None = None) -> Tensor:
        return coverage_vote(self.probabilities[:, :images], smoothed_counts(shares, self.sizes))

    def scores(self, shares: Tensor) -> dict[str, float]:
        right = self.vote(shares).argmax(dim=1) == self.truth
        return {
            "accuracy_pct": 100 * right.float().mean().item(),
            "misplaced_pct": 100 * share_error(shares, self.true_shares).mean().item(),
        }


Estimator = Callable[[Evidence, list[float]], Tensor]
Loss = Callable[[Evidence, Tensor], float]


def levelling(market: Evidence, constants: list[float]) -> Tensor:
    """Coverage's own formula."""
    return shares_from_signals(market.energy, market.offset, Calibration(*constants))


def power_law(market: Evidence, constants: list[float]) -> Tensor:
    return power_law_from_signals(market.energy, market.offset, *constants)


def by_size(market: Evidence, constants: list[float]) -> Tensor:
    """An estimator that also reads each client's number of samples.

    A class's evidence x runs from 0 to 1, and its count is taken to be unit · (exp(k x) − 1).
    Each client gets the k at which its counts add up to its number of samples.
    """
    unit, power, bias_weight = constants
    above_least = market.energy - market.energy.amin(dim=1, keepdim=True)
    x = above_least**power * (bias_weight * market.offset).exp()
    x = x / x.amax(dim=1, keepdim=True)
    sizes = market.sizes[:, None]
    low, high = torch.zeros_like(sizes), (sizes / unit).log1p()
    for _ in range(16):  # find k by halving
        k = (low + high) / 2
        too_many = unit * (k * x).expm1().sum(dim=1, keepdim=True) > sizes
        low, high = torch.where(too_many, low, k), torch.where(too_many, k, high)
    return F.normalize((k * x).expm1(), p=1)


def far_from_true_shares(market: Evidence, shares: Tensor) -> float:
    """The squared Hellinger distance: 0 for the true shares, and 1 if no class is in both."""
    return 1 - (shares * market.true_shares).sqrt().sum(dim=1).mean().item()


def votes_wrongly(market: Evidence, shares: Tensor) -> float:
    """The part of the images that the vote gets wrong."""
    answers = market.vote(shares, FITTED_IMAGES).argmax(dim=1)
    return (answers != market.truth[:FITTED_IMAGES]).float().mean().item()


# Each has its formula, the constants that the fit starts from, and what the fit minimises.
CANDIDATES: dict[str, tuple[Estimator, list[float], Loss]] = {
    "Refitted": (levelling, list(FROZEN), far_from_true_shares),
    "Refitted to the vote": (levelling, list(FROZEN), votes_wrongly),
    "Power law": (power_law, [2.5, 0.3], far_from_true_shares),
    "By size": (by_size, [20, 1, 0.05], far_from_true_shares),
}


def fit(name: str, markets: list[Evidence]) -> list[float]:
    """A candidate's best constants. The search is over their logarithms, so they stay positive."""
    estimator, start, loss = CANDIDATES[name]

    def mean_loss(logs: np.ndarray) -> float:
        return np.mean([loss(each, estimator(each, np.exp(logs).tolist())) for each in markets])

    # The search first tries the start, and then each constant made about 1.8 times as large.
    first_steps = np.log(start) + np.vstack([np.zeros(len(start)), 0.6 * np.eye(len(start))])
    options = {"initial_simplex": first_steps, "maxfev": 100}
    found = minimize(mean_loss, np.log(start), method="Nelder-Mead", options=options)
    return np.exp(found.x).tolist()


def main() -> None:
    jobs = market_jobs()
    markets = {kind: [Evidence.of(each) for each in compute(jobs[kind])[0]] for kind in jobs}
    rows = []
    for kind in jobs:
        others = [market for other in jobs if other != kind for market in markets[other]]
        fitted = {name: fit(name, others) for name in CANDIDATES}
        for job, market in zip(jobs[kind], markets[kind], strict=True):
            estimates = {"Ours": levelling(market, list(FROZEN))}
            for name, (estimator, _, _) in CANDIDATES.items():
                estimates[name] = estimator(market, fitted[name])
            estimates["True shares"] = market.true_shares
            where = {"kind": kind, "alpha": job.alpha, "seed": job.seed}
            for name, shares in estimates.items():
                rows.append(where | {"estimator": name} | market.scores(shares))
    table = pd.DataFrame(rows).round(2)
    write_text(Path(__file__).parent / "results" / "estimators.csv", csv_text(table))
    print(table.groupby("estimator", sort=False)[["accuracy_pct", "misplaced_pct"]].mean())
    everything = [market for kind in jobs for market in markets[kind]]
    print("The power law's constants, fitted to all the markets:", fit("Power law", everything))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
