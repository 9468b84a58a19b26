"""FedOV (Diao, Li and He, ICLR 2023): members learn to say "unknown", and so to abstain.

It has three plug-ins: a model, a market's loss and a vote. Outliers come from destroying a client's
own images. The paper's adversarial sharpening of them, and its PROSER terms, are left out.
"""

import torch

from fedlib.cohort import cross_entropy
from fedlib.models import build
from fedlib.seeds import stream


def OpenNet(shape, classes):
    """LeNet with one more output, for "unknown"."""
    seed = int(torch.randint(2**31, ()))  # a model's function draws from its client's stream
    return build("lenet-plain", shape, classes + 1, stream(seed))


def destroyed(x, draws):
    """Each image spoilt in one of four ways, chosen by its draw from 0 to 1."""
    height, width = x.shape[-2:]
    top = x[..., : (height + 1) // 2, :]
    erased = x.clone()
    erased[..., height // 4 : -(height // 4), width // 4 : -(width // 4)] = 0
    ways = [
        torch.cat([top, top], -2)[..., :height, :],  # one half pasted over the other
        x.roll(width // 2, -1),  # the halves swapped
        x.roll(height // 2, -2),
        erased,
    ]
    way = (draws * len(ways)).long()[..., None, None, None]
    # For each image, the mask `way == i` keeps one of the four and turns the others to zero.
    return sum(image * (way == i) for i, image in enumerate(ways))


def open_set_loss(batch):
    """Cross-entropy on each image, and on a destroyed copy whose label is "unknown"."""
    own, outlier = batch.run(batch.x, destroyed(batch.x, batch.rand()))
    unknown = torch.full_like(batch.y, own.logits.shape[2] - 1)
    return cross_entropy(own.logits, batch.y) + cross_entropy(outlier.logits, unknown)


def open_vote(team, log_probabilities):
    """Add up the probabilities of the real classes. A member that says "unknown" adds little."""
    return log_probabilities.exp().sum(dim=0)[:, : team.classes]
