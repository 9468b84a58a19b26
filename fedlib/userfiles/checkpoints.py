"""Reading someone else's checkpoint, a tensor at a time and without running any of its code."""

import argparse
import hashlib
import json
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import EllipsisType, SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.serialization import safe_globals

from fedlib.errors import InputError

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module")
_EXPORT = "Export it again where you trust it, with torch.save(model.state_dict(), path)."
_AVERAGED = re.compile(r"(^|[._])(ema|swa)([._]|$)", re.IGNORECASE)
_OTHER_FORMATS = {
    **dict.fromkeys((".npz", ".npy"), "NumPy's format"),
    **dict.fromkeys((".joblib", ".pkl", ".pickle"), "a joblib or pickle file"),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "Keras's format"),
    ".onnx": "ONNX's format",
    ".msgpack": "Flax's format",
}
LOSS = re.compile(
    r"(^|[._])(loss|criteri\w+|crit|class_weights?|pos_weight)([._]|$)", re.IGNORECASE
)
_PIECE = 1 << 21  # values scanned at a time


class _Skipped:
    """Stands in for a path or a NumPy value, so that nothing of theirs is run or built."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_NUMPY = [
    f"{core}.multiarray.{f}" for core in ("core", "_core") for f in ("scalar", "_reconstruct")
]
# Trainers save their options in these, and making one runs none of the file's code.
_HARMLESS: list[Any] = [argparse.Namespace, SimpleNamespace]
_HARMLESS += [(_Skipped, f"{home}.{k}") for home in ("pathlib", "pathlib._local") for k in _PATHS]
_HARMLESS += [(_Skipped, f"numpy.{name}") for name in ("dtype", "ndarray", *_NUMPY)]


class Checkpoint:
    """A .safetensors file, or a state dict saved by PyTorch. Only `shapes` is read on opening.

    Names are those of the bare model, without what DataParallel or torch.compile added.

    Attributes:
        shapes: Those of the model that has this `layer`, by default the plain one.
        spare: Those of any other copy, such as a moving average.
        notes: The plain values that were saved beside the weights.
    """

    def __init__(self, path: Path, layer: str = "") -> None:
        self.path, self.layer = path, layer
        self._values, beside, self.notes = _read(path)
        self._shapes = {
            name: tuple(value.shape if isinstance(value, Tensor) else value.get_shape())
            for name, value in self._values.items()
        }
        spare = {name for name in self._shapes if name in beside or _AVERAGED.search(name)}
        self.spare = {name: self._shapes[name] for name in sorted(spare)}
        self.shapes = {name: shape for name, shape in self._shapes.items() if name not in spare}
        layer_is_spare = any(name.startswith(f"{layer}.") for name in spare)
        if layer_is_spare or not self.shapes:
            self.shapes, self.spare = self.spare, self.shapes

    def __getitem__(self, name: str) -> Tensor:
        return self._stored(name)[...].detach()

    def _stored(self, name: str) -> Any:
        return self._values[name]

    def _pieces(self) -> Iterator[tuple[str, Tensor]]:
        """Every value, a few megabytes at a time."""
        mapped = 0
        for name, shape in self.shapes.items():
            for rows in _row_ranges(shape):
                if mapped > 4 * _PIECE and _mappable(self.path):
                    self._values = _read(self.path)[0]  # reopening frees the memory used so far
                    mapped = 0
                piece = self._stored(name)[rows].detach()
                mapped += piece.numel()
                if piece.is_floating_point():
                    yield name, piece.float()

    def check(self) -> None:
        """Refuse NaN anywhere. Infinities can be legitimate, as in attention masks."""
        for name, piece in self._pieces():
            if piece.isnan().any():
                raise self.not_finite(name)

    def not_finite(self, name: str) -> InputError:
        return InputError(
            f"{self.path}: {name} holds NaN or infinite weights, so its training diverged. "
            "Train it again, or remove its row from market.csv."
        )

    def digest(self) -> bytes:
        """The same for any two files that hold the same model."""
        digest = hashlib.sha256()
        for _, piece in self._pieces():
            digest.update(piece.contiguous().numpy().data)
        return digest.digest()

    def load_into(
        self, module: nn.Module, remedy: str = "Give the network that was saved."
    ) -> None:
        """Fill a module, which may be all of the checkpoint or the part under some prefix.

        If several parts fit, such as a model and its moving average, `layer`'s part is taken.
        """
        state = module.state_dict(keep_vars=True)
        wanted = {bare(key): key for key, value in state.items() if isinstance(value, Tensor)}
        prefix = self._prefix(list(wanted))
        stored = {name for name in wanted if prefix + name in self._shapes}
        for full_name, shape in self.shapes.items():
            name = full_name.removeprefix(prefix)
            if full_name.startswith(prefix) and _is_weight(name, shape):
                stored.add(name)
        # Tied weights are one tensor under several names, and the file needs only one of those.
        filled = {id(state[wanted[name]]) for name in stored if name in wanted}
        problems = [f"the module has no {name}" for name in sorted(stored - set(wanted))]
        for name, key in wanted.items():
            shape = tuple(state[key].shape)
            found = self._shapes.get(prefix + name)
            if name in stored and found != shape:
                problems.append(f"{name} is {found} in the file and {shape} in the module")
            elif id(state[key]) not in filled and not name.endswith("num_batches_tracked"):
                problems.append(f"the file has no {name}")
        if problems:
            raise InputError(
                f"{self.path} does not fit this {type(module).__name__}: {problems[0]}. {remedy}"
            )
        module.load_state_dict({wanted[name]: self[prefix + name] for name in stored}, strict=False)

    def _prefix(self, wanted: list[str]) -> str:
        """What the file puts before these names: the prefix under which the fewest are missing."""
        if not wanted:
            return ""
        first = wanted[0]
        prefixes = [name.removesuffix(first) for name in self.shapes if name.endswith(first)]

        def misfit(prefix: str) -> tuple[int, bool]:
            missing = [name for name in wanted if prefix + name not in self._shapes]
            return len(missing), prefix not in self.layer

        return min(prefixes, key=misfit, default="")


def _row_ranges(shape: tuple[int, ...]) -> Iterator[slice | EllipsisType]:
    """The indices that cut a tensor of this shape into pieces of about `_PIECE` values."""
    if not shape:  # a single number has no rows, so it is taken whole
        yield ...
        return
    row_size = max(1, math.prod(shape[1:]))
    step = max(1, _PIECE // row_size)
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))


def _is_weight(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is the model's, and neither a loss's nor a count that a profiler left."""
    if LOSS.search(name):
        return False
    return math.prod(shape) > 1 or name.endswith(("weight", "bias"))


