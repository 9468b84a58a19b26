"""Carry a long experiment from one machine to the next in its results folder, without the cache.

A notebook's finished runs are kept in `runs/<notebook>.jsonl`, one on each line. A market is too
large for a line, so its files are in the folder `runs/<notebook>/<spec>`.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib.data import outline
from fedlib.errors import InputError, unknown
from fedlib.experiments.federations import History, PersonalJob
from fedlib.experiments.federations.tidy import Summary, dataset_label
from fedlib.experiments.markets import MarketJob, packing
from fedlib.experiments.run import Run
from fedlib.files import safe_name
from fedlib.runs import keys, store
from fedlib.runs.cache import CacheEntry
from fedlib.runs.compute import cache_entries
from fedlib.runs.job import Job

FORMAT = 1
_TO_TRAIN = ("changed", "missing", "nothing")

Parts = Mapping[str, Mapping[Job[Any], Any]]


@dataclass(frozen=True)
class _SavedRun:
    """One line of the file."""

    format: int
    job: dict[str, Any]  # only for people to read
    spec: str  # a hash of the job's settings and data
    key: str  # its cache key, which also covers the code that trained it
    trained_on: str
    versions: dict[str, str]
    result: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)  # a market's; they are not on the line

    @classmethod
    def of(cls, entry: CacheEntry) -> "_SavedRun":
        job, result, files = entry.job, entry.load(), {}
        if isinstance(job, MarketJob):
            result, files = {}, packing.pack(entry.folder)
        elif isinstance(result, History):  # which has every client's scores, and is too large
            result = asdict(Summary.of(result))
        return cls(
            format=FORMAT,
            job={"dataset": outline(job.cost().dataset).name, **job.describe()},
            spec=keys.spec(job),
            key=entry.folder.name,
            trained_on=entry.trained_on(),
            versions=entry.trained_with(),
            result=result,
            files=files,
        )

    def line(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if name != "files"})

    def is_current(self, job: Job[Any]) -> bool:
        """Whether today's code trained it, on either kind of device."""
        return self.key in (keys.key(job, "cpu"), keys.key(job, "cuda"))

    def result_of(self, job: Job[Any]) -> Any:
        if isinstance(job, MarketJob):
            try:
                return packing.unpack(job, self.files)
            except store.Damaged as error:
                raise InputError(
                    f"The saved market {self.spec} is damaged: {error}. Copy its folder under "
                    "`runs` again, or leave out resume to train it afresh."
                ) from None
        if not isinstance(job, PersonalJob):
            return self.result
        summary = Summary(**self.result)
        # JSON has made text of the rounds' numbers.
        return replace(summary, curve={int(at): value for at, value in summary.curve.items()})


def resumed(run: Run, jobs: Parts, to_train: str | None = None, id: str = "pfedla_runs") -> Parts:
    """Like `run.compute(jobs)`, but reads the runs that the folder in `resume` has saved.

    By default a saved run is read only if the code that trained it has not changed. `to_train` can
    instead train only the "missing" runs, or "nothing". The table `id` counts the runs.
    """
    to_train = to_train or "changed"
    if to_train not in _TO_TRAIN:
        raise unknown("to_train", to_train, _TO_TRAIN)
    if not run.parameters["resume"]:
        raise InputError("to_train needs resume. Give it the results folder with the saved runs.")
    file = f"runs/{run.notebook}.jsonl"
    saved = _read(run.out / file) | _read(Path(run.parameters["resume"]).expanduser() / file)

    listed = list(dict.fromkeys(job for part in jobs.values() for job in part))  # each once
    found: dict[Job[Any], _SavedRun] = {}
    by_earlier_code = set()
    left = []  # the jobs to take from the cache, or to train
    for entry in cache_entries(listed):
        job = entry.job
        # A method that a cell defines is never saved, since nothing records its code.
        earlier = saved.get(keys.spec(job)) if entry.cached else None
        if earlier and earlier.is_current(job):
            found[job] = earlier
        elif entry.whole():
            left.append(job)
        elif earlier and to_train != "changed":
            found[job] = earlier
            by_earlier_code.add(job)
        elif to_train != "nothing":
            left.append(job)
    if listed and not (found or left):
        raise InputError("No run has finished, so there is nothing to report. Leave to_train out.")
    run.note_training(found, [each.versions for each in found.values()])
    results = {job: each.result_of(job) for job, each in found.items()}
    results |= run.compute({job: job for job in left})
    for entry in cache_entries(left):
        if entry.cached:
            saved[keys.spec(entry.job)] = _SavedRun.of(entry)

    # Runs that were not asked for this time stay in the file.
    run.attach(file, "".join(saved[spec].line() + "\n" for spec in sorted(saved)))
    for spec, each in saved.items():
        for name, content in each.files.items():
            run.attach(f"runs/{run.notebook}/{spec}/{name}", content)
    print(
        f"Of {len(listed)} runs, {len(found)} were saved ({len(by_earlier_code)} by earlier code), "
        f"{len(left)} are new, and {len(listed) - len(results)} have not been run."
    )
    _report(run, id, jobs, set(results), by_earlier_code)
    return {
        name: {job: results[job] for job in part if job in results} for name, part in jobs.items()
    }


def _read(path: Path) -> dict[str, _SavedRun]:
    """The runs in a file, by their specs. A folder that has saved none has no file."""
    if not path.exists():
        return {}
    runs = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if fields["format"] > FORMAT:
                raise InputError(
                    f"{path} was written by a newer fedlib. Upgrade fedlib to read it."
                )
            spec = safe_name(fields["spec"])  # it names a folder
            packed = sorted((path.with_suffix("") / spec).glob("*.xz"))
            runs[spec] = _SavedRun(**fields, files={x.name: x.read_bytes() for x in packed})
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(
                f"Line {number} of {path} is damaged. Delete it to have its run trained again."
            ) from None
    return runs


def _report(
    run: Run, id: str, jobs: Parts, finished: set[Job[Any]], by_earlier_code: set[Job[Any]]
) -> None:
    rows = [
        {
            "part": name,
            "dataset": dataset_label(job.cost().dataset),
            "runs": 1,
            "finished": job in finished,
            "by_earlier_code": job in by_earlier_code,
        }
        for name, part in jobs.items()
        for job in part
    ]
    if not rows:
        return
    counts = pd.DataFrame(rows).groupby(["part", "dataset"], sort=False, as_index=False).sum()
    caption = (
        "The runs that the profile lists, and how many have finished. The other tables have only "
        "those. The last column counts the finished runs whose training code has since changed."
    )
    run.table(id, counts, caption)
