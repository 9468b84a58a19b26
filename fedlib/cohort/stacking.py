"""Translate a traced module into one that runs a whole cohort."""

import operator
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fedlib.cohort import layers
from fedlib.cohort.devices import runs_triton
from fedlib.cohort.tracing import Unstackable, trace

Operation = Callable[..., Tensor]
Program = dict[fx.Node, tuple[Operation, list[Any]]]  # each node's stacked form, and what it reads

_LAYERS: dict[type, tuple[Operation, int]] = {  # with the rank of input that each one takes
    nn.Conv2d: (layers.convolution, 4),
    nn.BatchNorm2d: (layers.batch_norm, 4),
    nn.GroupNorm: (layers.group_norm, 4),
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
# What follows the first BatchNorm in a DenseNet's layer.
_DENSE_LAYER = (_RELU, {nn.Conv2d}, {nn.BatchNorm2d}, _RELU, {nn.Conv2d}, {torch.cat})
_SMALL = 12_000  # weights; below this, calling our own matrix product costs more than it saves


class Stacked:
    """A module's forward pass for a cohort: [G, B, ...] in, logits [G, classes, B] out.

    Our own kernels compute only in float32. With `own_kernels=False`, PyTorch runs every layer.

    Attributes:
        fused: Whether all of its convolutions run in our own CPU kernels.
        in_dense_blocks: On a card, how many of a sample's activations lie inside dense blocks.
        draws: Whether training it draws random numbers.
    """

    def __init__(self, module: nn.Module, example: Tensor, own_kernels: bool = True) -> None:
        if example.ndim not in (2, 4):
            raise Unstackable("its input is neither images nor features")
        self._traced, self._shapes, self._in_place = trace(module, example)
        fusable = own_kernels and example.dtype == torch.float32 and example.ndim == 4
        on_card = fusable and runs_triton(example.device)
        on_cpu = fusable and example.is_cpu and not on_card  # the tests run Triton on a CPU too
        self._pool_early(on_card)
        self._input, *body, output = self._traced.graph.nodes
        self._output = output.args[0]
        program = {node: self._translate(node) for node in body if node in self._shapes}
        self.draws = any(self._kind(node) is nn.Dropout for node in program)
        self._blocks = self._fuse(program) if on_cpu else set()
        self.fused = bool(self._blocks) and nn.Conv2d not in map(self._kind, program)
        if self.fused:
            self._use_own_product(program)
        if on_cpu or on_card:
            self._join_dense_layers(program)
        self.in_dense_blocks = 0
        if on_card:
            self._use_card_kernels(program)
            inside = [node for node in body if node.op == "call_module" and node not in program]
            self.in_dense_blocks = sum(self._shapes[node][1:].numel() for node in inside)
        self._program = program
        self._linear = {node for node in program if self._kind(node) is nn.Linear}
        self._last_use = {used: node for node, (_, inputs) in program.items() for used in inputs}
        self._shares_input = all(
            self._kind(user) is nn.Conv2d and self._layer(user).groups == 1
            for user in self._input.users
        )

    def __call__(self, on: layers.Pass, x: Tensor) -> Tensor:
        if not self._shares_input:
            x = x.expand(on.clients, *x.shape[1:])
        values = {self._input: x if self._blocks else layers.enter(x)}
        for node, (operation, inputs) in self._program.items():
            operands = [values[used] for used in inputs]
            if node not in self._blocks and operation is not layers.flatten:
                operands = [layers.enter(x) if x.ndim == 5 else x for x in operands]
            if node in self._linear:
                on.read[str(node.target)] = operands[0]
            values[node] = operation(on, *operands)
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

    def _follower(self, node: fx.Node | None, kinds: Container[Any]) -> fx.Node | None:
        """The only reader of a node, if it is of one of these kinds."""
        users = list(node.users) if node else []
        return users[0] if len(users) == 1 and self._kind(users[0]) in kinds else None

    def _chain(self, start: fx.Node, kinds: Iterable[Container[Any]]) -> list[fx.Node]:
        """A node and its followers, of these kinds in turn. Empty if it has no such followers."""
        nodes = [start]
        for kind in kinds:
            if not (follower := self._follower(nodes[-1], kind)):
                return []
            nodes.append(follower)
        return nodes

    def _pool_early(self, on_card: bool) -> None:
        """Pool before a step that commutes with the pooling, to leave it a quarter of the work."""
        for step in list(self._traced.graph.nodes):
            if on_card and self._kind(step) is nn.Conv2d:
                continue  # there a dense block takes in the convolution that follows it
            if pool := self._commuting_pool(step):
                source = step.args[0]
                pool.replace_all_uses_with(step)
                pool.update_arg(0, source)
                step.update_arg(0, pool)
                pool.append(step)
                self._shapes[step] = self._shapes[pool]
                self._shapes[pool] = self._shapes[source][:2] + self._shapes[step][2:]

    def _commuting_pool(self, step: fx.Node) -> fx.Node | None:
        """Max pooling after ReLU, or average pooling after a plain 1 x 1 convolution."""
        if self._kind(step) in _RELU:
            return self._follower(step, _MAX_POOL)
        if self._kind(step) is nn.Conv2d:
            conv = self._layer(step)
            pointwise = (conv.kernel_size, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))
            if pointwise and conv.bias is None:
                return self._follower(step, {nn.AvgPool2d})
        return None

    def _fuse(self, program: Program) -> set[fx.Node]:
        """Make blocks of the convolutions, up to the first that cannot be one.

        PyTorch runs the rest, since it has another layout and each change of layout takes a copy.
        """
        from fedlib.cohort.fused import Block  # Numba is slow to import

        chains = []
        for conv in (node for node in program if self._kind(node) is nn.Conv2d):
            norm = self._follower(conv, {nn.BatchNorm2d})
            pool = self._follower(norm or conv, _MAX_POOL)
            relu = self._follower(pool, _RELU)
            if not (pool and relu and self._halves(pool)):
                break
            block = Block(str(conv.target), self._layer(conv))
            if norm:
                block = Block(block.name, block.conv, str(norm.target), self._layer(norm))
            if not block.covers(self._shapes[conv]):
                break
            chains.append((block, conv, norm, pool, relu))
        for block, conv, norm, pool, relu in chains:
            program[relu] = block, program[conv][1]
            for node in filter(None, (conv, norm, pool)):
                del program[node]
        return {relu for *_, relu in chains}

    def _use_own_product(self, program: Program) -> None:
        """Hand the larger linear layers to our own matrix product."""
        from fedlib.cohort.fused import linear

        for node, (_, inputs) in program.items():
            if self._kind(node) is nn.Linear and self._layer(node).weight.numel() > _SMALL:
                program[node] = partial(linear, str(node.target)), inputs

    def _join_dense_layers(self, program: Program) -> None:
        """Make one operation of each run of a DenseNet's layers."""
        from fedlib.cohort.dense_block import DenseBlock  # Numba is slow to import

        for start in [node for node in program if self._kind(node) is nn.BatchNorm2d]:
            nodes = self._chain(start, _DENSE_LAYER)
            if not nodes:
                continue
            norm1, _, conv1, norm2, _, conv2, joined = nodes
            (source,) = program[start][1]
            units = [self._unit(norm1, conv1), self._unit(norm2, conv2)]
            covered = all(unit.covers(self._shapes[source]) for unit in units)
            if not covered or program[joined][1] != [conv2, source]:
                continue
            for node in nodes[:-1]:
                del program[node]
            earlier, inputs = program.get(source, (None, []))
            if isinstance(earlier, DenseBlock) and set(source.users) == {start, joined}:
                del program[source]
                program[joined] = DenseBlock([*earlier.units, *units]), inputs
            else:
                program[joined] = DenseBlock(units), [source]

    def _use_card_kernels(self, program: Program) -> None:
        """Hand the dense blocks and the narrow convolutions to our own kernels for a card."""
        from fedlib.cohort import card_convolution  # Triton is not on every machine
        from fedlib.cohort.card_dense_block import CardDenseBlock
        from fedlib.cohort.dense_block import DenseBlock

        for end, (block, inputs) in list(program.items()):
            if not isinstance(block, DenseBlock):
                continue
            units = list(block.units)
            # A DenseNet's transition begins with one more unit, which the block can run too.
            if nodes := self._chain(end, ({nn.BatchNorm2d}, _RELU, {nn.Conv2d})):
                _, norm, _, conv = nodes
                last = self._unit(norm, conv)
                if last.covers(self._shapes[end]):
                    for node in nodes[:-1]:
                        del program[node]
                    units, end = [*units, last], conv
            program[end] = CardDenseBlock(units), inputs
        for node, (operation, inputs) in program.items():
            plain = getattr(operation, "func", None) is layers.convolution
            if plain and card_convolution.covers(layer := self._layer(node)):
                ours = partial(card_convolution.convolution, str(node.target), layer)
                program[node] = ours, inputs

    def _unit(self, norm: fx.Node, conv: fx.Node) -> Any:
        from fedlib.cohort.dense_block import Unit

        return Unit(str(norm.target), self._layer(norm), str(conv.target), self._layer(conv))

    def _halves(self, pool: fx.Node) -> bool:
        """Whether this max pooling is over 2 x 2 windows that neither overlap nor overhang."""
        if pool.op == "call_module":
            given = vars(self._layer(pool))
        else:
            names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
            given = dict(zip(names, pool.args[1:], strict=False)) | pool.kwargs
        wanted = {"kernel_size": 2, "stride": 2, "padding": 0, "dilation": 1, "ceil_mode": False}
        return all(given.get(name) in (None, n, (n, n), [n, n]) for name, n in wanted.items())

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
            if node in self._in_place:  # its input may be the batch, which a step can read again
                return lambda on, x: function(x.clone(), *rest, **node.kwargs)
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
