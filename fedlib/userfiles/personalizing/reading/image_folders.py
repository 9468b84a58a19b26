"""A folder of site/class/image files, or of site/class/subject/image files."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import ExifTags, Image
from tqdm import tqdm

from fedlib.cohort.devices import memory
from fedlib.data.sources.samples import Samples, check_subjects_whole, from_text, part_named
from fedlib.errors import InputError, naming
from fedlib.userfiles.inputs import read_images

MAX_IMAGES = 1_000_000
MAX_FILE_PIXELS = 100_000_000
LONGER_SIDE = 64  # unless a size is asked for

_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_GROUP = "subject's folder"


def read_folder(root: Path, side: int | None) -> Samples:
    """Every image, at one size. Sizes are checked from the files' headers, before any decoding."""
    images, strays = _files(root)
    found = {path: (part, own) for path, (part, own) in images.items() if len(own) >= 2}
    strays += [path for path in images if path not in found]
    # Folders such as train/cat or north/train have two levels, but lack the site or the class.
    no_sites = all(part_named(own[0]) for _, own in found.values())
    no_classes = all(part_named(own[1]) for _, own in found.values())
    if not found or no_sites or no_classes:
        check_not_a_file_for_each_site(root)
        raise InputError(
            f"{root} holds no images in site/class folders. Arrange them like "
            f"{root / 'north' / 'cat' / '1.png'}, as PNG, JPEG, BMP, TIFF, WebP, GIF or PPM."
        )
    parts, folders = zip(*found.values(), strict=True)
    files = [path.relative_to(root).as_posix() for path in found]
    with naming(root):
        _check_levels(files, folders)
        sites, labels, *subjects = zip(*folders, strict=True)
        if subjects:
            remedy = "give different subjects different names"
            check_subjects_whole(f"The {_GROUP}", subjects[0], parts, remedy)
    if len(found) > MAX_IMAGES:
        raise InputError(f"{root} is beyond the limit of {MAX_IMAGES:,} images. Use fewer.")
    heights, widths, modes = zip(*map(_header, found), strict=True)
    if side:
        size = np.array([side, side], float)
    else:
        size = np.array([np.median(heights), np.median(widths)], float)
        size *= min(1, LONGER_SIDE / size.max())
    grey = all(Image.getmodebase(mode) == "L" for mode in set(modes))
    shape = (1 if grey else 3, max(1, round(size[0])), max(1, round(size[1])))
    check_memory(str(root), 2 * len(found) * shape[0] * shape[1] * shape[2])

    notes = []
    if strays:
        notes.append(
            f"Files that are not images in site/class folders were ignored: {len(strays):,}, such "
            f"as {strays[0].relative_to(root)}."
        )
    form = {"inputs": "image files", "channels_last": False, "dark_ground": True}
    with naming(root), tqdm(list(found), "Reading", leave=False, unit="image", delay=5) as paths:
        pixels = read_images(paths, shape, dark_ground=True)
        deep = np.array([mode[0] in "IF" for mode in modes])  # Pillow's modes of over 8 bits
        if 0 < deep.sum() < len(deep) and not 1 / 4 < pixels[deep].max() <= 1:
            raise InputError(
                f"Only some images have over 8 bits, such as {files[deep.argmax()]}, and their "
                "white is not 65,535. Save all of them at one depth."
            )
        samples = from_text(pixels, "file", files, labels, sites, form, notes)
    if subjects:
        samples = replace(samples, subject=pd.factorize(np.array(subjects[0]))[0], group=_GROUP)
    return replace(samples, part=np.array(parts), position=_positions(files))


def check_not_a_file_for_each_site(root: Path) -> None:
    """Refuse a folder of tables or of arrays, saying how to join them."""
    images, strays = _files(root)
    if any(len(folders) >= 2 for _, folders in images.values()):
        return
    files = sorted([*root.glob("[!.]*"), *strays])
    tables = [path for path in files if path.suffix.lower() in (".csv", ".tsv")]
    arrays = [path for path in files if path.suffix.lower() == ".npz"]
    found = max(tables, arrays, key=len)
    if not found:
        return
    if len(found) == 1:
        raise InputError(f"{root} is a folder, with one file of data. Give that file: {found[0]}.")
    if found is tables:
        remedy = (
            "Put their rows under one header, add a column that names each row's site, and give "
            "that file with --label and --client. In pandas: pd.concat(pd.read_csv(f)"
            ".assign(site=f) for f in files).to_csv('all.csv', index=False)"
        )
    else:
        remedy = (
            "Join their x_train, and their y_train, with numpy.concatenate. Save both in one .npz "
            "with client_train, which names each sample's site, and give that file"
        )
    raise InputError(
        f"{root} holds {len(found):,} {found[0].suffix} files, such as "
        f"{found[0].relative_to(root)}, but all sites must be in one. {remedy}."
    )


