"""When local workers start, and how long they live."""

import os
import signal
import time
from types import ModuleType

import psutil
import pytest
from IPython.core.interactiveshell import InteractiveShell
from toys import Walk, steps_taken, wait_until
from traitlets.config import Config

from fedlib.runs import compute, startup, workers
from fedlib.runs.cache import CacheEntry


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setenv("FEDLIB_WORKERS", "2")
    monkeypatch.setattr(startup, "start_worker", int)  # so that they need not import PyTorch
    workers.stop()
    yield
    workers.stop()


def processes(pool):
    return {pool.submit(os.getpid).result() for _ in range(4)}


def test_kept_workers_serve_short_waves_too_and_end_with_a_failure(two_workers):
    with workers.executor(2, long=False) as pool:
        assert pool is None
    with workers.executor(2, long=True) as pool:
        first = processes(pool)
    assert all(map(psutil.pid_exists, first))
    with pytest.raises(ZeroDivisionError), workers.executor(2, long=False) as pool:
        assert len(first | processes(pool)) <= 2
        pool.submit(divmod, 1, 0).result()
    assert not any(map(psutil.pid_exists, first))


def test_workers_are_replaced_once_a_users_code_has_changed(two_workers):
    seen = []
    for code in ("before", "after"):
        with workers.executor(2, True, code) as pool:
            seen.append(processes(pool))
    assert not seen[0] & seen[1]


def test_a_worker_that_has_grown_or_waited_is_kept_until_all_are_idle(monkeypatch, recwarn):
    def grow():
        os.kept = b"x" * 400_000_000  # as a dataset would be kept
        time.sleep(1.1)  # loky looks at most once a second
        return os.getpid()

    monkeypatch.setenv("FEDLIB_WORKERS", "2")
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.1)
    workers.stop()
    with workers.executor(2, long=True) as pool:
        started = set(pool._processes)
        assert {job.result() for job in [pool.submit(grow) for _ in range(5)]} <= started
        assert set(pool._processes) == started
    assert not [each for each in recwarn if "worker" in str(each.message)]
    wait_until(lambda: not any(map(psutil.pid_exists, started)))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_ctrl_c_with_jobs_waiting_ends_the_workers_in_silence(two_workers, capfd):
    with pytest.raises(KeyboardInterrupt), workers.executor(2, long=True) as pool:
        started = list(pool._processes)
        for process in started:  # as a terminal does, and while they are still starting
            os.kill(process, signal.SIGINT)
        assert processes(pool) <= set(started)
        jobs = [pool.submit(time.sleep, 0.05 if i < 2 else 60) for i in range(500)]
        jobs[1].result()
        raise KeyboardInterrupt
    assert not any(map(psutil.pid_exists, started))
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    assert capfd.readouterr().err == ""


def test_an_interrupted_cell_says_that_finished_jobs_are_kept(hold, monkeypatch, capsys):
    jobs, fill = [Walk(0), Walk(1)], CacheEntry.fill

    def until_the_second(entry, *arguments, **options):
        if entry.job.seed:
            raise KeyboardInterrupt
        fill(entry, *arguments, **options)

    shell = InteractiveShell(
        config=Config(HistoryManager={"enabled": False}), user_module=ModuleType("cell")
    )
    shell.push({"compute": compute.compute, "jobs": jobs})
    with monkeypatch.context() as interrupting:
        interrupting.setattr(CacheEntry, "fill", until_the_second)
        assert isinstance(shell.run_cell("compute(jobs)").error_in_exec, KeyboardInterrupt)
    shown = capsys.readouterr()
    (line,) = shown.out.splitlines()
    assert "Finished jobs are kept" in line
    bars = shown.err.split("\r")
    assert "left" not in bars[1] and "left" in bars[-1]  # no forecast before there is progress
    compute.compute(jobs)
    assert [seed for seed, *_ in steps_taken()] == [0] * 4 + [1] * 4
