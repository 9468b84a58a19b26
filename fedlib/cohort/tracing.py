"""Trace a module with `torch.fx`, and refuse a trace that would not behave as the module does."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fedlib.seeds import drawing_from


class Unstackable(Exception):
    """The module does something that has no stacked form."""


class Trace(NamedTuple):
    """A graph whose layers are each in the mode that the module's `train()` gives them."""

    module: fx.GraphModule
    shapes: dict[fx.Node, torch.Size]  # of the nodes that give tensors
    in_place: set[fx.Node]  # the nodes that overwrite their input


def trace(module: nn.Module, example: Tensor) -> Trace:
    """Trace a copy of the module, and run it once in training mode."""
    parts = list(module.modules())
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in parts):
        raise Unstackable("it has hooks")
    if type(module) is nn.Linear:
        raise Unstackable("it is a bare layer")
    module = copy.deepcopy(module)
    module.eval()
    if any(part.training for part in module.modules()):
        raise Unstackable("a layer stays in training mode when it predicts")
    predicting = fx.symbolic_trace(module).code
    module.train()
    traced = fx.symbolic_trace(module)
    if traced.code != predicting:
        raise Unstackable("its forward pass branches on `training`")
    run = _Watched(traced)
    # Dropout draws from a generator of its own here, so that tracing moves no other stream on.
    dropout_stream = torch.Generator(example.device if example.is_cuda else "cpu")
    with torch.no_grad(), drawing_from(dropout_stream):
        run.run(example.clone())
    return Trace(traced, run.shapes, run.in_place)


class _Watched(fx.Interpreter):
    """Runs a graph, noting each result's shape and each change in place, which no graph shows."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.extra_traceback = False
        self.shapes: dict[fx.Node, torch.Size] = {}
        self.in_place: set[fx.Node] = set()
        # PyTorch raises a tensor's `_version` whenever it is changed in place.
        self._versions: dict[fx.Node, int] = {}

    def run_node(self, n: fx.Node) -> Any:
        changed = self._changed_inputs(n)
        if changed:
            raise Unstackable(f"it overwrites {changed[0].name} in place, and then reads it")
        result = super().run_node(n)
        if self._changed_inputs(n):
            self.in_place.add(n)
        if isinstance(result, Tensor):
            self.shapes[n], self._versions[n] = result.shape, result._version
        return result

    def _changed_inputs(self, node: fx.Node) -> list[fx.Node]:
        tensors = (used for used in node.all_input_nodes if used in self._versions)
        return [used for used in tensors if self.env[used]._version != self._versions[used]]
