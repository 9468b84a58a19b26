"""A user's own method, selector or model, named as `file.py:Name` or `package.module:Name`."""

import sys
import traceback
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from fedlib.errors import InputError, unknown

# A file's module is named after its path, so that a worker can import it by that name alone.
PREFIX = "fedlib_plugin_"


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def short_name(name: str) -> str:
    """`Name` of `file.py:Name`. A built-in name stays as it is."""
    return name.rpartition(":")[2]


def load_plugin(name: str) -> Any:
    """The class or function. A file that has been edited since it was loaded is loaded again."""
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


def _from_file(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    name, source = PREFIX + bytes(path).hex(), path.read_bytes()
    if getattr(sys.modules.get(name), "__source__", None) != source:
        sys.modules.pop(name, None)
    return import_module(name)


def install() -> None:
    """Let `import` find the modules of plug-in files."""
    sys.meta_path.append(_Importer())


class _Importer:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith(PREFIX) and "." not in name
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = Path(bytes.fromhex(module.__name__.removeprefix(PREFIX)).decode())
        if str(path.parent) not in sys.path:  # it may import the files beside it, as a script can
            sys.path.append(str(path.parent))
        source = path.read_bytes()
        vars(module).update(__file__=str(path), __source__=source)
        exec(compile(source, path, "exec"), vars(module))
