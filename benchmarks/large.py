"""DeDES's five large networks against a plain loop and `torch.compile`, on one core of a CPU.

One client takes a step of SGD at the paper's batch size, and then predicts the same batch.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.training import LARGE, seconds
from fedlib.cohort import Network, Pool, predict, sgd, train
from fedlib.cohort.precision import Precision
from fedlib.models import build, label
from fedlib.seeds import stream

BATCH, LR, MOMENTUM, DECAY = 128, 0.1, 0.9, 5e-4
REPEATS = 3
TARGETS = {("densenet121", "training", "A plain loop"): 2}

Tasks = dict[str, Callable[[], object]]  # "training" and "predicting"


def measure() -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    return [row for name in LARGE for row in race(name)]


def with_batch(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """A network, with random images and labels for it."""
    shape = (1, 28, 28) if name == "vgg5" else (3, 32, 32)
    x = torch.from_numpy(stream(0).standard_normal((BATCH, *shape), np.float32))
    y = torch.from_numpy(stream(1).integers(10, size=BATCH))
    return build(name, shape, 10, stream(0)), x, y


def race(name: str) -> list[dict[str, Any]]:
    module, x, y = with_batch(name)
    torch.compiler.reset()
    sides = {
        "ours": ours(module, x, y),
        "A plain loop": loop(copy.deepcopy(module), x, y),
        "torch.compile": loop(torch.compile(copy.deepcopy(module), dynamic=False), x, y),
    }
    rows = []
    for task in ("training", "predicting"):
        # In turns, so that a slow moment costs all alike. The first turn compiles.
        turns = [[seconds(tasks[task], 1) for tasks in sides.values()] for _ in range(1 + REPEATS)]
        speeds = dict(zip(sides, BATCH / np.min(turns[1:], axis=0), strict=True))
        share = share_in_convolutions(sides["ours"][task])
        for rival in list(sides)[1:]:
            rows.append(
                {
                    "work": f"{label(name)}, {task}",
                    "baseline": rival,
                    "baseline_value": speeds[rival],
                    "ours_value": speeds["ours"],
                    "unit": "samples/s",
                    "ratio": speeds["ours"] / speeds[rival],
                    "target": TARGETS.get((name, task, rival)),
                    "our_share_in_torch_convolutions": share,
                }
            )
    return rows


def ours(module: nn.Module, x: Tensor, y: Tensor, precision: Precision = "float32") -> Tasks:
    net, pool = Network(module, x, precision=precision), Pool(x, y)
    model, shards, step = net.flatten(module)[None], [np.arange(BATCH)], sgd(LR, MOMENTUM, DECAY)
    return {
        "training": lambda: train(net, model, pool, shards, [stream(0)], step, batch_size=BATCH),
        "predicting": lambda: predict(net, model, x),
    }


def loop(model: Any, x: Tensor, y: Tensor) -> Tasks:
    initial = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=DECAY)

    def training() -> None:
        model.load_state_dict(initial)  # so that every turn takes the same step, as ours does
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), y).backward()
        optimizer.step()

    @torch.no_grad()
    def predicting() -> Tensor:
        return model.eval()(x)

    return {"training": training, "predicting": predicting}


def share_in_convolutions(run: Callable[[], object]) -> float:
    """The share of a run's time in PyTorch's convolutions, which the rivals call too."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        whole = seconds(run, 1)
    names = ("aten::convolution", "aten::convolution_backward")
    microseconds = sum(each.cpu_time_total for each in recorded.key_averages() if each.key in names)
    return microseconds / 1e6 / whole
