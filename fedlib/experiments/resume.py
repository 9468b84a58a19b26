"""Go on with a long comparison of federations from its tables, where its cache is not at hand."""

from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedlib.experiments.federations import PersonalJob
from fedlib.experiments.federations.tidy import Summary, named_runs
from fedlib.experiments.run import Run
from fedlib.report import Folder
from fedlib.runs import manifest
from fedlib.runs.compute import cache_entries
from fedlib.runs.keys import job_code, key
from fedlib.runs.provenance import TRAINING_LIBRARIES

_COMPARED = ("few", "many")  # the notebook's parts that compare methods
_READ = (*_COMPARED, "kept_layers")  # its sweep of HeurpFedLA's k repeats one run of those
_RUNS, _FINAL = "pfedla_runs", "pfedla_final"
_NAMES = ["dataset", "model", "partition", "clients", "participation", "method", "seed"]

Parts = Mapping[str, Mapping[PersonalJob, Any]]


class _Record(NamedTuple):
    key: str
    trained_on: str
    versions: dict[str, str]
    summary: Summary


def resumed(run: Run, jobs: Parts) -> Parts:
    """Like `run.compute(jobs)`, but reads the runs that the folder in `resume` has reported.

    Only the runs of the parts `few` and `many` are read, also where the sweep of k repeats them. A
    run must still have its cache key, so other settings, data or training code train it anew.
    """
    folder = Path(run.parameters["resume"]).expanduser()
    reported = _read(Folder(folder, manifest.read(folder)))
    records = {}
    left = {}  # the jobs still to train, as a dict so that their results come back by job
    for part in _READ:
        for job in jobs[part]:
            record = _reported_run(job, reported)
            if record:
                records[job] = record
            else:
                left[job] = job
    other_parts = {part: group for part, group in jobs.items() if part not in _READ}
    trained, results = run.compute([left, other_parts])
    run.note_training(records, [record.versions for record in records.values()])
    print(f"Read {len(records)} runs from {folder.name}, which lacked {len(left)}.")

    for job, entry in zip(left, cache_entries(left), strict=True):
        summary = _as_in_a_csv(Summary.of(trained[job]))
        records[job] = _Record(entry.folder.name, entry.trained_on(), entry.trained_with(), summary)
    compared = {job: records[job] for part in _COMPARED for job in jobs[part]}
    if compared:
        _report(run, compared)
    summaries = {}
    for part in _READ:
        summaries[part] = {job: records[job].summary for job in jobs[part]}
    return results | summaries


def _reported_run(job: PersonalJob, reported: Mapping[str, _Record]) -> _Record | None:
    """The job's record, from either kind of device. A job with code in a cell has none."""
    if not job_code(job):
        return None
    return reported.get(key(job, "cuda")) or reported.get(key(job, "cpu"))


def _as_in_a_csv(summary: Summary) -> Summary:
    """With the digits that a table keeps, so that a new run can tie with one that was read."""
    metrics = {name: float(f"{value:.10g}") for name, value in summary.metrics.items()}
    return replace(summary, metrics=metrics)


def _report(run: Run, records: Mapping[PersonalJob, _Record]) -> None:
    rows = []
    for names, _, record in named_runs(records):
        row = {
            **names,
            "key": record.key,
            "trained_on": record.trained_on,
            "note": record.summary.note,
            "diverged": record.summary.diverged,
        }
        for library in TRAINING_LIBRARIES:
            row[library] = record.versions.get(library)
        rows.append(row)
    caption = "The hardware that trained each compared run. The CSV also has its cache key."
    run.table(_RUNS, pd.DataFrame(rows), caption, columns=[*_NAMES, "trained_on"])


def _read(folder: Folder) -> dict[str, _Record]:
    """By cache key, the runs whose last round and whole curve are in the folder's tables."""
    origins = manifest.origins(folder.records)
    tables = {}
    for id in origins:
        # The keys vouch only for the tables that were written with them.
        if origins[id] == origins.get(_RUNS) and folder.has_numbers(id):
            csv = BytesIO(folder.read(f"tables/{id}.csv"))
            tables[id] = pd.read_csv(csv, dtype=str, na_filter=False)
    if _RUNS not in tables or _FINAL not in tables:
        return {}

    finals = _by_run(tables[_FINAL])
    curves = {}
    for id, table in tables.items():
        # The curves are in the tables behind figures, with the same columns as the final one.
        outputs = folder.records[folder.outputs[id]]["outputs"]
        if "figure" in outputs[id] and list(table) == list(tables[_FINAL]):
            curves.update(_by_run(table))

    records = {}
    for row in tables[_RUNS].to_dict("records"):
        names = tuple(row[name] for name in _NAMES)
        if names in finals and names in curves:
            curve = {int(n): float(value) for n, value in curves[names][["round", "value"]].values}
            metrics = {name: float(v) for name, v in finals[names][["metric", "value"]].values}
            summary = Summary(curve, metrics, row["note"] or None, row["diverged"])
            versions = {name: row.get(name, "") for name in TRAINING_LIBRARIES}
            records[row["key"]] = _Record(row["key"], row["trained_on"], versions, summary)
    return records


def _by_run(table: pd.DataFrame) -> dict[Any, pd.DataFrame]:
    """Each run's rows, under its values in the columns that name a run."""
    return dict(list(table.groupby(_NAMES)))
