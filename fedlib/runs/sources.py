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
# The first only schedules work, the data's checksum stands for the second, and cells have no file.
_NOT_FOLLOWED = ("fedlib.runs.", "fedlib.data.sources.", "__main__.")

# Read now, so that a key describes the code that is running, even if a file is edited later.
_SOURCES = {path: path.read_bytes() for path in PACKAGE.rglob("*.py")}
_MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in _SOURCES
}
_NOT_YET_IMPORTED: dict[Path, bytes] = {}


def code_hash(*definitions: Any, skipping: tuple[str, ...] = ()) -> str | None:
    """None if no file says what would run, as for a class from a cell.

    What fedlib imports only inside its functions named in `skipping` does not count.
    """
    if not all(map(_is_in_a_file, definitions)):
        return None
    files = reach(definitions, skipping)
    if not all(_is_as_imported(path, module) for path, module in files.items()):
        return None
    hashes = sorted(_parse(_read(path, module))[1] for path, module in files.items())
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def library_hash() -> str:
    """Stands for all of the library's code, analysis included."""
    hashes = sorted(hashlib.sha256(source).hexdigest() for source in _SOURCES.values())
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def check_unedited(definitions: Iterable[Any], files: Mapping[Path, str]) -> None:
    """A live kernel keeps the code that it imported, and would answer an edit with old numbers."""
    edited = [p for p, m in files.items() if _parse(p.read_bytes())[1] != _parse(_read(p, m))[1]]
    plugins = [d for d in definitions if d.__module__.startswith(PREFIX)]
    edited += [file_of(d.__module__) for d in plugins if _is_replaced(d)]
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
    """Each file that is reached, with its module's name. Other installed packages are not."""
    waiting = [definition.__module__ for definition in definitions]
    packages = {module.partition(".")[0] for module in waiting}
    files: dict[Path, str] = {}
    while waiting:
        if (path := _file(module := waiting.pop(), packages)) and path not in files:
            files[path] = module
            for source, name in _imports(path, module, skipping if path in _SOURCES else ()):
                if path not in _SOURCES or source.partition(".")[0] == "fedlib":
                    waiting += _homes(own_name(source, module), name, packages)
    return files


def _homes(module: str, name: str, packages: set[str]) -> list[str]:
    """The modules behind `from module import name`. fedlib's packages only pass names on."""
    path = _file(module, packages)
    if path and path in _SOURCES and path.stem == "__init__":
        passed_on = [source for source, own in _imports(path, module, ()) if own == name]
        if passed_on or _file(f"{module}.{name}", packages):
            return passed_on or [f"{module}.{name}"]
    return [module, f"{module}.{name}"]


def _imports(path: Path, module: str, skipping: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each module that a file imports when it runs, with a name that it takes from there."""
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    nodes: list[ast.AST] = [_parse(_read(path, module))[0]]
    while nodes:
        match node := nodes.pop():
            case ast.Import():  # `import a.b` runs a too
                names = [alias.name.split(".") for alias in node.names]
                yield from ((".".join(n[: i + 1]), "") for n in names for i in range(len(n)))
            case ast.ImportFrom() if package or not node.level:
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((source, alias.name) for alias in node.names)
            case ast.If(test=ast.Name(id="TYPE_CHECKING")) if path.stem != "__init__":
                nodes += node.orelse
            case ast.stmt() | ast.Module() | ast.ExceptHandler() | ast.match_case():
                nodes += [] if getattr(node, "name", "") in skipping else ast.iter_child_nodes(node)


@cache
def _parse(source: bytes) -> tuple[ast.Module, str]:
    """A tree, and a hash that comments, docstrings and the wording of errors do not change."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Expr(value=ast.Constant() as docstring):
                docstring.value = ""
            case ast.Raise(exc=ast.Call() as call):
                call.args, call.keywords = [], []
    return tree, hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def _read(path: Path, module: str) -> bytes:
    """A file as it was imported, or failing that as it was first seen after its import."""
    if known := as_loaded(module) or _SOURCES.get(path):
        return known
    spec = getattr(sys.modules.get(module), "__spec__", None)  # a reload makes another
    if spec is None:  # a function may import it once the job runs
        _NOT_YET_IMPORTED[path] = path.read_bytes()
        return _NOT_YET_IMPORTED[path]
    return vars(spec).setdefault("source", _NOT_YET_IMPORTED.pop(path, None) or path.read_bytes())


def _is_current(definition: Any) -> bool:
    """Whether its module still has it under its name."""
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _is_replaced(definition: Any) -> bool:
    """Whether its file has been loaded again. What a function defines has no name to tell by."""
    return "<" not in definition.__qualname__ and not _is_current(definition)


def _is_in_a_file(definition: Any) -> bool:
    """False for a class or function from a cell, a script or a function, or patched in a cell."""
    members = [m for kind in getattr(definition, "__mro__", ()) for m in vars(kind).values()]
    in_main = any(getattr(part, "__module__", "") == "__main__" for part in [definition, *members])
    module = sys.modules.get(definition.__module__)
    return _is_current(definition) and hasattr(module, "__file__") and not in_main


def _is_as_imported(path: Path, module: str) -> bool:
    """False if a user's file was saved since Python started, so that either version may run."""
    vouched = path in _SOURCES or module.startswith(PREFIX)  # those are read from their source
    return vouched or (path.exists() and path.stat().st_mtime < IMPORTED_AT)


def _file(module: str, packages: set[str]) -> Path | None:
    """A module's source, unless it belongs to a library other than `packages`."""
    top, *rest = module.split(".")
    if top in sys.stdlib_module_names or f"{module}.".startswith(_NOT_FOLLOWED):
        return None
    if top == "fedlib":
        return _MODULES.get(module)
    if top.startswith(PREFIX):
        return file_of(module) if file_of(module).is_file() else None
    file = getattr(sys.modules.get(top), "__file__", None)
    if not file and (spec := find_spec(top)):
        folders = spec.submodule_search_locations or ()
        file = spec.origin or next((Path(folder, "__init__.py") for folder in folders), None)
    origin = Path(file or "").resolve()
    if _is_installed(origin) and top not in packages:
        return None
    base = origin.parent.joinpath(*rest)
    inside = [base / "__init__.py", Path(f"{base}.py")] * (origin.stem == "__init__")
    options = inside if rest else [origin]
    return next((path for path in options if path.suffix == ".py" and path.is_file()), None)


@cache
def _is_installed(origin: Path) -> bool:
    """Whether an installer put a top-level module here, in whichever folder it was told to."""
    if INSTALLERS_FOLDERS & set(origin.parts):
        return True
    folder = origin.parents[1] if origin.stem == "__init__" else origin.parent
    name = origin.relative_to(folder).as_posix()
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return any(f"\n{name}," in f"\n{record}" for record in records)
