"""A pretend `cuda:0`. It computes on the CPU, and refuses what a real card would.

fedlib takes its CUDA branches, since PyTorch tells it that there is a card. A tensor is on the card
if its storage is marked so, which its views then share. What this cannot show is speed, memory,
rounding, and operations that CUDA lacks.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo  # it subclasses torch.Generator, so it must not be imported later
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from fedlib.cohort import devices
from fedlib.runs import machine

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
GIB = 2**30
_HostGenerator = torch.Generator
_NO_DATA = {"_parse_to", "device", "size", "dim", "numel", "__len__", "untyped_storage"}
_FOLLOW_THE_FIRST = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum"}


class Refused(BaseException):
    """Not an `Exception`, so that no fallback in the code under test can swallow it."""


def refuse_if(condition, what):
    if condition:
        raise Refused(what)


def storage(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()


def on_card(tensor):
    return getattr(storage(tensor), "on_card", False)


def device_in(value):
    """The device that an argument names, if it names one."""
    if isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda"):
        return torch.device(value)
    return value if isinstance(value, torch.device) else None


def names_the_card(value):
    return getattr(device_in(value), "type", None) == "cuda"


class CardGenerator(_HostGenerator):
    device = CARD


class _EitherKind(type):
    def __call__(cls, device="cpu"):
        return CardGenerator() if names_the_card(device) else _HostGenerator()

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class Generator(metaclass=_EitherKind):
    """Stands in for `torch.Generator`."""


def check_indexing(tensor, index, *values):
    indices = index if isinstance(index, tuple) else (index,)
    from_card = any(isinstance(i, torch.Tensor) and i.ndim and on_card(i) for i in indices)
    refuse_if(from_card and not on_card(tensor), "the card's indices on a host tensor")
    if any(isinstance(i, torch.Tensor | np.ndarray | list) for i in indices):  # a slice may copy
        tensors = [value for value in values if isinstance(value, torch.Tensor) and value.ndim]
        refuse_if(any(on_card(t) != on_card(tensor) for t in tensors), "assigning across devices")


def check_arithmetic(name, tensors):
    """The host may lend a scalar to the card's arithmetic, and nothing more."""
    lent = [tensor for tensor in tensors if not on_card(tensor)]
    joins = name in ("stack", "cat")
    refuse_if(any(tensor.ndim or joins for tensor in lent), f"{name} mixes devices")
    in_place = name.endswith("_") and not name.endswith("__")
    refuse_if(in_place and not on_card(tensors[0]), f"{name} changes a host tensor")
    refuse_if(name in ("numpy", "__array__"), "NumPy cannot read the card")
    whole_numbers = not tensors[0].is_floating_point()
    refuse_if(name in _MATRIX_PRODUCTS and whole_numbers, "CUDA multiplies no integer matrices")


class Rules(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = 0  # on the card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            answers = {"device": CARD, "is_cpu": False, "is_cuda": True}
            asked = getattr(function.__self__, "__name__", "")
            if asked in answers and on_card(args[0]):
                return answers[asked]
            if asked != "grad":
                return function(*args)
        if name in _NO_DATA:
            return function(*args, **kwargs)
        if name == "cuda":
            function, name, args = torch.Tensor.to, "to", (args[0], CARD)

        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = list(filter(None, map(device_in, leaves)))
        there = self.result_is_on_card(name, args, tensors, named)
        for generator in (leaf for leaf in leaves if isinstance(leaf, _HostGenerator)):
            wrong = isinstance(generator, CardGenerator) != there
            refuse_if(wrong, f"{name} draws from the other device's generator")

        if named:
            args, kwargs = tree_map(lambda v: HOST if names_the_card(v) else v, (args, kwargs))
        result = function(*args, **kwargs)
        moved = (named or name in ("to", "cpu", "type_as")) and isinstance(result, torch.Tensor)
        if moved and any(storage(result) is storage(t) and on_card(t) != there for t in tensors):
            result = result.clone()
        if there:
            self.operations += 1
            for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    storage(tensor).on_card = True
        return result

    @staticmethod
    def result_is_on_card(name, args, tensors, named):
        if named:
            return named[0].type == "cuda"
        if name == "cpu" or not tensors:
            return False
        if name in ("to", "type_as", "__set__"):
            return on_card(tensors[-1])
        if name in ("__getitem__", "__setitem__"):
            check_indexing(*args)
        elif name not in _FOLLOW_THE_FIRST and not name.startswith("new_"):
            if not any(map(on_card, tensors)):
                return False
            check_arithmetic(name, tensors)
            return True
        return on_card(tensors[0])


def forget_devices():
    """As in a new process."""
    for remembered in (devices.device_kind, devices.default_device, machine.claimed_device):
        remembered.cache_clear()
    devices._shares.clear()


@contextmanager
def pretend_card(free=16 * GIB, total=16 * GIB):
    """Within the block there is one card, and jobs run on it in this process."""

    def asked_by_us():  # PyTorch itself would go on to call the driver
        return not sys._getframe(1).f_globals["__name__"].startswith("torch")

    @contextmanager
    def no_workers(*_):
        yield None

    answers = {
        "is_available": asked_by_us,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda card: None,
        "get_device_name": lambda card=None: "Pretend card",
        "get_device_capability": lambda card=None: (7, 5),  # too old for our own kernels
        "mem_get_info": lambda card=None: (free, total),
        "get_device_properties": lambda card=None: SimpleNamespace(total_memory=total),
        "default_generators": (torch.default_generator,),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, answer)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(machine, "_claims", [])
        patch.setattr("fedlib.cohort.network._RECORDED_FLOATS", 0)  # a graph needs a real card
        patch.setattr("fedlib.runs.workers.executor", no_workers)
        forget_devices()
        try:
            with Rules() as rules:
                yield rules
        finally:
            forget_devices()
