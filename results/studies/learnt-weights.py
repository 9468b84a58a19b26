"""When do learnt layer weights pay? About an hour on 2 cores.

    python results/studies/learnt-weights.py FEMNIST.npz

pFedLA-LA was designed on validation data with seed 101 and has one setting everywhere. Local and
FedAvg-FT are tuned on each federation's validation data with seed 100. Seeds 20 to 24 only report.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns

from fedlib import report
from fedlib.experiments import start
from fedlib.experiments.federations import FederationCase, PersonalJob, tidy
from fedlib.experiments.search import best, tune_methods
from fedlib.personal import make_method

SEEDS = [20, 21, 22, 23, 24]
OURS, UNIFORM = "pFedLA-LA (ours)", "The same, with uniform weights"
BASELINES = {"Local": make_method("local"), "FedAvg-FT": make_method("fedavg-ft", lr=0.2)}
UNTUNED = {
    "FedAvg-LA": make_method("fedavg-la", lr=0.2),
    UNIFORM: make_method("pfedla-la", lr=0.2, hyper_lr=0),
    OURS: make_method("pfedla-la", lr=0.2),
}


def federations(femnist: str) -> list[FederationCase]:
    """Two with four groups of five clients, then four with `standard`'s 100 clients."""
    few = FederationCase("fashion-mnist", "rotated", 20, 1.0, "lenet", 60, 1, 16, 100, 500, 64)
    many = replace(few, clients=100, participation=0.1, rounds=400, samples=300)
    return [
        *(few, replace(few, partition="permuted")),
        *(replace(many, partition="split1"), replace(many, partition="split2")),
        replace(many, partition="noniid-lds", alpha=0.1),
        replace(many, dataset=femnist, partition="natural", samples=None, train=None),
    ]


def main(femnist: str) -> None:
    run = start("learnt-weights", seeds=SEEDS, out=Path(__file__).with_suffix(""))
    tried, finals, grouped = [], [], {}
    for case in federations(femnist):
        trials = tune_methods(BASELINES, [case], run.compute)
        tried += [
            {"partition": case.partition, **vars(t), "chosen": t is best(trials, t.method)}
            for t in trials
        ]
        tuned = {name: replace(m, **best(trials, name).settings) for name, m in BASELINES.items()}
        methods = tuned | UNTUNED
        jobs = {
            name: {job: job for job in (PersonalJob(replace(case, seed=s), method) for s in SEEDS)}
            for name, method in methods.items()
        }
        results = run.compute(jobs)
        finals += [tidy.final(found).assign(method=name) for name, found in results.items()]
        if case.clients == 20:
            grouped |= results[OURS]

    final = pd.concat(finals).query("metric == 'accuracy_pct'")
    setting, rows = f"{report.setting(final)}.", ["dataset", "partition", "clients"]
    run.table("accuracy", final, f"Last-round test accuracy (%). {setting}", rows, "method", 1)
    gains = report.gains(final, [OURS])
    run.table("gains", gains, f"pFedLA-LA's paired gain, in points. {setting}", rows, "over", 1)
    run.table("trials", pd.DataFrame(tried), "The baselines' validation accuracy.", digits=4)
    show_groups(run, tidy.weights(grouped))
    run.finish()


def show_groups(run, weights: pd.DataFrame) -> None:
    keys = ["partition", "layer", "client", "peer"]
    means = weights.groupby(keys, sort=False, as_index=False).value.mean()
    shown = means[~means.layer.str.startswith("bn")].groupby(keys[:2], sort=False)
    fig, axes = report.panels(len(shown), columns=5, figsize=(12, 5))
    for ax, ((partition, layer), cells) in zip(axes, shown, strict=True):
        alpha = cells.pivot_table("value", "client", "peer")
        look = {"cmap": "viridis", "vmin": 0, "vmax": 0.25, "xticklabels": 5, "yticklabels": 5}
        sns.heatmap(alpha, cbar=False, square=True, ax=ax, **look)
        ax.set_title(f"{partition}, {layer}")
    fig.colorbar(ax.collections[0], ax=axes, label="Weight α", shrink=0.6)
    caption = "pFedLA-LA's last weights, as means over seeds. Each five clients are a group."
    run.figure("groups", fig, means, caption)

    peers = weights.query("client != peer")
    peers = peers.assign(inside=np.where(peers.client // 5 == peers.peer // 5, peers.value, 0))
    sums = peers.groupby(["partition", "layer", "seed"], sort=False)[["inside", "value"]].sum()
    share = (100 * sums.inside / sums.value).rename("value").reset_index()
    caption = "The share (%) of the peers' weight that is on a client's own group. Chance is 21."
    run.table("group_share", share.assign(metric="share_pct"), caption, ["partition"], "layer", 0)


if __name__ == "__main__":
    main(sys.argv[1])
