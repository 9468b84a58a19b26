"""A hash of the modules that some classes and functions lie in, and of all that those import."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from fedlib.errors import InputError
from fedlib.files import IMPORTED_AT
from fedlib.plugins import INSTALLERS_FOLDERS, PREFIX, as_loaded, file_of, own_name

PACKAGE = Path(__file__).resolve().parents[1]
# The modules whose code stays out of every hash.
_NOT_FOLLOWED = (
    "fedlib.runs.",  # it only schedules work
    "fedlib.data.sources.",  # a key has the checksum of the data that it reads
    "__main__.",  # a notebook's cells have no file
)


def _module_name(path: Path) -> str:
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


# Read now, so that a key describes the code that is running, even if a file is edited later.
_SOURCES = {path: path.read_bytes() for path in PACKAGE.rglob("*.py")}
_MODULES = {_module_name(path): path for path in _SOURCES}
_NOT_YET_IMPORTED: dict[Path, bytes] = {}  # users' files that were read before Python imported them


def code_hash(*definitions: Any, skipping: tuple[str, ...] = ()) -> str | None:
    """A hash of the code that they reach. None if some of it is in no file, as a cell's class is.

    What fedlib imports only inside its functions named in `skipping` does not count.
    """
    if not all(map(_is_in_a_file, definitions)):
        return None
    files = reach(definitions, skipping)
    if not all(_is_as_imported(path, module) for path, module in files.items()):
        return None
    hashes = sorted(_hash(_read(path, module)) for path, module in files.items())
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def library_hash() -> str:
    """Stands for all of the library's code, analysis included."""
    hashes = sorted(hashlib.sha256(source).hexdigest() for source in _SOURCES.values())
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def check_unedited(definitions: Iterable[Any], files: Mapping[Path, str]) -> None:
    """Refuse files that were edited after their import, since the kernel runs the old code."""
    edited = []
    for path, module in files.items():
        if _hash(path.read_bytes()) != _hash(_read(path, module)):
            edited.append(path)
    for definition in definitions:
        if definition.__module__.startswith(PREFIX) and _is_replaced(definition):
            edited.append(file_of(definition.__module__))
    if edited:
        raise InputError(
            f"{edited[0].name} has changed since it was imported, or imports a file that has. "
            "Restart the kernel or, for a plug-in, run again from the cell that names it."
        )


def users_code(files: Iterable[Path]) -> list[tuple[Path, int]]:
    """Those of the files that are not fedlib's, each with the time of its last edit."""
    return sorted((path, path.stat().st_mtime_ns) for path in files if path not in _SOURCES)


@cache
def reach(definitions: tuple[Any, ...], skipping: tuple[str, ...] = ()) -> dict[Path, str]:
    """The files of these definitions and all that they import, each with its module's name.

    An installed library is left out, unless one of the definitions comes from it.
    """
    waiting = [definition.__module__ for definition in definitions]
    packages = {module.partition(".")[0] for module in waiting}
    files: dict[Path, str] = {}
    while waiting:
        module = waiting.pop()
        path = _file(module, packages)
        if path is None or path in files:
            continue
        files[path] = module
        is_fedlibs = path in _SOURCES
        for source, name in _imports(path, module, skipping if is_fedlibs else ()):
            # Whatever fedlib imports from outside itself is a library.
            if not is_fedlibs or source.partition(".")[0] == "fedlib":
                waiting += _homes(own_name(source, module), name, packages)
    return files


def _homes(module: str, name: str, packages: set[str]) -> list[str]:
    """The modules that `from module import name` depends on.

    fedlib's `__init__` files only pass names on. So only the module that defines the name counts,
    and not all of the others that its package imports.
    """
    path = _file(module, packages)
    if path and path in _SOURCES and path.stem == "__init__":
        passed_on = [source for source, own in _imports(path, module, ()) if own == name]
        if passed_on:
            return passed_on
        if _file(f"{module}.{name}", packages):
            return [f"{module}.{name}"]
    return [module, f"{module}.{name}"]


