"""The rounds of a federation, checkpointed so that a stopped run goes on where it was."""

import sys
from collections.abc import Callable
from typing import Any

from fedlib.personal import Federation, Method, Progress, run_rounds
from fedlib.runs.job import Workspace


def resumable_rounds(
    work: Workspace | None,
    method: Method,
    federation: Federation,
    rounds: int,
    log: dict[str, Any],
    after_round: Callable[[Progress], None],
    done: Callable[[Progress], bool] = lambda progress: False,
) -> Progress:
    """Play up to round `rounds`, or until `done`. What `after_round` puts in `log` is saved too."""
    saved = work.resume() if work else None
    if saved and saved["at"]["round"] <= rounds:
        progress = Progress(**saved.pop("at"))
        log.update(saved)
        print(f"{method.label} resumes after round {progress.round}.", file=sys.stderr)
    else:
        progress = Progress(0, method.init(federation))
    played = run_rounds(method, federation, rounds, progress)
    while progress.round < rounds and not done(progress):
        progress = next(played)
        after_round(progress)
        if work:
            work.checkpoint({"at": vars(progress), **log})
    return progress
