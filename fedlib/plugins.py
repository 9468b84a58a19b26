"""A user's own method, selector or model, named as `file.py:Name` or `package.module:Name`."""

import builtins
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fedlib.errors import InputError, unknown

# A file's module is named after its path, so that a worker can import it by that name alone.
PREFIX = "fedlib_plugin_"
INSTALLERS_FOLDERS = {"site-packages", "dist-packages"}
_LOADED: dict[str, bytes] = {}  # by such a module's name, its source as it was imported


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def short_name(name: str) -> str:
    """`Name` of `file.py:Name`. A built-in name stays as it is."""
    return name.rpartition(":")[2]


def load_plugin(name: str) -> Any:
    """The class or function that `name` stands for.

    Its file is imported again if it, or a file that it imported from its folder, has been edited.
    """
    place, _, attribute = name.rpartition(":")
    try:
        module = _from_file(place) if place.endswith(".py") else import_module(place)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise broken(name, "cannot be loaded", error) from None
    found = getattr(module, attribute, None)
    if not callable(found):
        raise unknown(f"name in {place}:", attribute, _defined_in(module))
    return found


def _defined_in(module: ModuleType) -> list[str]:
    """The names of a module's own classes and functions, without those that it imports."""
    return [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", "") == module.__name__
    ]


def broken(name: str, what: str, error: BaseException) -> InputError:
    """The error to show when a plug-in has raised `error`, with the line of its file if known."""
    file = Path(name.rpartition(":")[0]).name
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == file]
    where = f" at line {lines[-1]}" if lines else ""
    return InputError(
        f"The plug-in {name} {what}{where} ({type(error).__name__}: {error}). "
        "Check its name and path, and mend its code."
    )


def by_label(things: Iterable[Any]) -> dict[str, Any]:
    """Methods, selectors or votes under their labels, which must differ to be rows of a table."""
    found: dict[str, Any] = {}
    for thing in things:
        first_with_label = found.setdefault(thing.label, thing)
        if first_with_label != thing:
            raise InputError(f"Two of those compared are called {thing.label}. Rename one.")
    return found


def _from_file(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    loaded_from_folder = [name for name in _LOADED.copy() if _lies_in(name, path.parent)]
    if any(map(_is_edited, loaded_from_folder)):
        # Forget them all, since a module that is unchanged may have imported the edited one.
        for name in sys.modules.copy():
            if _lies_in(name, path.parent):
                del sys.modules[name]
                _LOADED.pop(name, None)
    return import_module(PREFIX + bytes(path).hex())


def _lies_in(module: str, folder: Path) -> bool:
    return module.startswith(PREFIX) and _path_of(module).is_relative_to(folder)


def _is_edited(module: str) -> bool:
    """Whether its file differs from what was imported. A failed import is tried anew anyway."""
    if module not in sys.modules:
        return False
    file = file_of(module)
    return not file.is_file() or file.read_bytes() != _LOADED[module]


def own_name(name: str, importer: str) -> str:
    """The module that `import name` means within the module `importer`.

    A plug-in finds the files beside it first, as a script does. They too are named after their
    paths, so that two folders can each have a `helper.py`.
    """
    top, dot, rest = name.partition(".")
    if not importer.startswith(PREFIX) or top == "fedlib" or top in sys.stdlib_module_names:
        return name
    for folder in _own_folders(_path_of(importer).parent):
        if path := _helper(top, folder):
            return PREFIX + bytes(path).hex() + dot + rest
    return name


def _own_folders(home: Path) -> Iterator[Path]:
    """A plug-in's folder, and those within it that are on `sys.path` but hold no libraries."""
    yield home
    for entry in sys.path:
        folder = Path(entry).resolve()
        inside_home = home in folder.parents
        if not inside_home or INSTALLERS_FOLDERS & set(folder.parts):
            continue
        if not any(folder.glob("*.dist-info")):  # pip leaves one beside each library
            yield folder


def _helper(name: str, folder: Path) -> Path | None:
    """The package, file or plain folder of that name, in Python's own order."""
    package, file = folder / name, folder / f"{name}.py"
    init = package / "__init__.py"
    if init.is_file():
        # If an ordinary import already gives this very package, it keeps its ordinary name.
        return None if _usual_source(name) == init else package
    if file.is_file():
        return file
    # A folder without __init__.py counts only if no installed library has its name.
    if package.is_dir() and not _usual_source(name):
        return package
    return None


def _usual_source(name: str) -> Path | None:
    """The file that an ordinary `import name` gives."""
    spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _import(
    name: str, globals: Any = None, locals: Any = None, names: Any = (), level: int = 0
) -> Any:
    """What the `import` statement calls in a plug-in's code."""
    # An `import` statement passes None or a tuple. Python's own C code passes an empty list, as
    # when it loads a pickle, and then looks the module up under the name that it asked for.
    by_python_itself = names == []
    is_relative = level != 0
    if not is_relative and not by_python_itself:
        name = own_name(name, (globals or {}).get("__name__", ""))
    return builtins.__import__(name, globals, locals, names, level)


def install() -> None:
    """Let `import` find the modules of plug-in files."""
    sys.meta_path.insert(0, _Importer())


class _Importer:
    """Finds and runs the modules whose names begin with `PREFIX`. The methods are importlib's."""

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
        module.__file__ = str(file)
        source = file.read_bytes()
        _LOADED[name] = source
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        exec(compile(source, file, "exec"), vars(module))


def _path_of(module: str) -> Path:
    """The file or folder that a plug-in's module, or its top package, is named after."""
    top = module.partition(".")[0]
    return Path(os.fsdecode(bytes.fromhex(top.removeprefix(PREFIX))))


def file_of(module: str) -> Path:
    """The source of a plug-in's module, or of one beside it."""
    top, *inside = module.split(".")
    path = _path_of(top).joinpath(*inside)
    if path.is_dir():
        return path / "__init__.py"
    return path.with_name(f"{path.name}.py") if inside else path


def as_loaded(module: str) -> bytes | None:
    """The source that ran, for a plug-in's file and for those beside it that it imported."""
    return _LOADED.get(module)
