"""When each of `reproduce`'s notebooks starts, so that the cores are busy and not crowded."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedlib.runs import machine
from fedlib.runs.compute import in_order, is_long, job_flops
from fedlib.runs.tasks import Task
from fedlib.runs.workers import training_device

_MOST_AT_ONCE = 3  # on two cores, one can then load or wait while two compute
_A_MINUTE = 1e12  # about so many FLOPs keep one core busy for that long


class Turns:
    """A notebook that trains on workers uses every core. The next starts as it turns to drawing.

    Workers take seconds to start. So where the notebooks can fill the cores by themselves, one with
    little to train does that in its own kernel, and the next starts at once.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        """This also finds missing data, or a cluster that does not answer, before any training."""
        cores, together = machine.workers(), {task for task in tasks if not task.listing.alone}
        self.slots = _MOST_AT_ONCE if cores > 1 else 1
        on_this_cpu = training_device() == "cpu" and not os.environ.get("FEDLIB_SCHEDULER")
        self._fill_the_cores = on_this_cpu and cores < min(self.slots, len(together))
        self._work = {
            task: [
                (entry, job_flops(entry.job)) for wave in in_order(task.jobs()) for entry in wave
            ]
            for task in tasks
        }
        self._waiting, self._queue = together, threading.Lock()
        self._on_workers: set[Task] = set()

    def _to_train(self, task: Task) -> dict[Path, float]:
        return {entry.folder: size for entry, size in self._work[task] if not entry.whole()}

    def _suits_one_core(self, task: Task) -> bool:
        """Whether it has little to train, and none of that is wanted by a later notebook."""
        if not self._fill_the_cores or task.listing.alone or not task.jobs():
            return False
        own = self._to_train(task)
        awaited = any(e.folder in own for later in self._waiting for e, _ in self._work[later])
        return not awaited and sum(own.values()) < _A_MINUTE

    @contextmanager
    def take(self, task: Task) -> Iterator[dict[str, str]]:
        """Wait for the task's turn, and give the environment variables of its kernel."""
        with self._queue:
            while any(is_long(self._to_train(other).values()) for other in self._on_workers.copy()):
                time.sleep(0.5)
            self._waiting.discard(task)
            one_core = self._suits_one_core(task)
            if not one_core:
                self._on_workers.add(task)
        try:
            yield {"FEDLIB_WORKERS": "1"} if one_core else {}
        finally:
            self._on_workers.discard(task)
