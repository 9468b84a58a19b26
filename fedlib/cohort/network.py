"""An architecture, ready to run any cohort of its models."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedlib.cohort.batches import Batch
from fedlib.cohort.devices import MEMORY_REMEDY, memory, share_of
from fedlib.cohort.graphs import Graphs
from fedlib.cohort.layers import Pass
from fedlib.cohort.layout import Layout
from fedlib.cohort.losses import LocalBatch, Loss, Outputs, cross_entropy
from fedlib.cohort.precision import Precision, check_precision, computing_in
from fedlib.cohort.stacking import Stacked
from fedlib.cohort.tracing import Unstackable
from fedlib.errors import InputError
from fedlib.seeds import drawing_from

_CPU_ACTIVATIONS = 6_000_000  # floats a step; beyond this the caches miss
_CPU_WEIGHTS = 4_000_000
_RECORDED_FLOATS = 2**29  # a larger step keeps a card busy without a graph


class UnstackedWarning(UserWarning):
    """A module has no stacked form, so its clients run one by one."""


class Question(NamedTuple):
    """What a gradient is asked of: weights, buffers to update, a batch and the dropout streams."""

    w: Tensor
    buffers: dict[str, Tensor]
    batch: Batch
    generators: Sequence[torch.Generator]
    loss: Loss | None = None  # by default, cross-entropy
    state: Mapping[str, Tensor] = {}


class Network(Layout):
    """A module with its flat layout, on the device and with the dtype of `example`.

    The module is stacked if it can be, and otherwise (or with `stack=False`) run client by client.
    With `precision="bfloat16"`, its layers compute with shorter numbers: see `precision.py`.

    Attributes:
        stacked: Whether cohorts run as one network.
        fused: Whether all of its convolutions run in our own CPU kernels.
        threaded: Whether threads may each take some of a cohort's clients.
        why_not_stacked: The reason if they do not.
        signature: Equal for networks whose clients can share a cohort.
        head: The name of the last linear layer that runs, or failing that the last layer.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        *,
        stack: bool = True,
        precision: Precision = "float32",
    ) -> None:
        check_precision(precision, example.device)
        super().__init__(module, example.device, example.dtype)
        self.precision = precision
        # Noise, since a blank example could hide a difference between the two forms.
        noise = torch.randn(3, *example.shape[1:], generator=torch.Generator().manual_seed(0))
        probe = noise.to(example)
        self._inspect(probe)
        self.signature = (
            f"{self.template!r} {self.trainable} {probe.shape} {self.dtype} {precision}"
        )
        self._stacked: Stacked | None = None
        self.why_not_stacked = self._stack(probe) if stack else "it was not asked to be"
        self.threaded = self.fused
        self._graphs = Graphs()
        if stack and not self.stacked:
            name = type(module).__name__
            message = f"{name} runs one client at a time, which is slower: {self.why_not_stacked}."
            warnings.warn(message, UnstackedWarning, stacklevel=2)

    @property
    def stacked(self) -> bool:
        return self._stacked is not None

    @property
    def fused(self) -> bool:
        return self._stacked is not None and self._stacked.fused

    @property
    def copied_floats(self) -> int:
        """How much of `constants` a pass copies for each client. Only a stacked one does."""
        return sum(map(torch.numel, self.constants.values())) if self.stacked else 0

    def training_floats(self, batch_size: int) -> int:
        """A bound on what a client in training holds: every layer's output, and eight models."""
        written = self.activations
        if self._stacked is not None:  # a dense block on a card writes under a third of its own
            written -= 2 * self._stacked.in_dense_blocks // 3
        return written * batch_size + 8 * self.size + self.copied_floats

    def _inspect(self, probe: Tensor) -> None:
        """Run the module once, to find its head and how much memory a sample takes."""
        self.activations, self.head = probe[0].numel(), list(self.layers)[-1]
        names = {part: name for name, part in self.template.named_modules()}

        def record(part: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                self.activations += output.numel() // len(probe)
            if isinstance(part, nn.Linear) and names[part] in self.layers:
                self.head = names[part]

        watched = [part for part in names if isinstance(part, nn.Linear) or not [*part.children()]]
        hooks = [part.register_forward_hook(record) for part in watched]
        try:
            with torch.no_grad():
                self.template.eval()
                logits = self.template(probe.clone())
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The module cannot take samples of shape {tuple(probe.shape[1:])}: {error}. "
                "Size its layers for this data."
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(probe):
            raise InputError("The module must return one tensor of logits, [samples, classes].")
        self.classes = logits.shape[1]

    def _stack(self, probe: Tensor) -> str:
        """Adopt the stacked form if it exists and agrees with the module; else say why not."""
        try:
            if any(key != owner for key, owner in self.owner.items()):
                raise Unstackable("it ties weights")
            stacked = Stacked(self.template, probe, own_kernels=self.precision == "float32")
            if not probe.is_meta:
                self._check_stacked_form(probe)
        except Exception as error:  # tracing runs the user's code, which may raise anything
            return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        self._stacked = stacked
        return ""

    def _check_stacked_form(self, probe: Tensor) -> None:
        """Compare both forms in float64, where rounding cannot pass for a difference or hide one.

        The weights are perturbed, since a layer that starts at zero hides all that precedes it.
        """
        x = probe.to("cpu", torch.float64)
        twin = Network(self.template, x, stack=False)
        row = twin.flatten(twin.template)
        noise = torch.rand(len(row), generator=torch.Generator().manual_seed(0)) / 5 - 0.1
        row = torch.where(row == 0, noise * ~twin.counters, row * (1 + noise))[None]
        real = torch.ones(1, len(x), dtype=torch.bool)
        batch = Batch(x[None], torch.arange(len(x))[None] % self.classes, [len(x)], real)

        def behaviour() -> dict[str, Tensor]:
            buffers = {key: view.clone() for key, view in twin.views(row, twin.buffers).items()}
            outputs = twin.outputs(twin.views(row, twin.owner), batch.x).logits
            masks = [torch.Generator().manual_seed(0)]
            loss, gradient = twin.gradient(Question(row, buffers, batch, masks))
            return {"outputs": outputs, "losses": loss, "gradients": gradient} | buffers

        expected = behaviour()
        twin._stacked = Stacked(twin.template, x)
        for name, got in behaviour().items():
            tolerance = 1e-7 * float(expected[name].nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(got, expected[name], rtol=0, atol=tolerance):
                raise Unstackable(f"its stacked form gives other {name}")

    def outputs(
        self,
        tensors: Mapping[str, Tensor],
        x: Tensor,
        batch: Batch | None = None,
        generators: Sequence[torch.Generator] = (),
    ) -> Outputs:
        """What G models make of samples [G or 1, B, ...]. Given their `batch`, it trains."""
        with computing_in(self.precision):
            features, logits = self._outputs(tensors, x, batch, generators)
        return Outputs(None if features is None else features.to(self.dtype), logits.to(self.dtype))

    def _outputs(
        self,
        tensors: Mapping[str, Tensor],
        x: Tensor,
        batch: Batch | None,
        generators: Sequence[torch.Generator],
    ) -> Outputs:
        clients = len(tensors[self.trainable[0]])
        if self._stacked is not None:
            for_each = {
                key: tensor.expand(clients, *tensor.shape).contiguous()
                for key, tensor in self.constants.items()
            }
            on = Pass({**for_each, **tensors}, clients, batch, generators)
            logits = self._stacked(on, x)
            return Outputs(on.read[self.head].mT if self.head in on.read else None, logits.mT)
        self.template.train(batch is not None)
        apart = {key: tensor.unbind() for key, tensor in tensors.items()}
        head, read, features, outputs = self.template.get_submodule(self.head), [], [], []
        with head.register_forward_pre_hook(lambda _, inputs: read.extend(inputs)):
            for client, samples in enumerate(x.expand(clients, *x.shape[1:])):
                own = {key: parts[client] for key, parts in apart.items()}
                real = samples[: None if batch is None else batch.counts[client]].clone()
                with drawing_from(generators[client]) if generators else nullcontext():
                    outputs.append(torch.func.functional_call(self.template, own, (real,)))
                features += read[-1:]
                read.clear()

        def padded(parts: list[Tensor]) -> Tensor:
            return torch.stack([F.pad(p.T, (0, x.shape[1] - len(p))) for p in parts]).mT

        linear = isinstance(head, nn.Linear) and {rows.ndim for rows in features} == {2}
        return Outputs(padded(features) if linear else None, padded(outputs))

    def gradient(self, question: Question) -> tuple[Tensor, Tensor]:
        """Each client's loss and gradient."""
        if self._can_record(question):
            # A graph's memory stays taken, so graphs get only a sixteenth of our share of the card.
            room = min(_RECORDED_FLOATS, share_of(self.device) // 16 // self.dtype.itemsize)
            clients, width = question.batch.y.shape
            if clients * self.training_floats(width) <= room:
                return self._graphs.answer(self._gradient, question, room // 2)
        return self._gradient(question)

    def _can_record(self, question: Question) -> bool:
        """Whether a pass is always the same operations, on the card that PyTorch would record."""
        if self._stacked is None or self._stacked.draws or question.loss:
            return False
        return self.device.type == "cuda" and self.device.index == torch.cuda.current_device()

    @torch.enable_grad()
    def _gradient(self, question: Question) -> tuple[Tensor, Tensor]:
        """Clients share no term, so one backward pass serves all."""
        w, buffers, batch, generators, own_loss, state = question
        leaves = self.views(w.detach(), self.trainable)
        inputs = [leaf.requires_grad_() for leaf in leaves.values()]

        def forward(batch: Batch) -> Outputs:
            return self.outputs(leaves | buffers, batch.x, batch, generators)

        if own_loss is None:
            losses = cross_entropy(forward(batch).logits, batch.y)
        else:
            inputs.append(w.detach().requires_grad_())
            losses = own_loss(LocalBatch(inputs[-1], state, batch, generators, forward))
            if getattr(losses, "shape", None) not in (batch.y.shape, (len(w), 1)):
                raise InputError(
                    f"The loss gave a shape of {tuple(getattr(losses, 'shape', ()))}. Return each "
                    f"sample's loss, as [clients, batch]: here {tuple(batch.y.shape)}."
                )
        loss = (losses * batch.shares).sum(1)
        grads: Any = torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)
        gradient = w.new_empty(len(w), self.P)
        parts = list(self.views(gradient, self.trainable).values())
        torch._foreach_copy_(parts, grads[: len(parts)])
        return loss.detach(), gradient if own_loss is None else gradient.add_(grads[-1])


def cohort_size(net: Network, batch_size: int) -> int:
    """How many clients run at a time. On a card, as many as fill half of our share of it."""
    activations = net.activations * batch_size
    if net.device.type == "cuda":
        room, each = share_of(net.device), 4 * net.training_floats(batch_size)
        if each > room:
            raise InputError(
                f"One client takes about {each / 2**20:,.0f} MiB at a batch size of {batch_size}, "
                f"and this process's share of the GPU's free memory is {room / 2**20:,.0f}. "
                f"{MEMORY_REMEDY}"
            )
        # Another cohort size gives slightly other results. So that small changes of load do not,
        # the share is rounded up to eighths of the card, but by no more than a quarter of itself.
        eighth = memory(net.device) // 8
        room = min(math.ceil(room / eighth) * eighth, room * 5 // 4)
        return max(1, min(1024, room // 2 // each))
    if net.fused:  # most of its activations are never written
        activations //= 4
    weights = net.size + net.copied_floats
    return max(1, min(64, _CPU_ACTIVATIONS // activations, _CPU_WEIGHTS // weights))
