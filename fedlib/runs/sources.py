"""The source code that a class or function can reach, found by following the names that it uses."""

import ast
import copy
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from fedlib.errors import InputError
from fedlib.files import IMPORTED_AT

PACKAGE = Path(__file__).resolve().parents[1]
# The first only schedules work, and the data's checksum stands for the second.
_NOT_FOLLOWED = ("fedlib.runs.", "fedlib.data.sources.")

# Read now, so that a key describes the code that is running, even if a file is edited later.
_SOURCES = {path: path.read_bytes() for path in PACKAGE.rglob("*.py")}


class Reach(NamedTuple):
    """A hash of the code that was reached, and each file that holds some, with its module."""

    digest: str
    files: dict[Path, str]


def read_source(path: Path, module: str = "") -> bytes:
    """A file as it was imported. A loader can vouch for that by setting a module's `__source__`."""
    loaded = getattr(sys.modules.get(module), "__source__", None)
    return loaded or _SOURCES.get(path) or path.read_bytes()


def is_in_a_file(definition: Any) -> bool:
    """False for a class or function from a cell, a script or a function, or patched in a cell."""
    found = module = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    members = [m for kind in getattr(definition, "__mro__", ()) for m in vars(kind).values()]
    in_main = any(getattr(part, "__module__", "") == "__main__" for part in [definition, *members])
    return found is definition and hasattr(module, "__file__") and not in_main


def is_as_imported(files: dict[Path, str]) -> bool:
    """False if a user's file was saved since Python started, so that either version may run."""
    return all(
        path in _SOURCES
        or hasattr(sys.modules.get(module), "__source__")
        or (path.exists() and path.stat().st_mtime < IMPORTED_AT)
        for path, module in files.items()
    )


def check_unedited(files: Iterable[Path]) -> None:
    """After an edit of `fedlib` under a live kernel, the kernel and new workers would disagree."""
    for path in files:
        if path in _SOURCES and (now := path.read_bytes()) != _SOURCES[path]:  # noqa: SIM102
            if source_hash(now) != source_hash(_SOURCES[path]):
                raise InputError(
                    f"{path.name} has changed since it was imported. Restart the kernel."
                )


def library_hash() -> list[str]:
    """Stands for all of the library's code, analysis included."""
    return sorted(hashlib.sha256(source).hexdigest() for source in _SOURCES.values())


@cache
def source_hash(source: bytes) -> str:
    """A hash that comments, docstrings, formatting and the wording of errors do not change."""
    return hashlib.sha256(ast.dump(_parse(source)).encode()).hexdigest()


@cache
def reach(roots: tuple[Any, ...], unused: frozenset[tuple[type, str]] = frozenset()) -> Reach:
    """The code of these classes and functions, and of all that they name, in any user's file too.

    A method of a class without bases counts once its name is seen as an attribute. The `unused`
    methods, given as (class, name), count only if they are called on `self`.
    """
    walk = _Walk(roots, {(kind.__module__, kind.__name__, name) for kind, name in unused})
    for root in roots:
        walk.name(root.__module__, root.__qualname__.partition(".")[0])
    while ready := [item for item in walk.waiting if item[0] in walk.attributes]:
        walk.waiting = [item for item in walk.waiting if item[0] not in walk.attributes]
        for _, step, module, what in ready:
            step(module, what)
    digest = hashlib.sha256("\n".join(sorted(walk.code)).encode()).hexdigest()
    return Reach(digest, walk.files)


