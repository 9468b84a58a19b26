"""pFedLA with partial aggregation: each layer is mixed from only its M heaviest clients."""

from dataclasses import dataclass

from fedlib.personal.method import one_of
from fedlib.personal.methods.pfedla import PFedLA


@dataclass(frozen=True, kw_only=True)
class TopM(PFedLA):
    """α is the softmax of the M largest logits. With M clients or fewer this is pFedLA."""

    label = "pFedLA (top-M)"

    mixing: str = one_of("top-m")
