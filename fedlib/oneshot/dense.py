"""DENSE (Zhang et al., 2022): distil an ensemble into one student on images that it invents.

Each round trains a fresh generator against the teachers, adds its best batch to a growing pool,
and trains the student on the pool. No real image is used.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fedlib.oneshot.augmentation import augment
from fedlib.seeds import drawing_from
from fedlib.validation import Count, Positive, Rate, check_fields

# A network with this many parameters is too large to keep in a graph beside the other teachers.
# The small networks have under a third of this.
_LARGE = 500_000


@dataclass(frozen=True)
class Recipe:
    """DENSE's settings. The defaults are those of the example in the DeDES authors' code."""

    rounds: Count = 200
    """In each round a new generator adds one batch of images to a pool, and the student then
    trains on the pool."""
    steps: Count = 30
    """The generator's updates in a round."""
    batch: Annotated[int, Field(ge=2)] = 256
    """Images in a batch, for the generator and the student. BatchNorm cannot train on one."""
    latent: Count = 256
    """The length of the random vector from which the generator makes an image."""
    width: Count = 64
    """The channels of the generator's last block. The others have twice as many."""
    generator_lr: Positive = 1e-3
    """The generator's learning rate, with Adam."""
    bn_weight: Rate = 1.0
    """The weight of the loss that asks for images whose statistics match those in the teachers'
    BatchNorm layers."""
    boundary_weight: Rate = 1.0
    """The weight of the loss that asks for images on which student and teachers still disagree."""
    padding: NonNegativeInt = 4
    """An image is padded by this many pixels, and then cropped back to its size at random."""
    crop_pool: bool = True
    """Whether the student's images are cropped too, as the authors do for CIFAR. The generator's
    always are."""
    passes: Count = 1
    """The student's passes over the pool in a round."""
    student_lr: Positive = 0.005
    """The student's learning rate, with SGD."""
    temperature: Positive = 20.0
    """Logits are divided by this before the student's probabilities are compared with the
    teachers'. Higher gives the unlikely classes more say."""

    def __post_init__(self) -> None:
        check_fields(self, "DENSE's ")


class Generator(nn.Module):
    """Maps normal noise to images with pixels in 0..1."""

    def __init__(self, shape: Sequence[int], latent: int, width: int) -> None:
        super().__init__()
        channels, self.height, self.breadth = shape
        # The image starts at a quarter of its size, and is doubled twice.
        self.seed_shape = (2 * width, math.ceil(self.height / 4), math.ceil(self.breadth / 4))
        self.project = nn.Linear(latent, torch.Size(self.seed_shape).numel())
        self.blocks = nn.Sequential(
            nn.BatchNorm2d(2 * width),
            *_upsampling(2 * width, 2 * width),
            *_upsampling(2 * width, width),
            nn.Conv2d(width, channels, 3, padding=1),
            nn.Sigmoid(),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.BatchNorm2d):
                mean = 1.0 if isinstance(layer, nn.BatchNorm2d) else 0.0
                nn.init.normal_(layer.weight, mean, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, noise: Tensor) -> Tensor:
        x = self.project(noise).unflatten(1, self.seed_shape)
        x = self.blocks(x.contiguous(memory_format=torch.channels_last))
        return x[:, :, : self.height, : self.breadth]


def _upsampling(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Upsample(scale_factor=2),
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.2),
    ]


