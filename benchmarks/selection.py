"""Selection on a market the size of FEMNIST's, and the lazy vote, each beside its baseline."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.preprocessing import MinMaxScaler

from fedlib.cohort import Network, Pool
from fedlib.data import load_dataset, partition
from fedlib.models import build
from fedlib.oneshot import dedes
from fedlib.oneshot.coverage import coverage_vote, select_by_coverage
from fedlib.oneshot.shares import estimate_shares, smoothed_counts
from fedlib.oneshot.timing import run_team, run_team_lazily
from fedlib.oneshot.training import train_clients
from fedlib.seeds import stream

CLASSES, FEATURES = 62, 512  # ResNet-18's last layer on FEMNIST: 31,806 values with its bias


def measure(m: int = 3597, K: int = 100, members: int = 100) -> list[dict]:
    """A row each for DeDES, Coverage's team, its vote, and the lazy vote on two partitions."""
    schemes = ("iid-dq", "noniid-lds")
    return [*selection(m, K), combining(), *(voting(scheme, members) for scheme in schemes)]


def selection(m: int, K: int) -> list[dict]:
    """Scores are equal, so the filter drops nothing and both sides cluster all m models."""
    heads = synthetic_heads(m)
    vectors, sizes = heads.reshape(m, -1), stream(0, "sizes").integers(100, 400, m)

    def plain() -> np.ndarray:
        return KMeans(K, n_init=1, random_state=0).fit_predict(
            MinMaxScaler().fit_transform(vectors)
        )

    def coverage() -> np.ndarray:
        shares = estimate_shares(
            torch.from_numpy(heads[..., :-1]), torch.from_numpy(heads[..., -1])
        )
        return select_by_coverage(smoothed_counts(shares, sizes), K)

    (theirs, baseline), (ours, seconds), (_, covering) = in_turns(
        plain, lambda: dedes(vectors, np.ones(m), sizes, K, stream(0)).clusters, coverage
    )
    scaled = MinMaxScaler().fit_transform(vectors)
    quality = inertia(scaled, ours) / inertia(scaled, theirs)
    market = f"{m:,} models x {vectors.shape[1]:,} values, K = {K}"
    name = "MinMaxScaler and scikit-learn's KMeans, one start"
    note = f"synthetic last layers; inertia {quality:.4f} of the baseline's"
    return [
        row(f"DeDES on {market}", name, baseline, seconds, 4, note),
        row(f"Coverage on {market}", name, baseline, covering, 40, "loading aside"),
    ]


def synthetic_heads(m: int) -> np.ndarray:
    """[m, classes, features + 1]: initial noise, plus a pull on each row by its class's share."""
    rng = stream(0, "heads")
    shares = rng.dirichlet(np.full(CLASSES, 0.4), m).astype(np.float32)
    heads = rng.standard_normal((m, CLASSES, FEATURES + 1), np.float32)
    heads += 5 * np.sqrt(shares)[..., None]
    heads *= FEATURES**-0.5
    return heads


def inertia(rows: np.ndarray, labels: np.ndarray) -> float:
    """What k-means minimises: the squared distances from rows to their cluster's mean."""
    clusters = (rows[labels == c] for c in np.unique(labels))
    return sum(len(members) * float(members.var(axis=0).sum()) for members in clusters)


@torch.no_grad()
def combining(members: int = 10) -> dict:
    """Coverage's own part of a vote. It takes 30 steps whatever the weights, so none is trained."""
    data = load_dataset("fashion-mnist")
    team = [build("lenet", data.shape, data.classes, stream(0, i)).eval() for i in range(members)]
    batches = data.images(np.arange(10_000)).split(256)
    heads = [[*member.parameters()][-2:] for member in team]

    def run_members() -> torch.Tensor:
        return torch.stack([torch.cat([*map(member, batches)]) for member in team])

    def combine() -> torch.Tensor:
        counts = smoothed_counts(estimate_shares(*zip(*heads, strict=True)), [7000] * members)
        return coverage_vote(logits.softmax(dim=-1), counts)

    logits = run_members()
    (_, baseline), (_, seconds) = in_turns(run_members, combine)
    work = f"Coverage's shares and vote, {members} LeNets, 10,000 images"
    return row(work, "Running the members", baseline, seconds, None, "untrained members")


def voting(scheme: str, members: int) -> dict:
    """A team of briefly trained LeNets votes on 2,000 Fashion-MNIST images."""
    data = load_dataset("fashion-mnist")
    splits = partition(data, scheme, members, stream(0, "partition"), samples=300)
    modules = [build("lenet", data.shape, data.classes, stream(0, i)) for i in range(members)]
    x = data.images(np.concatenate([split.test for split in splits])[:2000])
    net = Network(modules[0], x)
    uploads = train_clients(
        net,
        torch.stack([net.flatten(module) for module in modules]),
        Pool(data.images(), data.labels()),
        [split.train for split in splits],
        [split.val for split in splits],
        [stream(0, "train", i) for i in range(members)],
        epochs=6,
        batch_size=32,
        lr=0.05,
        momentum=0.9,
        weight_decay=5e-4,
    )
    team = [net.module(model).eval() for model in uploads.models]
    weights = np.array([len(split.train) for split in splits])
    (expected, baseline), ((found, needed), seconds) = in_turns(
        lambda: run_team(team, weights, x), lambda: run_team_lazily(team, weights, x, data.classes)
    )
    note = (
        f"{np.sum(found == expected):,} of {len(x):,} votes identical; "
        f"an image needed {needed.mean():.0f} of {members} members on average"
    )
    work = f"Vote of {members} LeNets, Fashion-MNIST, {scheme}"
    return row(work, "Running every member", baseline, seconds, None, note)


def in_turns(*sides: Callable[[], Any]) -> list[tuple[Any, float]]:
    """Each side's result, and its best time of three."""
    results, best = [None] * len(sides), [math.inf] * len(sides)
    for _ in range(3):
        for i, side in enumerate(sides):
            start = time.perf_counter()
            results[i] = side()
            best[i] = min(best[i], time.perf_counter() - start)
    return list(zip(results, best, strict=True))


def row(
    work: str, name: str, baseline: float, ours: float, target: float | None, note: str
) -> dict[str, Any]:
    return {
        "work": work,
        "baseline": name,
        "baseline_value": baseline,
        "ours_value": ours,
        "unit": "s",
        "ratio": baseline / ours,
        "target": target,
        "note": note,
    }
