"""What is frozen in a user's module, and how a frozen layer is kept from learning statistics."""

from collections.abc import Iterator

from torch import Tensor, nn


def frozen_layers(module: nn.Module, frozen: bool = False) -> Iterator[nn.Module]:
    """The parts none of whose parameters is trained.

    A part without parameters, such as `BatchNorm2d(8, affine=False)`, is `frozen` if the part
    around it is.
    """
    if parameters := list(module.parameters()):
        frozen = not any(parameter.requires_grad for parameter in parameters)
    if frozen:
        yield module
    for child in module.children():
        yield from frozen_layers(child, frozen)


def frozen_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that are not trained and the buffers of frozen layers, by state dict key."""
    frozen = {id(tensor) for tensor in module.parameters() if not tensor.requires_grad}
    for layer in frozen_layers(module):
        frozen.update(id(buffer) for buffer in layer.buffers(recurse=False))
    state = module.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in state.items() if id(tensor) in frozen}


def hold_statistics(module: nn.Module) -> None:
    """Keep each frozen layer that has buffers in evaluation mode, whatever `train` is told.

    `requires_grad=False` alone does not stop BatchNorm from updating its mean and variance.
    Dropout has no buffers, so it stays on.
    """
    module.train()  # an override of it may freeze parameters
    for layer in frozen_layers(module):
        if layer.training and list(layer.buffers(recurse=False)):
            vars(layer)["train"] = _StaysInEvaluation(layer)
            layer.training = False


def release_statistics(module: nn.Module) -> None:
    """Undo `hold_statistics`."""
    for layer in module.modules():
        if isinstance(layer.train, _StaysInEvaluation):
            del vars(layer)["train"]


class _StaysInEvaluation:
    """Takes the place of one layer's `train` method.

    Only the method is replaced, because layers are recognised by their class when clients'
    networks are stacked into one.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.layer).train(self.layer, mode)
        self.layer.training = False
        return self.layer
