"""`fedlib select`, `personalize` and `predict`. Data goes to stdout, and all else to stderr."""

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
    help="coverage (ours, not the paper's), auto (coverage with checks), dedes, cv (best score), "
    "ds (most data), rs (random) or file.py:function.  [default: auto]",
)
@click.option(
    "--layer", multiple=True, help="The classifier's name, if need be. Repeat for mixed markets."
)
@click.option("--seed", default=0, show_default=True, help="For k-means and rs.")
@click.option("--all", "everyone", is_flag=True, help="Also print the others, with weight 0.")
@click.option("--vote", default="auto", help="auto (the default), coverage, soft or hard.")
@click.option("--save", type=click.Path(path_type=Path), help="Write the team to this JSON file.")
@_set_option("tau 0.5")
def select(
    everyone: bool,
    market_dir: Path,
    save: Path | None,
    pairs: Sequence[tuple[str, str]],
    **given: Any,
) -> None:
    """Choose the best K of a folder of checkpoints, and print them as CSV.

    MARKET_DIR holds .safetensors, .pt or .pth files, and a market.csv with the columns file,
    score and size.
    """
    from fedlib.userfiles.selecting.selection import select

    team = select(market_dir, **given, **_settings(pairs, "market", *given))
    click.echo(csv_text(team.table if everyone else team.members), nl=False)
    if save:
        team.save(save)
    if not everyone:
        others = team.table.drop(team.members.index)
        for file, reason in others[["file", "reason"]].to_numpy()[:_EXPLAINED]:
            click.echo(f"{file} was {reason}", err=True)
        if len(others) > _EXPLAINED:
            click.echo(f"--all explains the other {len(others) - _EXPLAINED:,}.", err=True)
    click.echo(f"Method: {team.method}. Vote: {team.vote}.", err=True)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--method",
    multiple=True,
    help="pfedla, heurpfedla, local, fedavg, fedavg-ft, per-fedavg, pfedme, pfedhn, fedbn, "
    "fedrep, fedfomo, ditto, fedbabu, a variant of these, or file.py:Name. Of several, the lowest "
    "validation loss wins.  [default: local, fedavg, fedavg-ft and pfedla]",
)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--rounds", type=int, help="[default: while validation loss improves, up to 1024]")
@click.option("--epochs", default=2, show_default=True, help="Local epochs in each round.")
@click.option("--participation", default=1.0, show_default=True, help="Share of clients a round.")
@click.option("--seed", default=0, show_default=True)
@click.option("--batch-size", default=32, show_default=True)
@click.option("--model", help="An architecture, or file.py:Name.  [default: cnn, or mlp for rows]")
@click.option("--label", metavar="COLUMN", help="A table's column of classes.")
@click.option("--client", metavar="COLUMN", help="A table's column of clients.")
@click.option("--image-size", type=int, help="The side that a folder's images are resized to.")
@click.option("--group", metavar="COLUMN", help="Its subjects, whose rows are never split up.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="Leave this column out.")
@click.option("--category", metavar="COLUMN", multiple=True, help="Read this one as categories.")
@click.option("--number", metavar="COLUMN", multiple=True, help="Read this one as numbers.")
@click.option(
    "--split",
    type=click.Choice(["consecutive", "random"]),
    default="consecutive",
    show_default=True,
    help="How samples are held out. A random split can flatter the models.",
)
@_set_option("lr 0.03")
def personalize(file: Path, pairs: Sequence[tuple[str, str]], **given: Any) -> None:
    """Train a model for each client of FILE, and print their scores as CSV.

    FILE is an .npz with x_train, y_train and client_train, and optionally x_test, y_test and
    client_test; or a CSV table; or a folder of site/class/image or site/class/subject/image
    files. After a stop, the same command resumes.
    """
    if file.exists():  # said first, since importing PyTorch alone takes seconds
        click.echo(f"Reading {file}", err=True)
    from fedlib.userfiles.personalizing.clients import personalize

    given["method"] = given["method"] or None
    result = personalize(str(file), **given, **_settings(pairs, "data", *given))
    click.echo(csv_text(result.table), nl=False)
    click.echo(f"{result}\nSaved in {given['out']}.", err=True)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--client", metavar="NAME", help="Whose model to use.  [default: each sample's own]")
@click.option("--model", metavar="FILE.py:NAME", help="The network, if you trained your own.")
def predict(**given: Any) -> None:
    """Print, as CSV, what the models that `personalize` saved in FOLDER say of DATA.

    DATA is a CSV table, an .npz, an image or a folder of images, like the one trained on.
    """
    from fedlib.userfiles.personalizing.prediction import predict

    click.echo(csv_text(predict(**given)), nl=False)


def _settings(pairs: Sequence[tuple[str, str]], *taken: str) -> dict[str, Any]:
    from fedlib.runs.parameters import parse_value

    settings: dict[str, Any] = {}
    for name, text in pairs:
        key = name.replace("-", "_")
        if key in taken:
            raise InputError(f"{name} is not a setting of the method. See --help for its option.")
        settings[key] = parse_value(key, text)
    return settings
