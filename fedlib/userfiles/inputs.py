"""Samples, as users have them, into a model's input.

Training and `predict` run this file, and client_model.py is given a copy of it, so it imports
nothing of fedlib. A `recipe` holds the plain values that personalize.json keeps.
"""

import hashlib
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

# In lower case. They include all that pandas takes for missing, so its tables read alike.
MISSING = {
    *("", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "nan", "-nan", "none", "null"),
    *("<na>", "nat", "#na", "#n/a", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"),
}
# A number with marks between its thousands, such as 1,234,567.8. The three groups are the first
# such mark, any further thousands, and the decimals.
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,\s'’_])[0-9]{3}(\1[0-9]{3})*(?!\1)([.,][0-9]+)?")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_SIMPLE = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")
_MARK = re.compile(r"[.,](?=\d)")
_SIGNS = re.compile(r"[^\w.,]")  # such as a minus or a currency's
_TWO_READINGS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def read_array(samples: Any, recipe: Mapping[str, Any]) -> np.ndarray:
    """A float32 copy of images, with their channels first, or of rows of numbers."""
    if recipe["inputs"] == "image files":
        samples = read_images(samples, recipe["shape"], recipe["dark_ground"])
    given = np.asarray(samples.detach().cpu() if isinstance(samples, torch.Tensor) else samples)
    # The shape is that of a model's input, which may have several entries for one column.
    shape = (len(recipe["columns"]),) if "columns" in recipe else tuple(recipe["shape"])
    layouts = [given[:, None] if given.ndim == 3 else given]
    if given.ndim == 4:
        channels_moved = given.transpose(0, 3, 1, 2)
        # If both layouts fit, the first is taken, so the one that was trained on comes first.
        layouts = [channels_moved, given] if recipe["channels_last"] else [given, channels_moved]
    fitting = [x for x in layouts if x.shape[1:] == shape]
    if not fitting:
        raise ValueError(
            f"These samples have the shape {given.shape}, but the models were trained on samples "
            f"of {shape} (channels first). Give a batch laid out like x_train."
        )
    x = fitting[0].astype(np.float32, order="C")
    broken = np.flatnonzero(~np.isfinite(peaks(x)))
    if len(broken):
        raise ValueError(f"Sample {broken[0]} holds NaN or an infinite value. Mend or remove it.")
    return x


def peaks(x: np.ndarray) -> np.ndarray:
    """Each sample's largest value, whatever its sign."""
    within = tuple(range(1, x.ndim))
    return np.maximum(x.max(axis=within).astype(float), -x.min(axis=within).astype(float))


def scaled(x: np.ndarray, recipe: Mapping[str, Any]) -> torch.Tensor:
    """(value / white - mean) / std. It is worked out in place, in the float32 array `x`."""
    by_channel = (-1, 1, 1) if x.ndim == 4 else (-1,)
    mean, std = (torch.tensor(recipe[key]).view(by_channel) for key in ("mean", "std"))
    return torch.from_numpy(x).div_(recipe["white"]).sub_(mean).div_(std)


def read_images(images: Sequence[Any], shape: Sequence[int], dark_ground: bool) -> np.ndarray:
    """Image files, Pillow images or uint8 arrays, upright and resized: [N, C, H, W] on 0..1.

    What is transparent becomes white or, with `dark_ground`, black behind a light drawing.
    """
    from PIL import Image, ImageOps
    from torchvision.transforms.functional import resize, to_tensor

    if isinstance(images, Image.Image | str) or hasattr(images, "__fspath__"):
        images = [images]
    pixels = np.empty((len(images), *shape), np.float32)
    for i, source in enumerate(images):
        try:
            image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
            if not isinstance(image, Image.Image):
                with Image.open(source) as file:
                    # A camera's MPO file is a JPEG with previews after the photograph.
                    if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":
                        raise ValueError("it has several pages, and a sample is one image")
                    image = file.copy()
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip to 8
                image = Image.fromarray(np.asarray(image, np.float32) / 65535)
            elif image.mode != "F":
                image = image.convert("RGBA")
                dark = dark_ground and _is_light(image)
                ground = Image.new("RGBA", image.size, "black" if dark else "white")
                mode = "L" if shape[0] == 1 else "RGB"
                image = Image.alpha_composite(ground, image).convert(mode)
            pixels[i] = to_tensor(resize(image, list(shape[1:]))).numpy()
        except Exception as error:  # a damaged file can make a decoder raise anything
            name = f"Image {i}" if isinstance(source, np.ndarray) else source
            raise ValueError(f"{name} cannot be read ({error}). Replace or remove it.") from None
    return pixels


def _is_light(image: Any) -> bool:
    """Whether what is drawn in an RGBA image would be lost on white."""
    from PIL import ImageStat

    drawn = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
    return drawn.sum[0] > 192 * drawn.count[0]


def as_table(rows: Any) -> Any:
    """A DataFrame of any rows that pandas takes, or of one row given as a dict or a Series."""
    import pandas as pd

    is_one_row = hasattr(rows, "keys") and all(np.ndim(value) == 0 for _, value in rows.items())
    return pd.DataFrame([rows] if is_one_row else rows)


def read_columns(samples: Any, recipe: Mapping[str, Any]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each row's number, and the values in each of the recipe's columns."""
    if recipe["inputs"] != "table":
        x = read_array(samples, recipe)
        return np.arange(len(x)), list(x.T)
    if isinstance(samples, str) or hasattr(samples, "__fspath__"):
        raise ValueError("Give rows, such as a DataFrame. `fedlib predict` reads files.")
    table = as_table(samples).rename(columns=column_key)
    names = [column["name"] for column in recipe["columns"]]
    for name in names:
        if list(table).count(column_key(name)) != 1:
            raise ValueError(
                f"These rows need one column {name!r}, even if it is empty. Give a DataFrame, or "
                "dicts by column name."
            )
    chosen = table[[column_key(name) for name in names]]
    cells = chosen.astype(object).map(str).set_axis(names, axis=1)
    words, _ = plain(cells, ".")
    values = [column_values(words[c["name"]], "categories" in c) for c in recipe["columns"]]
    return words.index.to_numpy(), values


def column_values(words: Any, is_category: bool) -> np.ndarray:
    """A `plain` column as words, or as numbers with NaN for an empty cell."""
    if is_category:
        return words.to_numpy(object)
    values = numbers(words)
    wrong = words[np.isnan(values) & (words != "")]
    if len(wrong):
        raise ValueError(
            f"In row {wrong.index[0]}, {words.name} is {wrong.iloc[0]!r:.40}. Give a number, or "
            "leave it empty."
        )
    return values


def encoded(values: Sequence[np.ndarray], columns: Sequence[Mapping[str, Any]]) -> torch.Tensor:
    """The inputs of every column, side by side."""
    inputs = []
    for given, column in zip(values, columns, strict=True):
        if "categories" not in column:
            inputs += [each.astype("f4") for each in _number_inputs(given, column)]
        if column["other"]:
            inputs += _one_hot(places(given, column), column["other"])
    return torch.from_numpy(np.stack(inputs, axis=1))


def _number_inputs(values: np.ndarray, column: Mapping[str, Any]) -> list[np.ndarray]:
    """Each value's rank; and, if the column has them, its flag and its rank within its unit."""
    missing = np.isnan(values)
    filled = np.where(missing, column["fill"], values)
    ranks = np.interp(filled, column["quantiles"], column["ranks"])
    inputs = [(ranks - column["mean"]) / column["std"]]
    if column["flag_missing"]:
        inputs.append(missing)
    if column["unit_ranks"]:
        within_unit = np.interp(filled, column["quantiles"], column["unit_ranks"])
        inputs.append(np.where(missing, 0, within_unit))
    return inputs


def _one_hot(place: np.ndarray, other: Sequence[float]) -> list[np.ndarray]:
    """An input for each category, which is 1 in its rows. An unknown one's inputs are `other`."""
    unknown = place < 0
    return [np.where(unknown, usual, place == i).astype("f4") for i, usual in enumerate(other)]


def places(values: np.ndarray, column: Mapping[str, Any]) -> np.ndarray:
    """Each value's place among the column's categories or codes, or -1 if it is none of them."""
    if "categories" in column:
        known = {category: place for place, category in enumerate(column["categories"])}
        place_of = {word: known.get(digest(word, column), -1) for word in set(values)}
        return np.array([place_of[word] for word in values], int)
    codes = column["codes"]
    return np.where(np.isin(values, codes), np.searchsorted(codes, values), -1)


def magnitudes(values: np.ndarray) -> np.ndarray:
    """The size of each value, as the nearest power of 1.2. Zero has none, and gives NaN."""
    sizes = np.where(values == 0, np.nan, np.abs(values))
    return np.rint(np.log(sizes) / math.log(1.2))


def digest(word: str, column: Mapping[str, Any]) -> str:
    """What is kept of a category. It cannot be read back, but a guess can be tried against it."""
    word = word.casefold() if column["caseless"] else word
    return hashlib.sha256(word.encode(errors="replace")).hexdigest()[:16]


def column_key(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def plain(cells: Any, assumed: str | None) -> tuple[Any, str]:
    """A table of text with each cell in one spelling, and the decimal mark that it had.

    Whether 1,234 is near one or over a thousand, the other numbers must tell, or else `assumed`.
    """
    decimal = _decimal_mark(cells, assumed)

    def respelt(column: Any) -> Any:
        return column.map({cell: _word(cell, decimal) for cell in set(column)})

    return cells.apply(respelt), decimal


def _decimal_mark(cells: Any, assumed: str | None) -> str:
    marks, unclear = set(), []
    for name, column in cells.items():
        for row, cell in column.drop_duplicates().items():
            found = _MARK.findall(cell)
            if not found or _number(cell, ".") is None:
                continue
            if _TWO_READINGS.fullmatch(_SIGNS.sub("", cell)):
                unclear.append((name, row, cell))
            elif found.count(found[-1]) == 1:  # a mark that repeats divides thousands
                marks.add(found[-1])
    if not marks and assumed:
        return assumed
    if unclear and len(marks) != 1:
        name, row, cell = unclear[0]
        raise ValueError(
            f"In row {row}, {name} is {cell!r}, which can be read two ways. Save the table with "
            "commas between cells, and points for decimals."
        )
    return "," if marks == {","} else "."


def numbers(words: Any) -> np.ndarray:
    """The values of a `plain` column, with NaN for whatever is not a number."""
    which, distinct = words.factorize(use_na_sentinel=False)
    return np.array([_number(word, ".") for word in distinct.tolist()], float)[which]


def digits(text: str, decimal: str | None) -> str | None:
    """A number as Python writes it, or None. `decimal` settles whether 1,234 is over a thousand."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip()
    grouped = _GROUPED.fullmatch(text)
    if grouped:
        mark = grouped[1]
        is_only_mark = grouped.lastindex == 1  # as in 1,234, and not in 1,234,567 or 1,234.5
        if not (is_only_mark and mark == decimal):
            text = text.replace(mark, "")
    text = text.replace(",", ".")
    return text if len(text) <= 100 and _DECIMAL.fullmatch(text) else None


def _number(text: str, decimal: str) -> float | None:
    if decimal == "." and _SIMPLE.fullmatch(text):  # as most cells are, and it is far quicker
        return float(text)
    written = digits(text.strip().removesuffix("%").strip(" \xa0$€£¥"), decimal)
    if written is None or math.isinf(float(written)):
        return None
    return float(written) / 100 if text.strip().endswith("%") else float(written)


def _word(cell: str, decimal: str) -> str:
    """A cell in one spelling, whether pandas kept it as text or made it a number or a bool."""
    word = " ".join(unicodedata.normalize("NFC", cell).split())
    if word.lower() in MISSING:
        return ""
    long_id = len(word) > 15 and word.isdigit()  # a float would round it to its neighbour
    value = None if long_id else _number(word, decimal)
    if value is not None:
        return f"{value:.15g}"
    return word.lower() if word.lower() in ("true", "false") else word
