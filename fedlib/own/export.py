"""Writing clients' models so that plain PyTorch can load them."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save
from torch import Tensor, nn

from fedlib.errors import InputError
from fedlib.files import csv_text, safe_name

FORMAT = 1
TABLE, ABOUT, SOURCE = "clients.csv", "personalize.json", "client_model.py"

_PLAIN = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Flatten, nn.Linear)
_SOURCE = '''"""Loads the models in this folder. It needs only PyTorch and safetensors."""

import json
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

HERE = Path(__file__).parent
ABOUT = json.loads((HERE / "personalize.json").read_text())
CLASSES = ABOUT["classes"]  # the label that each output stands for


def load(client):
    """One client's model, ready to predict."""
    model = nn.Sequential(OrderedDict(
{layers}
    ))
    model.load_state_dict(load_file(HERE / "models" / ABOUT["files"][str(client)]))
    return model.eval()


def prepare(images):
    """Images like those of x_train, scaled as in training."""
    x = torch.as_tensor(images).float() / ABOUT["white"]
    if x.ndim == 3:
        x = x[:, None]
    elif list(x.shape[1:]) != ABOUT["shape"]:
        x = x.permute(0, 3, 1, 2)
    mean, std = (torch.tensor(ABOUT[key]).view(-1, 1, 1) for key in ("mean", "std"))
    return (x - mean) / std
'''


@dataclass(frozen=True)
class Scale:
    """How pixels become a model's input: (pixel / white - mean) / std, for each channel."""

    shape: tuple[int, int, int]
    white: int
    mean: list[float]
    std: list[float]

    def __call__(self, pixels: np.ndarray) -> Tensor:
        if pixels.shape[1:] != self.shape:
            raise InputError(
                f"These images are {pixels.shape[1:]} (channels, height, width), but the models "
                f"were trained on {self.shape}. Give a batch that is laid out like x_train."
            )
        x = torch.from_numpy(pixels.astype(np.float32, order="C"))
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return x.div_(self.white).sub_(mean).div_(std)


def check_folder(out: Path) -> None:
    """Make the folder, or say why results could not be written there."""
    try:
        (out / "models").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out / "models").close()
    except OSError as error:
        raise _unwritable(out, error) from None


def write(
    out: Path,
    table: pd.DataFrame,
    states: Iterable[dict[str, Tensor]],
    network: nn.Module,
    scale: Scale,
    about: Mapping[str, Any],
) -> None:
    """Write everything aside and then move it in, so that a failure spares an earlier run."""
    check_folder(out)
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".unfinished-") as scratch:
            stage, files = Path(scratch), {}
            for number, (client, state) in enumerate(zip(table["client"], states, strict=True)):
                path = stage / f"{safe_name(client)}.safetensors"
                if path.exists():  # "A" and "a", where the file system ignores case
                    path = path.with_stem(f"{path.stem}~{number}")
                tensors = {key: tensor.cpu().contiguous() for key, tensor in state.items()}
                path.write_bytes(save(tensors, {"format": "pt"}))
                files[client] = path.name
            record = {"format": FORMAT, **about, **asdict(scale), "files": files}
            texts = {
                SOURCE: _source(network),
                ABOUT: json.dumps(record, indent=1, default=str) + "\n",
                TABLE: csv_text(table),  # moved last: it marks the folder as finished
            }
            for name, text in texts.items():
                (stage / name).write_text(text, encoding="utf-8", newline="\n")

            _clear(out)
            for name in files.values():
                (stage / name).replace(out / "models" / name)
            for name in filter(texts.get, texts):
                (stage / name).replace(out / name)
    except OSError as error:
        raise _unwritable(out, error) from None


def _clear(out: Path) -> None:
    """Remove what an earlier run wrote here, and nothing else."""
    try:
        earlier = set(json.loads((out / ABOUT).read_bytes())["files"].values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return
    models = [path for path in (out / "models").iterdir() if path.name in earlier]
    for path in (out / TABLE, out / SOURCE, *models):
        path.unlink(missing_ok=True)


def _source(network: nn.Module) -> str:
    """A script that rebuilds the built-in CNN; empty for a module that it cannot spell out."""
    layers = dict(network.named_children())
    if type(network) is not nn.Sequential or len(layers) != len(network):
        return ""
    if not all(name.isidentifier() and type(layer) in _PLAIN for name, layer in layers.items()):
        return ""
    lines = (f"        {name}=nn.{layer!r}," for name, layer in layers.items())
    return _SOURCE.format(layers="\n".join(lines))


def _unwritable(out: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {out} ({error.strerror}). Choose another folder.")
