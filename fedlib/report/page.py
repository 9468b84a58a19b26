"""Everything in a results folder on one page that works offline."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from fedlib.report.tables import Table, published, published_ids


def page(notebooks: Mapping[str, Any], text: Callable[[str], str]) -> str:
    """The page for a manifest's records. `text` reads a file of the folder."""
    outputs = []
    for notebook, record in notebooks.items():
        for id, captions in record["outputs"].items():
            printed = text(f"tables/{id}.md") if "table" in captions else ""
            outputs.append(
                {
                    "id": id,
                    "notebook": notebook,
                    "figure": captions.get("figure"),
                    "table": Table.from_markdown(printed) if printed else None,
                    "published": _as_published(id) if id in published_ids() else None,
                }
            )
    outputs.sort(key=lambda output: _place(output["id"]))
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    return templates.get_template("page.html").render(outputs=outputs, notebooks=notebooks)


def _place(id: str) -> tuple[int, bool, str]:
    """The ledger, then each paper's numbered tables and figures before our additions to it."""
    groups = ("claims", "dedes", "pfedla", "")
    group = next(index for index, prefix in enumerate(groups) if id.startswith(prefix))
    return group, not re.search(r"_(table|figure)\d", id), id


def _as_published(id: str) -> Table:
    frame = published(id).dropna(axis=1, how="all")
    across = "method" if "method" in frame else None
    rows = [name for name in frame if name not in ("method", "value")]
    return Table.of("", frame, "As published, at the paper's settings.", rows, across)
