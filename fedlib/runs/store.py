"""Nested tensors, arrays and plain values in one safetensors file: checksummed, no pickle."""

import errno
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from fedlib.errors import InputError
from fedlib.files import atomic

FORMAT = 1


class Damaged(Exception):
    """A stored file does not hold what was written to it."""


def save(path: Path, tree: Any) -> None:
    """Write a tree of dicts, lists and tuples atomically."""
    tensors: dict[str, torch.Tensor] = {}
    storages: set[int] = set()

    def encode(node: Any) -> Any:
        if isinstance(node, np.ndarray) and node.dtype.kind in "UO":  # strings or objects
            return {"text": node.tolist()}
        if isinstance(node, torch.Tensor | np.ndarray):
            name = str(len(tensors))
            if isinstance(node, np.ndarray):
                tensors[name] = torch.from_numpy(np.array(node, order="C"))
                return {"array": name}
            # A state can take gigabytes. Only shared memory is copied, as safetensors requires.
            shared = node.untyped_storage().data_ptr() in storages
            storages.add(node.untyped_storage().data_ptr())
            tensors[name] = node.detach().to("cpu", copy=shared).contiguous()
            # "resident" marks a tensor from a GPU, which `load` puts back on one.
            return {"tensor" if node.is_cpu else "resident": name}
        if isinstance(node, Mapping):
            return {"dict": [[encode(key), encode(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": [encode(item) for item in node]}
        return node.item() if isinstance(node, np.generic) else node

    outline = json.dumps(encode(tree))
    metadata = {"format": str(FORMAT), "tree": outline, "crc": _crc(outline, tensors)}
    with atomic(path) as scratch:
        scratch.touch(0o600)  # the data may be private
        try:
            safetensors.torch.save_file(tensors, scratch, metadata)
        except SafetensorError as error:  # such as a full disk
            raise OSError(errno.EIO, str(error), str(path)) from error
        scratch.chmod(0o600)


def load(path: Path, device: torch.device | str = "cpu") -> Any:
    """Read a tree back. Tensors that were saved from a GPU go to `device`."""
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata(), file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if int(metadata["format"]) > FORMAT:
            raise InputError(f"{path} was written by a newer fedlib. Upgrade fedlib to read it.")
        if metadata["crc"] != _crc(metadata["tree"], tensors):
            raise Damaged(f"{path.name} fails its checksum")
    except (SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise Damaged(f"{path.name} cannot be read") from error

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kind, content = next(iter(node.items()))  # `encode` gave it just this one entry
        match kind:
            case "dict":
                return {decode(key): decode(value) for key, value in content}
            case "list":
                return [decode(item) for item in content]
            case "tuple":
                return tuple(decode(item) for item in content)
            case "text":
                return np.array(content)
            case "array":
                return tensors[content].numpy()
            case _:
                return tensors[content].to(device if kind == "resident" else "cpu")

    return decode(json.loads(metadata["tree"]))


def _crc(outline: str, tensors: Mapping[str, torch.Tensor]) -> str:
    crc = zlib.crc32(outline.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)
