"""Attacks on a market's uploads, and watermarks: the profile's section, the jobs and results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from safetensors.torch import load_file
from torch import Tensor

from fedlib.cohort import Network, Pool, evaluate, predict
from fedlib.data import load_dataset, outline
from fedlib.experiments.markets import MarketJob, market_case, market_job
from fedlib.experiments.markets.settings import MarketProfile, Partition
from fedlib.models import build
from fedlib.oneshot.market import Market
from fedlib.oneshot.privacy import membership_auc, noisy_outputs, noisy_weights
from fedlib.oneshot.training import last_layer
from fedlib.oneshot.watermark import draw_key, fine_tune, verify
from fedlib.runs import store
from fedlib.runs.job import INFERENCE, Cost, Job, Memory, Workspace
from fedlib.runs.profile import Section
from fedlib.seeds import stream, torch_stream
from fedlib.validation import Positive


class Watermark(Section):
    """A client marks its model as its own by teaching it to give secret answers to some secret
    images, the triggers."""

    owners: PositiveInt = 5
    """The number of clients that mark their models, starting from the first."""
    triggers: PositiveInt = 32
    """The number of secret images that each owner has."""
    passes: PositiveInt = 20
    """Epochs of fine-tuning, both when the owner adds the mark and when a thief tries to remove
    it."""
    rate: Positive = 0.05
    """The learning rate of that fine-tuning."""


class PrivacySection(Section):
    """Notebook 12 attacks a market's models, with and without defences. The market is that of
    `oneshot.main`, with these changes."""

    partition: Partition = "noniid-lds"
    """The way of dealing the data out to the clients."""
    m: Annotated[int, Field(ge=2)] | None = None
    """The number of clients. `null` takes `oneshot.main.m`."""
    epochs: PositiveInt | None = None
    """Passes over a client's training images. `null` takes `oneshot.training.epochs`."""
    l1: tuple[Positive, ...] = (1e-3, 3e-3, 1e-2)
    """The strengths at which to try an L1 penalty on the weights, as a defence."""
    l2: tuple[Positive, ...] = (0.01, 0.03, 0.1)
    """The weight decays to try as a defence, each in place of the usual one."""
    weight_noise: tuple[Positive, ...] = (0.5, 1.0, 2.0)
    """The amounts of noise to try on the uploaded weights. These are first clipped to the market's
    median norm, and the noise's norm is this many times that."""
    output_noise: tuple[Positive, ...] = (1.0, 3.0, 10.0)
    """The standard deviations of the noise to try on each of a model's logits."""
    watermark: Watermark = Watermark()
    """How clients mark their models, so that they can recognise a stolen copy."""


class PrivacyProfile(MarketProfile):
    privacy: PrivacySection
    """What an uploaded model gives away, in notebook 12."""


def undefended_market(profile: PrivacyProfile, seed: int) -> MarketJob:
    """The market that is attacked: one of `main`'s, as changed by the `privacy` section."""
    section, main = profile.privacy, profile.oneshot.main
    setup = main.model_copy(update={"m": section.m or main.m})
    case = market_case(profile, setup, section.partition, seed)
    epochs = section.epochs or profile.oneshot.training.epochs
    return market_job(profile, case, epochs=epochs, checkpoints=True)


@dataclass(frozen=True, eq=False)
class Audit:
    """What an attacker and a user get from a defended market, with a row for each model."""

    head_weights: list[np.ndarray]  # the last layers, as uploaded
    head_biases: list[np.ndarray]
    membership_auc: np.ndarray  # the client's training samples against its own test samples
    labels: np.ndarray  # predicted classes on the market's test images


@dataclass(frozen=True)
class AuditJob(Job[Audit]):
    """Add any noise to a market's weights or outputs, then attack and test each model."""

    market: MarketJob
    weight_noise: float = 0.0  # if any, weights are first clipped to the market's median norm
    output_noise: float = 0.0

    def needs(self) -> list[Job]:
        return [self.market]

    def describe(self) -> dict[str, Any]:
        return self.market.describe() | {"method": "audit"}

    def cost(self) -> Cost:
        job, dealt = self.market, _dealt(self.market)
        # Clients train on 0.7 of the images and test on 0.2. Each model predicts both parts of its
        # own, and the market's test images.
        inferences = 0.9 * dealt + job.m * min(job.test_images or dealt, 0.2 * dealt)
        memory = Memory(1, job.batch_size, images=0.2 * dealt)
        samples = int(INFERENCE * inferences)
        return Cost(job.model[-1], job.dataset, samples, bytes=int(inferences), memory=memory)

    def run(self, work: Workspace) -> None:
        market, splits = work.result(self.market), self.market.splits()
        data, uploads = self.market.data(), _Checkpoints(self.market, market, work)
        if self.weight_noise:
            norms = []
            for i in range(len(market)):
                net, row = uploads(i)
                norms.append(float(row[:, : net.P].norm()))
            bound = float(np.median(norms))
        test = data.images(market.test.indices).to(work.device)
        weights, biases, aucs, labels = [], [], [], []
        for i, client in enumerate(market.clients):
            net, row = uploads(i)
            generator = torch_stream(stream(self.market.seed, "noise", client), work.device)
            if self.weight_noise:
                row[:, : net.P] = noisy_weights(
                    row[:, : net.P], bound, self.weight_noise, generator
                )
            members, outsiders = splits[client].train, splits[client].test
            own = np.concatenate([members, outsiders])
            own_images = data.images(own).to(work.device)
            on_own = noisy_outputs(predict(net, row, own_images)[0], self.output_noise, generator)
            on_test = noisy_outputs(predict(net, row, test)[0], self.output_noise, generator)
            # In single precision confident answers all tie at a loss of zero.
            loss = F.cross_entropy(on_own.cpu().double(), data.labels(own), reduction="none")
            aucs.append(membership_auc(loss[: len(members)], loss[len(members) :]))
            labels.append(on_test.argmax(dim=1).cpu().numpy().astype(market.test.labels.dtype))
            weight, bias = last_layer(net, row[0])
            weights.append(weight)
            biases.append(bias)
            work.progress((i + 1) / len(market))
        work.save("audit", vars(Audit(weights, biases, np.array(aucs), np.stack(labels))))

    def load(self, folder: Path) -> Audit:
        return Audit(**store.load(folder / "audit"))