class Teacher(nn.Module):
    """The unweighted mean of the clients' logits. It freezes the modules that it is given."""

    def __init__(self, clients: Sequence[nn.Module]) -> None:
        super().__init__()
        self.clients = nn.ModuleList(clients)
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([client(x) for client in self.clients]).mean(dim=0)

    def with_bn_loss(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and how far the batch's statistics are from those BatchNorm remembers."""
        logits = []
        gaps = [x.new_zeros(())]  # so that models without BatchNorm give a loss of zero
        for client in self.clients:
            own_logits, own_gaps = _within_memory(client, partial(_with_gaps, client), x)
            logits.append(own_logits)
            gaps += own_gaps
        return torch.stack(logits).mean(dim=0), torch.stack(gaps).sum()


def _with_gaps(client: nn.Module, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A client's logits, and each BatchNorm's distance from the batch's statistics."""
    gaps = []

    def measure(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].contiguous()
        mean = features.mean(dim=(0, 2, 3))
        variance = (features - mean[:, None, None]).square().mean(dim=(0, 2, 3))
        gaps.append((mean - layer.running_mean).norm() + (variance - layer.running_var).norm())

    with ExitStack() as hooks:
        for layer in client.modules():
            if isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_pre_hook(measure))
        return client(x), gaps


def _within_memory(network: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`forward(x)`, without keeping a large network's activations in memory.

    The backward pass computes them again, so it holds those of only one network at a time.
    """
    if sum(weight.numel() for weight in network.parameters()) < _LARGE:
        return forward(x)
    return checkpoint(forward, x, use_reentrant=False, preserve_rng_state=False)


def divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """T² KL(softmax(teacher / T) ‖ softmax(student / T)) for each sample."""
    log_p = F.log_softmax(teacher / temperature, dim=1)
    log_q = F.log_softmax(student / temperature, dim=1)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(dim=1)


def boundary_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """Rewards images on which the student still predicts another class than the teacher."""
    disagree = teacher.argmax(dim=1) != student.argmax(dim=1)
    return -(divergence(teacher, student) * disagree).mean()


class Synthetic(NamedTuple):
    images: Tensor  # [batch, C, H, W], pixels in 0..1
    labels: Tensor  # the class that each image was asked to show
    losses: Tensor  # cross-entropy, BatchNorm and boundary terms, unweighted


@dataclass(frozen=True)
class Dense:
    """One distillation problem. `mean` and `std` standardise 0..1 pixels as the clients did."""

    teacher: Teacher
    shape: tuple[int, ...]
    classes: int
    mean: Tensor
    std: Tensor
    recipe: Recipe

    def standardise(self, images: Tensor) -> Tensor:
        x = (images - self.mean.view(-1, 1, 1)) / self.std.view(-1, 1, 1)
        return x.contiguous(memory_format=torch.channels_last)

    def optimiser(self, student: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(student.parameters(), self.recipe.student_lr, momentum=0.9)

    def synthesise(self, student: nn.Module, generator: torch.Generator) -> Synthetic:
        """Train a fresh generator and its noise, and return the batch with the lowest loss."""
        recipe, device = self.recipe, generator.device
        with drawing_from(generator), device:
            network = Generator(self.shape, recipe.latent, recipe.width)
            noise = torch.randn(recipe.batch, recipe.latent, requires_grad=True)
            labels = torch.randint(self.classes, (recipe.batch,))
        trained = [noise, *network.parameters()]
        adam = torch.optim.Adam(trained, recipe.generator_lr, betas=(0.5, 0.999), fused=True)
        weights = torch.tensor([1.0, recipe.bn_weight, recipe.boundary_weight], device=device)
        best_images = torch.zeros(recipe.batch, *self.shape, device=device)
        best_losses = torch.full((3,), torch.inf, device=device)
        lowest = torch.full((), torch.inf, device=device)
        student.eval()
        for _ in range(recipe.steps):
            images = network(noise)
            x = self.standardise(augment(images, recipe.padding, generator))
            logits, bn_loss = self.teacher.with_bn_loss(x)
            boundary = boundary_loss(logits, _within_memory(student, student, x))
            losses = torch.stack([F.cross_entropy(logits, labels), bn_loss, boundary])
            loss = weights @ losses
            better = loss < lowest  # stays a tensor, so a GPU never waits for the host
            best_images = torch.where(better, images.detach(), best_images)
            best_losses = torch.where(better, losses.detach(), best_losses)
            lowest = torch.where(better, loss.detach(), lowest)
            adam.zero_grad()
            loss.backward(inputs=trained)
            adam.step()
        return Synthetic(best_images, labels, best_losses)

    def distil(
        self,
        student: nn.Module,
        optimiser: torch.optim.Optimizer,
        pool: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """Train the student, in place, to imitate the teacher on `pool`. Returns the mean loss."""
        losses = []
        student.train()
        for x in self._batches(pool, generator):
            with torch.no_grad():
                target = self.teacher(x)
            with drawing_from(generator):  # for dropout
                loss = divergence(target, student(x), self.recipe.temperature).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def _batches(self, pool: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        padding = self.recipe.padding if self.recipe.crop_pool else 0
        for _ in range(self.recipe.passes):
            order = torch.randperm(len(pool), generator=generator, device=pool.device)
            for batch in order.split(self.recipe.batch):
                yield self.standardise(augment(pool[batch], padding, generator))
