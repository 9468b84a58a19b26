"""Choosing K of m models without data: DeDES (Wang et al., 2023) and its baselines.

A team is an array of model ids in increasing order, which the vote's tie rule relies on.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fedlib.errors import InputError
from fedlib.oneshot.cluster import UNCLUSTERED, Clustering, cluster, clustering_for
from fedlib.oneshot.filtering import Rule, passing, threshold, top
from fedlib.oneshot.represent import Kernel, Reduction, reduce, reduce_groups, squared_distances
from fedlib.validation import Rate, Share, check_fields

Representative = Literal["mixed", "score", "data"]
#: A matrix with a row per model, or one vector per model: arrays or CPU tensors.
Vectors = Any


class SelectionWarning(UserWarning):
    """A team was chosen, but not quite as asked."""


@dataclass(frozen=True)
class Settings:
    """DeDES's settings. The defaults are the paper's."""

    tau: Share = 0.9  # a cluster whose median size / largest size is below this picks by data
    p_low: Share = 0.25  # the filter's lower quantile of the scores
    p_high: Share = 0.75  # its upper quantile
    s: Rate = 1.0  # the filter's margin, in multiples of the gap between those quantiles
    rule: Rule = "code"
    reduction: Reduction = "none"
    kernel: Kernel = "linear"
    clustering: Clustering = "k-means"
    representative: Representative = "mixed"  # "score" is DeDES_CV, "data" is DeDES_data

    def __post_init__(self) -> None:
        check_fields(self)
        if self.p_low > self.p_high:
            raise InputError(f"p_low is {self.p_low}, above p_high's {self.p_high}. Swap them.")

    @classmethod
    def of_2022(cls, partition: str | None = None) -> "Settings":
        """The settings of the December 2022 supplement, which produced the paper's Table 6.

        They cluster spectrally on the iid partitions, and by k-means on any other.
        """
        iid = partition is not None and clustering_for(partition) == "ward"
        clustering: Clustering = "spectral" if iid else "k-means"
        return cls(tau=0.5, p_low=0.1, p_high=0.75, s=1.5, rule="supplement", clustering=clustering)


PUBLISHED = Settings()


@dataclass(frozen=True, kw_only=True)
class Steps:
    """Functions of your own in place of DeDES's steps. A step that is left out stays the paper's.

    Attributes:
        filter: From all the scores to the threshold that a model's score must reach.
        represent: From the n vectors that passed to their squared distances, [n, n].
        cluster: From those distances, K and a generator to each model's cluster, from 0 to K - 1.
        choose: From one cluster's scores and sizes to the position of its representative.
    """

    filter: Callable[[np.ndarray], float] | None = None
    represent: Callable[[list[np.ndarray]], ArrayLike] | None = None
    cluster: Callable[[np.ndarray, int, np.random.Generator], ArrayLike] | None = None
    choose: Callable[[np.ndarray, np.ndarray], int] | None = None


PAPERS_STEPS = Steps()


@dataclass(frozen=True, eq=False)
class Selection:
    """DeDES's team, and the steps that led to it."""

    team: np.ndarray
    delta: float  # the filter's threshold
    kept: np.ndarray  # the models that were clustered
    readmitted: np.ndarray  # those among them that scored below delta
    clusters: np.ndarray  # every model's cluster, or -1
    by_data: np.ndarray  # for each cluster: did it pick by size, rather than by score?
    own_choice: bool = False  # whether a user's step picked instead

    def reason(self, model: int) -> str:
        """Why this model was chosen or left out."""
        if model not in self.kept:
            return f"dropped: its score is below the threshold {self.delta:.4g}"
        c = self.clusters[model]
        if c == UNCLUSTERED:
            return "passed over: DBSCAN put it in no cluster"
        size = np.count_nonzero(self.clusters == c)
        if self.own_choice:
            merit = "your step's choice"
        elif self.by_data[c]:
            merit = "the most data"
        else:
            merit = "the best score"
        if model not in self.team:
            return f"passed over: another model has {merit} in cluster {c} ({size} models)"
        note = ", readmitted from below the threshold" if model in self.readmitted else ""
        if size == 1:
            return f"chosen: alone in cluster {c}{note}"
        return f"chosen: {merit} in cluster {c} ({size} models){note}"


