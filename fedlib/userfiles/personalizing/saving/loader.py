"""client_model.py, which runs a saved model without fedlib; and a network written as text."""

import ast
import inspect
import re
from collections import OrderedDict
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import nn

from fedlib.userfiles import inputs
from fedlib.userfiles.personalizing.features import likeness
from fedlib.userfiles.personalizing.saving import saved_models

SOURCE = "client_model.py"
Layers = Sequence[tuple[str, str]]  # names and code, such as ("relu1", "ReLU()")

_PLAIN = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Flatten, nn.Linear)
_LOADER = '''"""Loads the models in this folder, without fedlib.

It needs PyTorch, NumPy and safetensors; for a table also pandas, and for image files torchvision.
"""

from collections import OrderedDict

from safetensors.torch import load_file
from torch import nn

# The code that `fedlib predict` runs. `load`, `prepare` and `predict` are at the end.
{shared}

HERE = Path(__file__).parent
ABOUT = verified_record(parsed_record(HERE), HERE)
CLASSES = ABOUT["classes"]  # the label that each output stands for


def model_path(client):
    """One client's file, if it is there and whole."""
    if str(client) not in ABOUT["files"]:
        known = ", ".join(ABOUT["files"])
        raise KeyError(f"There is no client {{client!r}}. The clients are {{known:.300}}.")
    return verified_model(HERE, ABOUT["files"][str(client)], ABOUT)


def load(client, model=None):
    """One client's model, ready to predict. `model` is an empty module to load it into."""
    path = model_path(client)
    if model is None:
        {empty}
    model.load_state_dict(load_file(path))
    return model.eval()


def prepare(samples):
    """New samples, in the form that was trained on, as the models expect them."""
    return checked_input(samples, ABOUT)


def predict(client, samples, model=None):
    """The label that one client's model gives each sample."""
    path = model_path(client)
    x = checked_input(samples, ABOUT, model_note(path, "usual"))
    answers = probabilities(load(client, model), x, range(len(x)), path)
    return [CLASSES[c] for c in answers.argmax(axis=1)]
'''


def loader_source(layers: Layers) -> str:
    """client_model.py, which builds the network if it has these `spelt_layers`."""
    if layers:
        lines = "".join(f"            {name}=nn.{layer},\n" for name, layer in layers)
        empty = f"model = nn.Sequential(OrderedDict(\n{lines}        ))"
    else:
        empty = 'raise ValueError("Give an empty module of the kind that was trained, as `model`.")'
    shared = "\n".join(map(_body, (inputs, likeness, saved_models)))
    return _LOADER.format(empty=empty, shared=shared)


def _body(module: ModuleType) -> str:
    """A module's source, without its docstring and without what it imports from fedlib."""
    without_docstring = inspect.getsource(module).split('"""\n', 1)[1]
    return re.sub(r"^from fedlib\S* import (\([^)]*\)|.*)\n", "", without_docstring, flags=re.M)


def spelt_layers(network: nn.Module) -> Layers:
    """Each layer as code. Empty unless the network is a chain of plain layers."""
    layers = dict(network.named_children())
    whole = type(network) is nn.Sequential and len(layers) == len(network)
    if whole and not _hooked(network) and all(map(_prints_as_code, layers.items())):
        return [(name, repr(layer)) for name, layer in layers.items()]
    return []


def spelt_network(layers: Layers) -> nn.Module:
    """The network with these `spelt_layers`. Their text is parsed, and never run."""
    kinds, built = {kind.__name__: kind for kind in _PLAIN}, OrderedDict[str, nn.Module]()
    for name, text in layers:
        call: Any = ast.parse(text, mode="eval").body
        options = {option.arg: ast.literal_eval(option.value) for option in call.keywords}
        built[name] = kinds[call.func.id](*map(ast.literal_eval, call.args), **options)
    return nn.Sequential(built)


def _prints_as_code(named: tuple[str, nn.Module]) -> bool:
    name, layer = named
    # Words, such as padding=same, are printed without their quotes.
    wordy = isinstance(getattr(layer, "padding", 0), str) or "padding_mode" in repr(layer)
    return name.isidentifier() and type(layer) in _PLAIN and not wordy and not _hooked(layer)


def _hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
