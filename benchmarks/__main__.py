"""python -m benchmarks [PART]...: measure and keep figures."""

import sys
from importlib import import_module
from pathlib import Path

import pandas as pd

from fedlib.cohort import default_device
from fedlib.errors import unknown
from fedlib.files import csv_text, write_text
from fedlib.runs.machine import hardware, keep_freed_memory

PARTS = ("training", "peers", "large", "server", "selection", "scaling")


def main(parts: list[str], folder: Path = Path(__file__).parent / "results") -> None:
    """Write `<folder>/<part>-<device>.csv` for each part."""
    for part in parts:
        if part not in PARTS:
            sys.exit(str(unknown("benchmark", part, PARTS)))
    keep_freed_memory()  # for the baselines too
    for part in parts or PARTS:
        rows = pd.DataFrame(import_module(f"benchmarks.{part}").measure()).assign(
            hardware=hardware()
        )
        rows = rows.map(lambda value: float(f"{value:.4g}") if isinstance(value, float) else value)
        write_text(folder / f"{part}-{default_device().type}.csv", csv_text(rows))
        print(rows.drop(columns="hardware").to_string(index=False), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
