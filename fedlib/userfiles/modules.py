"""What has to be found out about a user's module, or worked around in it."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

_EXTREME = 50.0


def copied(module: nn.Module) -> nn.Module:
    """A deep copy, which also works for the computed weights of weight_norm and pruning."""
    computed = {
        id(value): value.detach()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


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
