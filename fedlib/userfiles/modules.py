"""What has to be found out about a user's module, or worked around in it."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from fedlib.cohort.layout import copied
from fedlib.errors import InputError
from fedlib.seeds import drawing_from, torch_stream
from fedlib.userfiles.frozen import frozen_tensors, hold_statistics, release_statistics

_EXTREME = 50.0


def usable(module: nn.Module, x: Tensor, rng: np.random.Generator) -> nn.Module:
    """A copy that is known to take these samples, in both modes and one at a time.

    Lazy layers get their weights here, and frozen ones stop learning statistics. A module that
    fails is refused before any training.
    """
    module = getattr(module, "_orig_mod", module)  # without torch.compile
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = nn.Sequential(OrderedDict(module=module.module))  # the same keys, on one device
    module = copied(module).to(x.device, x.dtype)
    with drawing_from(torch_stream(rng, x.device)):
        _try(module, x[:2], training=False)
        hold_statistics(module)
        trial = copied(module)  # training mode changes running statistics
        has_norm = any(isinstance(part, _BatchNorm) for part in trial.modules())
        _try(trial, x[:1], training=False)
        _try(trial, x[:2], training=True)
        if not has_norm:  # BatchNorm is never trained on a batch of one
            _try(trial, x[:1], training=True)
    _check_frozen(frozen_tensors(module), trial.state_dict())
    if gives_probabilities(trial.eval(), lambda: trial(x[:2].clone())):
        raise InputError(
            "The module gives probabilities, and training needs logits. Remove its last softmax "
            "or sigmoid."
        )
    return module


def _check_frozen(frozen: Mapping[str, Tensor], after_running: Mapping[str, Tensor]) -> None:
    for key, tensor in frozen.items():
        if tensor.isnan().any():
            raise InputError(f"The module's frozen {key} holds NaN. Load its weights again.")
        if not tensor.equal(after_running[key]):
            raise InputError(
                f"The module's {key} is frozen, but its layer changes it whenever it runs. Make "
                "the layer leave it alone in evaluation mode, or unfreeze the layer."
            )


def _try(module: nn.Module, x: Tensor, training: bool) -> None:
    when = f"In {'training' if training else 'evaluation'} mode, on a batch of {len(x)},"
    try:
        module.train(training)
        with torch.set_grad_enabled(training):
            logits = module(x.clone())
        if isinstance(logits, Tensor) and logits.requires_grad:
            logits.sum().backward()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{when} the module cannot take samples of shape {tuple(x.shape[1:])} "
            f"({type(error).__name__}: {error}). Size its layers for this data, and any batch."
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(x):
        got = (
            f"the shape {tuple(logits.shape)}"
            if isinstance(logits, Tensor)
            else f"a {type(logits).__name__}"
        )
        raise InputError(
            f"{when} the module returns {got}. It must return one tensor of logits, [samples, "
            "classes]: turn off auxiliary outputs (aux_logits=False), avoid a bare squeeze(), and "
            "wrap a Transformers model in a module that returns its `.logits`."
        )


@torch.no_grad()
def gives_probabilities(module: nn.Module, run: Callable[[], Tensor]) -> bool:
    """Whether the scores that `run` gets from the module are probabilities, and not logits.

    Logits can lie on 0..1 by chance. Only probabilities stay there when the last layer's output is
    replaced by extreme values.
    """
    layers = [part for part in module.modules() if isinstance(part, nn.Linear | _ConvNd)]

    def bounded(replacement: Callable[[nn.Module, object, Tensor], Tensor | None]) -> bool:
        hooks = [layer.register_forward_hook(replacement) for layer in layers]
        try:
            scores = run()
        finally:
            for hook in hooks:
                hook.remove()
        return bool(((scores >= 0) & (scores <= 1)).all())

    ran: list[nn.Module] = []

    def record(layer: nn.Module, _inputs: object, _output: Tensor) -> None:
        ran.append(layer)

    if not bounded(record) or not ran:
        return False

    def extreme(value: float) -> Callable[[nn.Module, object, Tensor], Tensor]:
        return lambda layer, _, out: torch.full_like(out, value) if layer is ran[-1] else out

    return bounded(extreme(_EXTREME)) and bounded(extreme(-_EXTREME))


def constant_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The tensors that no method may change or average: frozen ones, and masks of infinities."""
    masks = {
        key: tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and not tensor.requires_grad and tensor.isinf().any()
    }
    return {key: value.detach().clone() for key, value in (frozen_tensors(module) | masks).items()}


def with_constants(module: nn.Module, constants: Collection[str], saved: bool) -> nn.Module:
    """Keep these tensors out of the module's state dict, or make it an ordinary module again.

    A client's row is made from the state dict, so what is left out of it reaches no method, and is
    held once for all clients. The layers keep their parameters, since their code may look for them.
    """
    if saved:
        release_statistics(module)
        vars(module).pop("state_dict", None)
        vars(module).pop("load_state_dict", None)
    elif constants:
        vars(module)["state_dict"] = partial(_state_without, module, set(constants))
        vars(module)["load_state_dict"] = partial(
            type(module).load_state_dict, module, strict=False
        )
    return module


def _state_without(module: nn.Module, keys: set[str], **options: Any) -> dict[str, Tensor]:
    state = type(module).state_dict(module, **options)
    return {key: tensor for key, tensor in state.items() if key not in keys}
