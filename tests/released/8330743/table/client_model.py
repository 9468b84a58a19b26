"""Loads the models in this folder, without fedlib.

It needs PyTorch, NumPy and safetensors; for a table also pandas, and for image files torchvision.
"""

from collections import OrderedDict
from pathlib import Path

from safetensors.torch import load_file
from torch import nn

# The code that prepared the samples for training. `load`, `prepare` and `predict` are at the end.

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

# In lower case. They include all that pandas takes for missing, so its tables read alike.
MISSING = {
    *("", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "nan", "-nan", "none", "null"),
    *("<na>", "nat", "#na", "#n/a", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"),
}
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,\s'’_])[0-9]{3}(\1[0-9]{3})*(?!\1)([.,][0-9]+)?")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_TWO_READINGS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def model_input(samples: Any, recipe: Mapping[str, Any]) -> torch.Tensor:
    """A batch of samples as float32, or a ValueError that says what is wrong with them."""
    if recipe["inputs"] == "table":
        return _table_input(samples, recipe["columns"])
    if recipe["inputs"] == "image files":
        samples = read_images(samples, recipe["shape"], recipe.get("dark_ground", False))
    return array_input(samples, recipe)


def array_input(samples: Any, recipe: Mapping[str, Any]) -> torch.Tensor:
    """Images as (value / white - mean) / std with their channels first, or rows of numbers."""
    given = np.asarray(samples.detach().cpu() if isinstance(samples, torch.Tensor) else samples)
    layouts = [given[:, None] if given.ndim == 3 else given]
    if given.ndim == 4:  # if both fit, the layout that was trained on comes first
        layouts.insert(0 if recipe["channels_last"] else 1, given.transpose(0, 3, 1, 2))
    fitting = [x for x in layouts if x.shape[1:] == tuple(recipe["shape"])]
    if not fitting:
        raise ValueError(
            f"These samples have the shape {given.shape}, but the models were trained on samples "
            f"of {tuple(recipe['shape'])} (channels first). Give a batch laid out like x_train."
        )
    x = torch.from_numpy(fitting[0].astype(np.float32, order="C"))
    peaks = torch.maximum(x.flatten(1).amax(1), -x.flatten(1).amin(1))
    if not peaks.isfinite().all():
        raise ValueError("A sample holds NaN or an infinite value. Mend or remove it.")
    if "columns" in recipe:
        for values, column in zip(x.numpy().T, recipe["columns"], strict=True):
            values[:] = _number_input(values.astype(float), column)
        return x
    peak, known = float(peaks.median()), np.ravel(recipe["peak"])
    if peak and known.any() and not known.min() / 50 < peak < known.max() * 50:
        raise ValueError(
            f"These samples typically reach {peak:.3g}, but those trained on "
            f"{np.median(known):.3g}. Put them on the same scale."
        )
    by_channel = (-1, 1, 1) if x.ndim == 4 else (-1,)
    mean, std = (torch.tensor(recipe[key]).view(by_channel) for key in ("mean", "std"))
    return x.div_(recipe["white"]).sub_(mean).div_(std)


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


def _table_input(rows: Any, columns: Sequence[Mapping[str, Any]]) -> torch.Tensor:
    """A feature for each number, and a column of 0 and 1 for each category."""
    import pandas as pd

    if isinstance(rows, str) or hasattr(rows, "__fspath__"):
        raise ValueError("Give rows, such as a DataFrame. `fedlib predict` reads files.")
    single = hasattr(rows, "keys") and all(np.ndim(value) == 0 for _, value in rows.items())
    table = pd.DataFrame([rows] if single else rows).rename(columns=column_key)
    for name in (column["name"] for column in columns):
        if list(table).count(column_key(name)) != 1:
            raise ValueError(f"These rows need one column {name!r}, even if it is empty.")
    cells = table[[column_key(column["name"]) for column in columns]].astype(object).map(str)
    features = []
    for column, (_, words) in zip(columns, plain(cells, ".")[0].items(), strict=True):
        if "categories" in column:
            digests = words.map({word: digest(word, column) for word in set(words)}).to_numpy()
            features += [digests == category for category in column["categories"]]
            continue
        values = numbers(words)
        for row, word in words[np.isnan(values) & (words != "")].items():
            raise ValueError(
                f"In row {row}, {column['name']} is {word!r:.40}. Give a number, or leave it empty."
            )
        features += [_number_input(values, column), *[np.isnan(values)] * column["flag_missing"]]
    return torch.from_numpy(np.stack(features, axis=1, dtype=np.float32))


def _number_input(values: np.ndarray, column: Mapping[str, Any]) -> np.ndarray:
    """Each value's rank among the training values, standardised. A missing one is the median."""
    x = np.where(np.isnan(values), column["fill"], values)
    if "quantiles" in column:
        x = np.interp(x, column["quantiles"], column["ranks"])
        given, known = magnitudes(np.unique(values)), column["magnitudes"]
        steps = np.abs(given[:, None] - known).min(axis=1, initial=1000)
        # The fewer the values, the further they may lie by chance.
        foreign = known and len(given) and np.median(steps) > 1 + (10 + len(known)) / len(given)
    else:  # format 1 kept only the mean and deviation
        deviations = np.abs(np.unique(x) - column["mean"]) / column["std"]
        foreign = len(deviations) >= 10 and np.median(deviations) > 4
    if foreign:
        raise ValueError(
            f"{column['name']} is typically {np.nanmedian(np.abs(values[values != 0])):.3g} in "
            "size here, unlike any training rows. Give it in the same units, or leave it empty."
        )
    return (x - column["mean"]) / column["std"]


def magnitudes(values: np.ndarray) -> np.ndarray:
    """The size of each value but 0 and NaN, as the nearest power of 1.2."""
    return np.rint(np.log(np.abs(values[np.abs(values) > 0])) / math.log(1.2))


def digest(word: str, column: Mapping[str, Any]) -> str:
    """What is kept of a category, so that no saved file holds a cell's text."""
    word = word.casefold() if column.get("caseless") else word
    return hashlib.sha256(word.encode(errors="replace")).hexdigest()[:16]


def learn_categories(recipe: Mapping[str, Any], models: Iterable[Any]) -> None:
    """Fill in a saved recipe's categories. Each client's model file knows only that client's."""
    for path in models if recipe["inputs"] == "table" else ():
        with safe_open(path, "pt") as file:
            for column, place, category in json.loads(file.metadata().get("categories", "[]")):
                recipe["columns"][column]["categories"][place] = category


def column_key(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def plain(cells: Any, assumed: str | None) -> tuple[Any, str]:
    """A table of text with each cell in one spelling, and the decimal mark that it had.

    Whether 1,234 is near one or over a thousand, the other numbers must tell, or else `assumed`.
    """
    marks, unclear = set(), []
    for name, column in cells.items():
        for row, cell in column.drop_duplicates().items():
            if not (found := re.findall(r"[.,](?=\d)", cell)) or _number(cell, ".") is None:
                continue
            if _TWO_READINGS.fullmatch(re.sub(r"[^\w.,]", "", cell)):
                unclear.append((name, row, cell))
            elif found.count(found[-1]) == 1:
                marks.add(found[-1])
    for name, row, cell in unclear if len(marks or assumed or ()) != 1 else []:
        raise ValueError(
            f"In row {row}, {name} is {cell!r}, which can be read two ways. Save the table with "
            "commas between cells, and points for decimals."
        )
    decimal = max(marks or assumed or ".")
    return cells.apply(lambda c: c.map({cell: _word(cell, decimal) for cell in set(c)})), decimal


def numbers(words: Any) -> np.ndarray:
    """The values of a `plain` column, with NaN for whatever is not a number."""
    return words.map({word: _number(word, ".") for word in set(words)}).to_numpy(float)


def digits(text: str, decimal: str | None) -> str | None:
    """A number as Python writes it, or None. `decimal` settles whether 1,234 is over a thousand."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip()
    if (grouped := _GROUPED.fullmatch(text)) and (grouped[1] != decimal or grouped.lastindex != 1):
        text = text.replace(grouped[1], "")
    text = text.replace(",", ".")
    return text if len(text) <= 100 and _DECIMAL.fullmatch(text) else None


@lru_cache(maxsize=1 << 16)  # a table's cells are read for their roles, the fit and the input
def _number(text: str, decimal: str) -> float | None:
    written = digits(text.strip().removesuffix("%").strip(" \xa0$€£¥"), decimal)
    if written is None or math.isinf(float(written)):
        return None
    return float(written) / 100 if text.strip().endswith("%") else float(written)


def _word(cell: str, decimal: str) -> str:
    """The same whether pandas kept a cell as text, or made it a number or a bool."""
    word = " ".join(unicodedata.normalize("NFC", cell).split())
    if word.lower() in MISSING:
        return ""
    long_id = len(word) > 15 and word.isdigit()  # a float would round it to its neighbour
    if not long_id and (value := _number(word, decimal)) is not None:
        return f"{value:.15g}"
    return word.lower() if word.lower() in ("true", "false") else word


HERE = Path(__file__).parent
ABOUT = json.loads((HERE / "personalize.json").read_text())
CLASSES = ABOUT["classes"]  # the label that each output stands for
learn_categories(ABOUT, filter(Path.exists, (HERE / "models" / f for f in ABOUT["files"].values())))


def load(client, model=None):
    """One client's model, ready to predict. `model` is an empty module to load it into."""
    if str(client) not in ABOUT["files"]:
        raise KeyError(f"There is no client {client!r}. clients.csv lists them.")
    if model is None:
        model = nn.Sequential(OrderedDict(
            fc1=nn.Linear(in_features=7, out_features=64, bias=True),
            relu1=nn.ReLU(),
            fc2=nn.Linear(in_features=64, out_features=32, bias=True),
            relu2=nn.ReLU(),
            fc3=nn.Linear(in_features=32, out_features=2, bias=True),
        ))
    model.load_state_dict(load_file(HERE / "models" / ABOUT["files"][str(client)]))
    return model.eval()


def prepare(samples):
    """New samples, in the form that was trained on, as the models expect them."""
    return model_input(samples, ABOUT)


def predict(client, samples, model=None):
    """The label that one client's model gives each sample."""
    with torch.no_grad():
        return [CLASSES[c] for c in load(client, model)(prepare(samples)).argmax(dim=1)]
