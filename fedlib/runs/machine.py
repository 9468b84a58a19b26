"""The hardware: how many workers it takes, how each is set up, and how to name it."""

import ctypes
import itertools
import math
import os
import platform
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from multiprocessing import resource_tracker
from pathlib import Path

import psutil
import torch
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from fedlib.cohort import devices
from fedlib.errors import InputError

# The variable that counts all of a sweep's workers, of which each of its kernels has only a few.
ALL_WORKERS = "FEDLIB_ALL_WORKERS"
_WORKER_BYTES = 2 * 2**30  # the memory allowed for each worker
_claims: list[object] = []  # a lock lasts only as long as its object


def count_from(variable: str) -> int | None:
    """A positive number from the environment, if it is set."""
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or int(text) == 0:
        raise InputError(f"{variable} is {text!r}. Set it to a whole number from 1 up.")
    return int(text)


def workers() -> int:
    """`FEDLIB_WORKERS`, else one per GPU, else one per core that memory allows."""
    if asked := count_from("FEDLIB_WORKERS"):
        return asked
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    from joblib import cpu_count

    return max(1, min(cpu_count(), devices.memory() // _WORKER_BYTES))


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute the same way wherever a job runs: threads and cuDNN's choices change rounding."""
    with devices.torch_threads(1), threadpool_limits(1), devices.deterministic():
        yield


@cache
def claimed_device() -> torch.device:
    """The device for this process's jobs. The workers of all runs on a host take cards in turn."""
    if devices.device_kind() == "cpu":
        return torch.device("cpu")
    user = os.getuid() if os.name == "posix" else ""  # in a container it may have no name
    folder = Path(tempfile.gettempdir()) / f"fedlib-cards-{user}"
    for turn in itertools.count():  # the first number that no other worker has locked
        with suppress(Timeout):
            _claims.append(FileLock(folder / f"{turn}.lock").acquire(timeout=0))
            break
    on_this_host = max(turn + 1, count_from(ALL_WORKERS) or workers())
    workers_per_card = math.ceil(on_this_host / torch.cuda.device_count())
    return devices.take_card(turn, workers_per_card)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, which is slow to get back from the system at every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(most_mappings, 0)
        libc.mallopt(trim_threshold, 2**30)


@contextmanager
def deaf_children() -> Iterator[None]:
    """Processes that start in this block never get Ctrl-C, at which each prints a traceback."""
    with ExitStack() as later:
        if os.name == "posix":
            resource_tracker.ensure_running()  # if it started later, it would unblock Ctrl-C
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            later.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def start_worker(parent: int) -> None:
    """Make this process safe to kill, and end it when `parent` ends, even by being killed."""
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a kill would leak
    from joblib.externals.loky import process_executor

    # loky would replace a worker that has grown by 300 MB, as loading a dataset can make it.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def hardware() -> str:
    """The processor, its cores, the memory and the GPU, in words."""
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if "model name" in line)
    # Asking CUDA for a name can take GPU memory, so only a process that already uses CUDA does.
    if torch.cuda.is_initialized():
        cards = [torch.cuda.get_device_name()]
    else:
        cards = devices.installed_cards()
    size = f"{os.cpu_count()} cores, {devices.memory() / 2**30:.0f} GiB"
    return ", ".join([name, size, *cards[:1]])
