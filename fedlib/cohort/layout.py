"""Where each of a module's tensors lies in a flat row."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import UninitializedBuffer

from fedlib.errors import InputError


def copied(module: nn.Module) -> nn.Module:
    """A deep copy, which also works for computed weights, as in pruning, and for lazy buffers."""
    computed = {
        id(value): value.detach()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    lazy = {
        id(buffer): UninitializedBuffer()
        for buffer in module.buffers()
        if isinstance(buffer, UninitializedBuffer)
    }
    return copy.deepcopy(module, computed | lazy)


class Layout:
    """A row holds the `P` trainable scalars, then the other floats, then the integer counters.

    Attributes:
        size: The length of a row.
        P: The number of trainable scalars.
        slices: Each state dict key's place in a row. Tied tensors share one.
        shapes: Each state dict key's shape.
        layers: The place of each module's own trainable tensors (its weight and bias).
        norm: Marks everything that belongs to a BatchNorm module, whatever it is named.
        counters: Marks the integer buffers.
        constants: The module's tensors that its state dict leaves out, which all clients share.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.template = copied(module).to(device=device, dtype=dtype)
        self.template.train()  # an override of it may freeze parameters
        tensors = self.template.state_dict(keep_vars=True)
        # Tied weights are one tensor under several keys. The first of those keys is its owner.
        first: dict[int, str] = {}
        self.owner = {key: first.setdefault(id(tensor), key) for key, tensor in tensors.items()}
        self.constants = {
            key: tensor
            for named in (self.template.named_parameters, self.template.named_buffers)
            for key, tensor in named(remove_duplicate=False)
            if key not in tensors
        }
        self.shapes = {key: tensor.shape for key, tensor in tensors.items()}
        self.dtypes = {key: tensor.dtype for key, tensor in tensors.items()}
        self.trainable = [key for key in first.values() if tensors[key].requires_grad]
        if not self.trainable:
            raise InputError("The module has no trainable parameters. Unfreeze at least one layer.")
        rest = [key for key in first.values() if not tensors[key].requires_grad]
        floats = [key for key in rest if tensors[key].is_floating_point()]
        integers = [key for key in rest if not tensors[key].is_floating_point()]
        self.buffers = floats + integers

        places, self.size = {}, 0
        for key in self.trainable + self.buffers:
            places[key] = slice(self.size, self.size + tensors[key].numel())
            self.size = places[key].stop
        self.slices = {key: places[owner] for key, owner in self.owner.items()}
        self.P = places[self.trainable[-1]].stop

        self.layers: dict[str, slice] = {}
        for key in self.trainable:
            # A reparametrised weight lies deeper in the state dict, but belongs to its layer.
            name = key.rpartition(".")[0].partition("parametrizations.")[0].rstrip(".")
            start = self.layers[name].start if name in self.layers else places[key].start
            self.layers[name] = slice(start, places[key].stop)

        self.norm = torch.zeros(self.size, dtype=torch.bool, device=device)
        self.counters = torch.zeros_like(self.norm)
        for key, place in places.items():
            parent = self.template.get_submodule(key.rpartition(".")[0])
            self.norm[place] = isinstance(parent, _BatchNorm)
            self.counters[place] = not tensors[key].is_floating_point()
        self.has_norm = any(isinstance(part, _BatchNorm) for part in self.template.modules())

    def flatten(self, model: nn.Module | Mapping[str, Tensor]) -> Tensor:
        """A module or state dict as one row."""
        state = model.state_dict() if isinstance(model, nn.Module) else model
        parts = [state[key].detach().reshape(-1) for key in self.trainable + self.buffers]
        return torch.cat([part.to(self.device, self.dtype) for part in parts])

    def unflatten(self, row: Tensor) -> dict[str, Tensor]:
        """A row as a state dict of fresh tensors."""
        return {key: tensor[0].clone() for key, tensor in self.views(row[None], self.owner).items()}

    def module(self, row: Tensor) -> nn.Module:
        """A row as an ordinary module, ready to predict."""
        module = copied(self.template)
        module.load_state_dict(self.unflatten(row))
        return module.eval()

    def views(self, rows: Tensor, keys: Sequence[str] | Mapping[str, str]) -> dict[str, Tensor]:
        """The named tensors of a cohort, each with a leading axis over clients."""
        clients = len(rows)
        return {
            key: rows[:, self.slices[key]].view(clients, *self.shapes[key]).to(self.dtypes[key])
            for key in keys
        }

    def average(self, rows: Tensor, weights: Tensor | np.ndarray | Sequence[float]) -> Tensor:
        """The weighted mean of some models. Counters take their largest value, and stay whole."""
        shares = torch.as_tensor(weights).to(rows)
        return torch.where(self.counters, rows.amax(0), shares / shares.sum() @ rows)
