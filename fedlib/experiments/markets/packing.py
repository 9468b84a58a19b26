"""A trained market as files that are small enough to share: one for each cohort, and a summary.

Each is a file of `runs/store.py`, compressed with xz. The weights are left out.
"""

import lzma
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedlib.experiments.markets.job import MarketJob
from fedlib.oneshot.market import Market
from fedlib.runs import store

# A float16 has 10 bits after the point. Rounding away 7 moves a number by up to 1/16 of itself.
_STEP = 2**7


def pack(folder: Path) -> dict[str, bytes]:
    """The files of the market that a job left in this folder, by name."""
    files = {}
    with TemporaryDirectory() as scratch:
        for path in [folder / "summary", *sorted(folder.glob("cohort-*"))]:
            record = store.load(path)
            record.pop("validation_log_probabilities", None)  # nothing votes with them
            if (kept := record.get("test_log_probabilities")) is not None:
                record["test_log_probabilities"] = _rounded(kept)
            store.save(Path(scratch, path.name), record)
            files[f"{path.name}.xz"] = lzma.compress(Path(scratch, path.name).read_bytes())
    return files


def unpack(job: MarketJob, files: Mapping[str, bytes]) -> Market:
    """The market in such files. Raises `store.Damaged` if one is missing or has changed."""
    with TemporaryDirectory() as scratch:
        for name, packed in files.items():
            try:
                Path(scratch, Path(name).stem).write_bytes(lzma.decompress(packed))
            except lzma.LZMAError as error:
                raise store.Damaged(f"{name} cannot be read") from error
        return replace(job, checkpoints=False).load(Path(scratch))


def _rounded(log_probabilities: np.ndarray) -> np.ndarray:
    """Round away the last bits, which do not compress and would be most of a market's size."""
    bits = log_probabilities.view(np.uint16)
    nearest_multiple = (bits + _STEP // 2) // _STEP * _STEP
    rounded = nearest_multiple.view(np.float16)
    # Rounding can tie a model's answer with its second choice. The answer must stay ahead.
    answer = log_probabilities.argmax(axis=-1, keepdims=True)
    is_other = np.arange(rounded.shape[-1]) != answer
    ties = is_other & (rounded == rounded.max(axis=-1, keepdims=True))
    return np.where(ties, np.nextafter(rounded, -np.inf), rounded)
