"""Finding a model's classifier from its tensors' shapes and names, never from their order."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

Shapes = Mapping[str, tuple[int, ...]]

_USUAL = re.compile(
    r"(^|\.)(fc|linear|dense|classifier|cls|heads?|logits|score|final|out|output|fc_out"
    r"|(last|final|out|output)_(layer|linear|fc))_?\d*(\.\d+)?$",
    re.IGNORECASE,
)
_MOST_CHANNELS = 4  # of an image


def layers(shapes: Shapes) -> dict[str, str]:
    """The layers that could classify, linear or 1 x 1 convolutions, each with its weight's key."""
    return {
        key.removesuffix(".weight"): key
        for key, shape in sorted(shapes.items())
        if len(shape) >= 2 and min(shape) > 0 and shape[2:] in ((), (1, 1))
    }


def named(shapes: Shapes, names: Sequence[str]) -> list[str]:
    """The layers that the user's names could mean. A name may be a prefix, or leave one out."""
    found = layers(shapes)
    for given in names:
        name = given.removesuffix(".weight")
        if name in found:
            return [name]
        if prefixed := [layer for layer in found if layer.endswith("." + name)]:
            return prefixed
        under = {key: shape for key, shape in shapes.items() if key.startswith(name + ".")}
        if under:
            return classifiers(under)
    return []


def classifiers(shapes: Shapes) -> list[str]:
    """The classifier if it is clear which layer that is, and otherwise all that could be.

    It is the layer whose outputs nothing else could read. Names only settle what shapes cannot.
    """
    # Swin's tables of position biases are matrices, but are only looked up.
    shapes = {key: shape for key, shape in shapes.items() if not key.endswith("bias_table")}
    keys = {
        layer: key
        for layer, key in layers(shapes).items()
        if not re.search(r"embed(ding)?s?(\.\d+)?$", layer)
    }
    outputs = {layer: shapes[key][0] for layer, key in keys.items()}
    inputs = {layer: shapes[key][1] for layer, key in keys.items()}
    linear = [layer for layer, key in keys.items() if len(shapes[key]) == 2]
    usual = [layer for layer in keys if _USUAL.search(layer)]
    # The layers that are named like a classifier, and feed no other.
    final = [layer for layer in usual if layer in linear and outputs[layer] not in inputs.values()]

    # For each width, how many layers take an input of that width.
    read = Counter(shape[1] for shape in shapes.values() if len(shape) >= 2)
    read.update(
        shape[0]  # a normalisation layer
        for key, shape in shapes.items()
        if len(shape) == 1 and key.endswith((".weight", ".running_mean"))
    )

    def is_end(layer: str) -> bool:
        # Three classes only seem to be read by a first convolution, which reads three colours.
        if layer in final and outputs[layer] <= _MOST_CHANNELS:
            return True
        readers = read[outputs[layer]]
        if inputs[layer] == outputs[layer]:  # a square layer was counted as its own reader
            readers -= 1
        return readers == 0

    ends = list(filter(is_end, keys))

    if len(ends) > 1:
        # The parts of a repeated block, such as blocks.3.attention.qkv, are not the model's end.
        blocks = Counter(map(_block, keys))
        single = [layer for layer in ends if blocks[_block(layer)] == 1]
        if len(single) > 1 or any(layer in usual for layer in single):
            return single
        return ends
    if len(ends) == 1:
        if ends[0] in usual:
            return ends
        return sorted({*ends, *final})
    if len(linear) == 1:
        return linear

    # The class count equals another width. Of fc1, fc2, fc3 in a chain, only the last is left.
    pool = sorted(usual or linear, key=lambda layer: (_stem(layer), len(layer), layer))
    feeding = {
        layer
        for layer, after in pairwise(pool)
        if _stem(after) == _stem(layer) and inputs[after] == outputs[layer]
    }
    last = [layer for layer in pool if layer not in feeding]
    return last or list(keys)


def _stem(layer: str) -> str:
    return layer.rstrip("0123456789")


def _block(layer: str) -> str:
    return re.sub(r"\d+\.", "#.", layer)
