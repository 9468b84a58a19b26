"""The cohort trainer against a plain PyTorch loop over clients.

The loop is given every advantage short of stacking: data already on the device, no DataLoader, and
its best thread count.
"""

import os
import time
from collections.abc import Callable
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fedlib import personalize
from fedlib.cohort import Network, Pool, default_device, sgd, train
from fedlib.data import Split
from fedlib.models import build, label
from fedlib.personal import Federation, make_method, run_rounds
from fedlib.runs.machine import keep_freed_memory
from fedlib.seeds import stream

BATCH = 32
LARGE = ("vgg5", "resnet18", "resnet50", "densenet121", "dla")
REPEATS = 9


class Work(NamedTuple):
    kind: str  # "sgd", "round", "market" or "personalize"
    model: str
    sizes: tuple[int, ...]  # each client's
    epochs: int = 1
    channels: int = 1

    @property
    def samples(self) -> int:
        return sum(self.sizes) * self.epochs


def measure() -> list[dict[str, Any]]:
    cores = os.cpu_count() or 1
    unequal = 40 + 6_000 * stream(0).dirichlet(np.full(100, 0.4))  # as iid-dq deals them
    sizes = tuple(unequal.astype(int).tolist())
    one_round, market = Work("round", "cnn", (640,) * 10), Work("market", "cnn", sizes)
    if default_device().type == "cuda":
        rows = [
            compare("A pFedLA round of 10 clients", one_round, 20, [cores]),
            compare("A market of 100 unequal clients", market, 20, [cores]),
        ]
        uneven = (400, 310, 220, 130) * 2
        for name in LARGE:  # on a CPU, large.py measures them
            work = Work("market", name, uneven, channels=1 if name == "vgg5" else 3)
            rows.append(compare(f"A market of {label(name)}", work, 1, [cores], repeats=3))
    else:
        command = Work("personalize", "cnn", (640,) * 10, epochs=10)
        short = Work("round", "cnn", (70,) * 10, epochs=10)
        rows = [
            compare("An epoch of 10 clients, on one core", one_round._replace(kind="sgd"), 4, [1]),
            run_per_core("A pFedLA round of 10 clients, a run per core", one_round, 5, cores),
            compare(f"One personalize on {cores} cores", command, 3.5, sorted({1, cores}), 4),
            compare("A round of 70 images a client, on one core", short, None, [1]),
            compare("A market of 100 unequal clients, on one core", market, None, [1]),
        ]
        for name, channels in (("cnn", 3), ("lenet", 1), ("vgg-small", 1)):
            work = Work("market", name, (320,) * 10, channels=channels)
            rows.append(compare(f"{label(name)} with BatchNorm, on one core", work, None, [1]))
    return rows


def compare(
    title: str, work: Work, target: float | None, threads: list[int], repeats: int = REPEATS
) -> dict[str, Any]:
    """The loop at the best of these thread counts, against ours at the last of them."""
    plain, ours = prepare("plain", work), prepare("ours", work)
    turns = [*((plain, count) for count in threads), (ours, threads[-1])]
    # In turns, so that a slow moment costs both sides alike. The first pass warms up.
    times = [[seconds(*turn) for turn in turns] for _ in range(1 + repeats)]
    *loops, speed = work.samples / np.min(times[1:], axis=0)
    return row(title, max(loops), speed, target)


def run_per_core(title: str, work: Work, target: float, cores: int) -> dict[str, Any]:
    """Single-threaded runs side by side, as jobs run, against one loop at its best thread count."""
    plain, context = prepare("plain", work), get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        barrier, times = manager.Barrier(cores + 1), []
        runs = pool.starmap_async(_in_step, [(work, barrier)] * cores, chunksize=1)
        for _ in range(1 + REPEATS):
            together = seconds(lambda: [barrier.wait(600) for _ in ("start", "end")], 1)
            times.append([seconds(plain, 1), seconds(plain, cores), together / cores])
        runs.get()
    *loops, speed = work.samples / np.min(times[1:], axis=0)
    return row(title, max(loops), speed, target)


def _in_step(work: Work, barrier: Any) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    run = prepare("ours", work)
    for _ in range(1 + REPEATS):
        barrier.wait()
        run()
        barrier.wait()


def row(title: str, plain: float, ours: float, target: float | None) -> dict[str, Any]:
    return {
        "work": title,
        "baseline": "a plain loop over clients",
        "baseline_value": plain,
        "ours_value": ours,
        "unit": "samples/s",
        "ratio": ours / plain,
        "target": target,
    }


def prepare(side: str, work: Work) -> Callable[[], object]:
    """Every client's training. The pixels are noise."""
    kind, name, sizes, epochs, channels = work
    shape, device = (1, 28, 28) if channels == 1 else (3, 32, 32), default_device()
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
                for epoch in range(epochs):
                    order = torch.from_numpy(stream(epoch).permutation(shard)).to(device)
                    for batch in order.split(BATCH):
                        optimizer.zero_grad()
                        F.cross_entropy(module(x[batch]), y[batch]).backward()
                        optimizer.step()

        return loop

    if kind == "personalize":  # the whole call, with its checks, server steps and testing
        owner = np.repeat(np.arange(len(sizes)), sizes)
        arrays = {"x": x.numpy(), "y": y.numpy(), "client": owner}
        data = {f"{key}_train": array for key, array in arrays.items()}
        data |= {f"{key}_test": array[::5] for key, array in arrays.items()}
        data["x_test"] = -data["x_test"]  # copies of training images would be refused
        return lambda: personalize(data, "pfedla", rounds=epochs // 2, epochs=2)

    net, pool = Network(module, x), Pool(x, y)
    if not net.stacked:
        raise SystemExit(f"{label(name)} fell back to the plain loop: {net.why_not_stacked}.")
    if kind == "round":  # with the server's step, which the plain loop is spared
        clients = [Split(shard, shard[:0], shard[:0]) for shard in shards]
        federation = Federation(
            net, net.flatten(module), pool, clients, epochs=epochs, batch_size=BATCH
        )
        rounds = run_rounds(make_method("pfedla", lr=0.005), federation, 10**6)
        return lambda: next(rounds)
    models, step = net.flatten(module).expand(len(sizes), -1), sgd(0.005, momentum, decay)
    rngs = [stream(0, client) for client in range(len(sizes))]
    return lambda: train(net, models, pool, shards, rngs, step, batch_size=BATCH)


def seconds(run: Callable[[], object], threads: int) -> float:
    torch.set_num_threads(threads)
    began = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began
