import numpy as np
import pytest

from fedlib.data import (
    SCHEMES,
    Dataset,
    class_counts,
    default_k,
    partition,
    partition_label,
    shares,
)
from fedlib.errors import InputError

ONE_SHOT = ["homo", "iid-dq", "noniid-lds", "noniid-lk"]


def labelled(sizes, name="toy", **fields):
    """A dataset with this many samples of each class."""
    y = np.repeat(np.arange(len(sizes)), sizes)
    fields.setdefault("n_train", len(y))
    names = tuple(map(str, range(len(sizes))))
    return Dataset(name, np.zeros((len(y), 1, 1, 1), np.uint8), y, class_names=names, **fields)


def deal(dataset, scheme, m, seed=0, **options):
    return partition(dataset, scheme, m, np.random.default_rng(seed), **options)


def whole(split):
    return np.concatenate([split.train, split.val, split.test])


def all_counts(dataset, splits):
    return sum(class_counts(dataset, splits, part) for part in ("train", "val", "test"))


@pytest.mark.parametrize("scheme", ONE_SHOT)
def test_every_sample_is_dealt_exactly_once(scheme):
    for seed in range(20):
        splits = deal(labelled([11, 11, 11] + [10] * 7), scheme, 7, seed, least=5)
        assert sorted(np.concatenate([whole(s) for s in splits])) == list(range(103))
        assert min(len(whole(s)) for s in splits) >= 5


@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s != "natural"])
def test_the_generator_alone_decides(scheme):
    dataset = labelled([200] * 10)
    a, b, other = (deal(dataset, scheme, 8, seed, samples=80) for seed in (1, 1, 2))
    assert all(np.array_equal(whole(s), whole(t)) for s, t in zip(a, b, strict=True))
    assert not np.array_equal(whole(a[0]), whole(other[0]))
    dealt = np.concatenate([whole(s) for s in a])
    assert len(set(dealt)) == len(dealt) == 8 * 80


def test_random_settings_give_a_valid_partition_or_a_refusal():
    rng, valid = np.random.default_rng(0), 0
    for seed in range(300):
        dataset = labelled(rng.integers(1, 80, rng.integers(2, 12)))
        scheme = rng.choice([s for s in SCHEMES if s != "natural"])
        m, least = int(rng.integers(1, 15)), int(rng.integers(1, 12))
        try:
            splits = deal(dataset, scheme, m, seed, least=least, alpha=10 ** rng.uniform(-3, 2))
        except InputError:
            continue
        valid += 1
        dealt = np.concatenate([whole(s) for s in splits])
        assert len(splits) == m and len(set(dealt)) == len(dealt)
        assert all(len(s.train) >= 2 and len(s.val) and len(s.test) for s in splits)
        if scheme in ONE_SHOT:
            assert len(dealt) == len(dataset) and min(len(whole(s)) for s in splits) >= least
    assert valid > 200


def test_a_tight_minimum_is_repaired_and_an_impossible_one_refused():
    dataset = labelled([100] * 10)
    splits = deal(dataset, "noniid-lds", 50, least=19, alpha=0.01)
    assert min(len(whole(s)) for s in splits) >= 19
    # Repair must not wash the skew out: most of a client's samples are still of one class.
    counts = all_counts(dataset, splits)
    assert (counts.max(axis=1) / counts.sum(axis=1)).mean() > 0.8
    with pytest.raises(InputError, match=r"need 1,050.*1,000.*Lower m or least"):
        deal(dataset, "noniid-lds", 50, least=21, alpha=0.01)


def test_the_published_cifar_setting_that_redrawing_never_reaches():
    splits = deal(labelled([6000] * 10), "noniid-lds", 200)
    sizes = [len(whole(s)) for s in splits]
    assert min(sizes) == 120 and sum(sizes) == 60_000


@pytest.mark.parametrize("alpha", [0.001, 100])
def test_extreme_concentrations_give_no_nan_share(alpha):
    for seed in range(50):
        with np.errstate(all="raise", under="ignore"):
            counts = shares.label_skew(
                np.array([98, 1, 1]), 2, 4, alpha, np.random.default_rng(seed)
            )
        assert counts.min() >= 0 and counts.sum(axis=0).tolist() == [98, 1, 1]


def test_homo_sizes_and_the_70_10_20_split():
    splits = deal(labelled([501, 501]), "homo", 10)
    assert [len(whole(s)) for s in splits] == [101, 101] + [100] * 8
    assert (len(splits[-1].train), len(splits[-1].val), len(splits[-1].test)) == (70, 10, 20)


def test_iid_dq_follows_the_authors_recipe():
    p = np.random.default_rng(3).dirichlet([0.4] * 5) + 2 * 120 / 5000
    cuts = np.floor(np.cumsum(p / p.sum())[:-1] * 5000)
    sizes = shares.quantity_skew(5000, 5, 120, 0.4, np.random.default_rng(3))
    assert sizes.tolist() == np.diff([0, *cuts, 5000]).tolist()


