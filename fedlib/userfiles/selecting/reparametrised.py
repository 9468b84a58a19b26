"""Weights that a checkpoint keeps in parts, after weight or spectral normalisation or pruning."""

import re
from collections.abc import Mapping

from torch import Tensor

from fedlib.userfiles.checkpoints import Checkpoint

_PART = re.compile(r"(.*?)(?:weight_(g|v|orig|mask|u)|parametrizations\.weight\.(?:0\._)?(\w+))")
# The names of the part that is shaped like the weight itself. The first that is present counts.
_WHOLE = ("orig", "original", "original1", "v")


def plain_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The shapes as they would be if each weight were stored whole."""
    plain = {key: shape for key, shape in shapes.items() if not _PART.fullmatch(key)}
    for key, parts in _parts(shapes).items():
        whole = [parts[name] for name in _WHOLE if name in parts]
        if whole:
            plain[key] = shapes[whole[0]]
    return plain


def plain_weight(checkpoint: Checkpoint, key: str) -> Tensor:
    """The weight that the layer computes with."""
    if key in checkpoint.shapes:
        return checkpoint[key]
    parts = {name: checkpoint[at].float() for name, at in _parts(checkpoint.shapes)[key].items()}
    weight = next(parts[name] for name in _WHOLE if name in parts)
    length = parts.get("g", parts.get("original0"))
    if length is not None:  # weight normalisation
        return length * weight / weight.square().sum_to_size(length.shape).sqrt()
    if "u" in parts:  # spectral normalisation
        return weight / (parts["u"] @ weight.flatten(1) @ parts["v"])
    return weight * parts.get("mask", 1)  # pruning


def _parts(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, dict[str, str]]:
    """For each weight's usual key, the key of each of its parts."""
    found: dict[str, dict[str, str]] = {}
    for key in shapes:
        if match := _PART.fullmatch(key):
            prefix, part = match[1], match[2] or match[3]
            found.setdefault(f"{prefix}weight", {})[part] = key
    return found
