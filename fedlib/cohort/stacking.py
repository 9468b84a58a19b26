"""Translate an ordinary module, as traced by `torch.fx`, into one that runs a whole cohort."""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fedlib.cohort import layers

Operation = Callable[..., Tensor]

_LAYERS: dict[type, tuple[Operation, int]] = {  # with the rank of input that each one takes
    nn.Conv2d: (layers.convolution, 4),
    nn.BatchNorm2d: (layers.batch_norm, 4),
    nn.Linear: (layers.linear, 2),
    nn.BatchNorm1d: (layers.batch_norm, 2),
    nn.Dropout: (layers.dropout, 2),
}
_RELU = {nn.ReLU, F.relu, torch.relu, "relu"}
_MAX_POOL = {nn.MaxPool2d, F.max_pool2d}
_POOLS = _MAX_POOL | {nn.AvgPool2d, nn.AdaptiveAvgPool2d, F.avg_pool2d, F.adaptive_avg_pool2d}
_POINTWISE = {
    *(nn.Identity, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ReLU6),
    *(F.leaky_relu, F.elu, F.gelu, F.silu, torch.tanh, torch.sigmoid),
}
_SOFTMAX = {nn.LogSoftmax, F.log_softmax, torch.log_softmax, "log_softmax"}
_RESHAPE = {nn.Flatten, torch.flatten, torch.reshape, "flatten", "view", "reshape"}


class Unstackable(Exception):
    """The module does something that has no stacked form."""


class Stacked:
    """A module's forward pass for a cohort: [G, B, ...] in, logits [G, classes, B] out."""

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        if example.ndim not in (2, 4):
            raise Unstackable("its input is neither images nor features")
        if any(
            m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules()
        ):
            raise Unstackable("it has hooks")
        module = copy.deepcopy(module)
        if type(module) is nn.Linear:
            raise Unstackable("it is a bare layer")
        training = fx.symbolic_trace(module.train()).code
        self._traced = fx.symbolic_trace(module.eval())
        if self._traced.code != training:
            raise Unstackable("its forward pass branches on `training`")
        self._pool_before_relu()

        sample = fx.Interpreter(self._traced, garbage_collect_values=False)
        with torch.no_grad():
            sample.run(example)
        self._shapes = {n: v.shape for n, v in sample.env.items() if isinstance(v, Tensor)}
        self._input, *body, output = self._traced.graph.nodes
        self._output = output.args[0]
        self._program = [(node, *self._translate(node)) for node in body if node in self._shapes]
        self._last_use = {used: node for node, _, inputs in self._program for used in inputs}
        self._shares_input = all(
            self._kind(user) is nn.Conv2d and self._layer(user).groups == 1
            for user in self._input.users
        )

    def __call__(self, on: layers.Pass, x: Tensor) -> Tensor:
        if not self._shares_input:
            x = x.expand(on.clients, *x.shape[1:])
        values = {self._input: layers.enter(x)}
        for node, operation, inputs in self._program:
            values[node] = operation(on, *(values[used] for used in inputs))
            for used in inputs:
                if self._last_use[used] is node:
                    values.pop(used, None)
        return values[self._output]

    def _layer(self, node: fx.Node) -> Any:
        return self._traced.get_submodule(str(node.target))

    def _kind(self, node: fx.Node) -> Any:
        """A node's module class, function or method name."""
        if node.op == "call_module":
            return type(self._layer(node))
        return node.target if node.op.startswith("call") else None

    def _pool_before_relu(self) -> None:
        """ReLU and max pooling commute, and this order leaves ReLU a quarter of the work."""
        for pool in list(self._traced.graph.nodes):
            relu: Any = pool.args[0] if pool.args else None
            if self._kind(pool) in _MAX_POOL and self._kind(relu) in _RELU and len(relu.users) == 1:
                pool.replace_all_uses_with(relu)
                pool.update_arg(0, relu.args[0])
                relu.update_arg(0, pool)
                pool.append(relu)

    def _translate(self, node: fx.Node) -> tuple[Operation, list[Any]]:
        """The stacked form of one node, and the nodes that it reads."""
        kind, shape = self._kind(node), self._shapes[node]
        source: Any = node.args[0] if node.args else None
        rest: Any = node.args[1:]
        dim = getattr(self._layer(node), "dim", None) if node.op == "call_module" else None
        dim = node.kwargs.get("dim", rest[0] if rest else dim)

        if kind is torch.cat and dim == 1:
            return layers.concatenate, list(source)
        if kind in (operator.add, torch.add) and not node.kwargs:
            if all(self._shapes.get(term) == shape for term in node.args):  # type: ignore[arg-type]
                return (lambda on, a, b: a + b), list(node.args)
        elif source in self._shapes:
            before = self._shapes[source]
            if kind in _RESHAPE and shape == (before[0], before[1:].numel()):
                return layers.flatten, [source]
            if len(node.all_input_nodes) == 1 and (unary := self._unary(node, len(before), dim)):
                return unary, [source]
        raise Unstackable(f"{node.name} has no stacked form")

    def _unary(self, node: fx.Node, rank: int, dim: Any) -> Operation | None:
        kind, rest = self._kind(node), node.args[1:]
        if kind in _LAYERS:
            operation, wanted = _LAYERS[kind]
            layer = self._layer(node)
            plain = getattr(layer, "padding_mode", "zeros") == "zeros"
            if operation is layers.batch_norm:
                plain = layer.affine and layer.track_running_stats and layer.momentum is not None
            return partial(operation, node.target, layer) if plain and rank == wanted else None
        if kind in _RELU:
            return lambda on, x: x.relu()
        if kind in _POINTWISE or (kind in _POOLS and rank == 4):
            function = self._layer(node) if node.op == "call_module" else kind
            return lambda on, x: function(x, *rest, **node.kwargs)
        if kind in _SOFTMAX and rank == 2 and dim in (1, -1):
            return lambda on, x: x.log_softmax(1)
        if kind in ("mean", torch.mean) and rank == 4 and len(self._shapes[node]) == 2:
            spatial = {axis % 4 for axis in dim} == {2, 3}
            return (lambda on, x: layers.flatten(on, x.mean((2, 3)))) if spatial else None
        if kind is operator.getitem and rank == 2 and isinstance(dim, tuple) and len(dim) == 2:
            columns = dim[0] == slice(None) and isinstance(dim[1], slice)
            return (lambda on, x: x[dim]) if columns else None
        return None
