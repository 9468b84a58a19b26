"""Tiles for Numba: small blocks of float32 values that stay in the processor's vector registers.

A vector register holds 8 or 16 floats, called its *lanes*, and one instruction works on them all. A
*tile* is a few rows of lanes. Tiles add, subtract and multiply, and scalars and single rows
broadcast as they do in NumPy. An index is a tuple, and the lanes run along an array's last axis.
Nothing here checks bounds.

A function marked `@intrinsic` runs when Numba compiles a kernel. It is given its arguments' types,
and returns a signature and a function that writes the instructions, using LLVM's `builder`.
"""

import operator
import zlib
from collections.abc import Callable
from functools import cache
from inspect import getsource
from sys import modules
from typing import Any

from llvmlite import binding, ir
from numba import extending, njit, types
from numba.core import cgutils, typing
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # its callers omit the first argument, which mypy cannot see
_INT = ir.IntType(32)
_ALIGN = _INT(4)  # a row may start at any float, and so at any fourth byte


@cache
def host_lanes() -> int:
    """How many floats fill a vector register. With room for only 4, two registers act as one."""
    return 16 if binding.get_host_cpu_features().get("avx512f") else 8


def kernel(define: Callable[..., Any]) -> Callable[..., Any]:
    """Compile the function that `define` returns, once for each set of constants, and keep it."""

    @cache
    def compiled(*constants: int) -> Any:
        function = define(*constants)
        # Numba's cache goes by name, misses edits to this file, and can confuse two variants of
        # one name when processes save them at once. So each variant has a name of its own.
        made_from = f"{binding.get_host_cpu_name()} {getsource(modules[__name__])}"
        parts = (define.__name__, *constants, zlib.crc32(made_from.encode()))
        function.__qualname__ = "_".join(map(str, parts))
        try:
            return njit(function, nogil=True, error_model="numpy", cache=True)
        except RuntimeError:  # Numba found no folder that it can write to
            return njit(function, nogil=True, error_model="numpy")

    return compiled


class Tile(types.Type):
    """Numba's type for a tile of one size."""

    def __init__(self, rows: int, lanes: int) -> None:
        self.rows, self.lanes = rows, lanes
        self.row = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(f"Tile{rows}x{lanes}")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    """Tells Numba to hold a tile as an array of LLVM vectors."""

    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.row, tile.rows))


