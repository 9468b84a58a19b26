"""Personalized federated learning on data that is already split by client."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedlib import personal
from fedlib.cohort import Network, Pool, default_device
from fedlib.cohort.devices import deterministic
from fedlib.errors import InputError, unknown
from fedlib.models import build
from fedlib.personal import Federation, Method
from fedlib.plugins import is_plugin
from fedlib.seeds import stream
from fedlib.userfiles import comparison as comparing
from fedlib.userfiles import export, modules, preparation
from fedlib.userfiles.inputs import model_input
from fedlib.userfiles.training import Outcome, train

LR = 0.05  # the published 0.01 is for hundreds of rounds, and barely moves in thirty
MAX_PIXELS = 1024 * 1024  # for the built-in networks, whose first linear layer grows with the image


@dataclass(frozen=True, eq=False)
class Personalized:
    """A model for each client.

    Attributes:
        table: `client`, `n_train`, `n_test` and test `accuracy` (0..1) after the last round. After
            a comparison also `alone`, the accuracy of training alone, and the `gain` over it.
        summary: The accuracies' plain `mean`, their `weighted` mean, and the `worst_tenth`.
        classes: The label that each output of a model stands for.
        notes: What was warned of: held-out data, clients that diverged, and the like.
        method: The method that made these models.
        comparison: With several methods, a row for each method and client; otherwise None.
        curves: With several methods, their mean validation accuracy and loss by round.
    """

    table: pd.DataFrame = field(repr=False)
    summary: dict[str, float]
    classes: tuple[str, ...] = field(repr=False)
    notes: tuple[str, ...]
    method: str
    comparison: pd.DataFrame | None = field(repr=False)
    curves: pd.DataFrame | None = field(repr=False)
    _recipe: preparation.Recipe = field(repr=False)
    _outcome: Outcome = field(repr=False)
    _constants: dict[str, Tensor] = field(repr=False)

    @deterministic()
    def model(self, client: str | int) -> nn.Module:
        """One client's model, on the CPU and ready to predict."""
        names = self.table["client"].tolist()
        if str(client) not in names:
            raise unknown("client", str(client), names[:50])
        module = self._outcome.federation.net.module(self._outcome.row(names.index(str(client))))
        return modules.with_constants(module, self._constants, saved=True).cpu()

    def prepare(self, images: Any) -> Tensor:
        """New samples as the models expect them: arrays like `x_train`, raw rows or image files."""
        try:
            return model_input(images, self._recipe)
        except ValueError as error:
            raise InputError(str(error)) from None

    @deterministic()
    def save(self, out: str | Path) -> None:
        """Write clients.csv, models/<client>.safetensors, and what is needed to load those."""
        federation = self._outcome.federation
        terms = ("epochs", "batch_size", "participation", "seed")
        about = {
            "method": self._outcome.method.label,
            "settings": asdict(self._outcome.method),
            "rounds": self._outcome.progress.round,
            **{term: getattr(federation, term) for term in terms},
            "classes": self.classes,
            "notes": self.notes,
            **self._recipe,
        }
        source = export.loader_source(federation.net.template, self._recipe)
        others = {export.SOURCE: source.encode()} if source else {}
        if self.comparison is not None:
            others |= comparing.report_files(self.comparison, self.curves)
        export.write_models(Path(out).expanduser(), self.table, self._states(), others, about)

    def _states(self) -> Iterator[dict[str, Tensor]]:
        for _, rows in self._outcome.groups("Saving"):
            for row in rows:
                yield self._outcome.federation.net.unflatten(row) | self._constants


