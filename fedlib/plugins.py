"""A user's own method, selector or model, named as `file.py:Name` or `package.module:Name`."""

import builtins
import os
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fedlib.errors import InputError, unknown

# A file's module is named after its path, so that a worker can import it by that name alone.
PREFIX = "fedlib_plugin_"
_LOADED: dict[Path, dict[str, tuple[Path, bytes]]] = {}  # by folder and module: file and source


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def short_name(name: str) -> str:
    """`Name` of `file.py:Name`. A built-in name stays as it is."""
    return name.rpartition(":")[2]


def load_plugin(name: str) -> Any:
    """The class or function. An edit of its file, or of one beside it, loads them again."""
    place, _, attribute = name.rpartition(":")
    try:
        module = _from_file(place) if place.endswith(".py") else import_module(place)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise broken(name, "cannot be loaded", error) from None
    if not callable(found := getattr(module, attribute, None)):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise unknown(f"name in {place}:", attribute, own)
    return found


def broken(name: str, what: str, error: BaseException) -> InputError:
    """The error for a plug-in that raised one, with its last line if that is in a named file."""
    file = Path(name.rpartition(":")[0]).name
    lines = [
        f.lineno for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).name == file
    ]
    where = f" at line {lines[-1]}" if lines else ""
    return InputError(
        f"The plug-in {name} {what}{where} ({type(error).__name__}: {error}). "
        "Check its name and path, and mend its code."
    )


def by_label(things: Iterable[Any]) -> dict[str, Any]:
    """Methods, selectors or votes under their labels, which must differ to be rows of a table."""
    found: dict[str, Any] = {}
    for thing in things:
        if found.setdefault(thing.label, thing) != thing:
            raise InputError(f"Two of those compared are called {thing.label}. Rename one.")
    return found


def _from_file(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    loaded = _LOADED.get(path.parent, {})
    if not all(file.exists() and file.read_bytes() == source for file, source in loaded.values()):
        del _LOADED[path.parent]
        for name in list(sys.modules):
            if name.startswith(PREFIX) and _path_of(name).parent == path.parent:
                del sys.modules[name]
    return import_module(PREFIX + bytes(path).hex())


def own_name(name: str, importer: str) -> str:
    """The module that `import name` means within the module `importer`.

    A plug-in finds the files beside it first, as a script does. They too are named after their
    paths, so that two folders can each have a `helper.py`.
    """
    top, dot, rest = name.partition(".")
    if not importer.startswith(PREFIX) or top == "fedlib" or top in sys.stdlib_module_names:
        return name
    folder = _path_of(importer).parent
    path = folder / top
    if path.is_dir():
        # A package that is installed from this folder stays one, and a plain folder hides none.
        installed, init = getattr(PathFinder.find_spec(top), "origin", None), path / "__init__.py"
        if not installed or (init.is_file() and Path(installed).resolve() != init):
            return PREFIX + bytes(path).hex() + dot + rest
    if (file := folder / f"{top}.py").is_file():
        return PREFIX + bytes(file).hex() + dot + rest
    return name


def _import(
    name: str, globals: Any = None, locals: Any = None, names: Any = (), level: int = 0
) -> Any:
    """What the `import` statement calls in a plug-in's code."""
    if not level:
        name = own_name(name, (globals or {}).get("__name__", ""))
    return builtins.__import__(name, globals, locals, names, level)


def install() -> None:
    """Let `import` find the modules of plug-in files."""
    sys.meta_path.insert(0, _Importer())


class _Importer:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if not name.startswith(PREFIX):
            return None
        file = file_of(name)
        if "." in name and not file.is_file():
            return None  # Python's own finder reads compiled modules
        spec = ModuleSpec(name, self, origin=str(file))  # type: ignore[arg-type]
        if file.name == "__init__.py":
            spec.submodule_search_locations = [str(file.parent)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, file = module.__name__, file_of(module.__name__)
        if file.name == "__init__.py" and not file.exists():  # a plain folder of modules
            return
        module.__file__, source = str(file), file.read_bytes()
        _LOADED.setdefault(_path_of(name).parent, {})[name] = file, source
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        exec(compile(source, file, "exec"), vars(module))


def _path_of(module: str) -> Path:
    """The file or folder that a plug-in's module, or its top package, is named after."""
    return Path(os.fsdecode(bytes.fromhex(module.partition(".")[0].removeprefix(PREFIX))))


def file_of(module: str) -> Path:
    """The source of a plug-in's module, or of one beside it."""
    top, *inside = module.split(".")
    path = _path_of(top).joinpath(*inside)
    if path.is_dir():
        return path / "__init__.py"
    return path.with_name(f"{path.name}.py") if inside else path


def as_loaded(module: str) -> bytes | None:
    """The source that ran, for a plug-in's file and for those beside it that it imported."""
    return next((files[module][1] for files in _LOADED.values() if module in files), None)
