"""The kinds of number that a network can compute with.

A bfloat16 has the range of a float32 in half the bits, so it keeps two or three digits. Only the
layers' arithmetic uses it. Weights, their updates, BatchNorm's statistics and losses stay float32.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, get_args

import torch

from fedlib.errors import InputError, unknown

Precision = Literal["float32", "bfloat16"]


def check_precision(precision: Precision, device: torch.device) -> None:
    """Refuse bfloat16 on a GPU, where it is untested, and on a CPU that would imitate it."""
    if precision not in get_args(Precision):
        raise unknown("precision", precision, get_args(Precision))
    if precision == "float32":
        return
    if device.type != "cpu":
        raise InputError(
            "precision is bfloat16, which fedlib offers only on a CPU. Use float32, or set "
            "CUDA_VISIBLE_DEVICES to nothing."
        )
    if not has_bfloat16():
        raise InputError(
            "precision is bfloat16, but this processor lacks the instructions for it "
            "(AVX-512 BF16), and imitating them is slow. Use float32."
        )


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 numbers itself."""
    return bool(torch.cpu._is_avx512_bf16_supported())  # PyTorch 2.10 has no public way to ask


def computing_in(precision: Precision) -> AbstractContextManager[Any]:
    """Layers that run inside this context use that precision."""
    return torch.autocast("cpu", torch.bfloat16) if precision == "bfloat16" else nullcontext()
