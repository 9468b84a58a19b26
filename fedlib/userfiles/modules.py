"""What has to be found out about a user's module, or worked around in it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from fedlib.cohort.layout import copied
from fedlib.errors import InputError
from fedlib.seeds import drawing_from, torch_stream

_EXTREME = 50.0


def usable(module: nn.Module, x: Tensor, rng: np.random.Generator) -> nn.Module:
    """A copy that is known to take these samples, in both modes and one at a time.

    Lazy layers get their weights here. A module that fails is refused before any training.
    """
    module = getattr(module, "_orig_mod", module)  # without torch.compile
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = nn.Sequential(OrderedDict(module=module.module))  # the same keys, on one device
    module = copied(module).to(x.device, x.dtype)
    with drawing_from(torch_stream(rng, x.device)):
        _try(module, x[:2], training=False)
        trial = copied(module)  # training mode changes running statistics
        has_norm = any(isinstance(part, _BatchNorm) for part in trial.modules())
        _try(trial, x[:1], training=False)
        _try(trial, x[:2], training=True)
        if not has_norm:  # BatchNorm is never trained on a batch of one
            _try(trial, x[:1], training=True)
    if gives_probabilities(module, lambda: module(x[:2].clone())):
        raise InputError(
            "The module gives probabilities, and training needs logits. Remove its last softmax "
            "or sigmoid."
        )
    return module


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
            "classes]: turn off auxiliary outputs (aux_logits=False), and avoid a bare squeeze()."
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
    if not bounded(lambda layer, *_: ran.append(layer)) or not ran:
        return False

    def extreme(value: float) -> Callable[[nn.Module, object, Tensor], Tensor]:
        return lambda layer, _, out: torch.full_like(out, value) if layer is ran[-1] else out

    return bounded(extreme(_EXTREME)) and bounded(extreme(-_EXTREME))


def infinite_constants(module: nn.Module) -> dict[str, Tensor]:
    """The tensors that are never trained and hold infinities, such as attention masks."""
    return {
        key: tensor.detach().clone()
        for key, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and not tensor.requires_grad and tensor.isinf().any()
    }


def with_constants(module: nn.Module, constants: Mapping[str, Tensor], saved: bool) -> nn.Module:
    """Put these tensors into the module's state dict, or keep them out of it."""
    for key, tensor in constants.items():
        path, _, name = key.rpartition(".")
        owner = module.get_submodule(path)
        delattr(owner, name)
        owner.register_buffer(name, tensor.clone(), persistent=saved)
    return module
