"""The votes by name. Each takes `(team, log_probabilities)` and returns scores [samples, classes].

`team` is the members' `Uploads`, and `log_probabilities` is [members, samples, outputs].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedlib.errors import InputError
from fedlib.oneshot.coverage import coverage_vote
from fedlib.oneshot.selectors import Named, Uploads
from fedlib.oneshot.voting import vote

# The tempered vote's constants, which were chosen on validation data.
_TEMPERATURE = 1.5
_COVERAGE_POWER = 0.25


class Voter(Named):
    """A function that combines the members' answers, and its name in tables."""

    def __call__(self, team: Uploads, log_probabilities: Tensor) -> Tensor:
        scores = torch.as_tensor(self.run(team, log_probabilities))
        wanted = (log_probabilities.shape[1], team.classes)
        if scores.shape != wanted:
            raise InputError(
                f"The vote {self.plugin or self.label} returned a shape of {tuple(scores.shape)}. "
                f"Return a score for each sample and class: here {wanted}."
            )
        return scores


def _probabilities(team: Uploads, log_probabilities: Tensor) -> Tensor:
    """Each member's probabilities. Any outputs beyond the real classes are left out."""
    return log_probabilities[..., : team.classes].softmax(dim=2)


def _by_size(team: Uploads, values: Tensor) -> Tensor:
    """The sum of the members' values, each weighted by its number of training samples."""
    return torch.tensordot(torch.as_tensor(team.sizes).to(values), values, dims=1)


def _by_counts(team: Uploads, values: Tensor) -> Tensor:
    """Gong et al. (AAAI 2022): a member's say on a class is its part of that class's samples."""
    counts = team.counts().to(values)
    return (values * (counts / counts.sum(dim=0))[:, None]).sum(dim=0)


def _hard(team: Uploads, log_probabilities: Tensor) -> Tensor:
    answers = log_probabilities[..., : team.classes].argmax(dim=2)
    return F.one_hot(torch.from_numpy(vote(answers.cpu(), team.sizes)), team.classes)


def _logits(team: Uploads, log_probabilities: Tensor) -> Tensor:
    """A model's logits, less their mean over the classes."""
    known = log_probabilities[..., : team.classes]
    return known - known.mean(dim=2, keepdim=True)


def _tempered(team: Uploads, log_probabilities: Tensor) -> Tensor:
    """Ours: a product of Coverage's vote and the vote by counts, which beats each alone."""
    p = _probabilities(team, log_probabilities / _TEMPERATURE)
    return coverage_vote(p, team.counts()) ** _COVERAGE_POWER * _by_counts(team, p)


def _mean_probability(team: Uploads, log_probabilities: Tensor) -> Tensor:
    return _by_size(team, _probabilities(team, log_probabilities))


def _mean_logit(team: Uploads, log_probabilities: Tensor) -> Tensor:
    return _by_size(team, _logits(team, log_probabilities))


def _logits_by_counts(team: Uploads, log_probabilities: Tensor) -> Tensor:
    return _by_counts(team, _logits(team, log_probabilities))


def _probabilities_by_counts(team: Uploads, log_probabilities: Tensor) -> Tensor:
    return _by_counts(team, _probabilities(team, log_probabilities))


def _coverage(team: Uploads, log_probabilities: Tensor) -> Tensor:
    return coverage_vote(_probabilities(team, log_probabilities), team.counts())


VOTES = {
    "hard": Voter("Hard", _hard),
    "soft": Voter("Mean probability", _mean_probability),
    "logits": Voter("Mean logit", _mean_logit),
    "counts-logits": Voter("Logits by counts", _logits_by_counts),
    "counts": Voter("Probabilities by counts", _probabilities_by_counts),
    "coverage": Voter("Our vote", _coverage),
    "tempered": Voter("Our vote, tempered", _tempered),
}


def voter(name: str | Callable[..., Any]) -> Voter:
    """A vote by name, as `file.py:function`, or from a function."""
    return Voter.of(name, "vote", VOTES)
