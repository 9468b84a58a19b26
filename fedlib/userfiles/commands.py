"""`fedlib select` and `fedlib personalize`. Data goes to stdout, and all else to stderr."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from fedlib.errors import InputError
from fedlib.files import csv_text
from fedlib.runs.parameters import parse_value

_EXPLAINED = 20


def _set_option(example: str) -> Callable[[Any], Any]:
    words = f"A setting of the method, such as `-p {example}`. May be repeated."
    return click.option("-p", "pairs", nargs=2, multiple=True, metavar="NAME VALUE", help=words)


@click.command()
@click.argument("market_dir", type=click.Path(path_type=Path))
@click.option("-k", "-K", "k", type=int, required=True, help="How many models to choose.")
@click.option(
    "--method",
    default="dedes",
    show_default=True,
    help="dedes, coverage (ours, not the paper's), cv (best score), ds (most data) or rs (random).",
)
@click.option(
    "--layer", multiple=True, help="The classifier's name, if need be. Repeat for mixed markets."
)
@click.option("--seed", default=0, show_default=True, help="For k-means and rs.")
@click.option("--all", "everyone", is_flag=True, help="Also print the others, with weight 0.")
@_set_option("tau 0.5")
def select(
    everyone: bool, market_dir: Path, pairs: Sequence[tuple[str, str]], **given: Any
) -> None:
    """Choose the best K of a folder of checkpoints, and print them as CSV.

    MARKET_DIR holds .safetensors, .pt or .pth files, and a market.csv with the columns file,
    score and size.
    """
    from fedlib.userfiles.team import select

    team = select(market_dir, **given, **_settings(pairs, "market", *given))
    click.echo(csv_text(team.table if everyone else team.members), nl=False)
    if not everyone:
        others = team.table.drop(team.members.index)
        for file, reason in others[["file", "reason"]].to_numpy()[:_EXPLAINED]:
            click.echo(f"{file} was {reason}", err=True)
        if len(others) > _EXPLAINED:
            click.echo(f"--all explains the other {len(others) - _EXPLAINED:,}.", err=True)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--method",
    required=True,
    help="pfedla, heurpfedla, local, fedavg, fedavg-ft, per-fedavg, pfedme, pfedhn, fedbn, "
    "fedrep, fedfomo, or a variant of these.",
)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--rounds", default=30, show_default=True)
@click.option("--epochs", default=2, show_default=True, help="Local epochs in each round.")
@click.option("--participation", default=1.0, show_default=True, help="Share of clients a round.")
@click.option("--seed", default=0, show_default=True)
@click.option("--batch-size", default=32, show_default=True)
@click.option("--model", default="cnn", show_default=True, help="A built-in architecture.")
@_set_option("lr 0.03")
def personalize(file: Path, pairs: Sequence[tuple[str, str]], **given: Any) -> None:
    """Train a model for each client of FILE, and print their accuracies as CSV.

    FILE is an .npz with x_train, y_train and client_train, and optionally x_test, y_test and
    client_test.
    """
    from fedlib.userfiles.clients import personalize

    result = personalize(str(file), **given, **_settings(pairs, "data", *given))
    click.echo(csv_text(result.table), nl=False)
    summary = "Accuracy: mean {mean:.4f}, weighted {weighted:.4f}, worst tenth {worst_tenth:.4f}."
    click.echo(f"{summary.format(**result.summary)} Saved in {given['out']}.", err=True)


def _settings(pairs: Sequence[tuple[str, str]], *taken: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, text in pairs:
        if (key := name.replace("-", "_")) in taken:
            raise InputError(f"{name} is not a setting of the method. See --help for its option.")
        settings[key] = parse_value(key, text)
    return settings