@dataclass(frozen=True)
class WatermarkJob(Job[list[dict[str, Any]]]):
    """The first clients mark their models. The result has a record per owner and suspect model."""

    market: MarketJob
    owners: int
    triggers: int
    passes: int
    rate: float
    weight_noise: float = 0.5  # one thief's attempt to remove the mark; another fine-tunes

    def needs(self) -> list[Job]:
        return [self.market]

    def describe(self) -> dict[str, Any]:
        return self.market.describe() | {"method": "watermark"}

    def cost(self) -> Cost:
        job = self.market
        # An owner's training part, 0.7 of its images, is passed over with a quarter more for the
        # key. The thief then passes over about as many.
        samples = 2.25 * self.passes * min(self.owners, job.m) * 0.7 * _dealt(job) / job.m
        memory = Memory(1, job.batch_size, images=2 * _dealt(job) / job.m)
        return Cost(job.model[-1], job.dataset, int(samples), bytes=2**12, memory=memory)

    def run(self, work: Workspace) -> None:
        market, splits = work.result(self.market), self.market.splits()
        data, uploads = self.market.data(), _Checkpoints(self.market, market, work)
        options: dict[str, Any] = {
            "epochs": self.passes,
            "lr": self.rate,
            "batch_size": self.market.batch_size,
        }

        def pool(indices: np.ndarray) -> Pool:
            return Pool(data.images(indices).to(work.device), data.labels(indices).to(work.device))

        records = []
        for i, client in enumerate(market.clients[: self.owners]):
            net, plain = uploads(i)
            rng = stream(self.market.seed, "watermark", client)
            key = draw_key(self.triggers, data.shape, data.classes, rng)
            own, test = pool(splits[client].train), pool(splits[client].test)
            marked = fine_tune(net, plain[0], own, rng, key=key, **options)
            noisy, weights = marked.clone(), marked[None, : net.P]
            generator = torch_stream(rng, work.device)
            noisy[: net.P] = noisy_weights(
                weights, float(weights.norm()), self.weight_noise, generator
            )
            # The thief has data of its own: the next client's.
            theirs = pool(splits[(client + 1) % len(splits)].train)
            suspects = {
                "unmarked": plain[0],
                "marked": marked,
                "marked, then noised": noisy,
                "marked, then fine-tuned": fine_tune(net, marked, theirs, rng, **options),
            }
            for suspect, row in suspects.items():
                verdict = verify(predict(net, row[None], key.images.to(work.device))[0], key)
                accuracy = evaluate(net, row[None], test, [np.arange(len(test.y))]).accuracy[0]
                found = {"owner": int(client), "suspect": suspect, "accuracy": float(accuracy)}
                records.append(found | verdict._asdict())
        work.save("watermarks", {"records": records})

    def load(self, folder: Path) -> list[dict[str, Any]]:
        return store.load(folder / "watermarks")["records"]


class _Checkpoints:
    """Reads a market's models one at a time, each as its network and a cohort of one."""

    def __init__(self, job: MarketJob, market: Market, work: Workspace) -> None:
        data = load_dataset(job.dataset)
        example = data.images(np.arange(2)).to(work.device)
        self.market = market
        self.nets = {
            name: Network(build(name, data.shape, data.classes, stream(0)), example)
            for name in job.model
        }

    def __call__(self, model: int) -> tuple[Network, Tensor]:
        net = self.nets[self.market.architectures[model]]
        return net, net.flatten(load_file(self.market.files[model]))[None].to(net.device)


def _dealt(job: MarketJob) -> int:
    """How many images the market's clients hold together."""
    everything = len(outline(job.dataset))
    return min(everything, job.m * (job.samples or everything))