@cache
def _parse(source: bytes) -> ast.Module:
    """Without what cannot shape a result: docstrings, and the text of errors and warnings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [part for part in node.body if not _is_docstring(part)]
        match node:
            case (
                ast.Raise(exc=ast.Call() as call)
                | ast.Expr(value=ast.Call(func=ast.Attribute(attr="warn")) as call)
            ):
                call.args, call.keywords = [], []
            case ast.ClassDef():  # `Job[Market]` derives from Job alone
                node.bases = [b.value if isinstance(b, ast.Subscript) else b for b in node.bases]
    return tree


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


class _Outline(NamedTuple):
    definitions: dict[str, list[ast.stmt]]
    imports: dict[str, list[tuple[str, str | None]]]  # a name's module, and its name in there
    statements: list[ast.stmt]  # all but definitions of functions and classes, and imports


@cache
def _outline(source: bytes, package: str) -> _Outline:
    tree, outline = _parse(source), _Outline(defaultdict(list), defaultdict(list), [])
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                outline.imports[alias.asname or alias.name].append((module, alias.name))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                parts = alias.name.split(".")
                modules = [(".".join(parts[: i + 1]), None) for i in range(len(parts))]
                outline.imports[alias.asname or parts[0]] += modules
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                outline.definitions[name].append(node)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                outline.definitions[name].append(node)
                outline.statements.append(node)
            case ast.Import() | ast.ImportFrom():
                pass
            case _:  # it runs on import and may define or change anything, so it is always followed
                outline.definitions[""].append(node)
    return outline


# Jobs share most of their code, so each definition is read once, however many walks reach it.
_dump = cache(ast.dump)


@cache
def _with_body(kind: ast.ClassDef, body: tuple[ast.stmt, ...]) -> ast.ClassDef:
    kind = copy.copy(kind)
    kind.body = list(body)
    return kind


@cache
def _mentions(node: ast.AST) -> tuple[set[str], set[str]]:
    """The names and the attributes that a definition uses."""
    names, attributes = set(), set()
    for part in ast.walk(node):
        match part:
            case ast.Name(id=name):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                attributes |= {name, f"self.{name}"}
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):  # for `getattr`
                attributes.add(name)
    return names, attributes


class _Walk:
    """Follows names from definition to definition, and gathers their code."""

    def __init__(self, roots: Iterable[Any], unused: set[tuple[str, str, str]]) -> None:
        self.packages = {"fedlib"} | {root.__module__.partition(".")[0] for root in roots}
        self.unused = unused
        self.code: set[str] = set()
        self.files: dict[Path, str] = {}
        self.attributes: set[str] = set()
        self.waiting: list[tuple[str, Any, str, Any]] = []  # an attribute, and the step it unlocks
        self._seen: set[tuple[str, str | None]] = set()
        self._file = cache(self._find_file)  # for this walk only, since files come and go

    def name(self, module: str, name: str | None) -> None:
        """Reach a module's name, or with None, whichever of its names are seen as attributes."""
        if (module, name) in self._seen:
            return
        self._seen.add((module, name))
        path = self._file(module)
        if name and name.isidentifier() and (not path or path.name == "__init__.py"):
            self.name(f"{module}.{name}", None)  # it may be a submodule
        if not path:
            return
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        definitions, imports, statements = _outline(read_source(path, module), package)
        self.files[path] = module
        if name is None:
            self.waiting += [(n, self.name, module, n) for n in {*definitions, *imports}]
            return
        for source, original in imports.get(name, []):
            self.code.add(f"{name} is {source}.{original}")
            self.name(source, original)
        for source, _ in imports.get("*", []):
            self.name(source, name)
        if name in definitions:
            self.code.update(map(_dump, statements))
        for node in definitions.get(name, []):
            self._definition(module, node)
        self.name(module, "")

    def _definition(self, module: str, node: ast.AST) -> None:
        if isinstance(node, ast.ClassDef):
            body = []
            for member in node.body:
                name = member.name if isinstance(member, ast.FunctionDef) else "__"
                if (module, node.name, name) in self.unused:
                    self.waiting.append((f"self.{name}", self._definition, module, member))
                elif not node.bases and not name.startswith("__"):
                    self.waiting.append((name, self._definition, module, member))
                else:
                    body.append(member)
            node = _with_body(node, tuple(body))
        self.code.add(_dump(node))
        names, attributes = _mentions(node)
        self.attributes |= attributes
        for name in names:
            self.name(module, name)

    def _find_file(self, module: str) -> Path | None:
        top, *rest = module.split(".")
        origin = _origin(top)
        installed = origin and (
            {"site-packages", "dist-packages"} & set(origin.parts) or top in sys.stdlib_module_names
        )
        if (
            not origin
            or f"{module}.".startswith(_NOT_FOLLOWED)
            or (installed and top not in self.packages)
        ):
            return None
        if not rest:
            return origin if origin.suffix == ".py" and origin.is_file() else None
        base = origin.parent.joinpath(*rest)
        options = [base / "__init__.py", base.with_suffix(".py")] * (origin.stem == "__init__")
        return next((path for path in options if path.is_file()), None)


def _origin(package: str) -> Path | None:
    """The file of a top-level module, or where a package's `__init__.py` would be."""
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else find_spec(package)
    file = getattr(module, "__file__", None) or (spec and spec.origin)
    if not file and spec and spec.submodule_search_locations:
        file = Path(next(iter(spec.submodule_search_locations)), "__init__.py")
    return Path(file).resolve() if file else None
