"""`fedlib select` and `fedlib personalize`. Data goes to stdout, and all else to stderr."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from fedlib.errors import InputError
from fedlib.files import csv_text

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
    help="dedes, coverage (ours, not the paper's), cv (best score), ds (most data), rs (random) "
    "or file.py:function.",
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
    multiple=True,
    help="pfedla, heurpfedla, local, fedavg, fedavg-ft, per-fedavg, pfedme, pfedhn, fedbn, "
    "fedrep, fedfomo, ditto, fedbabu, a variant of these, or file.py:Name. Repeat it to compare "
    "several, and keep the best on validation data.",
)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--rounds", default=30, show_default=True)
@click.option("--epochs", default=2, show_default=True, help="Local epochs in each round.")
@click.option("--participation", default=1.0, show_default=True, help="Share of clients a round.")
@click.option("--seed", default=0, show_default=True)
@click.option("--batch-size", default=32, show_default=True)
@click.option("--model", help="An architecture, or file.py:Name.  [default: cnn, or mlp for rows]")
@click.option("--label", metavar="COLUMN", help="A table's column of classes.")
@click.option("--client", metavar="COLUMN", help="A table's column of clients.")
@click.option("--image-size", type=int, help="The side that a folder's images are resized to.")
@_set_option("lr 0.03")
def personalize(file: Path, pairs: Sequence[tuple[str, str]], **given: Any) -> None:
    """Train a model for each client of FILE, and print their accuracies as CSV.

    FILE is an .npz with x_train, y_train and client_train, and optionally x_test, y_test and
    client_test; or a CSV table; or a folder of site/class/image files. After a stop, the same
    command resumes.
    """
    from fedlib.personal.methods.local import Local
    from fedlib.userfiles.clients import personalize

    result = personalize(str(file), **given, **_settings(pairs, "data", *given))
    click.echo(csv_text(result.table), nl=False)
    if result.comparison is not None:
        helped, clients = (result.table["gain"] > 0).sum(), len(result.table)
        outcome = f"On test data it beat training alone for {helped} of {clients} clients"
        if result.method == Local.label:
            outcome = "Joining did not help there, so each client's model is its own"
        click.echo(
            f"{result.method} was best on validation data. {outcome}: see comparison.csv and "
            "curves.png.",
            err=True,
        )
    summary = "Accuracy: mean {mean:.4f}, weighted {weighted:.4f}, worst tenth {worst_tenth:.4f}."
    click.echo(f"{summary.format(**result.summary)} Saved in {given['out']}.", err=True)


def _settings(pairs: Sequence[tuple[str, str]], *taken: str) -> dict[str, Any]:
    from fedlib.runs.parameters import parse_value

    settings: dict[str, Any] = {}
    for name, text in pairs:
        if (key := name.replace("-", "_")) in taken:
            raise InputError(f"{name} is not a setting of the method. See --help for its option.")
        settings[key] = parse_value(key, text)
    return settings
