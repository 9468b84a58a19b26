"""The `fedlib` command. Heavy imports wait inside the commands, so that `--help` is instant."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import click

from fedlib.errors import InputError, RunFailed, plain_warnings
from fedlib.experiments.tuning import tune
from fedlib.runs.threads import ONE_THREAD
from fedlib.runs.version import VERSION
from fedlib.userfiles.commands import personalize, predict, select

FOLDER = click.Path(file_okay=False, path_type=Path)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Train on this Dask cluster, not the local cores."
)


@click.group(
    commands=[select, personalize, predict, tune],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION)
def cli() -> None:
    """Reproduce DeDES and pFedLA, or use them on your own models and data."""


@cli.command()
@click.option(
    "--profile", metavar="NAME|FILE", help="smoke, quick (default), standard, paper-cpu or paper."
)
@click.option("--dataset", metavar="NAME|FILE.npz", help="Use this in place of the profile's data.")
@click.option("--only", default="", metavar="03,09", help="Run just these notebooks.")
@click.option("--out", type=FOLDER, help="The results folder.  [default: results/<profile>]")
@click.option(
    "-p", "changes", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter."
)
@click.option("--dry-run", is_flag=True, help="Price the jobs. It needs no data.")
@click.option("--keep-outputs", is_flag=True, help="Store the outputs in the notebooks themselves.")
@scheduler_option
def reproduce(
    profile: str | None,
    dataset: str | None,
    only: str,
    out: Path | None,
    changes: tuple[tuple[str, str], ...],
    dry_run: bool,
    keep_outputs: bool,
    scheduler: str | None,
) -> None:
    """Run the notebooks, and write every table and figure."""
    _configure_kernels(scheduler)
    from fedlib.experiments.rerun import committed_copy, compare_folders
    from fedlib.experiments.run import pages, warn_if_stale
    from fedlib.runs import copies, estimate, machine, manifest
    from fedlib.runs import reproduce as reproduction
    from fedlib.runs.parameters import parse_value

    parameters = {"profile": profile, "dataset": dataset}
    for name, text in changes:
        parameters[name] = parse_value(name, text)
    asked_folder = parameters.pop("out", None) or out
    names = only.replace(",", " ").split()
    tasks, default_folder = reproduction.prepare(names, parameters, needs_data=not dry_run)
    if dry_run:
        click.echo("".join(task.listing.changes for task in tasks), nl=False, err=True)
        machine.keep_freed_memory()  # as the workers do, whose speed is being timed
        table, summary = estimate.dry_run(tasks)
        click.echo(table, nl=False)
        click.echo(summary, err=True)
        return
    folder = Path(asked_folder or default_folder).resolve()
    # The committed results are copied first, since the run may replace them.
    with committed_copy(default_folder.name) as committed:
        reproduction.reproduce(tasks, folder)
        if keep_outputs:
            for task in tasks:
                copies.keep_outputs(task.notebook, folder)
        warn_if_stale(folder)
        if committed:
            with suppress(InputError):  # raised if the two have no numbers in common
                found = compare_folders(committed, folder, "the committed results")
                heading = f"Against the committed {default_folder.name} results:"
                click.echo(f"{heading}\n{found}", err=True)
    # Only now is the last notebook's executed copy there for the pages to link to.
    markdown, html = manifest.rewrite_pages(folder, pages)
    click.echo(f"In JupyterLab, open {markdown} with Markdown Preview.", err=True)
    click.echo("In a web browser, open:", err=True)
    click.echo(html)


@cli.command()
@click.argument("first", type=FOLDER)
@click.argument("second", type=FOLDER)
def compare(first: Path, second: Path) -> None:
    """Set two results folders side by side. Exits with 1 if a number or a verdict moved."""
    from fedlib.experiments.rerun import compare_folders

    found = compare_folders(first, second)
    click.echo(found)
    sys.exit(1 if found.moved else 0)


@cli.command()
@click.argument("notebook")
@click.argument("grid", type=click.Path(path_type=Path))
@click.option("--out", type=FOLDER, help="[default: results/sweep-<notebook>-<grid>]")
@scheduler_option
def sweep(notebook: str, grid: Path, out: Path | None, scheduler: str | None) -> None:
    """Run NOTEBOOK at every point of a YAML GRID, and gather one CSV, and draw it."""
    _configure_kernels(scheduler)
    from fedlib.runs import sweep as sweeping
    from fedlib.runs.folders import default_out
    from fedlib.runs.notebook import find

    chosen = find(notebook)
    folder = out or default_out(f"sweep-{chosen.name}-{grid.stem}", {})
    gathered = sweeping.sweep(chosen, sweeping.read_grid(grid), folder.resolve())
    _draw(gathered)
    click.echo(gathered)


def _draw(gathered: Path) -> None:
    import pandas as pd

    from fedlib.experiments.papers import GUIDE
    from fedlib.files import write_together
    from fedlib.report import use_style
    from fedlib.report.sweeps import draw_sweep

    use_style(GUIDE.colours)
    rows = pd.read_csv(gathered, low_memory=False)
    for id, picture in draw_sweep(rows, GUIDE.words).items():
        write_together((gathered.parent / name, data) for name, data in picture.files(id).items())
        click.echo(f"Drew {gathered.parent / 'figures' / id}.png", err=True)


@cli.command()
@click.argument("folder", type=FOLDER, default="notebooks")
def notebooks(folder: Path) -> None:
    """Copy the notebooks into FOLDER, to edit. `reproduce` then prefers ./notebooks."""
    from fedlib.runs.copies import export

    for path in export(folder):
        click.echo(path)


def _configure_kernels(scheduler: str | None) -> None:
    """Set the environment variables that the notebooks' kernels will inherit.

    Their jobs fill the cores, so each kernel gets one thread, unless the user has set otherwise.
    """
    for variable, value in ONE_THREAD.items():
        os.environ.setdefault(variable, value)
    if scheduler:
        os.environ["FEDLIB_SCHEDULER"] = scheduler


def main() -> None:
    """Exit with 2 for bad input, 1 for a failure and 130 for Ctrl-C, each with one message."""
    plain_warnings()
    # Progress bars are redrawn every second on a terminal, but seldom in a log file.
    os.environ.setdefault("TQDM_MININTERVAL", "1" if sys.stderr.isatty() else "30")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # treat `kill` as Ctrl-C
    try:
        code = cli(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except click.Abort:
        click.echo("Stopped. Finished jobs and earlier results are kept.", err=True)
        code = 130
    except (InputError, RunFailed, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        code = 2 if isinstance(error, InputError) else 1
    sys.exit(code)


if __name__ == "__main__":
    main()