def test_noniid_lds_gives_nothing_more_to_a_full_client():
    counts = shares.label_skew(np.full(10, 1000), 10, 0, 0.4, np.random.default_rng(0))
    full = counts.cumsum(axis=1)[:, :-1] >= 1000
    assert full.any() and not counts[:, 1:][full].any()


@pytest.mark.parametrize(("classes", "m", "k"), [(10, 25, 3), (100, 5, 45), (100, 5, 20)])
def test_noniid_lk_covers_every_class_with_k_each(classes, m, k):
    dataset = labelled([60] * classes)
    counts = all_counts(dataset, deal(dataset, "noniid-lk", m, k=k))
    assert ((counts > 0).sum(axis=1) == k).all() and (counts.sum(axis=0) == 60).all()
    assert counts[np.arange(m), np.arange(m) % classes].all()
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def test_training_data_holds_all_of_a_clients_classes():
    dataset = labelled([40] * 10)
    splits = deal(dataset, "noniid-lds", 10, least=20)
    assert ((class_counts(dataset, splits) > 0) == (all_counts(dataset, splits) > 0)).all()


@pytest.mark.parametrize(("classes", "m", "held"), [(10, 10, 4), (10, 100, 4), (100, 100, 12)])
def test_split1_deals_out_everything_in_equal_classes(classes, m, held):
    dataset = labelled([600] * classes)
    splits = deal(dataset, "split1", m)
    counts = all_counts(dataset, splits)
    assert ((counts > 0).sum(axis=1) == held).all() and len(np.unique(counts)) == 2
    assert counts.sum() == len(dataset)
    size = len(dataset) / m
    assert [len(p) / size for p in vars(splits[0]).values()] == [0.6, 0.1, 0.3]


def test_split2_has_two_classes_four_times_as_common():
    dataset = labelled([600] * 10)
    for row in all_counts(dataset, deal(dataset, "split2", 10, samples=160)):
        assert sorted(row) == [10] * 8 + [40] * 2


def test_split2_takes_another_dominance():
    dataset = labelled([600] * 100)  # of which six are dominant
    for row in all_counts(dataset, deal(dataset, "split2", 10, samples=380, dominance=16)):
        assert sorted(row) == [2] * 94 + [32] * 6


def test_overlap_clients_hold_consecutive_classes():
    dataset = labelled([100] * 10)
    counts = all_counts(dataset, deal(dataset, "overlap", 8, samples=40))
    assert counts[0].tolist() == [10, 10, 10, 10, 0, 0, 0, 0, 0, 0]
    assert counts[7].tolist() == [10, 0, 0, 0, 0, 0, 0, 10, 10, 10]


def test_natural_clients_keep_their_own_test_samples():
    client = np.array([0, 1] * 10 + [0] * 3)  # only "a" has test samples
    dataset = labelled([12, 11], n_train=20, client=client, client_names=("a", "b"))
    a, b = deal(dataset, "natural", None)
    assert a.test.tolist() == [20, 21, 22] and (len(a.train), len(a.val)) == (9, 1)
    assert (len(b.train), len(b.val), len(b.test)) == (7, 1, 2) and set(client[whole(b)]) == {1}
    assert len(deal(dataset, "natural", 1)) == 1
    with pytest.raises(InputError, match="has 2 clients, not 3"):
        deal(dataset, "natural", 3)


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_tiny_clients_are_refused_by_name(size):
    client = np.repeat([0, 1], [20 - size, size])
    dataset = labelled([10, 10], client=client, client_names=("large", "tiny"))
    if size == 5:
        assert [len(p) for p in vars(deal(dataset, "natural", 2)[1]).values()] == [3, 1, 1]
    else:
        with pytest.raises(InputError, match=f"Client 'tiny' of toy has {size} training"):
            deal(dataset, "natural", 2)


@pytest.mark.parametrize(
    ("scheme", "m", "options", "message"),
    [
        ("dirichlet", 2, {}, "Unknown partition 'dirichlet'.*noniid-lds"),
        ("homo", 0, {}, "m must be positive"),
        ("homo", None, {}, "needs m"),
        ("homo", 10**9, {}, "Lower m"),
        ("split1", 10**9, {}, "Lower m"),
        ("iid-dq", 2, {"alpha": float("nan")}, "alpha must be positive"),
        ("noniid-lk", 2, {"k": 11}, "k = 11, but toy has 10 classes"),
        ("noniid-lk", 3, {"k": 3}, "cannot cover 10 classes"),
        ("split2", 10, {}, "class '9' of toy has only 2"),
        ("natural", 2, {}, "client_train"),
    ],
)
def test_bad_settings_name_what_to_change(scheme, m, options, message):
    with pytest.raises(InputError, match=message):
        deal(labelled([50] * 9 + [2]), scheme, m, **options)


def test_default_k_and_labels():
    assert default_k(labelled([1] * 10, "CIFAR10")) == 4
    assert [default_k(labelled([1] * classes)) for classes in (2, 10, 26)] == [2, 3, 8]
    assert [partition_label(s, 3) for s in ("homo", "noniid-lk")] == ["homo", "noniid-l3"]