def _repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    """A row with the same value in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes)(None))


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _broadcast(*kinds: Any) -> Tile | None:
    """The type of the result of combining these: the tile with the most rows, if any is a tile."""
    tiles = [kind for kind in kinds if isinstance(kind, Tile)]
    return max(tiles, key=lambda tile: tile.rows, default=None)


def _by_row(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Code that applies `operation` to each row of its operands, broadcast."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile = signature.return_type

        def row(kind: Any, value: Any, r: int) -> Any:
            if isinstance(kind, Tile):
                return builder.extract_value(value, r if kind.rows > 1 else 0)
            return _repeat(builder, context.cast(builder, value, kind, types.float32), tile.lanes)

        operands = list(zip(signature.args, values, strict=True))
        rows = []
        for r in range(tile.rows):
            arguments = [row(kind, value, r) for kind, value in operands]
            rows.append(operation(builder, *arguments))
        return cgutils.pack_array(builder, rows)

    return code


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    """Make a Python operator work on tiles, by one LLVM instruction for each row."""
    # "contract" lets a product and a sum become one instruction. LLVM's other flags for fast
    # arithmetic would assume that NaN never occurs.
    code = _by_row(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    type_callable(function)(lambda context: lambda a, b: _broadcast(a, b))
    for operands in ((Tile, Tile), (Tile, types.Number), (types.Number, Tile)):
        lower_builtin(function, *operands)(code)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def inverse_root(_: Any, tile: Any) -> Any:
    """1 / sqrt(tile)."""

    def each(builder: Any, row: Any) -> Any:
        root = _call(builder, f"llvm.sqrt.v{tile.lanes}f32", row.type, row)
        return builder.fdiv(row.type([1.0] * tile.lanes), root)

    return tile(tile), _by_row(each)


@intrinsic
def if_above(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """`yes` where a > b or a is NaN, as in PyTorch's max pooling and ReLU, and elsewhere `no`."""

    def choose(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
        is_above = builder.fcmp_ordered(">", a, b)
        is_nan = builder.fcmp_unordered("uno", a, a)
        return builder.select(builder.or_(is_above, is_nan), yes, no)

    return typing.signature(_broadcast(a, b, yes, no), a, b, yes, no), _by_row(choose)


@intrinsic
def if_equal(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """`yes` where a == b, and elsewhere `no`."""

    def choose(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", a, b), yes, no)

    return typing.signature(_broadcast(a, b, yes, no), a, b, yes, no), _by_row(choose)


@intrinsic(prefer_literal=True)
def zeros(_: Any, rows: Any, lanes: Any) -> Any:
    """A tile of zeros. Like every `lanes` here, its size must be a constant."""
    tile = Tile(rows.literal_value, lanes.literal_value)
    return tile(rows, lanes), lambda *_: ir.ArrayType(tile.row, tile.rows)(None)


@intrinsic
def rows_of(_: Any, tile: Any) -> Any:
    """A tuple of the tile's rows."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, [row]) for row in rows])

    return types.UniTuple(Tile(1, tile.lanes), tile.rows)(tile), code


def _integers(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """A tuple's items, each cast to the integer type that addresses use."""
    pairs = zip(cgutils.unpack_tuple(builder, values), kinds, strict=True)
    return [context.cast(builder, value, kind, types.intp) for value, kind in pairs]


def _addresses(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Where each row starts, given (array, index, offsets, ...)."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    index = _integers(context, builder, signature.args[1], values[1])
    offsets = _integers(context, builder, signature.args[2], values[2])
    start = cgutils.get_item_pointer(context, builder, signature.args[0], array, index)
    return [builder.gep(start, [offset]) for offset in offsets]


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, offsets: Any, lanes: Any) -> Any:
    """A row of consecutive floats from each offset past `array[index]`."""
    tile = Tile(len(offsets), lanes.literal_value)

    def code(context: Any, builder: Any, *call: Any) -> Any:
        starts = _addresses(context, builder, *call)
        rows = [builder.load(builder.bitcast(at, tile.row.as_pointer()), align=4) for at in starts]
        return cgutils.pack_array(builder, rows)

    return tile(array, index, offsets, lanes), code


@intrinsic(prefer_literal=True)
def spread(_: Any, array: Any, index: Any, offsets: Any, lanes: Any) -> Any:
    """A row for each offset past `array[index]`, filled with the one float that lies there."""
    tile = Tile(len(offsets), lanes.literal_value)

    def code(context: Any, builder: Any, *call: Any) -> Any:
        starts = _addresses(context, builder, *call)
        rows = [_repeat(builder, builder.load(at), tile.lanes) for at in starts]
        return cgutils.pack_array(builder, rows)

    return tile(array, index, offsets, lanes), code


def _writing(add: bool) -> Callable[..., None]:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows = cgutils.unpack_tuple(builder, values[3])
        for start, row in zip(_addresses(context, builder, signature, values), rows, strict=True):
            at = builder.bitcast(start, row.type.as_pointer())
            if add:
                row = builder.fadd(builder.load(at, align=4), row, flags=["contract"])
            builder.store(row, at, align=4)

    return code


@intrinsic
def store(_: Any, array: Any, index: Any, offsets: Any, tile: Any) -> Any:
    """The reverse of `load`."""
    return types.void(array, index, offsets, tile), _writing(add=False)


@intrinsic
def add_to(_: Any, array: Any, index: Any, offsets: Any, tile: Any) -> Any:
    """As `store`, but adding. Rows are added in turn, so they may overlap."""
    return types.void(array, index, offsets, tile), _writing(add=True)


def _row_at(context: Any, builder: Any, signature: Any, values: Any, kind: Any) -> tuple[Any, ...]:
    """The row at `array[index]`: its address, whether it ends within the last axis, and a mask.

    The mask marks the lanes that lie within that axis. With AVX2, reading and writing through one
    is slow, so a whole row does without.
    """
    array_type, lanes = signature.args[0], kind.count
    array = context.make_array(array_type)(context, builder, values[0])
    index = _integers(context, builder, signature.args[1], values[1])
    at = cgutils.get_item_pointer(context, builder, array_type, array, index)
    axis_length = builder.extract_value(array.shape, array_type.ndim - 1)
    left = builder.trunc(builder.sub(axis_length, index[-1]), _INT)
    lane_numbers = ir.VectorType(_INT, lanes)(list(range(lanes)))
    mask = builder.icmp_signed("<", lane_numbers, _repeat(builder, left, lanes))
    is_whole = builder.icmp_signed(">=", left, _INT(lanes))
    return builder.bitcast(at, kind.as_pointer()), is_whole, mask


@intrinsic(prefer_literal=True)
def take(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """One row from `array[index]`, with zeros where it passes the end of the last axis."""
    tile = Tile(1, lanes.literal_value)

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        at, is_whole, mask = _row_at(context, builder, signature, values, tile.row)
        row = cgutils.alloca_once(builder, tile.row)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(at, align=4), row)
            with part:
                name = f"llvm.masked.load.v{tile.lanes}f32.p0"
                builder.store(_call(builder, name, tile.row, at, _ALIGN, mask, tile.row(None)), row)
        return cgutils.pack_array(builder, [builder.load(row)])

    return tile(array, index, lanes), code


@intrinsic
def put(_: Any, array: Any, index: Any, tile: Any) -> Any:
    """The reverse of `take`: it writes nothing past the end of the last axis."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        at, is_whole, mask = _row_at(context, builder, signature, values, tile.row)
        row = builder.extract_value(values[2], 0)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(row, at, align=4)
            with part:
                name = f"llvm.masked.store.v{tile.lanes}f32.p0"
                _call(builder, name, ir.VoidType(), row, at, _ALIGN, mask)

    return types.void(array, index, tile), code