def dedes(
    vectors: Vectors,
    scores: ArrayLike,
    sizes: ArrayLike,
    K: int,
    rng: np.random.Generator,
    settings: Settings = PUBLISHED,
    architectures: Sequence[Hashable] | None = None,
    steps: Steps = PAPERS_STEPS,
) -> Selection:
    """Filter the models by score, cluster their parameters, and take one from each cluster.

    `vectors` represent the models: by default in the paper, the last layer's weight and bias.
    Models whose vectors differ in length, or whose `architectures` differ, are reduced apart.
    """
    scores, sizes = check_market(vectors, scores, sizes, K, architectures)
    delta, kept, readmitted = shortlist(scores, K, settings, steps)  # 1. filter
    distances = represent(vectors, kept, settings, architectures, steps)  # 2. represent
    clusters = cluster_kept(distances, kept, len(scores), K, settings, rng, steps)  # 3. cluster
    team, by_data = representatives(clusters, scores, sizes, settings, steps)  # 4. choose

    selection = Selection(team, delta, kept, readmitted, clusters, by_data, bool(steps.choose))
    mixed = len(set(_groups(vectors, kept, architectures))) > 1
    _warn_if_unusual(selection, K, settings, mixed)
    return selection


def _warn_if_unusual(selection: Selection, K: int, settings: Settings, mixed: bool = False) -> None:
    readmitted, members = len(selection.readmitted), len(selection.team)
    warn = partial(warnings.warn, category=SelectionWarning, stacklevel=3)
    if readmitted:
        warn(
            f"Only {K - readmitted} models reach the threshold {selection.delta:.4g}, fewer than "
            f"K = {K}, so the next best {readmitted} were readmitted. Lower s or K."
        )
    if members < K:
        warn(f"{settings.clustering} found {members} clusters, so the team is short of K = {K}.")
    if mixed:
        warn(
            "Each architecture was reduced on its own axes, so distances between models of "
            "different architectures mean little. The paper advises a larger K."
        )


def cv(scores: ArrayLike, K: int) -> np.ndarray:
    """CV: the K highest scores."""
    scores = _numbers("score", scores)
    return top(scores, check_team_size(K, len(scores)))


def ds(sizes: ArrayLike, K: int) -> np.ndarray:
    """DS: the K largest training sets."""
    sizes = _numbers("size", sizes)
    return top(sizes, check_team_size(K, len(sizes)))


def rs(m: int, K: int, rng: np.random.Generator) -> np.ndarray:
    """RS: K of the m models, uniformly at random."""
    return np.sort(rng.choice(m, check_team_size(K, m), replace=False))


def ld(
    counts: ArrayLike,
    scores: ArrayLike,
    sizes: ArrayLike,
    K: int,
    rng: np.random.Generator,
    settings: Settings = PUBLISHED,
) -> np.ndarray:
    """LD: DeDES on the clients' private class counts.

    Each class is standardised over the models that pass the filter. That takes the place of
    DeDES's min-max scaling, which would cancel it.
    """
    from scipy.spatial.distance import cdist
    from sklearn.preprocessing import scale

    table = np.asarray(counts, float)
    scores, sizes = check_market(table, scores, sizes, K)
    delta, kept, readmitted = shortlist(scores, K, settings)
    rows = reduce(scale(table[kept]), len(kept), settings.reduction, settings.kernel)
    clusters = cluster_kept(cdist(rows, rows, "sqeuclidean"), kept, len(table), K, settings, rng)
    team, by_data = representatives(clusters, scores, sizes, settings)
    _warn_if_unusual(Selection(team, delta, kept, readmitted, clusters, by_data), K, settings)
    return team


def shortlist(
    scores: np.ndarray, K: int, settings: Settings, steps: Steps = PAPERS_STEPS
) -> tuple[float, np.ndarray, np.ndarray]:
    """The threshold, the models kept, and those of them readmitted to make up K."""
    if steps.filter:
        delta = float(_returned("filter", steps.filter(scores), (), "one number"))
    else:
        delta = threshold(scores, settings.p_low, settings.p_high, settings.s, settings.rule)
    passed = passing(scores, delta)
    kept = passed if len(passed) >= K else top(scores, K)
    return delta, kept, np.setdiff1d(kept, passed)


def represent(
    vectors: Vectors,
    kept: np.ndarray,
    settings: Settings,
    architectures: Sequence[Hashable] | None,
    steps: Steps = PAPERS_STEPS,
) -> np.ndarray:
    """The squared distances between the kept models, once they are reduced and scaled."""
    survivors = [_vector(vectors, i) for i in kept]
    if steps.represent:
        shape = len(kept), len(kept)
        return _returned("represent", steps.represent(survivors), shape, f"distances, as {shape}")
    groups = _groups(vectors, kept, architectures)
    if len(set(groups)) > 1:
        reduction = "pca" if settings.reduction == "none" else settings.reduction
        rows = reduce_groups(survivors, groups, reduction, settings.kernel)
    else:
        rows = reduce(np.stack(survivors), len(kept), settings.reduction, settings.kernel)
    return squared_distances(rows)


