"""The job that trains a market, cohort by cohort, and records what selection and reports need."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from fedlib.cohort import Loss, Network, Pool, cohort_size, evaluate, predict
from fedlib.cohort.precision import Precision
from fedlib.data import Dataset, Split, as_dealt, class_counts, load_dataset, outline, partition
from fedlib.data.partitions import ALPHA
from fedlib.errors import InputError, choose
from fedlib.files import write_text, write_together
from fedlib.models import build, named_layers
from fedlib.oneshot.training import among, last_layer, layer_columns, random_columns, train_clients
from fedlib.plugins import load_plugin, short_name
from fedlib.runs import store
from fedlib.runs.job import ADDED_LATER, INFERENCE, Cost, Job, Memory, Workspace
from fedlib.seeds import stream, torch_stream

if TYPE_CHECKING:
    from fedlib.oneshot.market import Market

FORMAT = 1
_LOGITS_AT_ONCE = 2**24
_NOISE = 256  # how many random inputs each model answers
_LEAST_LOG_PROBABILITY = -6e4  # float16 cannot hold numbers below about -65,000


@dataclass(frozen=True)
class MarketJob(Job["Market"]):
    """m clients each train a model and upload it. The training defaults are the paper's."""

    dataset: str
    seed: int
    partition: str
    m: int
    model: tuple[str, ...] = ("lenet",)  # several make a mixed market: clients take them in turn
    k: int | None = None  # classes per client under noniid-lk; None is the dataset's default
    samples: int | None = None  # mean samples per client; None deals out the whole dataset
    least: int | None = None  # the smallest client; None is the partition's default
    epochs: int = 200
    batch_size: int = 128
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    l1: float = 0.0
    shared_start: bool = False  # one initial model for all, instead of one each
    oracle: bool = False  # one client holds everybody's data
    test_images: int | None = None  # caps on the images that every model predicts
    validation_images: int | None = 0
    probabilities: bool = False  # keep log-probabilities as well as predicted classes
    layers: tuple[str, ...] = ()  # named layers to keep, besides the last
    checkpoints: bool = True  # False keeps representations and predictions only
    alpha: float = ALPHA  # the Dirichlet partitions' concentration
    loss: str | Loss | None = None  # a plug-in's name or a function; by default cross-entropy
    official_test: bool = False  # deal only the training part, and test on the test part, if any
    precision: Precision = field(default="float32", metadata=ADDED_LATER)  # of training alone

    def __post_init__(self) -> None:
        names = (self.model,) if isinstance(self.model, str) else tuple(self.model)
        object.__setattr__(self, "model", names)

    def splits(self) -> list[Split]:
        """Each client's training, validation and test indices."""
        rng = stream(self.seed, "partition", self.partition)
        options: dict[str, Any] = {"k": self.k, "samples": self.samples, "least": self.least}
        data = load_dataset(self.dataset)
        if not self.official_test or len(data) - data.n_train < self.m:
            return partition(data, self.partition, self.m, rng, alpha=self.alpha, **options)
        official = slice(data.n_train)
        training = replace(data, pixels=data.pixels[official], y=data.y[official], client=None)
        dealt = partition(training, self.partition, self.m, rng, alpha=self.alpha, **options)
        tests = np.array_split(np.arange(data.n_train, len(data)), self.m)
        # Each client is tested on a share of the official test part, so it can train on what
        # would have been its test samples.
        return [
            Split(np.concatenate([split.train, split.test]), split.val, test)
            for split, test in zip(dealt, tests, strict=True)
        ]

    def data(self) -> Dataset:
        """The dataset as the clients see it."""
        return _as_dealt(self, load_dataset(self.dataset))

    def describe(self) -> dict[str, Any]:
        if self.oracle:
            method = "Oracle"
        elif self.shared_start:
            method = "market, shared start"
        else:
            method = "market"
        return {"partition": self.partition, "method": method, "clients": self.m, "seed": self.seed}

    def cost(self) -> Cost:
        data = outline(self.dataset)
        total = min(len(data.y), self.m * (self.samples or len(data.y)))
        # Clients train on 0.7 of the total, validate on 0.1 and test on 0.2.
        shown = _capped(0.2 * total, self.test_images) + _capped(
            0.1 * total, self.validation_images
        )
        models = 1 if self.oracle else self.m
        # A model predicts its own validation part each epoch, its own test part, and all shown.
        inferences = total * (0.1 * self.epochs + 0.2) + models * shown

        # What is kept of a model: a tenth or so for each named layer, and a hundredth for its head.
        whole_copies = 1 if self.checkpoints else 0
        share_kept = whole_copies + 0.1 * len(self.layers) + 0.01
        model_bytes = np.mean([_model_bytes(name, data.shape, data.classes) for name in self.model])
        bytes_per_answer = 1
        if self.probabilities:
            bytes_per_answer += 2 * data.classes  # as float16
        kept = shown * bytes_per_answer + share_kept * model_bytes
        return Cost(
            model=self.model[0],
            mixed_with=self.model[1:],
            dataset=self.dataset,
            samples=int(0.7 * total * self.epochs + INFERENCE * inferences),
            bytes=int(models * kept),
            memory=Memory(models, self.batch_size, images=total + shown),
        )

    def run(self, work: Workspace) -> None:
        data, splits = self.data(), self.splits()
        if self.oracle:
            train = np.concatenate([split.train for split in splits])
            val = np.concatenate([split.val for split in splits])
            test = np.concatenate([split.test for split in splits])
            splits = [Split(train, val, test)]
        # The images that every model predicts.
        shown = {
            "test": self._sample([s.test for s in splits], self.test_images, "test"),
            "validation": self._sample([s.val for s in splits], self.validation_images, "val"),
        }
        images = {part: data.images(shown[part]["indices"]).to(work.device) for part in shown}
        example = data.images(np.arange(2)).to(work.device)
        nets = {name: Network(self._initial(name, 0), example) for name in self.model}
        shares = np.array([len(s.train) for s in splits]) / sum(len(s.train) for s in splits)
        # The state names clients, not cohorts, since another device cuts other cohorts.
        state = work.resume() or {"trained": [], "cohorts": 0, "rows": [], "averages": {}}

        for name, clients in self._cohorts(nets, splits, set(state["trained"])):
            net = nets[name]
            done = shares[state["trained"]].sum()
            part_of_work = work.between(done, done + shares[clients].sum())
            members = [splits[c] for c in clients]
            models, record = self._train(name, net, clients, members, part_of_work, state)
            for part, x in images.items():
                record.update(self._predict(net, models, x, part))
            if self.probabilities:
                answers = predict(net, models, self._noise().to(work.device))[..., : data.classes]
                record["noise_shares"] = answers.softmax(2).mean(1).cpu().numpy()
            if self.checkpoints:
                state["rows"] += _save_checkpoints(net, models, record, work.folder / "market")
            if len(set(self.model)) == 1 and not self.oracle:
                _add_to_averages(
                    state["averages"], net, models, record["sizes"], record["diverged"]
                )
            work.save(f"cohort-{state['cohorts']}", record)
            state["trained"] += clients.tolist()
            state["cohorts"] += 1
            work.checkpoint(state)

        averages = {}
        for method, (row, _) in state["averages"].items():
            mean = row[None].to(work.device)
            found = self._predict(nets[self.model[0]], mean, images["test"], "test")
            averages[method] = found["test_labels"][0]
        if self.checkpoints:
            lines = ["file,score,size,architecture"]
            lines += [line for _, line in sorted(state["rows"])]
            write_text(work.folder / "market" / "market.csv", "\n".join(lines) + "\n")
        summary = {"format": FORMAT, "cohorts": state["cohorts"], "layers": list(self.layers)}
        work.save("summary", {**summary, **shown, "averages": averages})

    def load(self, folder: Path) -> "Market":
        from fedlib.oneshot.market import Market  # here, so that editing DeDES retrains no market

        record = store.load(folder / "summary")
        record["groups"] = [store.load(folder / f"cohort-{i}") for i in range(record["cohorts"])]
        where = f"the {self.partition} market of {self.m} with seed {self.seed}"
        if all(group["diverged"].all() for group in record["groups"]):
            raise InputError(f"Every client of {where} diverged. Lower lr, which is {self.lr}.")
        market = Market.assemble(record, folder / "market" if self.checkpoints else None)
        if market.diverged:
            names = ", ".join(map(str, market.diverged))
            warnings.warn(f"Left out of {where}, having diverged: client {names}.", stacklevel=2)
        return market

    def _initial(self, name: str, client: int) -> torch.nn.Module:
        data = load_dataset(self.dataset)
        owner = "shared" if self.shared_start else client
        rng = stream(self.seed, "initial", short_name(name), owner)
        return build(name, data.shape, data.classes, rng)

    def _sample(self, shards: list[np.ndarray], cap: int | None, part: str) -> dict[str, Any]:
        """The union of the clients' shards, or a random `cap` of its images."""
        indices = np.concatenate(shards)
        owners = np.repeat(np.arange(len(shards)), [len(shard) for shard in shards])
        drawn = np.sort(stream(self.seed, "shown", part).permutation(len(indices))[:cap])
        truth = self.data().y[indices[drawn]]
        return {"indices": indices[drawn], "owners": owners[drawn], "truth": truth}

    def _noise(self) -> Tensor:
        """Random inputs, uniform over the range of the data."""
        x = self.data().images(np.arange(min(_NOISE, len(self.data()))))
        draws = torch_stream(stream(self.seed, "noise"))
        return x.uniform_(float(x.min()), float(x.max()), generator=draws)

    def _cohorts(
        self, nets: dict[str, Network], splits: Sequence[Split], trained: set[int]
    ) -> list[tuple[str, np.ndarray]]:
        """The clients still to train. Those of one architecture and similar size go together."""
        by_size = np.argsort([-len(split.train) for split in splits], kind="stable")
        waiting = [client for client in by_size if client not in trained]
        cohorts = []
        for name, net in nets.items():
            clients = np.array([c for c in waiting if self.model[c % len(self.model)] == name])
            size = cohort_size(net, self.batch_size)
            cohorts += [(name, clients[i : i + size]) for i in range(0, len(clients), size)]
        return cohorts

    def _train(
        self,
        name: str,
        net: Network,
        clients: np.ndarray,
        splits: list[Split],
        work: Workspace,
        state: dict[str, Any],
    ) -> tuple[Tensor, dict[str, Any]]:
        """One cohort's best models, and what is recorded about each."""
        data = self.data()
        columns = {layer: self._columns(name, net, layer) for layer in self.layers}
        parts = [part for s in splits for part in (s.train, s.val, s.test)]
        indices = np.concatenate(parts)
        pool = Pool(data.images(indices).to(work.device), data.labels(indices).to(work.device))
        # The shards are positions in the pool. They come in threes, as the parts do.
        shards = np.split(np.arange(len(indices)), np.cumsum([len(part) for part in parts])[:-1])
        training, validation, test = shards[0::3], shards[1::3], shards[2::3]
        counts, classes = class_counts(data, splits), data.classes
        if net.classes < classes:
            raise InputError(f"{name} has {net.classes} outputs. Give it {classes} or more.")
        # A checkpoint from the middle of a cohort is of use only to the very same clients.
        stopped_clients, saved = state.pop("unfinished", ([], None))
        if stopped_clients != clients.tolist():
            saved = None

        def progress(fraction: float, so_far: Callable[[], Any]) -> None:
            work.checkpoint(lambda: state | {"unfinished": (clients.tolist(), so_far())})
            work.progress(fraction)

        # The uploads are tested by `net`, in float32, as a user of their files would run them.
        learner = net
        if self.precision != net.precision:
            learner = Network(self._initial(name, 0), pool.x[:2], precision=self.precision)
        best = train_clients(
            work.share(learner),
            torch.stack([net.flatten(self._initial(name, c)) for c in clients]).to(work.device),
            pool,
            training,
            validation,
            [stream(self.seed, "train", c) for c in clients],
            epochs=self.epochs,
            batch_size=self.batch_size,
            lr=self.lr,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            l1=self.l1,
            loss=load_plugin(self.loss) if isinstance(self.loss, str) else self.loss,
            counts=torch.from_numpy(counts).to(pool.x),
            saved=saved,
            progress=progress,
        )
        rows = best.models.cpu()
        heads = [last_layer(net, row) for row in rows]
        model_bytes = sum(tensor.nbytes for tensor in net.unflatten(rows[0]).values())
        record = {
            "architecture": name,
            "clients": clients,
            "diverged": best.diverged,
            "scores": best.score_curves.max(axis=1),
            "sizes": np.array([len(s.train) for s in splits]),
            "counts": counts,
            "own_accuracy": evaluate(net, best.models, pool, test, among(classes)).accuracy,
            "upload_bytes": np.full(len(rows), model_bytes),
            "loss_curves": best.loss_curves,
            "score_curves": best.score_curves,
            "head_weights": np.stack([weight[:classes] for weight, _ in heads]),
            "head_biases": np.stack([bias[:classes] for _, bias in heads]),
        }
        for layer, its_columns in columns.items():
            record[f"layer_{layer}"] = rows.numpy().take(its_columns, axis=1)
        return best.models, record

    def _columns(self, name: str, net: Network, layer: str) -> np.ndarray:
        if layer == "rnd_layer":
            return random_columns(net, stream(self.seed, "rnd_layer"))
        prefixes = {**named_layers(name), "rnd_layer": ""}  # so that an error lists rnd_layer too
        return layer_columns(net, choose(f"layer of {name}", layer, prefixes))

    def _predict(self, net: Network, models: Tensor, x: Tensor, part: str) -> dict[str, np.ndarray]:
        """Each model's predicted classes, and its log-probabilities if the market keeps them."""
        classes = load_dataset(self.dataset).classes
        labels = np.empty((len(models), len(x)), np.min_scalar_type(classes))
        found = {f"{part}_labels": labels}
        if self.probabilities:
            soft = np.empty((len(models), len(x), net.classes), np.float16)
            found[f"{part}_log_probabilities"] = soft
        step = max(1, _LOGITS_AT_ONCE // (len(models) * classes))
        for i in range(0, len(x), step):
            logits = predict(net, models, x[i : i + step])
            labels[:, i : i + step] = logits[..., :classes].argmax(dim=2).cpu().numpy()
            if self.probabilities:
                log_probabilities = logits.log_softmax(dim=2).clamp(min=_LEAST_LOG_PROBABILITY)
                soft[:, i : i + step] = log_probabilities.cpu().numpy()
        return found


def _capped(count: float, cap: int | None) -> float:
    return count if cap is None else min(cap, count)


@lru_cache(maxsize=1)
def _as_dealt(job: MarketJob, dataset: Dataset) -> Dataset:
    return as_dealt(dataset, job.partition, job.splits())


@cache
def _model_bytes(name: str, shape: tuple[int, ...], classes: int) -> int:
    return sum(t.nbytes for t in build(name, shape, classes, stream(0)).state_dict().values())


def _save_checkpoints(
    net: Network, models: Tensor, record: dict[str, Any], folder: Path
) -> list[list[Any]]:
    """Save the models that did not diverge. Returns [client, line of market.csv] for each."""
    rows = []
    architecture = short_name(record["architecture"])
    for i in np.flatnonzero(~record["diverged"]):
        client = int(record["clients"][i])
        file = f"client-{client}.safetensors"
        views = net.unflatten(models[i].cpu())
        tensors = {key: view.clone().contiguous() for key, view in views.items()}
        write_together([(folder / file, save(tensors))], 0o600)
        rows.append([client, f"{file},{record['scores'][i]},{record['sizes'][i]},{architecture}"])
    return rows


def _add_to_averages(
    averages: dict[str, Any], net: Network, models: Tensor, sizes: np.ndarray, diverged: np.ndarray
) -> None:
    """Add a cohort to FedAvg's and MeanAvg's running averages, each kept with its total weight."""
    sound = np.flatnonzero(~diverged)
    if not len(sound):
        return
    for method, weights in {"FedAvg": sizes[sound], "MeanAvg": np.ones(len(sound))}.items():
        rows = [models[i] for i in sound]
        shares = [float(weight) for weight in weights]
        if method in averages:
            earlier_mean, earlier_weight = averages[method]
            rows.append(earlier_mean.to(models.device))
            shares.append(earlier_weight)
        mean = net.average(torch.stack(rows), torch.tensor(shares, device=models.device))
        averages[method] = [mean.cpu(), sum(shares)]
