"""The cohort trainer against a plain PyTorch loop over clients.

The loop is given every advantage short of stacking: data already on the device, no DataLoader, and
its best thread count.
"""

import os
import time
from collections.abc import Callable
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fedlib.cohort import Network, Pool, default_device, sgd, train
from fedlib.data import Split
from fedlib.models import build, label
from fedlib.personal import Federation, make_method, run_rounds
from fedlib.runs.machine import keep_freed_memory
from fedlib.seeds import stream

BATCH = 32
LARGE = ("vgg5", "resnet18", "resnet50", "densenet121", "dla")
Work = tuple[str, str, tuple[int, ...]]  # "round" or "market", the model, the clients' sizes


def measure() -> list[dict[str, Any]]:
    gpu = default_device().type == "cuda"
    unequal = 40 + 6_000 * stream(0).dirichlet(np.full(100, 0.4))  # as iid-dq deals them
    one_round = ("round", "cnn", (640,) * 10)
    market = ("market", "cnn", tuple(unequal.astype(int).tolist()))
    rows = [
        *compare("A pFedLA round of 10 clients", one_round, 20 if gpu else 3.5, workers=not gpu),
        *compare("A market of 100 unequal clients", market, 20 if gpu else 2.5, workers=not gpu),
    ]
    for name in LARGE:
        sizes = (400, 310, 220, 130) * 2 if gpu else (40, 24)
        rows += compare(f"A market of {label(name)}", ("market", name, sizes), 1)
    return rows


def compare(
    title: str, work: Work, target: float, workers: bool = False, repeats: int = 4
) -> list[dict[str, Any]]:
    """One run on all cores and, with `workers`, one single-threaded run per core, as jobs run."""
    cores = os.cpu_count() or 1
    threads = [cores] if work[1] in LARGE or not workers else sorted({1, cores})
    sides = {side: prepare(side, work) for side in ("plain", "ours")}
    speeds: dict[str, float] = dict.fromkeys(sides, 0.0)
    for count in threads:
        torch.set_num_threads(count)
        for _ in range(repeats):  # in turns, so that a slow moment costs both sides alike
            for side, run in sides.items():
                speeds[side] = max(speeds[side], sum(work[2]) / seconds(run))
    row = {
        "work": title,
        "baseline": "a plain loop over clients, at its best thread count",
        "baseline_value": speeds["plain"],
        "ours_value": speeds["ours"],
        "unit": "samples/s",
        "ratio": speeds["ours"] / speeds["plain"],
        "target": target,
        "note": "one run",
    }
    if not workers:
        return [row]
    plain, ours = (side_by_side(side, work, cores, repeats) for side in sides)
    note = f"{cores} runs at once; {cores} plain loops at once do {plain:.0f}"
    return [row, row | {"ours_value": ours, "ratio": ours / speeds["plain"], "note": note}]


def prepare(side: str, work: Work) -> Callable[[], object]:
    """One epoch for every client. The pixels are noise, which costs the same as images."""
    kind, name, sizes = work
    shape, device = (1, 28, 28) if name in ("cnn", "vgg5") else (3, 32, 32), default_device()
    x = torch.from_numpy(stream(0).standard_normal((sum(sizes), *shape), np.float32)).to(device)
    y = torch.from_numpy(stream(1).integers(10, size=len(x))).to(device)
    shards = np.split(np.arange(len(x)), np.cumsum(sizes)[:-1])
    module = build(name, shape, 10, stream(0)).to(device)
    momentum, decay = (0.9, 5e-4) if kind == "market" else (0.0, 0.0)

    if side == "plain":
        initial = {key: tensor.clone() for key, tensor in module.state_dict().items()}

        def loop() -> None:
            for shard in shards:
                module.load_state_dict(initial)
                optimizer = torch.optim.SGD(module.parameters(), 0.005, momentum, 0, decay)
                for batch in torch.from_numpy(stream(0).permutation(shard)).to(device).split(BATCH):
                    optimizer.zero_grad()
                    F.cross_entropy(module(x[batch]), y[batch]).backward()
                    optimizer.step()

        return loop

    net, pool = Network(module, x), Pool(x, y)
    if kind == "round":  # with the server's step, which the plain loop is spared
        clients = [Split(shard, shard[:0], shard[:0]) for shard in shards]
        federation = Federation(net, net.flatten(module), pool, clients, batch_size=BATCH)
        rounds = run_rounds(make_method("pfedla", lr=0.005), federation, 10**6)
        return lambda: next(rounds)
    models, step = net.flatten(module).expand(len(sizes), -1), sgd(0.005, momentum, decay)
    rngs = [stream(0, client) for client in range(len(sizes))]
    return lambda: train(net, models, pool, shards, rngs, step, batch_size=BATCH)


def seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def side_by_side(side: str, work: Work, processes: int, repeats: int) -> float:
    """The samples per second of several processes together, in their best common repeat."""
    context = get_context("spawn")
    with context.Manager() as manager, context.Pool(processes) as pool:
        barrier = manager.Barrier(processes)
        times = pool.starmap(_in_step, [(side, work, barrier, repeats)] * processes, chunksize=1)
    return processes * sum(work[2]) / np.max(times, axis=0).min()


def _in_step(side: str, work: Work, barrier: Any, repeats: int) -> list[float]:
    keep_freed_memory()
    torch.set_num_threads(1)
    run, times = prepare(side, work), []
    for _ in range(repeats):
        barrier.wait()
        times.append(seconds(run))
    return times
