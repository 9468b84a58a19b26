import warnings

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import MinMaxScaler

from fedlib.errors import InputError
from fedlib.oneshot import SelectionWarning, Settings, cv, dedes, ds, ld, rs, threshold
from fedlib.oneshot.cluster import cluster, kmeans_plus_plus, lloyd
from fedlib.oneshot.represent import reduce, reduce_groups, scale, squared_distances
from fedlib.oneshot.select import Steps, representatives

SCORES = np.array([50, 60, 70, 80, 90])
UNFILTERED = Settings(s=0)


def rng(seed=0):
    return np.random.default_rng(seed)


def blobs(groups=4, each=5, d=30):
    truth = np.arange(groups * each) % groups
    return rng().normal(size=(groups, d))[truth] + 0.01 * rng(1).normal(size=(len(truth), d)), truth


def test_thresholds_by_hand():
    assert threshold(SCORES) == 70
    assert threshold(SCORES, rule="supplement") == 40
    assert threshold(SCORES, s=0) == 50
    assert threshold([0, 10], p_low=0.1, p_high=0.6, s=0.5) == pytest.approx(2.5)


@pytest.mark.parametrize("unit", [1, 100, 7, 0.3])
def test_a_score_on_the_threshold_passes_in_any_unit(unit):
    selection = dedes(np.eye(5), SCORES / unit, np.ones(5), 3, rng())
    assert selection.team.tolist() == [2, 3, 4]
    assert not len(selection.readmitted)


def test_too_few_survivors_are_made_up_from_the_best_dropped():
    with pytest.warns(SelectionWarning, match="Only 0 models"):
        selection = dedes(np.eye(5), SCORES, np.ones(5), 2, rng(), Settings(s=3))
    assert selection.team.tolist() == selection.readmitted.tolist() == [3, 4]
    assert "readmitted" in selection.reason(3)
    assert selection.reason(0) == "dropped: its score is below the threshold 110"


