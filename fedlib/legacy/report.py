"""0.1.0's calls into `fedlib.report` that took the papers for granted."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib.experiments.papers import GUIDE
from fedlib.report import Folder, index_page
from fedlib.report import claims as judge
from fedlib.runs.folders import notebook_folder


def ledger(claims: Iterable[judge.Claim], tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return judge.make_ledger(claims, tables, GUIDE)


def page(notebooks: Mapping[str, Any], text: Callable[[str], str]) -> str:
    outputs = [item for record in notebooks.values() for item in record["outputs"].items()]
    names = [f"tables/{id}.md" for id, captions in outputs if "table" in captions]
    folder = Folder(Path(), notebooks, {name: text(name).encode() for name in names})
    return index_page(folder, GUIDE, notebook_folder())


def published_ids() -> list[str]:
    return list(GUIDE.tables)
