"""Which device to train on, how much it holds, and how to make it repeat its results."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

from fedlib.errors import InputError

_REMEDY = (
    "Free a card, update the NVIDIA driver, or install a PyTorch built for this card and driver. "
    "To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
)
MEMORY_REMEDY = "Free the card, or lower FEDLIB_WORKERS or the batch size."
_shares: dict[torch.device, int] = {}


@cache
def device_kind() -> str:
    """The type of `default_device`, found without opening a CUDA context."""
    if torch.cuda.is_available():
        return "cuda"
    if cards := installed_cards():
        build = f"{torch.__version__} (CUDA: {torch.version.cuda})"
        raise InputError(f"PyTorch {build} cannot use the {cards[0]}. {_REMEDY}")
    return "cpu"


@cache
def default_device() -> torch.device:
    """A card that works, or the CPU if none is visible. Call it only to compute in this process."""
    return (
        take_card(torch.cuda.current_device()) if device_kind() == "cuda" else torch.device("cpu")
    )


def take_card(first: int, sharers: int = 1) -> torch.device:
    """Make current the first card from this one on that has room for a cohort, else the freest.

    `sharers` is the number of processes, this one included, that will train on it.
    """
    count, free, faults = torch.cuda.device_count(), {}, ""
    for card in (torch.device("cuda", (first + i) % count) for i in range(count)):
        try:
            torch.ones(1, device=card).add_(1).item()  # fails if it is taken, full or unsupported
            free[card] = torch.cuda.mem_get_info(card)[0] / memory(card)
            if free[card] > 1 / 3:
                break
        except RuntimeError as error:
            faults += f" Card {card.index}: {str(error).splitlines()[0]}."
    if not free:
        raise InputError(f"PyTorch can use no visible GPU.{faults} {_REMEDY}")
    torch.cuda.set_device(card := max(free, key=free.__getitem__))
    _shares[card] = int(free[card] * memory(card)) // sharers
    return card


def share_of(card: torch.device) -> int:
    """The bytes that this process may fill: its part of what was free when it took the card."""
    card = torch.device("cuda", torch.cuda.current_device()) if card.index is None else card
    if card not in _shares:
        _shares[card] = torch.cuda.mem_get_info(card)[0]
    return _shares[card]


def runs_triton(device: torch.device) -> bool:
    """Whether our own kernels for a card can be built and run on this device."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return bool(find_spec("triton") and (shutil.which("gcc") or shutil.which("clang")))


@contextmanager
def explaining_a_full_card() -> Iterator[None]:
    """Say what to do when a card runs out of memory all the same, as when another user fills it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(f"The GPU ran out of memory. {MEMORY_REMEDY}") from None


def installed_cards() -> list[str]:
    """The cards that the driver lists, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return listing.stdout.splitlines() if listing.returncode == 0 else []


def memory(device: torch.device | None = None) -> int:
    """A card's bytes, or the host's within the limits of our container or Slurm job."""
    if device and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    limits = [psutil.virtual_memory().total, (per_node or per_cpu * cpus) * 2**20]
    return min(filter(None, [*limits, *_cgroup_limits()]))


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of our control group and of each above it, under either version of cgroups."""
    with suppress(OSError):  # only Linux has them
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kinds, path = line.split(":", 2)
            group, name = Path(path[1:]), "memory.limit_in_bytes" if kinds else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no limit is "max", or no file
                    yield int((root / "sys/fs/cgroup" / kinds / folder / name).read_text())


@contextmanager
def deterministic() -> Iterator[None]:
    """Make a card use the same algorithms in every run, and name any operation that cannot.

    `cudnn.flags` is no help, since it also overrides the user's choice of TF32.
    """
    cudnn, mode = torch.backends.cudnn, torch.get_deterministic_debug_mode()
    empty: Any = torch.utils.deterministic
    before = cudnn.deterministic, cudnn.benchmark, empty.fill_uninitialized_memory
    # Filling every new tensor first would only cost time, since nothing reads one unwritten.
    cudnn.deterministic, cudnn.benchmark, empty.fill_uninitialized_memory = True, False, False
    torch.set_deterministic_debug_mode(mode or ("warn" if torch.cuda.is_available() else 0))
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark, empty.fill_uninitialized_memory = before
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let each PyTorch operation use this many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache
def thread_pool(process: int, threads: int | None = None) -> ThreadPoolExecutor:
    """Each process has its own, since a fork keeps a pool but not its threads."""
    return ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
