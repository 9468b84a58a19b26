"""What a notebook's code says of its parameters: which names it sets, and which it reads."""

import ast
from collections.abc import Iterable, Sequence
from contextlib import suppress

INJECTED = "# Parameters\n"  # how the cell that papermill adds begins
COMMON = ("profile", "dataset", "seeds", "out")  # every parameters cell sets these
EVERY_NAME = "*"  # is read by code that takes `run.parameters` as a whole
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.ClassDef, ast.Lambda, *_COMPREHENSIONS)


def names_bound(cell: str) -> list[str]:
    """The variables that a cell sets."""
    body = [s for s in ast.parse(cell).body if not isinstance(s, ast.ClassDef | ast.FunctionDef)]
    nodes = (node for statement in body for node in ast.walk(statement))
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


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


def names_read(cells: Iterable[str]) -> set[str]:
    """The parameters that this code could read, as variables or from `run.parameters`.

    A variable that is set again before it is read, as a loop's is, does not count.
    """
    from IPython.core.inputtransformer2 import TransformerManager

    read: set[str] = set()
    set_again: set[str] = set()
    for cell in cells:
        with suppress(SyntaxError):
            _visit(ast.parse(TransformerManager().transform_cell(cell)), read, set_again)
        if cell.startswith(INJECTED) or is_parameters_cell(cell):
            set_again.clear()
    return read


def _visit(node: ast.AST, read: set[str], bound: set[str]) -> None:
    """Go through the code in the order in which it runs."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, _SCOPES):
        inside = list(ast.walk(node))
        bound = bound | {n.arg for n in inside if isinstance(n, ast.arg)}
        bound |= {n.id for n in inside if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    match node:
        case ast.Name(name, ast.Store()):
            bound.add(name)
        case ast.Name(name) | ast.AugAssign(ast.Name(name)) if name not in bound:
            read.add(name)
        case ast.Subscript(ast.Attribute(_, "parameters"), ast.Constant(str(name))) | ast.Call(
            ast.Attribute(ast.Attribute(_, "parameters"), "get"), [ast.Constant(str(name)), *_]
        ):
            read.add(name)
            return
        case ast.Attribute(ast.Name("run"), "parameters"):
            read.add(EVERY_NAME)
        case ast.Attribute(_, "only_parts"):
            read.add("parts")
        case ast.Call(ast.Name("start")):  # handing a value over is no use of it
            return
        case ast.Assign(targets, value):
            children = [value, *targets]
        case ast.For(target, items, body, orelse):
            children = [items, target, *body, *orelse]
    for child in children:
        _visit(child, read, bound)
