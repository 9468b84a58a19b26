"""PEFT's adapter folders, which hold changes to a base model that is kept elsewhere."""

import json
from pathlib import Path

from fedlib.errors import InputError
from fedlib.userfiles.selecting.heads import Shapes

CONFIG = "adapter_config.json"


def is_adapter(weights: Path) -> bool:
    """Whether PEFT saved this file."""
    return weights.stem == "adapter_model" and weights.with_name(CONFIG).is_file()


def whole_layers(weights: Path, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The shapes of the layers that an adapter holds whole: those in its `modules_to_save`.

    Its other tensors, such as LoRA's two factors, are no layers, so none is the classifier.
    """
    config = weights.with_name(CONFIG)
    try:
        names = json.loads(config.read_bytes()).get("modules_to_save") or []
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{config} cannot be read ({error}). Copy or save it again.") from None
    # PEFT keeps each module whose name ends in one of these, with everything inside it.
    return {key: shape for key, shape in shapes.items() if any(f"{n}." in key for n in names)}
