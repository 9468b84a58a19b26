"""A job and notebooks that are small enough to kill, damage and distribute in a test."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
import torch
from forked import Forked

from fedlib.runs import store
from fedlib.runs.job import CHECKPOINT, Cost, Job
from fedlib.seeds import stream


@dataclass(frozen=True)
class Walk(Job):
    """A random walk. It logs to `TOY_LOG`, and waits at step 2 while `TOY_HOLD` exists."""

    seed: int = 0
    steps: int = 4
    dataset: str = "digits"
    after: "Walk | None" = None

    def needs(self):
        return [self.after] if self.after else []

    def cost(self):
        return Cost("lenet", self.dataset, samples=1e9)

    def run(self, work):
        start = work.result(self.after) if self.after else torch.zeros(())
        state = work.resume() or {"step": 0, "position": start}
        for step in range(state["step"], self.steps):
            with Path(os.environ["TOY_LOG"]).open("a") as log:
                print(self.seed, step, os.getpid(), file=log)
            wait_until(lambda at=step: at != 2 or not Path(os.environ["TOY_HOLD"]).exists())
            position = state["position"] + stream(self.seed, step).normal()
            state = {"step": step + 1, "position": position}
            work.save(CHECKPOINT, state)
        work.save("position", state["position"])

    def load(self, folder):
        return store.load(folder / "position")


def walked(seed, steps=4):
    return sum(stream(seed, step).normal() for step in range(steps))


def steps_taken():
    """(seed, step, process) for every step that any process has begun."""
    log = Path(os.environ["TOY_LOG"])
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def write_notebook(path, body, **own):
    """A notebook in the project's form, with `body` between `start` and `finish`."""
    defaults = dict.fromkeys(("profile", "dataset", "seeds", "out")) | own
    sources = [
        "\n".join(f"{name} = {value!r}" for name, value in defaults.items()),
        "import pandas as pd\nfrom fedlib.experiments import start",
        f"run = start({path.stem!r}, [], globals())",
        body,
        "run.finish()",
    ]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata["tags"] = ["parameters"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def launch(*arguments, module="fedlib.cli", **environment):
    """Start a command as a user would."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return Forked(command, os.environ | environment, capture=True)


def finish(process):
    """The exit code and the messages."""
    messages = process.messages(timeout=400)
    return process.wait(), messages
