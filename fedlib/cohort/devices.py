"""Which device to train on, and how to make it give the same result every time."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_REMEDY = (
    "Training on the CPU. Update the NVIDIA driver, or install a PyTorch built for this card and "
    "driver. To choose the CPU without this warning, set CUDA_VISIBLE_DEVICES to nothing."
)


@cache
def default_device() -> torch.device:
    """CUDA if PyTorch can use a card, else the CPU. A card that it cannot use is announced."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device="cuda").add_(1).item()  # fails if the build lacks this card's code
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            warnings.warn(f"PyTorch cannot use the GPU ({cause}). {_REMEDY}", stacklevel=2)
        else:
            return torch.device("cuda")
    elif cards := _installed_cards():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        warnings.warn(
            f"PyTorch {torch.__version__}, built for {build}, cannot use the {cards[0]}. {_REMEDY}",
            stacklevel=2,
        )
    return torch.device("cpu")


def _installed_cards() -> list[str]:
    """The cards that the driver lists, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return listing.stdout.splitlines() if listing.returncode == 0 else []


@contextmanager
def deterministic() -> Iterator[None]:
    """Make cuDNN choose the same algorithms in every run.

    `cudnn.flags` would do that too, but it also overrides the user's choice of TF32.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let each PyTorch operation use this many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