@deterministic()
def personalize(
    data: str | Path | Mapping[str, ArrayLike] | pd.DataFrame,
    method: str | Method | Sequence[str | Method] = "pfedla",
    *,
    model: str | nn.Module | None = None,
    rounds: int = 30,
    epochs: int = 2,
    batch_size: int = 32,
    participation: float = 1.0,
    seed: int = 0,
    standardise: bool = True,
    out: str | Path | None = None,
    label: str | None = None,
    client: str | None = None,
    image_size: int | None = None,
    **settings: Any,
) -> Personalized:
    """Train a model for each client.

    Args:
        data: An .npz file or a dict with its arrays, a CSV file or a DataFrame, or a folder of
            site/class/image files.
        method: A name from `fedlib.personal.METHODS`, `file.py:Name`, or a `Method`. Of a list, the
            best on validation data is kept.
        model: A built-in architecture, by default "cnn" for images and "mlp" for rows; or your own
            module. That is copied, and every client starts from its weights.
        epochs: Local epochs in each round.
        participation: The share of clients that take part in a round.
        standardise: Whether to give each channel mean 0 and deviation 1 on the training samples.
            A table's numbers always are.
        out: A folder to save to, which is checked before training. With it, the same call resumes
            after a stop, and one with more rounds carries on.
        label: A table's column of classes; `client` is its column of clients.
        image_size: The side that a folder's images are resized to.
        settings: The methods' own, such as `lr`, which is 0.05 for all but pFedHN.
    """
    sizes = {} if image_size is None else {"image_size": image_size}
    _check(participation, seed, rounds=rounds, epochs=epochs, batch_size=batch_size, **sizes)
    methods = _methods(method, settings)
    several, resume = len(methods) > 1, out is not None
    source = str(data) if isinstance(data, str | Path) else "The data"
    samples = preparation.read_samples(data, label, client, image_size, several)
    splits, held = preparation.split_clients(samples, source, seed, several)
    recipe, x, doubts = preparation.fit_inputs(samples, splits, source, standardise)
    x, clients = x.to(default_device()), samples.client_names
    net, constants = _network(model, x, len(samples.class_names), source, seed)
    y, classes = _labels(samples.y, samples.class_names, net.classes)
    federation = Federation(
        net,
        net.flatten(net.template),
        Pool(x, torch.from_numpy(y).to(x.device)),
        splits,
        epochs=int(epochs),
        batch_size=int(batch_size),
        participation=float(participation),
        seed=int(seed),
    )
    if not federation.initial.isfinite().all():
        raise InputError("The module holds NaN or infinite weights. Initialise it again.")
    if out is not None:
        loader = [export.SOURCE] if export.loader_source(net.template, recipe) else []
        export.claim(Path(out).expanduser(), clients, [*loader, *comparing.FILES * several])

    said = [*samples.notes, *held, *doubts, _probability_note(net, x)]
    said += [method.note(federation) for method in methods.values()]
    notes = [note for note in dict.fromkeys(said) if note]
    del samples
    for note in notes:
        warnings.warn(note, stacklevel=3)

    compared = None
    if several:
        alone, everyone = _with_local(methods, settings)
        compared = comparing.compare(
            everyone, alone, list(methods), federation, clients, rounds, resume
        )
        name, outcome, diverged = compared.name, compared.winner, compared.diverged
    else:
        ((name, only),) = methods.items()
        outcome = train(only, federation, rounds, validate=False, resume=resume)
        diverged = {name: outcome.diverged}
    test = outcome.score("test")
    for who, failed in diverged.items():
        if failed:
            notes.append(
                f"{who if several else 'Training'} diverged for "
                f"{preparation.client_list(failed, clients)}. Those updates were dropped, never "
                "averaged in. Lower lr, or look for extreme values in their samples."
            )
            warnings.warn(notes[-1], stacklevel=3)

    n_train = [len(split.train) for split in splits]
    table = pd.DataFrame(
        {"client": clients, "n_train": n_train, "n_test": test.count, "accuracy": test.accuracy}
    )
    if compared:
        table["alone"] = compared.table["accuracy"][compared.table["method"] == alone].to_numpy()
        table["gain"] = table["accuracy"] - table["alone"]
    summary = personal.summarise(test.correct, test.count)
    scores, curves = (compared.table, compared.curves) if compared else (None, None)
    result = Personalized(
        table, summary, classes, tuple(notes), name, scores, curves, recipe, outcome, constants
    )
    if out is not None:
        result.save(out)
    return result


