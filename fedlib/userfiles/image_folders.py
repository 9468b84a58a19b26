"""A folder of site/class/image files."""

import warnings
from pathlib import Path

import numpy as np
import psutil
from PIL import ExifTags, Image
from tqdm import tqdm

from fedlib.data.sources.samples import Samples, from_text
from fedlib.errors import InputError
from fedlib.userfiles.inputs import read_images

MAX_IMAGES = 1_000_000
MAX_FILE_PIXELS = 100_000_000
LONGER_SIDE = 64  # unless a size is asked for

_PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def read_folder(root: Path, side: int | None) -> Samples:
    """Every image, at one size. Sizes are checked from the files' headers, before any decoding."""
    found, strays = _files(root)
    if not found or all(site.lower() in _PARTS for site, _, _ in found.values()):
        raise InputError(
            f"{root} holds no images in site/class folders. Arrange them like "
            f"{root / 'north' / 'cat' / '1.png'}, as PNG, JPEG, BMP, TIFF, WebP, GIF or PPM."
        )
    if len(found) > MAX_IMAGES:
        raise InputError(f"{root} is beyond the limit of {MAX_IMAGES:,} images. Use fewer.")
    heights, widths, modes = zip(*map(_header, found), strict=True)
    size = np.array([side, side] if side else [np.median(heights), np.median(widths)], float)
    size *= 1 if side else min(1, LONGER_SIDE / size.max())
    grey = all(Image.getmodebase(mode) == "L" for mode in set(modes))
    shape = (1 if grey else 3, max(1, round(size[0])), max(1, round(size[1])))
    check_memory(str(root), 2 * len(found) * shape[0] * shape[1] * shape[2])

    notes = []
    if strays:
        notes.append(
            f"Files that are not images in site/class folders were ignored: {len(strays):,}, such "
            f"as {strays[0]}."
        )
    deep = [path for path, mode in zip(found, modes, strict=True) if mode[0] in "IF"]
    if 0 < len(deep) < len(found):
        notes.append(
            f"Only some images have over 8 bits, such as {deep[0].relative_to(root)}. White is "
            "65,535 in a 16-bit file, so 12-bit scans come out dark beside the others."
        )
    sites, labels, parts = zip(*found.values(), strict=True)
    form = {"inputs": "image files", "channels_last": False}
    try:
        with tqdm(list(found), "Reading", leave=False, unit="image", delay=5) as paths:
            pixels = read_images(paths, shape)
        return from_text(pixels, np.array(parts), labels, sites, form, notes)
    except ValueError as error:
        raise InputError(f"{root}: {error}") from None


def check_memory(source: str, values: int) -> None:
    """Refuse, before allocating them, more float32 values than the free memory holds."""
    if 4 * values > (free := psutil.virtual_memory().available):
        raise InputError(
            f"{source} takes {values / 2**28:.1f} GiB as float32, and {free / 2**30:.1f} GiB are "
            "free. Use fewer or smaller samples."
        )


def _files(root: Path) -> tuple[dict[Path, tuple[str, str, str]], list[Path]]:
    """Each image's site, class and part, and the other files that the user may have meant."""
    from torchvision.datasets.folder import IMG_EXTENSIONS, make_dataset

    suffixes, found, strays = (*IMG_EXTENSIONS, ".gif", ".jfif"), {}, []
    folders = {path.name: 0 for path in root.iterdir() if path.is_dir()}
    listed = make_dataset(root, folders, is_valid_file=bool, allow_empty=True) if folders else []
    for path in (Path(file) for file, _ in listed):
        names, part = list(path.relative_to(root).parts), "train"
        if any(name.startswith(".") or name.lower() in _CLUTTER for name in names):
            continue
        for depth in (1, 0):  # site/test/class/image, or test/site/class/image
            if len(names) > 3 and names[depth].lower() in _PARTS:
                part = _PARTS[names.pop(depth).lower()]
                break
        if len(names) >= 3 and path.suffix.lower() in suffixes:
            found[path] = (names[0], names[1], part)
        else:
            strays.append(path.relative_to(root))
    return found, strays


def _header(path: Path) -> tuple[int, int, str]:
    """An image's height and width when upright, and its mode."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            (width, height), mode = image.size, image.mode
            if width * height > MAX_FILE_PIXELS:
                raise ValueError(f"it is beyond the limit of {MAX_FILE_PIXELS:,} pixels")
            turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise InputError(f"{path} cannot be read ({error}). Replace or remove it.") from None
    return (width, height, mode) if turned else (height, width, mode)
