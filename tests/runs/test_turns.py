"""Which of `reproduce`'s notebooks train on workers, and which wait."""

import threading

import pytest
from toys import Walk

from fedlib.runs import turns
from fedlib.runs.compute import compute
from fedlib.runs.listing import Listing
from fedlib.runs.tasks import Task

pytestmark = pytest.mark.usefixtures("hold")
ONE_CORE = {"FEDLIB_WORKERS": "1"}


def tasks_of(*seeds):
    return [Task(None, {}, Listing(False, jobs=[*map(Walk, each)]), {}) for each in seeds]


@pytest.mark.parametrize(
    ("cores", "seeds", "expected"),
    [
        (2, ([0], [1], [2]), [ONE_CORE] * 3),
        (2, ([0], [0, 1], [2, 3, 4]), [{}, ONE_CORE, {}]),  # awaited, small, and large
        (2, ([0],), [{}]),
        (8, ([0], [1], [2]), [{}] * 3),
    ],
)
def test_only_a_little_work_that_nobody_awaits_stays_on_one_core(
    cores, seeds, expected, monkeypatch
):
    monkeypatch.setenv("FEDLIB_WORKERS", str(cores))
    monkeypatch.setattr(turns, "job_flops", lambda job: 4e11)
    order, found = turns.Turns(tasks := tasks_of(*seeds)), []
    for task in tasks:
        with order.take(task) as environment:
            found.append(environment)
    assert found == expected


def test_the_next_notebook_starts_once_the_workers_are_done(monkeypatch):
    first, second = tasks_of([0], [0])
    order, started = turns.Turns([first, second]), threading.Event()

    def follow():
        with order.take(second):
            started.set()

    with order.take(first):
        threading.Thread(target=follow).start()
        assert not started.wait(0.2)
        compute(first.jobs())
        assert started.wait(60)
