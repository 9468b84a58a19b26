"""What the models in a `personalize` folder say of new samples."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from fedlib.cohort.layout import copied
from fedlib.data.sources import npz
from fedlib.data.sources.samples import lookalikes
from fedlib.errors import InputError, naming
from fedlib.models import build
from fedlib.seeds import stream
from fedlib.userfiles import inputs
from fedlib.userfiles.checkpoints import Checkpoint
from fedlib.userfiles.personalizing.features.likeness import Batch, checked_input
from fedlib.userfiles.personalizing.reading import tables
from fedlib.userfiles.personalizing.reading.image_folders import image_files
from fedlib.userfiles.personalizing.reading.preparation import located
from fedlib.userfiles.personalizing.saving import export, loader, saved_models
from fedlib.userfiles.personalizing.scores import prediction_table
from fedlib.userfiles.spreadsheet import heading

_DEEP = ("vgg-small", "vgg5", "resnet18", "resnet50", "densenet121", "dla")


def predict(
    folder: str | Path, data: Any, client: object = None, *, model: str | nn.Module | None = None
) -> pd.DataFrame:
    """For each sample, in order: its `row`, `client`, `prediction` and class probabilities.

    A file's rows are numbered as a spreadsheet shows them. All other samples count from 0.

    Args:
        folder: Where `personalize` saved its models.
        data: A table, a single row, arrays or images, like those trained on. No labels are needed.
        client: Whose model to use. By default the data names each sample's client.
        model: Your own network, or its `file.py:Name`, if that is what was trained.
    """
    folder = Path(folder).expanduser()
    if not isinstance(data, pd.Series | list | tuple):  # these are samples, and no path
        data = located(data)
    with _as_input_error():
        about = export.read_record(folder)
        network = _network(folder, about, model)
    source = data if isinstance(data, Path) else "The data"
    read = {"table": _rows, "arrays": _arrays, "image files": _images}[about["inputs"]]
    samples, owners, places = read(data, about)
    if not len(samples):
        raise InputError(f"{source} holds no samples. Give some like those trained on.")
    if client is not None:
        owners = np.full(len(samples), str(client))
    elif owners is None or not any(owners):
        where = f" in a column {about['client']!r}" if "client" in about else ""
        raise InputError(
            f"{source} names no client{where}. Add that, or name one for all the samples with "
            "--client NAME (client= in Python). It may be one that took no part."
        )
    rows = samples.index.to_numpy() if about["inputs"] == "table" else np.arange(len(samples))

    batches, paths = [], []
    for name, members in pd.Series(owners).groupby(owners, sort=False).indices.items():
        with _as_input_error():
            files = _model_names(about, str(name))
            paths.append([saved_models.verified_model(folder, file, about) for file in files])
            own = saved_models.model_note(paths[-1][0], "usual") if name in about["files"] else None
        batches.append(Batch(f" of client {str(name)!r}", members, own or about.get("usual", {})))
    with naming(source):
        x = checked_input(samples, about, _pooled(batches), batches)

    answers = np.zeros((len(samples), len(about["classes"])))
    for (_, members, _), models in zip(batches, paths, strict=True):
        for path in models:
            Checkpoint(path).load_into(network)
            with _as_input_error():
                each = saved_models.probabilities(network, x[members], rows[members], path)
            answers[members] += each / len(models)
    table = pd.DataFrame({"row": rows, "client": owners})
    return table.join(prediction_table(answers, about["classes"])).assign(**places)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """The code that client_model.py shares can raise only a plain ValueError."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


def _pooled(batches: Sequence[Batch]) -> dict[str, np.ndarray]:
    """What is usual in all these clients' rows together."""
    sizes = [len(batch.members) for batch in batches]
    return {
        kind: np.average([batch.usual[kind] for batch in batches], axis=0, weights=sizes)
        for kind in batches[0].usual
    }


