"""The two papers as reports present them: their tables, and the words in `guide.yaml`."""

from pathlib import Path

import pandas as pd
import yaml

from fedlib.errors import choose
from fedlib.report import Guide

_HERE = Path(__file__).parent

GUIDE = Guide(
    **yaml.safe_load((_HERE / "guide.yaml").read_bytes()),
    tables={path.stem: path for path in sorted(_HERE.glob("published/*.csv"))},
)


def published(id: str) -> pd.DataFrame:
    """A table as its paper printed it, in tidy form."""
    return pd.read_csv(choose("published table", id, GUIDE.tables))
