import numpy as np
import pytest

from fedlib.errors import InputError
from fedlib.oneshot import lazy_vote, vote, voting


def plain_vote(predictions, weights):
    winners = []
    for answers in predictions.T:
        totals = {}
        for answer, weight in zip(answers, weights, strict=True):
            totals[answer] = totals.get(answer, 0) + weight
        winners.append(max(totals, key=totals.get))
    return winners


def lazily(predictions, weights, classes):
    return lazy_vote(lambda i, rows: predictions[i, rows], weights, predictions.shape[1], classes)


def test_vote_by_hand():
    predictions = [[0, 2, 1], [1, 1, 1], [1, 0, 2]]
    assert vote(predictions, [5, 2, 2]).tolist() == [0, 2, 1]
    assert vote(predictions, [3, 2, 2]).tolist() == [1, 2, 1]


def test_a_tie_goes_to_the_earliest_member_among_the_tied_classes():
    assert vote([[0], [2], [1]], [1, 2, 2]).tolist() == [2]


@pytest.mark.parametrize("seed", range(30))
def test_both_votes_equal_the_plain_one_ties_included(seed, monkeypatch):
    monkeypatch.setattr(voting, "_VOTES_AT_ONCE", 500)
    rng = np.random.default_rng(seed)
    K, classes = rng.integers(1, 12), rng.integers(1, 5)
    predictions = rng.integers(classes, size=(K, 200)).astype(np.uint8)
    weights = rng.integers(1, 4, K) * (0.1 if seed % 2 else 1)
    expected = plain_vote(predictions, weights)
    assert vote(predictions, weights).tolist() == expected
    assert lazily(predictions, weights, classes)[0].tolist() == expected


def test_the_lazy_vote_stops_as_soon_as_the_lead_is_safe():
    predictions = np.array([[1, 1, 1], [0, 0, 0], [0, 1, 1], [0, 0, 1]])
    winners, needed = lazily(predictions, [1, 4, 2, 2], 2)
    assert winners.tolist() == [0, 0, 1]
    assert needed.tolist() == [2, 3, 4]


def test_members_that_cannot_matter_are_never_run():
    asked = []

    def ask(member, rows):
        asked.append(member)
        return np.full(len(rows), member)

    assert lazy_vote(ask, [1, 10, 2], 4, 3)[0].tolist() == [1] * 4
    assert asked == [1]


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, np.nan]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="weight"):
        vote([[0], [1]], weights)
