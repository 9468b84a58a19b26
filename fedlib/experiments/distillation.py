"""DENSE distils a market into one student: the profile's section, the job and its result."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from safetensors.torch import load_file
from torch import Tensor, nn

from fedlib.experiments.markets import PARTITIONS, MarketJob
from fedlib.experiments.markets.settings import MarketTraining, Models, Partitions
from fedlib.models import build
from fedlib.oneshot.dense import Dense, Recipe, Teacher
from fedlib.oneshot.market import Predictions
from fedlib.runs import store
from fedlib.runs.job import INFERENCE, Cost, Job, Memory, Workspace
from fedlib.runs.profile import BaseProfile, Section
from fedlib.seeds import stream, torch_stream

_SHOWN = 256  # synthetic images kept for display
_GENERATOR = 4  # the generator costs about so many client models, if its width suits theirs
_TEST_BATCH = 256


class DenseSection(Section):
    """DENSE trains one model, the student, to imitate all of a market's models, its teachers. It
    uses no real images: a generator network invents them. The defaults are the published ones,
    apart from the dataset and the model."""

    dataset: str | None = None
    """The dataset. `null` takes the one at the top of the profile."""
    model: Annotated[Models, Field(max_length=1)] = ("lenet",)
    """The architecture of the teachers and the student. There can be only one, because the table
    also shows the mean of the teachers' weights."""
    m: Annotated[int, Field(ge=2)] = 5
    """The number of clients, and so of teachers."""
    partitions: Partitions = PARTITIONS
    """The ways of dealing the data out to the clients."""
    training: MarketTraining = MarketTraining()
    """How the teachers train."""
    recipe: Recipe = Recipe()
    """How the generator and the student train."""


class DenseProfile(BaseProfile):
    dense: DenseSection
    """Replacing a market by one model, in notebook 07 (DeDES's Table 8)."""


@dataclass(frozen=True, eq=False)
class Distilled:
    """Accuracies are percentages. The student's is that of the last round."""

    teacher_accuracy: float
    student_accuracy: float
    validation_curve: np.ndarray  # [rounds], the student's; NaN without validation images
    losses: np.ndarray  # [rounds, 4]: the generator's three terms, then the student's loss
    images: np.ndarray  # the newest synthetic ones, [n, C, H, W] in 0..1
    labels: np.ndarray  # the classes that they were asked to show


@dataclass(frozen=True)
class DenseJob(Job[Distilled]):
    """A student of the market's first architecture learns from all of its models."""

    market: MarketJob
    recipe: Recipe

    def needs(self) -> list[Job]:
        return [self.market]

    def describe(self) -> dict[str, Any]:
        return self.market.describe() | {"method": "DENSE"}

    def cost(self) -> Cost:
        recipe, m = self.recipe, self.market.m
        # Each step of synthesis runs the m teachers, the student and the generator on a batch.
        synthesis = recipe.rounds * recipe.steps * recipe.batch * (m + 1 + _GENERATOR)
        # The pool grows by a batch each round. The student trains on it, and the teachers predict.
        pool_images = recipe.passes * recipe.batch * recipe.rounds * (recipe.rounds + 1) / 2
        distillation = pool_images * (1 + INFERENCE * m)
        samples = int(synthesis + distillation)
        # The graphs of one teacher and of the student are held at once.
        memory = Memory(2, recipe.batch, models=m, images=recipe.rounds * recipe.batch)
        return Cost(self.market.model[0], self.market.dataset, samples, bytes=2**21, memory=memory)

    def run(self, work: Workspace) -> None:
        market, data = work.result(self.market), self.market.data()
        seed, device = self.market.seed, work.device

        def module(name: str, weights: dict[str, Tensor] | None) -> nn.Module:
            built = build(name, data.shape, data.classes, stream(seed, "student"))
            if weights is not None:
                built.load_state_dict(weights)
            return built.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        @torch.no_grad()
        def accuracy(model: nn.Module, on: Predictions) -> float:
            if not len(on.indices):
                return np.nan
            model.eval()
            batches = np.array_split(on.indices, math.ceil(len(on.indices) / _TEST_BATCH))
            answers = [model(data.images(batch).to(device)).argmax(dim=1) for batch in batches]
            return on.accuracy(torch.cat(answers).cpu().numpy())

        uploads = zip(market.architectures, market.files, strict=True)
        teacher = Teacher([module(name, load_file(file)) for name, file in uploads])
        mean = torch.tensor(data.mean, device=device)
        std = torch.tensor(data.std, device=device)
        dense = Dense(teacher, data.shape, data.classes, mean, std, self.recipe)

        state: dict[str, Any] = work.resume() or {"images": [], "labels": [], "history": []}
        student = module(self.market.model[0], state.get("student"))
        optimiser = dense.optimiser(student)
        if "velocity" in state:  # a resumed run goes on with its momentum
            for weight, velocity in zip(student.parameters(), state["velocity"], strict=True):
                buffer = torch.empty_like(weight).copy_(velocity)
                optimiser.state[weight]["momentum_buffer"] = buffer
        state["images"] = [batch.to(device) for batch in state["images"]]

        for done in range(len(state["history"]), self.recipe.rounds):
            generator = torch_stream(stream(seed, "dense", done), device)
            batch = dense.synthesise(student, generator)
            state["images"].append(batch.images.contiguous())
            state["labels"].append(batch.labels.cpu())
            loss = dense.distil(student, optimiser, torch.cat(state["images"]), generator)
            validation = accuracy(student, market.validation)
            state["history"].append(np.array([validation, *batch.losses.tolist(), float(loss)]))
            state["student"] = dict(student.state_dict())
            state["velocity"] = [
                optimiser.state[w]["momentum_buffer"] for w in student.parameters()
            ]
            work.checkpoint(state)
            work.progress((done + 1) / self.recipe.rounds)

        history = np.stack(state["history"])
        result = Distilled(
            teacher_accuracy=accuracy(teacher, market.test),
            student_accuracy=accuracy(student, market.test),
            validation_curve=history[:, 0],
            losses=history[:, 1:],
            images=torch.cat(state["images"])[-_SHOWN:].cpu().numpy(),
            labels=torch.cat(state["labels"])[-_SHOWN:].numpy(),
        )
        work.save("distilled", vars(result))

    def load(self, folder: Path) -> Distilled:
        result = Distilled(**store.load(folder / "distilled"))
        if not np.isfinite(result.losses).all():
            where = f"the {self.market.partition} market with seed {self.market.seed}"
            warnings.warn(f"DENSE diverged on {where}. Lower its rates.", stacklevel=2)
        return result


def dense_job(profile: DenseProfile, partition: str, seed: int) -> DenseJob:
    """DENSE on one market of the profile's `dense` section."""
    section = profile.dense
    fields: dict[str, Any] = section.training.model_dump() | {"checkpoints": True}
    dataset = section.dataset or profile.dataset
    market = MarketJob(dataset, seed, partition, section.m, section.model, **fields)
    return DenseJob(market, section.recipe)
