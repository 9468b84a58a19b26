"""What a notebook's code says: which names a cell sets, and which it reads."""

import ast
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

INJECTED = "# Parameters\n"  # how the cell that papermill adds begins
COMMON = ("profile", "dataset", "seeds", "out")  # every parameters cell sets these
EVERY_NAME = "*"  # stands for every parameter, where code takes `run.parameters` as a whole
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Lambda)


def names_bound(cell: str) -> list[str]:
    """The variables that a cell sets."""
    names = []
    for statement in ast.parse(cell).body:
        if not isinstance(statement, ast.ClassDef | ast.FunctionDef):
            names += _names_assigned(statement)
    return names


def _names_assigned(code: ast.AST) -> list[str]:
    names = [node for node in ast.walk(code) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def is_parameters_cell(cell: str) -> bool:
    with suppress(SyntaxError):  # a kernel's history has mistyped cells too
        return not cell.startswith(INJECTED) and set(COMMON) <= set(names_bound(cell))
    return False


def parameter_names(history: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names in the parameters cell as it was last run, and those that papermill then set."""
    declared: list[str] = []
    injected: list[str] = []
    for cell in history:
        if cell.startswith(INJECTED):
            with suppress(SyntaxError):
                injected += names_bound(cell)
        elif is_parameters_cell(cell):
            declared, injected = names_bound(cell), []
    return declared, injected


@dataclass
class Uses:
    """The names in one cell.

    Attributes:
        reads: The variables that it reads before it sets them.
        reads_later: Those that its functions and classes read.
        parameters: Those that it looks up in `run.parameters`.
    """

    sets: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    reads_later: set[str] = field(default_factory=set)
    parameters: set[str] = field(default_factory=set)


@lru_cache(maxsize=1024)
def uses(cell: str) -> Uses:
    """What a cell sets and reads. One that Python cannot parse does neither."""
    from IPython.core.inputtransformer2 import TransformerManager

    found = Uses()
    with suppress(SyntaxError):
        tree = ast.parse(TransformerManager().transform_cell(cell))
        _visit(tree, found.sets, found.reads, found)
    return found


def names_read(cells: Iterable[str]) -> set[str]:
    """The parameters that this code could read, as variables or from `run.parameters`.

    A variable that is set again before it is read, as a loop's is, does not count.
    """
    read: set[str] = set()
    set_again: set[str] = set()
    for cell in cells:
        found = uses(cell)
        variables = found.reads | found.reads_later
        read.update(found.parameters, variables - set_again)
        if cell.startswith(INJECTED) or is_parameters_cell(cell):
            set_again = set()
        else:
            set_again.update(found.sets)
    return read


def _visit(node: ast.AST, bound: set[str], read: set[str], found: Uses) -> None:
    """Go through the code in the order in which it runs.

    Names that it sets are added to `bound`, and those that it reads before that to `read`.
    """
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        bound.add(node.name)
    if isinstance(node, _DEFINITIONS + _COMPREHENSIONS):
        # These have a scope of their own, so their names go into a copy of `bound`.
        arguments = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
        bound = bound.union(arguments, _names_assigned(node))
    if isinstance(node, _DEFINITIONS):
        read = found.reads_later
    match node:
        case ast.Name(name, ast.Store()):
            bound.add(name)
        case ast.Name(name) | ast.AugAssign(ast.Name(name)) if name not in bound:
            read.add(name)
        # run.parameters["name"], or run.parameters.get("name")
        case ast.Subscript(ast.Attribute(owner, "parameters"), ast.Constant(str(name))) | ast.Call(
            ast.Attribute(ast.Attribute(owner, "parameters"), "get"),
            [ast.Constant(str(name)), *_],
        ):
            found.parameters.add(name)
            children = [owner]
        case ast.Attribute(ast.Name("run"), "parameters"):
            found.parameters.add(EVERY_NAME)
        case ast.Attribute(_, "only_parts"):
            found.parameters.add("parts")
        case ast.Call(ast.Name("start")):  # handing a value over is no use of it
            children = []
        # In the next three, the value is worked out before the target is set.
        case ast.Assign(targets, value):
            children = [value, *targets]
        case ast.NamedExpr(target, value):
            children = [value, target]
        case ast.For(target, items, body, orelse):
            children = [items, target, *body, *orelse]
    for child in children:
        _visit(child, bound, read, found)
