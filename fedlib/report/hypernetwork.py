"""pFedLA's hypernetwork and the weights that it learns, as frames and pictures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import spearmanr
from torch import nn

from fedlib.personal import Hypernetwork
from fedlib.report.figures import PALETTE, band, panels, plain
from fedlib.report.personal import describe

if TYPE_CHECKING:
    from fedlib.report.personal import Results


def parts(module: Hypernetwork, layers: Sequence[str]) -> pd.DataFrame:
    """The module's linear layers, with each head named after the layer that it weighs."""
    trunk = [part for part in module.trunk if isinstance(part, nn.Linear)]
    named: list[tuple[str, str, Any]] = [
        *(("trunk", str(number), part) for number, part in enumerate(trunk, start=1)),
        *(("head", name, part) for name, part in zip(layers, module.heads, strict=True)),
    ]
    return pd.DataFrame(
        {"part": kind, "name": name, "inputs": part.in_features, "outputs": part.out_features}
        | {"parameters": sum(parameter.numel() for parameter in part.parameters())}
        for kind, name, part in named
    )


def draw_hypernetwork(ax: Axes, frame: pd.DataFrame) -> None:
    """A diagram of the frame that `parts` gives."""
    trunk, heads = (frame[frame["part"] == kind] for kind in ("trunk", "head"))
    half = 0.38

    def box(x: float, y: float, text: str, colour: str, source: tuple[float, float] | None) -> None:
        height = 0.8 if "\n" not in text else 1.5
        outline = [x - half, x + half], y - height / 2, y + height / 2
        ax.fill_between(*outline, facecolor=colour + "30", edgecolor=colour)
        ax.text(x, y, text, ha="center", va="center", fontsize=8)
        if source:
            arrow = {"arrowstyle": "->", "color": "0.3", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", (x - half, y), (source[0] + half, source[1]), arrowprops=arrow)

    box(0, 0, f"Embedding $v_i$\n{trunk['inputs'].iloc[0]}", PALETTE[3], None)
    for at, row in enumerate(trunk.itertuples(), start=1):
        box(at, 0, f"Linear, ReLU\n{row.inputs} → {row.outputs}", PALETTE[0], (at - 1, 0))
    x, top = len(trunk) + 1.3, (len(heads) - 1) / 2
    for down, row in enumerate(heads.itertuples()):
        y = top - down
        box(x, y, f"{row.inputs} → {row.outputs}", PALETTE[2], (len(trunk), 0))
        box(x + 1, y, rf"$\alpha$ of {plain(row.name)}", PALETTE[1], (x, y))
    for centre, title in ((x, "A head per layer"), (x + 1, "Softmax")):
        ax.text(centre, top + 0.7, title, ha="center", fontsize=8)
    ax.set(xlim=(-0.5, x + 1.5), ylim=(-top - 0.8, top + 1.2))
    ax.axis("off")


def weights(results: Results) -> pd.DataFrame:
    """The last α that each client gives each peer, beside how many classes the two share."""
    frames = []
    for job, history in results.items():
        assert history.weights is not None
        holds = (job.case.class_counts() > 0).astype(int)
        client, layer, peer = np.indices(history.weights.shape).reshape(3, -1)
        columns = {
            "layer": np.array(history.layers)[layer],
            "client": client,
            "peer": peer,
            "shared_classes": (holds @ holds.T)[client, peer],
            "metric": "weight",
            "value": history.weights.ravel().astype(float).round(8),
        }
        frames.append(pd.DataFrame(describe(job) | columns))
    return pd.concat(frames, ignore_index=True)


def self_weights(results: Results) -> pd.DataFrame:
    """The clients' mean weight on themselves, by layer, from the uniform start onwards."""
    rows = []
    for job, history in results.items():
        assert history.self_weights is not None
        run = describe(job, "hyper_lr")
        start = np.full((1, len(history.layers)), 1 / job.case.clients)
        means = np.concatenate([start, history.self_weights.mean(axis=1)])
        rows += [
            run | {"layer": layer, "round": number, "metric": "self_weight", "value": value}
            for number, by_layer in zip([0, *history.rounds], means, strict=True)
            for layer, value in zip(history.layers, by_layer, strict=True)
        ]
    return pd.DataFrame(rows)


def agreement(frame: pd.DataFrame) -> pd.DataFrame:
    """For each run and layer of the frame that `weights` gives, how it bears on the paper's claims.

    `self_margin` is a client's own weight less its largest other one, averaged over clients.
    `rank_correlation` is Spearman's, between weight and shared classes over all pairs of different
    clients. It is missing if either is constant.
    """
    keys = [*frame.columns[: list(frame.columns).index("layer") + 1]]
    rows = []
    for values, layer in frame.groupby(keys, sort=False):
        is_own = layer["client"] == layer["peer"]
        own, others = layer[is_own].set_index("client")["value"], layer[~is_own]
        margin = own - others.groupby("client")["value"].max()
        pairs = others["value"], others["shared_classes"]
        varied = all(column.nunique() > 1 for column in pairs)
        metrics = {
            "self_weight": own.mean(),
            "self_margin": margin.mean(),
            "self_largest_pct": 100 * (margin > 0).mean(),
            "rank_correlation": spearmanr(*pairs).statistic if varied else np.nan,
        }
        run = dict(zip(keys, values, strict=True))
        rows += [run | {"metric": name, "value": value} for name, value in metrics.items()]
    return pd.DataFrame(rows)


def draw_heatmaps(frame: pd.DataFrame) -> Figure:
    """For each dataset, the true class overlap and then each layer's α, as means over seeds."""
    summary = agreement(frame).query("metric == 'rank_correlation'")
    rho = summary.groupby(["dataset", "layer"])["value"].mean()
    datasets = frame.groupby("dataset", sort=False)
    rows = -(-(1 + frame["layer"].nunique()) // 4)
    fig = Figure(figsize=(10, 2.7 * rows * len(datasets)), layout="constrained")
    blocks = fig.subfigures(len(datasets), squeeze=False).flat
    for block, (dataset, part) in zip(blocks, datasets, strict=True):
        layers = part.groupby("layer", sort=False)
        first, *axes = block.subplots(rows, 4, squeeze=False).flat
        block.suptitle(plain(dataset))
        overlap = _heatmap(first, part, "shared_classes", cmap="Greys", vmin=0)
        first.set(title="Classes in common", ylabel="Client $i$")
        block.colorbar(overlap, ax=first, shrink=0.75, ticks=MaxNLocator(5, integer=True))
        for ax, (layer, cells) in zip(axes, layers, strict=False):
            # On a root scale, differences between peers stay visible beside a large self-weight.
            image = _heatmap(ax, cells, "value", norm=PowerNorm(0.5, 0, 1))
            ax.set_title(rf"{plain(layer)}, $\rho$ = {rho[dataset, layer]:.2f}")
        bar = block.colorbar(image, ax=axes, shrink=0.8, ticks=[0, 0.01, 0.05, 0.1, 0.25, 0.5, 1])
        bar.set_label(r"Weight $\alpha$ of peer $j$ in client $i$'s layer")
        for spare in axes[len(layers) :]:
            spare.axis("off")
    return fig


def _heatmap(ax: Axes, cells: pd.DataFrame, column: str, **style: Any) -> Any:
    ax.set_xlabel("Peer $j$")
    ax.locator_params(integer=True)
    return ax.imshow(cells.pivot_table(column, "client", "peer"), **style)


def draw_self_weights(frame: pd.DataFrame) -> Figure:
    """A panel for each run's setting in the frame that `self_weights` gives, a line per layer."""
    ordered = frame.sort_values(["dataset", "method", "hyper_lr"], kind="stable")
    settings = ordered.groupby(["dataset", "method", "hyper_lr"], sort=False)
    colours = dict(zip(frame["layer"].unique(), PALETTE * len(frame), strict=False))
    fig, axes = panels(len(settings), sharey=True)
    for ax, ((dataset, method, rate), panel) in zip(axes, settings, strict=True):
        for layer, rows in panel.groupby("layer", sort=False):
            band(ax, rows, "round", label=str(layer), color=colours[layer])
        ax.axhline(1 / panel["clients"].iloc[0], color="0.5", linestyle=":", label="uniform")
        title = rf"{method}, $\eta_h$ = {rate:.3g}" if method == "pFedLA" else method
        ax.set(title=f"{plain(dataset)}\n{title}", xlabel="Round", ylim=(0, 1.02))
    axes[0].set_ylabel("Mean self-weight")
    lines = {line.get_label(): line for ax in axes for line in ax.get_lines()}
    fig.legend(handles=list(lines.values()), loc="outside right center")
    return fig