def cluster_kept(
    distances: np.ndarray,
    kept: np.ndarray,
    m: int,
    K: int,
    settings: Settings,
    rng: np.random.Generator,
    steps: Steps = PAPERS_STEPS,
) -> np.ndarray:
    """The cluster of each of the m models. Those that were not kept get -1."""
    clusters = np.full(m, UNCLUSTERED)
    if steps.cluster:
        wanted = f"a number from 0 to {K - 1} for each of the {len(kept)} models"
        found = steps.cluster(distances, K, rng)
        clusters[kept] = _returned("cluster", found, kept.shape, wanted, range(K))
    else:
        clusters[kept] = cluster(distances, K, settings.clustering, rng)
    return clusters


def representatives(
    clusters: np.ndarray,
    scores: np.ndarray,
    sizes: np.ndarray,
    settings: Settings,
    steps: Steps = PAPERS_STEPS,
) -> tuple[np.ndarray, np.ndarray]:
    """The team of one model per cluster, and whether each cluster picked by data."""
    team = []
    by_data = np.zeros(clusters.max() + 1, bool)
    for c in np.unique(clusters[clusters != UNCLUSTERED]):
        members = np.flatnonzero(clusters == c)
        if steps.choose:
            found = steps.choose(scores[members], sizes[members])
            wanted = f"a position from 0 to {len(members) - 1}"
            position = int(_returned("choose", found, (), wanted, range(len(members))))
        elif _picks_by_data(sizes[members], settings):
            by_data[c] = True
            position = int(sizes[members].argmax())
        else:
            position = int(scores[members].argmax())
        team.append(members[position])
    return np.sort(team), by_data


def _picks_by_data(sizes: np.ndarray, settings: Settings) -> bool:
    """Whether a cluster with these sizes takes its largest model, and not its best-scoring one."""
    if settings.representative != "mixed":
        return settings.representative == "data"
    descending = np.sort(sizes)[::-1]
    largest, median = descending[0], descending[len(sizes) // 2]
    return median / largest < settings.tau


def _returned(
    step: str, value: Any, shape: tuple[int, ...], wanted: str, allowed: range | None = None
) -> np.ndarray:
    """Check that a user's step returned finite numbers of this shape, and give them as floats."""
    numbers = np.asarray(value)
    is_numeric = numbers.dtype.kind in "iuf"  # integer, unsigned or float
    fits = numbers.shape == shape and is_numeric and np.isfinite(numbers).all()
    if fits and allowed is not None:
        fits = np.isin(numbers, allowed).all()
    if not fits:
        raise InputError(f"The step `{step}` returned {numbers.tolist()!r:.60}. Return {wanted}.")
    return numbers.astype(float)


def check_team_size(K: int, m: int) -> int:
    """K, if it is a whole number from 1 to m."""
    if isinstance(K, bool) or not isinstance(K, int | np.integer) or not 1 <= K <= m:
        raise InputError(
            f"K is {K!r}, but there are {m} models. Give a whole number from 1 to {m}."
        )
    return int(K)


def check_market(
    vectors: Vectors,
    scores: ArrayLike,
    sizes: ArrayLike,
    K: int,
    architectures: Sequence[Hashable] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and sizes as arrays, once everything has been checked."""
    scores, sizes = _numbers("score", scores), _numbers("size", sizes)
    lengths = {"vectors": len(vectors), "scores": len(scores), "sizes": len(sizes)}
    if architectures is not None:
        lengths["architectures"] = len(architectures)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{count} {name}" for name, count in lengths.items())
        raise InputError(f"There are {found}. Give one of each for every model.")
    check_team_size(K, len(scores))
    for i, size in enumerate(sizes):
        if size <= 0:
            raise InputError(f"Model {i} has size {size:g}. Give its number of training samples.")
        if not np.isfinite(_vector(vectors, i)).all():
            raise InputError(f"Model {i} has NaN or infinite parameters. Leave it out.")
    return scores, sizes


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    numbers = np.asarray(values, float)
    if numbers.ndim != 1:
        raise InputError(f"The {name}s have shape {numbers.shape}. Give one number per model.")
    not_finite = np.flatnonzero(~np.isfinite(numbers))
    if len(not_finite):
        i = not_finite[0]
        raise InputError(f"Model {i} has {name} {numbers[i]}. Correct it, or leave the model out.")
    return numbers


def _vector(vectors: Vectors, model: int) -> np.ndarray:
    vector = np.asarray(vectors[model]).ravel()
    return vector.astype(np.result_type(vector, np.float32), copy=False)


def _groups(
    vectors: Vectors, kept: np.ndarray, architectures: Sequence[Hashable] | None
) -> list[Hashable]:
    """Each kept model's architecture and length. Only models alike in both can be compared."""
    names = [None] * len(vectors) if architectures is None else architectures
    return [(names[i], _vector(vectors, i).size) for i in kept]