def _check(participation: object, seed: object, **counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
            raise InputError(f"{name} is {value!r}. Give a whole number, at least 1.")
    if not isinstance(participation, Real) or not 0 < float(participation) <= 1:
        raise InputError(f"participation is {participation!r}. Give a share above 0, at most 1.")
    if not isinstance(seed, Integral):
        raise InputError(f"seed is {seed!r}. Give a whole number.")


def _methods(given: Any, settings: dict[str, Any]) -> dict[str, Method]:
    """The distinct methods by name. A setting goes to each named method that has it."""
    methods: list[Method] = []
    valid: dict[str, Any] = {}
    asked = list(given) if isinstance(given, list | tuple) else [given]
    for method in asked:
        if isinstance(method, str):
            known = {spec.name: None for spec in fields(personal.make_method(method))}
            own = {key: value for key, value in settings.items() if key in known}
            method, valid = personal.make_method(method, **own), valid | known
            if "lr" not in own and method.lr == Method.lr:  # pFedHN has a rate of its own
                method = replace(method, lr=LR)
        if not isinstance(method, Method):
            raise InputError(f"method is {method!r}. Give a method's name, or a Method.")
        if method not in methods:
            methods.append(method)
    if not methods:
        raise InputError("There is no method. Give at least one, such as pfedla.")
    for key in settings:
        if not valid:
            raise InputError(f"Give {', '.join(settings)} to the method itself when you make it.")
        if key not in valid:
            raise unknown(f"{asked[0]} setting" if len(asked) == 1 else "setting", key, valid)
    named: dict[str, Method] = {}
    for method in methods:
        twins = [vars(other) for other in methods if other.label == method.label]
        own = vars(method)
        apart = [f"{k}={v}" for k, v in own.items() if any(twin.get(k) != v for twin in twins)]
        name = f"{method.label} ({', '.join(apart)})" if apart else method.label
        if named.setdefault(name, method) is not method:
            raise InputError(f"Two methods are labelled {name!r}. Give each class its own label.")
    return named


def _with_local(
    methods: dict[str, Method], settings: dict[str, Any]
) -> tuple[str, dict[str, Method]]:
    """The name of training alone, and the methods with it added as a yardstick if need be."""
    local = personal.make_method("local", lr=settings.get("lr", LR))
    for name, method in methods.items():
        if type(method) is type(local):
            return name, methods
    name = f"{local.label} (yardstick)"
    return name, methods | {name: local}


def _network(
    model: str | nn.Module | None, x: Tensor, classes: int, source: str, seed: int
) -> tuple[Network, dict[str, Tensor]]:
    """The network, and the masks that were kept out of its rows: infinities cannot be averaged."""
    if model is None or isinstance(model, str):
        if not is_plugin(model) and math.prod(x.shape[2:]) > MAX_PIXELS:
            raise InputError(
                f"{source} has images of {x.shape[2]} x {x.shape[3]}, beyond the built-in "
                f"networks' limit of {MAX_PIXELS:,} pixels. Shrink them, or give your own module."
            )
        name = model or ("mlp" if x.ndim == 2 else "cnn")
        model = build(name, x.shape[1:], classes, stream(seed, "initial"))
    elif not isinstance(model, nn.Module):
        raise InputError(f"model is {model!r}. Give an nn.Module itself, or a built-in one's name.")
    model = modules.usable(model, x, stream(seed, "lazy layers"))
    constants = modules.infinite_constants(model)
    return Network(modules.with_constants(model, constants, saved=False), x[:1]), constants


def _labels(
    y: np.ndarray, names: tuple[str, ...], outputs: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each sample's output, and each output's label. A module may know classes that are absent."""
    if outputs == len(names):
        return y, names
    if set(names) <= set(numbers := tuple(map(str, range(outputs)))):
        return np.array(names).astype(np.int64)[y], numbers
    raise InputError(
        f"The module has {outputs} outputs, but the data has {len(names)} classes. "
        f"Give its last layer {len(names)}, with no sigmoid or softmax after it."
    )


def _probability_note(net: Network, x: Tensor) -> str | None:
    module = net.template
    module.eval()
    if not modules.gives_probabilities(module, lambda: module(x[:2].clone())):
        return None
    return (
        "The module gives probabilities, and training takes logits, so it will learn poorly. "
        "Remove its last softmax or sigmoid."
    )
