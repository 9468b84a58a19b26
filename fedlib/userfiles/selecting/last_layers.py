"""What selection needs from a folder of checkpoints: each model's last layer."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fedlib.errors import InputError, unknown
from fedlib.userfiles.checkpoints import LOSS, Checkpoint, bare
from fedlib.userfiles.selecting import adapters, heads
from fedlib.userfiles.selecting.label_orders import Order, aligned, stated_labels
from fedlib.userfiles.selecting.market_csv import Entry
from fedlib.userfiles.selecting.reparametrised import plain_shapes, plain_weight

MAX_VALUES = 2**31  # models times the last layer: 8 GiB, or 18 times the paper's largest market


@dataclass(frozen=True, eq=False)
class Head:
    """A model's classifier. Its `vector` is DeDES's representation: the weight, then the bias."""

    layer: str
    vector: Tensor
    classes: int

    @property
    def weight(self) -> Tensor:
        return self.vector[: -self.classes].view(self.classes, -1)

    @property
    def bias(self) -> Tensor:
        return self.vector[-self.classes :]

    def reordered(self, order: Order) -> "Head":
        if order is None:
            return self
        vector = torch.cat([self.weight[order].flatten(), self.bias[order]])
        return Head(self.layer, vector, self.classes)

    def widened(self) -> "Head":
        """With a row for each class. One output z decides as the two outputs -z/2 and z/2 do."""
        if self.classes > 1:
            return self
        weight, bias = self.weight[0] / 2, self.bias / 2
        return Head(self.layer, torch.cat([-weight, weight, -bias, bias]), 2)


def read_heads(
    entries: Sequence[Entry], names: Sequence[str], needed: bool
) -> tuple[list[Head | None], list[Order]]:
    """Each model's classifier in the team's order of classes, and that order. Copies are refused.

    `names` are tried before the search. If the heads are not `needed`, an unclear one is None.
    So is that of an adapter which leaves the classifier to its base model.
    """
    names = [bare(name) for name in names]
    found: dict[Entry, Head] = {}
    unused = list(names)  # the user's names that no model has had so far
    offered: dict[str, str] = {}  # every layer seen, to list if one of those names is wrong
    stated = []  # each model's labels
    spares = []  # the models that hold a second classifier, each with that layer
    by_head: dict[bytes, list[Entry]] = {}  # only models with equal classifiers can be copies
    for entry in entries:
        checkpoint = Checkpoint(entry.path)
        shapes, spare = _shapes(checkpoint), plain_shapes(checkpoint.spare)
        unused = [name for name in unused if not heads.named(shapes | spare, [name])]
        offered.update(heads.layers(shapes | spare))
        layers = heads.named(shapes, names)
        spare_layers = heads.named(spare, names)
        if not layers and spare_layers:  # the user named a layer of the second set of weights
            layers = spare_layers
            checkpoint = Checkpoint(entry.path, layers[0])
        elif not layers:
            layers = heads.classifiers(shapes)
            copy = {key: shape for key, shape in spare.items() if shape in shapes.values()}
            if second_heads := heads.classifiers(copy):
                spares.append((entry, second_heads[0]))
        left_to_base = not layers and adapters.is_adapter(entry.path)
        if len(layers) == 1:
            head = _read(checkpoint, layers[0], len(entries))
            found[entry] = head
            classes = max(2, head.classes)  # one output stands for two classes
            key = hashlib.sha256(head.vector.numpy().data).digest()
        elif needed and not left_to_base:
            raise _unclear(checkpoint, layers, unused)
        else:
            classes, key = None, b""
        stated.append(stated_labels(checkpoint, classes))
        by_head.setdefault(key, []).append(entry)
    if unused:
        raise unknown("layer", unused[0], list(offered)[:50])
    if spares:
        entry, layer = spares[0]
        warnings.warn(
            f"{len(spares)} checkpoint(s), such as {entry.file}, hold a second set of weights. The "
            f"plain ones were taken. For the others, give --layer {layer} (layer= in Python).",
            stacklevel=3,
        )
    for alike in by_head.values():
        if len(alike) > 1:
            _refuse_copies(alike)
    found = _with_equal_classes(found, stated)
    orders = aligned(stated, [entry.path for entry in entries])
    in_order = [
        found[entry].reordered(order) if entry in found else None
        for entry, order in zip(entries, orders, strict=True)
    ]
    return in_order, orders


def _with_equal_classes(
    found: dict[Entry, Head], stated: list[list[str] | None]
) -> dict[Entry, Head]:
    counts_differ = len({head.classes for head in found.values()}) > 1
    labels_differ = any(labels != stated[0] for labels in stated)
    if counts_differ or labels_differ:
        found = {entry: head.widened() for entry, head in found.items()}
    for (other, its), (entry, head) in pairwise(found.items()):
        if head.classes != its.classes:
            raise InputError(
                f"{entry.path} has {head.classes} classes (in {head.layer}), but {other.file} "
                f"has {its.classes} (in {its.layer}). A team must share its classes: remove "
                "the odd models, or name the right layer with --layer (layer= in Python)."
            )
    return found


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The model's own shapes. A loss's class weights would pass for a layer after the last."""
    shapes = plain_shapes(checkpoint.shapes)
    if adapters.is_adapter(checkpoint.path):
        shapes = adapters.whole_layers(checkpoint.path, shapes)
    return {key: shape for key, shape in shapes.items() if len(shape) > 1 or not LOSS.search(key)}


def _read(checkpoint: Checkpoint, layer: str, models: int) -> Head:
    shapes = _shapes(checkpoint)
    key = heads.layers(shapes)[layer]
    classes, values = shapes[key][0], math.prod(shapes[key])
    if models * values > MAX_VALUES:
        raise InputError(
            f"{checkpoint.path}: {models:,} last layers of {values:,} values are beyond the limit "
            f"of {MAX_VALUES:,} in all. List fewer models."
        )
    weight = plain_weight(checkpoint, key)
    if not weight.is_floating_point():
        raise InputError(f"{checkpoint.path}: {key} is {weight.dtype}. Export it unquantised.")
    bias = key.removesuffix("weight") + "bias"
    vector = torch.zeros(values + classes)
    vector[:values] = weight.flatten()
    if checkpoint.shapes.get(bias) == (classes,):
        vector[values:] = checkpoint[bias]
    if not vector.isfinite().all():
        raise checkpoint.not_finite(layer)
    return Head(layer, vector, classes)


def _unclear(checkpoint: Checkpoint, layers: list[str], unused: list[str]) -> InputError:
    if not layers:
        return InputError(
            f"{checkpoint.path} has no linear layer to classify with. Export the whole model."
        )
    shapes = _shapes(checkpoint)
    keys = heads.layers(shapes)
    listed = [f"{layer} ({shapes[keys[layer]][0]} outputs)" for layer in layers[:12]]
    more = f" and {len(layers) - 12} more" if len(layers) > 12 else ""
    absent = f"it has no layer {unused[0]!r}, and " if unused else ""
    return InputError(
        f"{checkpoint.path}: {absent}its classifier is ambiguous among {', '.join(listed)}{more}. "
        "Name it with --layer (layer= in Python)."
    )


def _refuse_copies(alike: list[Entry]) -> None:
    """Only models with the same last layer have to be read in full to be told apart."""
    seen: dict[bytes, Entry] = {}
    for entry in alike:
        original = seen.setdefault(Checkpoint(entry.path).digest(), entry)
        if original is not entry:
            raise InputError(
                f"{entry.path} is a duplicate of {original.file}: it holds the same weights, and "
                "would vote twice. Remove one of them from market.csv."
            )
