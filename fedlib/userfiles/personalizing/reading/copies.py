"""Identical samples, which are one subject: a model that has seen one knows the others."""

import hashlib
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedlib.data.sources.samples import FEATURES, LEFT_OUT, Samples
from fedlib.errors import InputError

_USUAL = 0.15  # a row that a stranger is this likely to match, such as all "no", is no one's copy
_BEYOND_CHANCE = 5  # unusual rows are copies if they repeat this many times too often,
_LEAST_UNUSUAL = 1 / 3  # and if they have this share of the table's repeats
# A yes/no cell often follows from others, as in one-hot columns or "any symptom", so a stranger
# is taken to match it at least this often.
_YES_OR_NO = 0.75
_MANY = 0.1  # the share of a held-out part that copies may have in a user's own split
_A_COUPLE = 2  # in a tiny part, this many are not "many", whatever their share


def join_copies(samples: Samples) -> Samples:
    """The samples, with each copy in its original's subject and on its original's side."""
    x = samples.x
    if samples.roles:
        x = x[[name for name in x if samples.roles[name] in FEATURES]]
    own = np.arange(len(x))
    original = original_rows(pd.DataFrame(x)) if x.ndim == 2 else _original_images(x)
    if (original == own).all():
        return samples
    part, notes = _on_one_side(samples, original)

    # A graph has a node for each subject, and then one for each original. Samples link the two.
    used, size = part != LEFT_OUT, len(own)
    links = samples.subjects[used], size + original[used]
    graph = coo_array((np.ones(used.sum()), links), shape=(2 * size, 2 * size))
    _, component = connected_components(graph, directed=False)
    joined = component[samples.subjects]
    alone = -1 - own  # a number of its own for each sample that is left out
    subject = pd.factorize(np.where(used, joined, alone))[0]
    copies = int(np.sum(original != own))
    return replace(samples, part=part, subject=subject, copies=copies, notes=samples.notes + notes)


def original_rows(rows: pd.DataFrame) -> np.ndarray:
    """For each row, the position of the first row that it is a copy of, or else its own.

    Identical rows are no copies if different people could well have them, as with five yes/no
    columns.
    """
    own = np.arange(len(rows))
    if rows.columns.empty:
        return own
    first = _first_of_each(pd.util.hash_pandas_object(rows, index=False).to_numpy())
    distinct = first == own
    if distinct.all():
        return own
    chance = np.zeros(len(rows))
    chance[distinct] = _chance_of_a_match(rows[distinct])
    unusual = chance[first] < _USUAL
    repeats = np.sum(unusual & ~distinct)
    # Among 600 rows of four digits each, a dozen or two are bound to match another.
    within_chance = repeats < _BEYOND_CHANCE * chance[unusual].sum()
    # Where most repeats are usual answers, the others are only less popular ones.
    mostly_usual = repeats < _LEAST_UNUSUAL * np.sum(~distinct)
    if within_chance or mostly_usual:
        return own
    return np.where(unusual, first, own)


def _chance_of_a_match(distinct: pd.DataFrame) -> np.ndarray:
    """For each of these different rows, about how likely a stranger is to have it too.

    Read the columns in turn, the most varied first, to find the row's rivals: the other rows that
    match it for longest. A rival's chance of matching the remaining cells too is the product of
    the shares that their values have. With five yes/no columns, a rival matches four, and the
    chance is high. With real measurements, a rival matches one, and the chance is tiny.
    """
    chance = np.ones(len(distinct))
    so_far = np.zeros(len(distinct), int)  # rows with one number have matched in all cells so far
    for name in distinct.nunique().sort_values(ascending=False, kind="stable").index:
        rivals = np.bincount(so_far)[so_far] - 1
        if not rivals.any() and chance.sum() < 1e-6:
            break  # no row is likely to be matched, and more columns would only make it less so
        value = pd.factorize(distinct[name])[0]
        share = np.bincount(value)[value] / len(distinct)
        if value.max() == 1:
            share = np.maximum(share, _YES_OR_NO)
        chance = np.where(rivals > 0, rivals, chance) * share
        so_far = pd.factorize(so_far * len(distinct) + value)[0]
    return chance


def _original_images(images: np.ndarray) -> np.ndarray:
    """`original_rows` for images. Only those of a single colour can be identical by chance."""
    first = _first_of_each(
        np.array([hashlib.sha256(image.tobytes()).digest() for image in images], object)
    )
    blank = (images.min(axis=(2, 3)) == images.max(axis=(2, 3))).all(axis=1)
    return np.where(blank, np.arange(len(images)), first)


def _first_of_each(hashes: np.ndarray) -> np.ndarray:
    _, first, which = np.unique(pd.factorize(hashes)[0], return_index=True, return_inverse=True)
    return first[which]


def _on_one_side(samples: Samples, original: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each sample's part, and notes, once no copies straddle the user's own split.

    A few are mended by leaving out those that a model would learn from. Many are refused.
    """
    part, notes = samples.part.astype("U5"), []
    ((unit, places),) = samples.places.items()
    for held, earlier in (("test", ["train", "val"]), ("val", ["train"])):
        inside, outside = part == held, np.isin(part, earlier)
        seen = np.flatnonzero(inside & np.isin(original, original[outside]))
        if not len(seen):
            continue
        twins = outside & np.isin(original, original[seen])
        twin = np.argmax(twins & (original == original[seen[0]]))
        pair = f"{unit} {places[seen[0]]} is identical to {unit} {places[twin]}"
        if len(seen) > max(_A_COUPLE, _MANY * inside.sum()):
            raise InputError(
                f"{len(seen):,} of the {inside.sum():,} {held} samples have a copy in another "
                f"part, which flatters the models: {pair}. Remove the copies from one part. If "
                "they are different subjects, --split random takes your split as it is."
            )
        part[twins] = LEFT_OUT
        notes.append(f"Copies of {held} samples were left out: {twins.sum():,}. For one, {pair}.")
    return part, notes
