"""A quicker start for our kernels and workers, of which `reproduce` starts many.

Python's garbage collector runs again and again while PyTorch and seaborn load,
although they make almost no garbage. This file imports neither.
"""

import gc

_RARELY, _AS_USUAL = 100_000, 700  # new objects between collections
FOR_A_KERNEL = f"--IPKernelApp.exec_lines=__import__('gc').set_threshold({_RARELY})"


def libraries_are_loaded() -> None:
    """Collect garbage as usual again, but never search what is loaded so far, even at exit."""
    gc.freeze()
    gc.set_threshold(_AS_USUAL)


def start_worker(parent: int) -> None:
    gc.set_threshold(_RARELY)
    from fedlib.runs import machine

    machine.start_worker(parent)
    libraries_are_loaded()
