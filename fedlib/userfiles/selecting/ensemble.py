"""A team of the user's models as one module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.errors import InputError
from fedlib.oneshot import vote
from fedlib.oneshot.coverage import coverage_vote
from fedlib.userfiles.modules import gives_probabilities
from fedlib.userfiles.selecting.label_orders import Order


class Ensemble(nn.Module):
    """Runs every member, and returns each class's share of the vote, [samples, classes].

    The vote is DeDES's, weighted by size, or coverage's if the members' class `counts` are given.
    A member with an entry in `orders` has its outputs put in that order.
    """

    sizes: Tensor
    counts: Tensor | None

    def __init__(
        self,
        members: Sequence[nn.Module],
        sizes: Sequence[int],
        counts: Tensor | None = None,
        orders: Sequence[Order] = (),
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("sizes", torch.tensor(sizes))
        self.register_buffer("counts", counts)
        self._orders = dict(enumerate(orders))
        self._probabilities: dict[int, bool] = {}  # by member, found on the first call
        self.eval()

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        inputs = tuple(map(self._tensor, inputs))
        options = {name: self._tensor(value) for name, value in options.items()}
        each = [self._logits(i, inputs, options) for i in range(len(self.members))]
        self._check_classes(each)
        logits = torch.stack(each)
        if self.counts is not None:
            counts = self.counts.expand(-1, logits.shape[2])  # a soft vote's has one column
            return coverage_vote(logits.softmax(dim=2), counts)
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

    def _check_classes(self, logits: Sequence[Tensor]) -> None:
        widths = [scores.shape[1] for scores in logits]
        if len(set(widths)) > 1:
            raise InputError(
                f"The members give {', '.join(map(str, widths))} outputs. A team must share its "
                "classes: load each model as it was saved, or remove the odd ones from market.csv."
            )
        if self.counts is not None and self.counts.shape[1] not in (1, widths[0]):
            raise InputError(
                f"The members give {widths[0]} outputs, but the layer that was taken for their "
                f"classifier has {self.counts.shape[1]}. Load each model as it was saved, or name "
                "the right layer with --layer (layer= in Python)."
            )

    def _tensor(self, given: Any) -> Any:
        if not isinstance(given, np.ndarray) and not hasattr(given, "to_numpy"):
            return given
        x, weight = torch.tensor(np.asarray(given)), next(self.parameters())
        return x.to(weight) if x.is_floating_point() else x.to(weight.device)

    def _logits(self, index: int, inputs: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        member = self.members[index]

        def run() -> Tensor:
            return _scores(member(*inputs, **options))

        if index not in self._probabilities:
            self._probabilities[index] = gives_probabilities(member, run)
        scores, are_probabilities = run(), self._probabilities[index]
        if scores.shape[1] == 1:  # one output stands for the second of two classes
            first = 1 - scores if are_probabilities else torch.zeros_like(scores)
            scores = torch.cat([first, scores], dim=1)
        if order := self._orders.get(index):
            if len(order) != scores.shape[1]:
                raise InputError(
                    f"Member {index + 1} gives {scores.shape[1]} outputs, but its files state "
                    f"{len(order)} labels. Load it as it was saved, or mend its labels."
                )
            scores = scores[:, order]
        return scores.clamp(min=1e-30).log() if are_probabilities else scores


def _scores(output: Any) -> Tensor:
    scores = getattr(output, "logits", output)  # Transformers wraps its outputs
    if not isinstance(scores, Tensor):
        raise InputError(
            f"A member returns a {type(output).__name__}, so its logits are unclear. Give a "
            "factory or loader for a classifier that returns them alone, or as `.logits`."
        )
    return scores.float()[:, None] if scores.ndim == 1 else scores.float().flatten(1)
