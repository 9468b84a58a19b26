"""Personalized federated learning on data that is already split by client."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedlib import personal
from fedlib.cohort import Network, Pool, default_device
from fedlib.cohort.devices import deterministic, explaining_a_full_card
from fedlib.errors import InputError, naming, unknown
from fedlib.models import build
from fedlib.personal import Federation, Method
from fedlib.plugins import is_plugin
from fedlib.seeds import stream
from fedlib.userfiles import modules
from fedlib.userfiles.personalizing import choice, scores
from fedlib.userfiles.personalizing.features import recipes
from fedlib.userfiles.personalizing.personalized import Personalized
from fedlib.userfiles.personalizing.reading import preparation
from fedlib.userfiles.personalizing.reading.copies import join_copies
from fedlib.userfiles.personalizing.reading.splits import Splitting, split_clients
from fedlib.userfiles.personalizing.saving import export
from fedlib.userfiles.personalizing.training import MAX_ROUNDS, Outcome, train
from fedlib.validation import Count, check

METHODS = ("local", "fedavg", "fedavg-ft", "pfedla")
LR = 0.05  # at the published 0.01, small clients would need thousands of rounds
MAX_PIXELS = 1024 * 1024  # for the built-in networks, whose first linear layer grows with the image


@deterministic()
@explaining_a_full_card()
def personalize(
    data: str | Path | Mapping[str, ArrayLike] | pd.DataFrame,
    method: str | Method | Sequence[str | Method] | None = None,
    *,
    model: str | nn.Module | None = None,
    rounds: int | None = None,
    epochs: int = 2,
    batch_size: int = 32,
    participation: float = 1.0,
    seed: int = 0,
    standardise: bool = True,
    out: str | Path | None = None,
    label: str | None = None,
    client: str | None = None,
    image_size: int | None = None,
    group: str | None = None,
    ignore: str | Sequence[str] = (),
    category: str | Sequence[str] = (),
    number: str | Sequence[str] = (),
    split: Splitting = "consecutive",
    **settings: Any,
) -> Personalized:
    """Train a model for each client.

    Args:
        data: An .npz file or a dict with its arrays, a CSV file or a DataFrame, or a folder of
            site/class/image or site/class/subject/image files.
        method: A name from `fedlib.personal.METHODS`, `file.py:Name`, or a `Method`. Of a list, by
            default Local, FedAvg, FedAvg-FT and pFedLA, the lowest validation loss wins.
        model: A built-in architecture, by default "cnn" for images and "mlp" for rows; or your own
            module. That is copied, and every client starts from its weights.
        rounds: By default, until the validation loss stops improving, and at most 1,024.
        epochs: Local epochs in each round.
        participation: The share of clients that take part in a round.
        standardise: Whether to scale arrays by their training samples. A table always is.
        out: A folder to save to, which is checked before training. With it, the same call resumes
            after a stop, and one with more rounds carries on.
        label: A table's column of classes; `client` is its column of clients.
        image_size: The side that a folder's images are resized to.
        group: A table's column of subjects, whose rows stay on one side of every split.
        ignore: Columns to leave out. Those in `category` and `number` are read as such.
        split: How a client without test samples holds some out. "consecutive" takes a run of each
            class and keeps copies together. "random" does neither, and can flatter the models.
        settings: The methods' own, such as `lr`, which is 0.05 for all but pFedHN.
    """
    check("rounds", rounds, Count | None)
    check("image_size", image_size, Count | None)
    check("seed", seed, int)
    check("split", split, Splitting)
    methods = _methods(METHODS if method is None else method, settings)
    validate = rounds is None or len(methods) > 1
    notes: list[str] = []

    def say(*messages: str | None) -> None:
        for message in filter(None, messages):
            if message not in notes:
                notes.append(message)
                warnings.warn(message, stacklevel=4)

    # Load.
    roles = {"group": group, "ignore": ignore, "category": category, "number": number}
    samples = preparation.read_samples(
        data, {"label": label, "client": client, **roles}, image_size, validate
    )
    clients = samples.client_names
    source = data if isinstance(data, str | Path) else "The data"

    # Split.
    with naming(source):
        if split == "consecutive":
            samples = join_copies(samples)
        print(preparation.describe(samples), file=sys.stderr)
        splits, held = split_clients(samples, seed, validate, split)
        widen = not isinstance(model, nn.Module)  # a ready-made module has its width already
        recipe, x, doubts = recipes.fit_inputs(samples, splits, standardise, widen)
    x = x.to(default_device())
    net, constants = _network(model, x, len(samples.class_names), seed)
    y, classes = _labels(samples.y, samples.class_names, net.classes)
    pool = Pool(x, torch.from_numpy(y).to(x.device))
    terms = epochs, batch_size, participation, seed
    federation = Federation(net, net.flatten(net.template), pool, splits, *terms)
    if not federation.initial.isfinite().all():
        raise InputError("The module holds NaN or infinite weights. Initialise it again.")
    if out is not None:
        compared = [*choice.FILES, export.SHARED] if len(methods) > 1 else []
        export.claim(
            Path(out).expanduser(), clients, [export.SOURCE, export.PREDICTIONS, *compared]
        )
    say(*samples.notes, *held, *doubts, *(each.note(federation) for each in methods.values()))
    samples = replace(samples, x=None, y=y, class_names=classes)  # the pool has the only copy now

    # Train, and choose.
    def trained(name: str, each: Method) -> Outcome:
        outcome = train(each, federation, rounds, validate, resume=out is not None)
        if outcome.diverged:
            say(
                f"{name} diverged for {scores.client_list(outcome.diverged, clients)}. Those "
                "updates were dropped, never averaged in. Lower lr, or look for extreme values."
            )
        if rounds is None and outcome.progress.round == MAX_ROUNDS:
            say(f"{name} was still improving after {MAX_ROUNDS:,} rounds. Raise --rounds.")
        return outcome

    local = personal.make_method("local", lr=settings.get("lr", LR))
    chosen = choice.choose(methods, local, trained, clients)

    # Report, and save.
    table, predictions = scores.report(chosen.outcome.probabilities, samples, splits)
    if chosen.table is not None:
        gain = chosen.table["gain"][chosen.table["chosen"]].to_numpy()
        table = table.assign(alone=table["accuracy"] - gain, gain=gain)
    say(scores.unlearnt_classes(predictions, samples, splits))
    result = Personalized(
        table, predictions, classes, tuple(notes), *chosen, recipe, constants, split
    )
    if out is not None:
        result.save(out)
    return result


def _methods(given: Any, settings: dict[str, Any]) -> dict[str, Method]:
    """The distinct methods by name. A setting goes to each named method that has it."""
    methods: list[Method] = []
    valid: dict[str, Any] = {}
    asked = list(given) if isinstance(given, list | tuple) else [given]
    for method in asked:
        if isinstance(method, str):
            known = {spec.name: None for spec in fields(personal.make_method(method))}
            own = {key: value for key, value in settings.items() if key in known}
            method = personal.make_method(method, **own)
            valid.update(known)
            if "lr" not in own and method.lr == Method.lr:  # pFedHN has a rate of its own
                method = replace(method, lr=LR)
        if not isinstance(method, Method):
            raise InputError(f"method is {method!r}. Give a method's name, or a Method.")
        if type(method).predict is not Method.predict:
            raise InputError(
                f"{method.label} has its own `predict`, which a saved model could not repeat. "
                "Write that rule into the models that it returns, or run it in notebook 09."
            )
        if method not in methods:
            methods.append(method)
    if not methods:
        raise InputError("There is no method. Give at least one, such as pfedla.")
    if settings and not valid:
        raise InputError(f"Give {', '.join(settings)} to the method itself when you make it.")
    for key in settings:
        if key not in valid:
            raise unknown(f"{asked[0]} setting" if len(asked) == 1 else "setting", key, valid)
    named: dict[str, Method] = {}
    for method in methods:
        name = _name(method, methods)
        if named.setdefault(name, method) is not method:
            raise InputError(f"Two methods are labelled {name!r}. Give each class its own label.")
    return named


def _name(method: Method, methods: Sequence[Method]) -> str:
    """A method's label, with the settings in which it differs from others of that label."""
    twins = [vars(other) for other in methods if other.label == method.label]
    differences = []
    for key, value in vars(method).items():
        if any(twin.get(key) != value for twin in twins):
            differences.append(f"{key}={value}")
    return f"{method.label} ({', '.join(differences)})" if differences else method.label


