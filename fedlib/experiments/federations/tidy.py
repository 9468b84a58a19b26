"""Personalized runs as tidy tables. Each function takes a mapping from jobs to their histories."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from fedlib.data import default_k, outline, partition_label
from fedlib.errors import InputError
from fedlib.experiments.federations.job import FederationCase, History, PersonalJob
from fedlib.models import label
from fedlib.personal import summarise
from fedlib.report import setting

Results = Mapping[PersonalJob, History]

_AS_PUBLISHED = {"emnist-digits": "EMNIST", "emnist-digits-sample": "EMNIST sample"}
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Summary:
    """What `curves`, `final` and `caption` need of a run. They take it in place of a `History`."""

    curve: dict[int, float]  # by round
    metrics: dict[str, float]
    note: str | None
    diverged: str  # the clients, in words

    @classmethod
    def of(cls, history: "History | Summary") -> "Summary":
        if isinstance(history, Summary):
            return history
        by_round = [summarise(correct, history.count) for correct in history.correct]
        metrics = {
            "accuracy_pct": 100 * by_round[-1]["mean"],
            "weighted_accuracy_pct": 100 * by_round[-1]["weighted"],
            "worst_tenth_pct": 100 * by_round[-1]["worst_tenth"],
            "down_mb": history.down / 1e6,
            "up_mb": history.up / 1e6,
        }
        if history.stored_correct is not None:
            stored = summarise(history.stored_correct, history.count)
            metrics["after_training_pct"] = 100 * stored["mean"]
        if history.validation is not None:
            metrics["validation_pct"] = 100 * history.validation
        rounds = history.rounds.tolist()
        curve = {n: 100 * found["mean"] for n, found in zip(rounds, by_round, strict=True)}
        diverged = ", ".join(map(str, sorted({client for _, client in history.diverged})))
        return cls(curve, metrics, history.note, diverged)


Summaries = Mapping[PersonalJob, History | Summary]


def dataset_label(dataset: str) -> str:
    """A dataset's name as pFedLA's tables print it."""
    return _AS_PUBLISHED.get(dataset) or outline(dataset).name


def describe(job: PersonalJob, *settings: str) -> dict[str, Any]:
    """The columns that say which run a row comes from, with any named settings."""
    case = job.case
    return {
        "dataset": dataset_label(case.dataset),
        "model": label(case.model),
        "partition": partition_label(case.partition, default_k(outline(case.dataset)), case.alpha),
        "clients": case.clients,
        "participation": case.participation,
        **{name: _settings(job)[name] for name in settings},
        "method": job.method.label,
        "seed": case.seed,
    }


def _settings(job: PersonalJob) -> dict[str, Any]:
    return {"class": type(job.method).__name__, **vars(job.case), **vars(job.method)}


def named_runs(
    results: Mapping[PersonalJob, _Result], *settings: str
) -> list[tuple[dict[str, Any], PersonalJob, _Result]]:
    """Each run with its columns. Runs that would share them are named by what differs."""
    differing = _differing_settings(results, *settings)
    runs = []
    kinds: dict[str, type] = {}
    for job, history in results.items():
        method, values = job.method.label, _settings(job)
        words = ", ".join(
            f"{name} = {values[name]}" for name in differing[method] if name in values
        )
        columns = describe(job, *settings)
        if words:
            columns["method"] = f"{method} ({words})"
        first_kind = kinds.setdefault(columns["method"], type(job.method))
        if first_kind is not type(job.method):
            raise InputError(f"Two methods are called {method}. Give one another `label`.")
        runs.append((columns, job, history))
    return runs


def _differing_settings(jobs: Iterable[PersonalJob], *settings: str) -> dict[str, list[str]]:
    """For each method's label, the settings that tell apart runs whose columns are the same."""
    alike = defaultdict(list)
    for job in jobs:
        columns = describe(job, *settings)
        del columns["seed"], columns["participation"]
        values = _settings(job)
        del values["seed"]
        alike[job.method.label, tuple(columns.values())].append(values)

    differing: dict[str, list[str]] = defaultdict(list)
    for (method, _), runs in alike.items():
        first = runs[0]
        for other in runs[1:]:
            for name in first:
                if other.get(name) != first[name] and name not in differing[method]:
                    differing[method].append(name)
    return differing