def test_scaling_by_hand():
    assert scale(np.array([[1, 5], [3, 5], [2, 5]])).tolist() == [[0, 0], [1, 0], [0.5, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gram_distances_are_the_plain_ones(dtype):
    rows = (100 + rng().normal(size=(20, 5000))).astype(dtype)
    scaled = MinMaxScaler().fit_transform(rows.astype(float))
    plain = cdist(scaled, scaled, "sqeuclidean")
    np.testing.assert_allclose(squared_distances(rows), plain, rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_gram_kmeans_is_scikit_learns_from_the_same_start(seed):
    rows = rng(seed).normal(size=(120, 6))
    squared = squared_distances(rows)
    centres = kmeans_plus_plus(squared, 7, rng(seed))
    scaled = MinMaxScaler().fit_transform(rows)
    plain = KMeans(7, init=scaled[centres], n_init=1, tol=0).fit_predict(scaled)
    assert lloyd(squared, centres).tolist() == plain.tolist()


def test_gram_kmeans_clusters_as_well_from_its_own_starts():
    scaled = scale(rng().normal(size=(200, 10)))
    squared = squared_distances(scaled)

    def inertia(labels):
        return sum(scaled[labels == c].var(axis=0).sum() * (labels == c).sum() for c in set(labels))

    ours = [inertia(cluster(squared, 20, "k-means", rng(seed))) for seed in range(10)]
    plain = [KMeans(20, n_init=1, random_state=seed).fit(scaled).inertia_ for seed in range(10)]
    assert np.mean(ours) == pytest.approx(np.mean(plain), rel=0.02)


@pytest.mark.parametrize("method", ["ward", "single", "complete", "average"])
def test_hierarchical_clusters_are_scipys(method):
    scaled = scale(rng().normal(size=(40, 5)))
    plain = fcluster(linkage(scaled, method), 9, "maxclust")
    assert adjusted_rand_score(plain, cluster(squared_distances(scaled), 9, method, rng())) == 1


@pytest.mark.parametrize(
    "method", ["k-means", "ward", "single", "complete", "average", "centroid", "spectral", "dbscan"]
)
def test_every_clustering_finds_plain_groups(method):
    rows, truth = blobs()
    selection = dedes(rows, np.arange(20), np.ones(20), 4, rng(), Settings(s=0, clustering=method))
    assert adjusted_rand_score(truth, selection.clusters) == 1
    assert selection.team.tolist() == [16, 17, 18, 19]
    assert selection.reason(16).startswith("chosen: the best score in cluster")
    assert selection.reason(0).startswith("passed over: another model has the best score")


def test_identical_models_make_a_short_team_with_a_warning():
    rows = np.repeat(np.eye(2), 3, axis=0)
    with pytest.warns(SelectionWarning, match="found 2 clusters"):
        assert dedes(rows, np.ones(6), np.ones(6), 4, rng()).team.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("sizes", "settings", "chosen"),
    [
        ([100, 80], Settings(), 0),
        ([100, 90], Settings(), 1),
        ([100, 95, 10], Settings(), 2),
        ([100, 95, 10, 10], Settings(), 0),
        ([100, 100], Settings(tau=1), 1),
        ([100, 80], Settings(representative="score"), 1),
        ([100, 100], Settings(representative="data"), 0),
    ],
)
def test_representatives_by_hand(sizes, settings, chosen):
    m = len(sizes)
    team, _ = representatives(np.zeros(m, int), np.arange(m), np.array(sizes), settings)
    assert team.tolist() == [chosen]


def test_pca_keeps_distances_and_zeroes_the_empty_component():
    rows = rng().normal(size=(8, 50))
    reduced = reduce(rows, 8, "pca")
    np.testing.assert_allclose(cdist(reduced, reduced), cdist(rows, rows), atol=1e-9)
    assert not reduced[:, -1].any()


def test_only_a_nonlinear_kernel_differs_from_pca():
    rows = 0.05 * rng().normal(size=(12, 50))
    pca = reduce(rows, 12, "pca")
    np.testing.assert_allclose(abs(reduce(rows, 12, "kernel-pca")), abs(pca), atol=1e-8)
    for kernel in ["rbf", "poly", "cosine"]:
        other = squared_distances(reduce(rows, 12, "kernel-pca", kernel))
        assert not np.allclose(other, squared_distances(pca), rtol=1e-2)


def test_figure_2s_example():
    shapes = [(600, 300), (700, 400), (800, 500)]
    vectors = [row for shape in shapes for row in rng().normal(size=shape)]
    stacked = reduce_groups(vectors, [len(vector) for vector in vectors])
    assert stacked.shape == (2100, 300)
    np.testing.assert_allclose(stacked[600:1300], reduce(np.stack(vectors[600:1300]), 300, "pca"))


def test_mixed_architectures_keep_their_ids_and_warn():
    vectors = [rng(i).normal(size=9 if i % 2 else 14) for i in range(10)]
    assert reduce_groups(vectors, [i % 2 for i in range(10)]).shape == (10, 5)
    with pytest.warns(SelectionWarning, match="own axes"):
        assert len(dedes(vectors, np.ones(10), np.ones(10), 4, rng()).team) == 4


def test_baselines_by_hand():
    assert cv([0.5, 0.9, 0.7, 0.7], 2).tolist() == [1, 2]
    assert ds([30, 30, 30, 40], 2).tolist() == [0, 3]
    assert {int(rs(3, 1, rng(seed))[0]) for seed in range(30)} == {0, 1, 2}
    counts = [[9, 0, 0], [8, 1, 0], [0, 9, 0], [1, 8, 0]]
    assert ld(counts, [1, 2, 4, 3], [9] * 4, 2, rng(), UNFILTERED).tolist() == [1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_a_team_is_k_distinct_kept_models_from_tensors_or_arrays(seed):
    draw = rng(seed)
    m = int(draw.integers(1, 25))
    K = int(draw.integers(1, m + 1))
    rows, scores, sizes = draw.normal(size=(m, 7)), draw.random(m), draw.integers(1, 99, m)
    with warnings.catch_warnings(action="ignore", category=SelectionWarning):
        selection = dedes(rows, scores, sizes, K, rng())
        again = dedes(*map(torch.as_tensor, (rows, scores, sizes)), K, rng())
    assert len(set(selection.team)) == K
    assert set(selection.team) <= set(selection.kept)
    assert again.team.tolist() == selection.team.tolist() == sorted(selection.team)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": 0}, "from 1 to 3"),
        ({"K": 4}, "from 1 to 3"),
        ({"K": 1.5}, "whole number"),
        ({"scores": [1, np.nan, 1]}, "Model 1 has score nan"),
        ({"sizes": [1, 1, 0]}, "Model 2 has size 0"),
        ({"sizes": [1, 1]}, "3 scores, 2 sizes"),
        ({"vectors": np.diag([np.inf, 1, 1])}, "Model 0 has NaN or infinite"),
    ],
)
def test_bad_markets_are_named(change, message):
    good = {"vectors": np.eye(3), "scores": [1, 1, 1], "sizes": [1, 1, 1], "K": 2}
    with pytest.raises(InputError, match=message):
        dedes(**good | change, rng=rng())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"tau": 2}, "tau is 2"),
        ({"p_low": 0.8}, "p_low is 0.8"),
        ({"s": -1}, "s is -1"),
        ({"clustering": "kmeans"}, "Did you mean 'k-means'"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(InputError, match=message):
        Settings(**setting)


@pytest.mark.parametrize("seed", range(5))
def test_ld_takes_the_best_of_each_ward_cluster_of_the_standardised_counts(seed):
    counts = np.round(500 * rng(seed).dirichlet(np.full(40, 0.3), size=10).T)
    scores = rng(seed).permutation(40) + 1.0
    standard = (counts - counts.mean(0)) / counts.std(0)
    clusters = fcluster(linkage(standard, "ward"), 8, "maxclust")
    best = sorted(np.argmax(scores * (clusters == c)) for c in range(1, 9))
    settings = Settings(s=0, clustering="ward")
    assert ld(counts, scores, np.ones(40), 8, rng(), settings).tolist() == best


def test_the_2022_settings_choose_their_clustering_by_partition():
    partitions = ("homo", "iid-dq", "noniid-lds", "noniid-lk")
    chosen = [Settings.of_2022(partition).clustering for partition in partitions]
    assert chosen == ["spectral", "spectral", "k-means", "k-means"]


def test_ld_warns_of_readmitted_models_as_dedes_does():
    with pytest.warns(SelectionWarning, match="Only 0 models"):
        assert ld(np.eye(5), SCORES, np.ones(5), 2, rng(), Settings(s=3)).tolist() == [3, 4]


FOUR = [[0.0], [0.1], [0.9], [1.0]], [70, 80, 71, 81], [100, 99, 100, 99]


@pytest.mark.parametrize(
    ("step", "team"),
    [
        ({}, [1, 3]),  # the better score of each close pair
        ({"filter": lambda scores: 70.5, "choose": lambda scores, sizes: 0}, [1, 2]),
        ({"represent": lambda vectors: np.not_equal.outer([0, 1, 0, 1], [0, 1, 0, 1]) * 1}, [2, 3]),
        ({"cluster": lambda distances, K, rng: [0, 1, 1, 1]}, [0, 3]),
        ({"choose": lambda scores, sizes: sizes.argmax()}, [0, 2]),
    ],
)
def test_one_step_can_be_replaced_and_the_others_stay(step, team):
    settings = Settings(s=0, clustering="ward")
    found = dedes(*FOUR, 2, np.random.default_rng(0), settings, steps=Steps(**step))
    assert found.team.tolist() == team


@pytest.mark.parametrize(
    ("name", "value"),
    [("filter", [1, 2]), ("represent", [[0]]), ("cluster", [0, 1, 2, 2]), ("choose", -1)],
)
def test_a_step_that_returns_the_wrong_thing_is_named(name, value):
    steps = Steps(**{name: lambda *_: value})
    with pytest.raises(InputError, match=f"The step `{name}` returned"):
        dedes(*FOUR, 2, np.random.default_rng(0), Settings(s=0), steps=steps)