def _imports(path: Path, module: str, skipping: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each module that a file imports when it runs, with a name that it takes from there."""
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    nodes: list[ast.AST] = [_parse(_read(path, module))]
    while nodes:
        node = nodes.pop()
        match node:
            case ast.Import():
                for alias in node.names:
                    parts = alias.name.split(".")
                    for depth in range(1, len(parts) + 1):  # `import a.b` runs a too
                        yield ".".join(parts[:depth]), ""
            case ast.ImportFrom() if package or not node.level:
                source = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield source, alias.name
            # These imports never run. But in a package, they list the names that it loads lazily.
            case ast.If(test=ast.Name(id="TYPE_CHECKING")) if path.stem != "__init__":
                nodes += node.orelse
            case ast.stmt() | ast.Module() | ast.ExceptHandler() | ast.match_case():
                if getattr(node, "name", "") not in skipping:
                    nodes += ast.iter_child_nodes(node)


@cache
def _hash(source: bytes) -> str:
    """A hash that comments, docstrings and the wording of errors do not change."""
    # The tree is written back as source, because `ast.dump` differs between versions of Python.
    return hashlib.sha256(ast.unparse(_parse(source)).encode()).hexdigest()


@cache
def _parse(source: bytes) -> ast.Module:
    """The syntax tree, with its docstrings and the arguments of its errors left blank."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Expr(value=ast.Constant() as docstring):
                docstring.value = ""
            case ast.Raise(exc=ast.Call() as call):
                call.args, call.keywords = [], []
    return tree


def _read(path: Path, module: str) -> bytes:
    """A file as it was imported, or failing that as it was first seen after its import."""
    known = as_loaded(module) or _SOURCES.get(path)
    if known:
        return known
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None:  # a function may import it once the job runs
        _NOT_YET_IMPORTED[path] = path.read_bytes()
        return _NOT_YET_IMPORTED[path]
    source = _NOT_YET_IMPORTED.pop(path, None) or path.read_bytes()
    # The first source seen is kept on the module's spec, since a reload makes a new spec.
    return vars(spec).setdefault("source", source)


def _is_current(definition: Any) -> bool:
    """Whether its module still has it under its name."""
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _is_replaced(definition: Any) -> bool:
    """Whether its file has been loaded again since it was defined."""
    if "<" in definition.__qualname__:  # made inside a function, so it cannot be looked up
        return False
    return not _is_current(definition)


def _is_in_a_file(definition: Any) -> bool:
    """False for a class or function from a cell, a script or a function, or patched in a cell."""
    parts = [definition]
    for base in getattr(definition, "__mro__", ()):  # a class, and those that it derives from
        parts += vars(base).values()
    in_main = any(getattr(part, "__module__", "") == "__main__" for part in parts)
    module = sys.modules.get(definition.__module__)
    return _is_current(definition) and hasattr(module, "__file__") and not in_main


def _is_as_imported(path: Path, module: str) -> bool:
    """False if a user's file was saved since Python started, so that either version may run."""
    if path in _SOURCES or module.startswith(PREFIX):  # their source was kept when they were loaded
        return True
    return path.exists() and path.stat().st_mtime < IMPORTED_AT


def _file(module: str, packages: set[str]) -> Path | None:
    """A module's source, unless it belongs to a library other than `packages`."""
    top, *rest = module.split(".")
    if top in sys.stdlib_module_names or f"{module}.".startswith(_NOT_FOLLOWED):
        return None
    if top == "fedlib":
        return _MODULES.get(module)
    if top.startswith(PREFIX):
        return file_of(module) if file_of(module).is_file() else None
    origin = _origin(top)
    if _is_installed(origin) and top not in packages:
        return None
    if not rest:
        options = [origin]
    elif origin.stem == "__init__":
        base = origin.parent.joinpath(*rest)
        options = [base / "__init__.py", Path(f"{base}.py")]
    else:  # a single file has no modules inside it
        return None
    for path in options:
        if path.suffix == ".py" and path.is_file():
            return path
    return None


def _origin(top: str) -> Path:
    """Where a top-level module lies, found without importing it."""
    file = getattr(sys.modules.get(top), "__file__", None)
    spec = None if file else find_spec(top)
    if spec:
        file = spec.origin
        folders = list(spec.submodule_search_locations or ())
        if not file and folders:  # a package without __init__.py: give the place that it would have
            file = Path(folders[0], "__init__.py")
    return Path(file or "").resolve()


@cache
def _is_installed(origin: Path) -> bool:
    """Whether an installer put a top-level module here, in whichever folder it was told to."""
    if INSTALLERS_FOLDERS & set(origin.parts):
        return True
    folder = origin.parents[1] if origin.stem == "__init__" else origin.parent
    name = origin.relative_to(folder).as_posix()
    # An installer's RECORD has a line for each file, which starts with its path and a comma.
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return any(f"\n{name}," in f"\n{record}" for record in records)
