"""A team of the user's models as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedlib.oneshot import vote
from fedlib.oneshot.coverage import coverage_vote


class Ensemble(nn.Module):
    """Runs every member, and returns each class's share of the vote, [samples, classes].

    The vote is DeDES's, weighted by size, or coverage's if the members' class `counts` are given.
    """

    sizes: Tensor
    counts: Tensor | None

    def __init__(
        self, members: Sequence[nn.Module], sizes: Sequence[int], counts: Tensor | None = None
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("sizes", torch.tensor(sizes))
        self.register_buffer("counts", counts)
        self.eval()

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        logits = torch.stack([_logits(member(*inputs, **options)) for member in self.members])
        if self.counts is not None:
            return coverage_vote(logits.softmax(dim=2), self.counts)
        answers = logits.argmax(dim=2)
        weights = (self.sizes / self.sizes.sum()).to(logits)
        shares = torch.zeros_like(logits[0])
        shares.scatter_add_(1, answers.T, weights.expand(len(shares), -1))
        # Lift the winner by one rounding step, so that argmax breaks ties as DeDES does.
        winners = torch.as_tensor(vote(answers.cpu(), self.sizes.cpu()), device=shares.device)
        top = shares.amax(dim=1, keepdim=True)
        return shares.scatter_(1, winners[:, None], top.nextafter(top + 1))

    @torch.no_grad()
    def predict(self, *inputs: Any, **options: Any) -> Tensor:
        """Each sample's winning class."""
        return self(*inputs, **options).argmax(dim=1)


def _logits(output: Any) -> Tensor:
    logits = getattr(output, "logits", output).float()  # Transformers wraps its outputs
    logits = logits[:, None] if logits.ndim == 1 else logits.flatten(1)
    if logits.shape[1] == 1:  # one logit stands for the second of two classes
        return torch.cat([torch.zeros_like(logits), logits], dim=1)
    return logits