def _network(
    model: str | nn.Module | None, x: Tensor, classes: int, seed: int
) -> tuple[Network, dict[str, Tensor]]:
    """The network, and the tensors that were kept out of its rows: frozen ones, and masks."""
    if model is None or isinstance(model, str):
        if not is_plugin(model) and math.prod(x.shape[2:]) > MAX_PIXELS:
            raise InputError(
                f"The images are {x.shape[2]} x {x.shape[3]}, beyond the built-in "
                f"networks' limit of {MAX_PIXELS:,} pixels. Shrink them, or give your own module."
            )
        name = model or ("mlp" if x.ndim == 2 else "cnn")
        model = build(name, x.shape[1:], classes, stream(seed, "initial"))
    elif not isinstance(model, nn.Module):
        raise InputError(f"model is {model!r}. Give an nn.Module itself, or a built-in one's name.")
    model = modules.usable(model, x, stream(seed, "lazy layers"))
    constants = modules.constant_tensors(model)
    return Network(modules.with_constants(model, constants, saved=False), x[:1]), constants


def _labels(
    y: np.ndarray, names: tuple[str, ...], outputs: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each sample's output, and each output's label. A module may know classes that are absent."""
    if outputs == len(names):
        return y, names
    numbers = tuple(map(str, range(outputs)))
    if set(names) <= set(numbers):
        return np.array(names).astype(np.int64)[y], numbers
    raise InputError(
        f"The module has {outputs} outputs, but the data has {len(names)} classes. "
        f"Give its last layer {len(names)}, with no sigmoid or softmax after it."
    )