def _check_levels(files: Sequence[str], folders: Sequence[list[str]]) -> None:
    """Refuse folders that are not all site/class, or all site/class/subject."""
    layouts = "Arrange all images as site/class/image, or all as site/class/subject/image"
    depths = pd.Series([len(own) for own in folders], files)
    deepest = depths.idxmax()
    if depths.max() > 3:
        raise InputError(
            f"{deepest} lies in a level of folders that is no site, class or subject, nor one of "
            f"train, validation and test. {layouts}."
        )
    if depths.min() < depths.max():
        raise InputError(f"{deepest} lies a level deeper than {depths.idxmin()}. {layouts}.")
    if depths.max() == 3 and _end_in_classes({tuple(own) for own in folders}):
        raise InputError(
            f"In {deepest}, {folders[0][2]!r} should be a subject, but such names recur as classes "
            f"do. {layouts}, with a name such as patient12 for each subject."
        )


def _end_in_classes(folders: Collection[tuple[str, ...]]) -> bool:
    """Whether three levels are site/patient/class or site/year/class, the wrong way round."""
    levels = pd.DataFrame(list(folders), columns=["site", "middle", "last"])
    # north/patient12/ill: subjects outnumber classes.
    if levels["last"].nunique() < levels["middle"].nunique():
        return True
    # north/2019/cat: each name is in most folders. So is patient1, if the count starts again.
    parents = len(levels.drop_duplicates(["site", "middle"]))
    everywhere = levels["last"].value_counts().median() > parents / 2
    numbered = levels["last"].str.contains(r"[^\W\d].*\d").all()
    return bool(everywhere and not numbered)


def _positions(files: Sequence[str]) -> np.ndarray:
    """Each file's place in the order that people count in, where 9.png comes before 10.png."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), file) for file in files]
    return np.argsort(np.argsort(np.array(padded, object), kind="stable"))


def check_memory(source: str, values: int) -> None:
    """Refuse, before allocating them, more float32 values than the free memory holds."""
    free = min(psutil.virtual_memory().available, memory() - psutil.Process().memory_info().rss)
    if 4 * values > free:
        raise InputError(
            f"{source} takes {values / 2**28:.1f} GiB as float32, and {free / 2**30:.1f} GiB are "
            "free. Use fewer or smaller samples."
        )


def image_files(root: Path) -> tuple[dict[Path, tuple[str, list[str]]], list[Path]]:
    """Each image's part and its folders but a subject's; and other files that may be meant."""
    images, strays = _files(root)
    for _, folders in images.values():
        if len(folders) == 3:
            folders.pop()
    return images, strays


def _files(root: Path) -> tuple[dict[Path, tuple[str, list[str]]], list[Path]]:
    """Each image's part and all its other folders; and the other files below the top level."""
    from torchvision.datasets.folder import IMG_EXTENSIONS, make_dataset

    images, strays = {}, []
    for file, _ in make_dataset(root, {".": 0}, is_valid_file=bool, allow_empty=True):
        path = Path(file)
        names = path.relative_to(root).parts
        *folders, name = names
        if any(each.startswith(".") or each.lower() in _CLUTTER for each in names):
            continue
        part, folders = _part_and_others(folders)
        if name.lower().endswith((*IMG_EXTENSIONS, ".gif", ".jfif")):
            images[path] = part, folders
        elif folders:
            strays.append(path)
    return images, strays


def _part_and_others(folders: list[str]) -> tuple[str, list[str]]:
    """The part that one of an image's folders names, by default "train"; and its other folders."""
    if len(folders) > 2:
        for depth in (1, 0, 2):  # site/test/class is the most usual
            if part := part_named(folders[depth]):
                return part, folders[:depth] + folders[depth + 1 :]
    return "train", folders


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