def bare(key: str) -> str:
    """A tensor's name without the prefixes of DataParallel and torch.compile."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def _mappable(path: Path) -> bool:
    """Whether tensors can be read singly. PyTorch's format before 1.6 must be read whole."""
    return path.suffix.lower() == ".safetensors" or zipfile.is_zipfile(path)


def _read(path: Path) -> tuple[dict[str, Any], set[str], Any]:
    """The tensors, unread, by bare name; the names that lie beside the model; and the notes."""
    notes: Any = {}
    beside: dict[str, Tensor] = {}
    try:
        if path.suffix.lower() == ".safetensors":
            file = safe_open(path, framework="pt")
            values = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            for key, text in (file.metadata() or {}).items():
                with suppress(ValueError):
                    notes[key] = json.loads(text)
        else:
            with warnings.catch_warnings(action="ignore"), safe_globals(_HARMLESS):
                notes = torch.load(path, "cpu", weights_only=True, mmap=_mappable(path))
            model, beside = _tensors(notes)
            values = beside | model
    except Exception as error:  # a damaged file can make either parser raise anything
        raise _unreadable(path, error) from None
    if not values:
        raise _unreadable(path, None)
    keys = {bare(key): key for key in sorted(values)}
    named = {name: values[keys[name]] for name in sorted(keys)}
    return named, {name for name in keys if keys[name] in beside}, notes


def _unreadable(path: Path, error: Exception | None) -> InputError:
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        return InputError(
            f"{path} is {kind}, which is not read. Load it where you trust it, and save its "
            "arrays with safetensors.numpy.save_file({'fc.weight': ..., 'fc.bias': ...}, path)."
        )
    if error is None:
        return InputError(f"{path} holds no named tensors. {_EXPORT}")
    # PyTorch's own message advises turning the guard off.
    if found := re.search(r"GLOBAL (\S+)|TorchScript", str(error)):
        return InputError(
            f"{path} holds a Python object ({found[1] or found[0]}), and loading that could "
            f"run any code, so it was not unpickled. {_EXPORT}"
        )
    if isinstance(error, pickle.UnpicklingError):
        return InputError(f"{path} is damaged, or more than plain tensors. {_EXPORT}")
    first_sentence = str(error).split(". ")[0].partition("\n")[0]
    reason = first_sentence[:150] or type(error).__name__
    return InputError(
        f"{path} is truncated, damaged or not a checkpoint ({reason}). Copy or export it again."
    )


def _tensors(
    saved: object, prefix: str = "", depth: int = 4
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's tensors, out of whatever was saved around them; and those saved beside it."""
    if not isinstance(saved, Mapping) or not depth:
        return {}, {}
    wrapper = None  # the key that the model is saved under, such as "state_dict"
    for key in _WRAPPERS:
        inside, _ = _tensors(saved.get(key), "", depth - 1)
        if inside:
            wrapper = key
            break
    found = {}
    for key, value in saved.items():
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not value.is_meta:
                found[f"{prefix}{key}"] = value
        elif key != wrapper and not re.search("optim|sched|scaler", str(key), re.IGNORECASE):
            inside, _ = _tensors(value, f"{prefix}{key}.", depth - 1)
            found.update(inside)
    if wrapper is None:
        return found, {}
    model, beside = _tensors(saved[wrapper], prefix, depth - 1)
    return model, {key: value for key, value in (found | beside).items() if key not in model}
