"""Independent random streams, named by what they are for."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def stream(seed: int, *labels: object) -> np.random.Generator:
    """The generator for one purpose, such as `stream(seed, "train", round, client)`.

    It depends on nothing but its arguments, so work can be reordered, split or resumed.
    """
    name = "\0".join(str(part) for part in (seed, *labels))
    digest = hashlib.sha256(name.encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))


def torch_stream(rng: np.random.Generator, device: torch.device | str = "cpu") -> torch.Generator:
    """A PyTorch generator seeded by one draw from `rng`."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Make code that takes no generator, such as a module's constructor, draw from this one.

    PyTorch's global stream is left as it was found.
    """
    device = generator.device
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        default = torch.cuda.default_generators[index]
    else:
        default = torch.default_generator
    saved = default.get_state()
    default.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(default.get_state())
        default.set_state(saved)