def _network(folder: Path, about: Mapping[str, Any], model: str | nn.Module | None) -> nn.Module:
    """The user's, or the one that the record spells out, or the built-in one that fits it."""

    def built(name: str) -> nn.Module:
        return build(name, about["shape"], len(about["classes"]), stream(0)).eval()

    if model is not None:
        return built(model) if isinstance(model, str) else copied(model).cpu().eval()
    if about["layers"]:
        try:
            return loader.spelt_network(about["layers"]).eval()
        except Exception as error:  # a layer can raise anything at its arguments
            spelt_in = export.ABOUT if about["format"] == export.FORMAT else export.SOURCE
            raise InputError(
                f"The network in {folder / spelt_in} cannot be built ({error!r}). Copy that file "
                "again, or give the network with --model (model= in Python)."
            ) from None
    names = list(about["files"].values())
    at_hand = next((name for name in names if saved_models.find_model(folder, name)), names[0])
    saved = Checkpoint(saved_models.verified_model(folder, at_hand, about)).shapes
    for name in _DEEP:
        with suppress(InputError):  # it cannot take such samples
            made = built(name)
            if saved == {key: tensor.shape for key, tensor in made.state_dict().items()}:
                return made
    if about["format"] < export.FORMAT and not (folder / export.SOURCE).exists():
        raise InputError(
            f"{export.SOURCE} is missing from {folder}. Copy it there, or give the network with "
            "--model (model= in Python)."
        )
    raise InputError(f"{folder}: Its network is your own. Give it with --model (model= in Python).")


def _model_names(about: Mapping[str, Any], client: str) -> list[str]:
    """The files whose mean probabilities answer for this client."""
    if client in about["files"]:
        return [about["files"][client]]
    for known, given in lookalikes([*about["files"], client]):
        if given == client:
            raise InputError(f"There is no client {client!r}, but there is {known!r}. Spell it so.")
    shared = export.SHARED in about["other_files"]
    answer = "FedAvg's shared model" if shared else "the mean answer of all clients' models"
    why = f"Client {client!r} took no part in training" if client else "A sample names no client"
    known = ", ".join(about["files"])
    warnings.warn(f"{why}, so it gets {answer}. The trained ones are {known:.300}.", stacklevel=3)
    return [export.SHARED] if shared else list(about["files"].values())


def _rows(data: Any, about: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    names = [column["name"] for column in about["columns"]]
    cells, commas = tables.table_cells(
        data if isinstance(data, Path) else inputs.as_table(data), names
    )
    cells = cells.drop(columns="", errors="ignore")
    with naming(data if isinstance(data, Path) else "The table"):
        features = [tables.column(cells.columns, name) for name in names]
        words, _ = inputs.plain(cells[features], "." if commas else about["decimal"])
    others = {name: tables.client_names(cells[name]) for name in cells if name not in features}
    if "client" in about:
        found = [name for name in others if heading(name) == heading(about["client"])]
    else:  # format 1 did not keep the column's name
        found = [name for name in others if others[name].isin(about["files"]).any()]
    owners = others[found[0]].to_numpy() if len(found) == 1 else None
    return words.set_axis(names, axis=1), owners, {}


def _arrays(data: Any, about: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    if isinstance(data, Path):
        with npz.opened(data) as archive:
            data = npz.loaded(
                archive,
                {n: n for n in archive if n.startswith(("x", "client")) or n.endswith("images")},
            )
    data = data if isinstance(data, Mapping) else {"x": data}
    names = {"x": "client"}  # each array of samples, and the array of their clients
    for part in npz.PARTS:
        names[f"x_{part}"] = f"client_{part}"
        names[f"{part}_images"] = f"client_{part}"  # as MedMNIST calls it
    found = {name: np.asarray(data[name]) for name in names if name in data}
    if len({x.shape[1:] for x in found.values()}) != 1:
        raise InputError("Give samples of one shape, in arrays called x, x_train, x_val or x_test.")
    owners = []
    for name, x in found.items():
        given = np.asarray(data.get(names[name], ""))
        if given.ndim and given.size != len(x):
            raise InputError(
                f"{names[name]} has {given.size} entries, but {name} has {len(x)} samples. "
                "Give a client for each."
            )
        owners.append(np.broadcast_to(given.ravel(), len(x)).astype(str))
    places = {"sample": npz.places_in({name: len(x) for name, x in found.items()})}
    clients = tables.client_names(pd.Series(np.concatenate(owners)))
    return np.concatenate(list(found.values())), clients.to_numpy(), places


def _images(data: Any, about: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    if not isinstance(data, Path):
        return data, None, {}
    found = image_files(data)[0] if data.is_dir() else {data: ("", [])}
    sites = []
    for _, folders in found.values():
        # The first folder is a site if the layout is site/class, or if it has a client's name.
        has_site = len(folders) == 2 or (folders and folders[0] in about["files"])
        sites.append(folders[0] if has_site else "")
    files = [path.relative_to(data if data.is_dir() else data.parent).as_posix() for path in found]
    return (
        np.array(list(found)),
        tables.client_names(pd.Series(sites, dtype=object)).to_numpy(),
        {"file": files},
    )