def curves(results: Summaries, *settings: str) -> pd.DataFrame:
    """The clients' mean accuracy at each evaluated round, with a column for each of `settings`."""
    rows = [
        run | {"round": number, "metric": "accuracy_pct", "value": value}
        for run, _, history in named_runs(results, *settings)
        for number, value in Summary.of(history).curve.items()
    ]
    return _by_round(rows, settings)


def final(results: Summaries, *settings: str) -> pd.DataFrame:
    """The last round's accuracies, and the whole run's traffic in megabytes."""
    rows = [
        run | {"round": job.case.rounds, "metric": name, "value": value}
        for run, job, history in named_runs(results, *settings)
        for name, value in Summary.of(history).metrics.items()
    ]
    return _by_round(rows, settings)


def _by_round(rows: list[dict[str, Any]], settings: Iterable[str]) -> pd.DataFrame:
    """The rows as a table, which has its columns even if there are no rows."""
    where = ["dataset", "model", "partition", "clients", "participation", *settings]
    return pd.DataFrame(rows, columns=[*where, "method", "seed", "round", "metric", "value"])


def levelling(by_round: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Each curve's mean over the last quarter of its points, less that over the quarter before.

    Rows that differ only in round and value make one curve. A curve with fewer than four points
    has no quarters, so it is left out.
    """
    one_curve = [name for name in by_round.columns if name not in ("round", "value")]
    rows = []
    for _, curve in by_round.groupby(one_curve, sort=False):
        quarter = len(curve) // 4
        if quarter:
            last, before = curve.value.iloc[-quarter:], curve.value.iloc[-2 * quarter : -quarter]
            rows.append({**curve.iloc[-1], "metric": metric, "value": last.mean() - before.mean()})
    return pd.DataFrame(rows, columns=by_round.columns)


def remarks(results: Summaries) -> list[str]:
    """What the methods say about themselves, and each client whose training diverged."""
    lines = []
    for run, _, history in named_runs(results):
        summary = Summary.of(history)
        if summary.note:
            lines.append(f"{run['dataset']}: {summary.note}")
        if summary.diverged:
            lines.append(
                "{method} on {dataset}, {partition}, {clients} clients, seed {seed}: ".format(**run)
                + f"left out the diverged updates of clients {summary.diverged}."
            )
    return list(dict.fromkeys(lines))


def caption(text: str, results: Summaries) -> str:
    """The text, then the setting that these runs really used and any remarks."""
    frame = pd.DataFrame(map(describe, results))
    frame["schedule"] = [_schedule(job.case) for job in results]
    used = f"{setting(frame)}; {' or '.join(_schedules(frame))}."
    return " ".join([text, used, *_fewer_seeds(frame), *remarks(results)])


def _schedules(runs: pd.DataFrame) -> list[str]:
    """The schedules that were used. If there are several, each says where."""
    schedules = list(runs.schedule.unique())
    if len(schedules) < 2:
        return schedules
    of_one_size = runs.groupby(["dataset", "clients"]).schedule
    is_the_usual = runs.schedule == of_one_size.transform(statistics.mode)
    in_full = runs.method + " on " + runs.dataset + " under " + runs.partition
    where = runs.dataset.where(is_the_usual, in_full)
    if where.nunique() == 1:
        return schedules
    return [f"{each} ({', '.join(where[runs.schedule == each].unique())})" for each in schedules]


def _schedule(case: FederationCase) -> str:
    rounds = f"{case.rounds} rounds" if case.rounds > 1 else f"{case.rounds} round"
    epochs = f"{case.epochs} epochs" if case.epochs > 1 else f"{case.epochs} epoch"
    return f"{rounds} of {epochs} with {case.participation:.0%} taking part"


def _fewer_seeds(runs: pd.DataFrame) -> list[str]:
    """A sentence for each group of runs that has only some of the seeds."""
    if runs.empty:
        return []
    sentences = []
    for (dataset, clients), group in runs.groupby(["dataset", "clients"], sort=False):
        on = f" on {dataset}" if runs.dataset.nunique() > 1 else ""
        methods_by_seeds = defaultdict(list)
        for method, own in group.groupby("method", sort=False):
            if own.seed.nunique() < runs.seed.nunique():
                methods_by_seeds[setting(own[["seed"]])].append(method)
        for seeds, methods in methods_by_seeds.items():
            which = "" if len(methods) == group.method.nunique() else f" for {', '.join(methods)}"
            sentences.append(f"With {clients} clients{on}, only {seeds}{which}.")
    return sentences


def weights(results: Results) -> pd.DataFrame:
    """The last α that each client gives each peer, beside how many classes the two share."""
    frames = []
    for run, job, history in named_runs(results):
        assert history.weights is not None
        holds = (job.case.class_counts() > 0).astype(int)
        shared_classes = holds @ holds.T
        client, layer, peer, values = _as_columns(history.weights, history.layers)
        columns = {
            **run,
            "layer": layer,
            "client": client,
            "peer": peer,
            "shared_classes": shared_classes[client, peer],
            "metric": "weight",
            "value": values,
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def _as_columns(
    weights: np.ndarray, layers: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """An array [anything, layer, peer] as four columns: first index, layer name, peer and value."""
    first, layer, peer = np.indices(weights.shape).reshape(3, -1)
    return first, np.array(layers)[layer], peer, weights.ravel().astype(float).round(8)


def self_weights(results: Results) -> pd.DataFrame:
    """The clients' mean weight on themselves, by layer, from the uniform start onwards."""
    rows = []
    for run, job, history in named_runs(results, "hyper_lr"):
        assert history.self_weights is not None
        start = np.full((1, len(history.layers)), 1 / job.case.clients)
        means = np.concatenate([start, history.self_weights.mean(axis=1)])
        for number, by_layer in zip([0, *history.rounds], means, strict=True):
            for layer, value in zip(history.layers, by_layer, strict=True):
                rows.append(
                    run | {"layer": layer, "round": number, "metric": "self_weight", "value": value}
                )
    return pd.DataFrame(rows)


def target_weights(results: Results) -> pd.DataFrame:
    """Client 0's α by round, layer and peer."""
    frames = []
    for run, _, history in named_runs(results):
        assert history.first_weights is not None
        evaluation, layer, peer, values = _as_columns(history.first_weights, history.layers)
        columns = {
            **run,
            "round": history.rounds[evaluation],
            "layer": layer,
            "peer": peer,
            "metric": "weight",
            "value": values,
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def agreement(frame: pd.DataFrame) -> pd.DataFrame:
    """For each run and layer of the frame that `weights` gives, how it bears on the paper's claims.

    `self_margin` is a client's own weight less its largest other one, averaged over clients.
    `rank_correlation` is Spearman's, between weight and shared classes over all pairs of different
    clients. It is missing if either is constant.
    """
    columns = list(frame.columns)
    keys = columns[: columns.index("layer") + 1]  # those that name the run, and then the layer
    rows = []
    for values, layer in frame.groupby(keys, sort=False):
        is_own = layer["client"] == layer["peer"]
        own, others = layer[is_own].set_index("client")["value"], layer[~is_own]
        margin = own - others.groupby("client")["value"].max()
        pairs = others["value"], others["shared_classes"]
        varied = all(column.nunique() > 1 for column in pairs)
        metrics = {
            "self_weight": own.mean(),
            "self_margin": margin.mean(),
            "self_largest_pct": 100 * (margin > 0).mean(),
            "rank_correlation": spearmanr(*pairs).statistic if varied else np.nan,
        }
        run = dict(zip(keys, values, strict=True))
        rows += [run | {"metric": name, "value": value} for name, value in metrics.items()]
    return pd.DataFrame(rows)
