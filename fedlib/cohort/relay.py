"""Stack several independent runs, such as seeds and settings, into one cohort.

Each run keeps its own plain, sequential code. Runs take turns on threads: one goes on until it
needs a gradient, and when all are waiting, a single stacked pass serves them. Only one thread moves
at a time, so the outcome is deterministic.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from fedlib.cohort.batches import join
from fedlib.cohort.network import Network, Question, cohort_size


class _Abandoned(BaseException):
    """Unwinds a run because another one failed."""


@dataclass
class _Runner:
    task: Callable[["Share"], None]
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    waiting: tuple[Network, Question] | None = None
    answer: tuple[Tensor, Tensor] | None = None
    error: BaseException | None = None


@dataclass
class _Pass:
    """The questions that one stacked pass of a network answers, and the runs that asked them."""

    net: Network
    askers: list[_Runner] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)

    def has_room_for(self, net: Network, question: Question) -> bool:
        asked = [*self.questions, question]
        width = max(each.batch.y.shape[1] for each in asked)
        clients = sum(len(each.w) for each in asked)
        return clients <= cohort_size(net, width)


Share = Callable[[Network], Network]
"""Gives a network that trains like the one passed in, together with the other runs."""


def run_together(tasks: Sequence[Callable[[Share], None]]) -> None:
    """Run the tasks to their ends. They start in order; the first error ends them all."""
    if len(tasks) == 1:
        return tasks[0](lambda net: net)
    back, runners = threading.Semaphore(0), [_Runner(task) for task in tasks]
    for runner in runners:
        threading.Thread(target=_run, args=(runner, back), daemon=True).start()
    try:
        while runners:
            for runner in runners:
                runner.turn.release()
                back.acquire()
                if runner.error:
                    raise runner.error
            runners = [runner for runner in runners if runner.waiting]
            _answer(runners)
    finally:
        for runner in runners:
            runner.answer, runner.error = None, _Abandoned()
            runner.turn.release()


def _run(runner: _Runner, back: threading.Semaphore) -> None:
    def wait() -> None:
        runner.turn.acquire()
        if runner.error:
            raise runner.error

    def share(net: Network) -> Network:
        def gradient(question: Question) -> Any:
            if question.loss:  # a loss of its own cannot share a pass with other runs
                return net.gradient(question)
            runner.waiting = (net, question)
            back.release()
            wait()
            runner.waiting = None
            return runner.answer

        shared = copy.copy(net)
        shared.gradient = gradient  # type: ignore[method-assign]
        shared.threaded = False  # a run waits for one answer at a time
        return shared if net.stacked else net

    try:
        wait()
        runner.task(share)
    except BaseException as error:
        runner.error = error
    finally:
        back.release()


def _answer(runners: Sequence[_Runner]) -> None:
    """Merge the questions about one architecture, as many at a time as fit in a cohort."""
    groups: dict[str, list[_Pass]] = {}
    for runner in runners:
        assert runner.waiting
        net, question = runner.waiting
        passes = groups.setdefault(net.signature, [])
        if not passes or not passes[-1].has_room_for(net, question):
            passes.append(_Pass(net))
        passes[-1].askers.append(runner)
        passes[-1].questions.append(question)

    for each in chain.from_iterable(groups.values()):
        net, askers, questions = each.net, each.askers, each.questions
        merged = Question(
            torch.cat([q.w for q in questions]),
            {key: torch.cat([q.buffers[key] for q in questions]) for key in net.buffers},
            join([q.batch for q in questions]),
            [generator for q in questions for generator in q.generators],
        )
        loss, gradient = net.gradient(merged)
        ends = accumulate(len(q.w) for q in questions)
        for runner, question, end in zip(askers, questions, ends, strict=True):
            rows = slice(end - len(question.w), end)
            runner.answer = loss[rows], gradient[rows]
            for key, buffer in question.buffers.items():
                buffer.copy_(merged.buffers[key][rows])
