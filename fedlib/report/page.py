"""Everything in a results folder on one page, as Markdown and as HTML.

The page is written once, in the template `page.md`. The HTML is that Markdown, converted.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader

from fedlib.report import markup, readme
from fedlib.report.folder import Folder
from fedlib.report.guide import Guide
from fedlib.report.tables import Table

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), trim_blocks=True, keep_trailing_newline=True
)
_TEMPLATES.filters |= {"text": markup.prose, "label": markup.markdown}


def folder_pages(folder: Folder, guide: Guide, notebooks: Path) -> dict[str, bytes]:
    """A folder's two pages, by file name. `notebooks` is linked to, failing a nearer copy."""
    links = {name: _link(folder.path.resolve(), name, notebooks) for name in folder.records}
    ids = [id for id in {**guide.titles, **folder.outputs} if id in folder.outputs]
    text = _TEMPLATES.get_template("page.md").render(
        results=[_result(folder, guide, id) for id in ids], folder=folder, guide=guide, links=links
    )
    name = readme.free_name(folder.path)
    return {
        name: readme.signed(text).encode(),
        "index.html": html_page(text, "fedlib results", name).encode(),
    }


def html_page(text: str, title: str, markdown_name: str, narrow: bool = False) -> str:
    """Markdown as a page that needs no network. A `narrow` one suits prose, a wide one tables."""
    return _TEMPLATES.get_template("page.html").render(
        body=markup.html_of(text), title=title, markdown_name=markdown_name, narrow=narrow
    )


def _result(folder: Folder, guide: Guide, id: str) -> dict[str, Any]:
    """What the template needs to know of one table or figure."""
    notebook = folder.outputs[id]
    captions = folder.records[notebook]["outputs"][id]
    first_sentence = (captions.get("table") or captions.get("figure") or id).split(". ")[0]
    files = {f"{id}.csv": f"tables/{id}.csv"}
    result = {"id": id, "notebook": notebook}
    result["title"] = guide.titles.get(id, first_sentence.rstrip("."))

    if "table" in captions and (table := folder.table(id)):
        table = replace(table, words=table.words or guide.words)
        result["table_caption"] = table.caption
        result["table"] = _markdown_table(table, guide.published(id, str))
        files["LaTeX"] = f"tables/{id}.tex"
    if "figure" in captions and folder.has(f"figures/{id}.png"):
        result["figure_caption"] = captions["figure"]
        result["figure"] = f"figures/{id}.png"
        files["PDF"] = f"figures/{id}.pdf"
    present = {label: path for label, path in files.items() if folder.has(path)}
    return result | {"files": present}


def _markdown_table(ours: Table, theirs: pd.DataFrame | None) -> str:
    """Our rows with the best cells in bold, and under them any published rows in italics."""
    rows = _cells(ours.in_words())
    if theirs is not None:
        published = _in_columns_of(ours, theirs)
        header, *body = _cells(published)
        header[0] = "As published"
        if published.caption:
            header[0] += f": {markup.prose(published.caption)}"
        rows.append([_between("**", cell) for cell in header])
        rows += [[_between("*", cell) for cell in row] for row in body]
    has_numbers = ours.labels < len(ours.header)
    return markup.table(rows, labels=1 if has_numbers else ours.labels)


def _cells(table: Table) -> list[list[str]]:
    """The header and the rows as Markdown. A row's names share one cell, to save width."""
    rows = [[markup.prose(cell) for cell in row] for row in [table.header, *table.body]]
    for row, column in table.best:
        rows[1 + row][column] = _between("**", rows[1 + row][column])
    if table.labels == len(table.header):  # every column is a name: there are no numbers
        return rows
    return [[", ".join(filter(None, row[: table.labels])), *row[table.labels :]] for row in rows]


def _between(marks: str, cell: str) -> str:
    return f"{marks}{cell}{marks}" if cell else ""


def _in_columns_of(ours: Table, theirs: pd.DataFrame) -> Table:
    """Published values under our columns, then under any that we lack. One cell names each row."""
    columns = ours.header[ours.labels :]
    keys = theirs.drop(columns="value").dropna(axis=1, how="all")
    # Their key whose values best match our headings, such as "method", goes across the table.
    across = max(keys, key=lambda name: keys[name].isin(columns).sum())
    columns = list(dict.fromkeys([*columns, *keys[across]]))
    keys = keys.drop(columns=across)
    varied = keys.nunique() > 1  # these keys name the rows, and the others go into the caption

    def in_words(settings: pd.Series) -> str:
        parts = []
        for name, value in settings.dropna().items():
            word = ours.words.get(value, value)
            parts.append(f"{name} = {word}" if word[0].isdigit() else word)
        return ", ".join(parts)

    rows: dict[str, dict[str, list[str]]] = {}
    for index, value in theirs["value"].fillna("n/a").items():
        row = rows.setdefault(in_words(keys.loc[index, varied]), {})
        row.setdefault(theirs.loc[index, across], []).append(value)
    body = []
    for name, row in rows.items():
        body.append([name, *(", ".join(row.get(column, ())) for column in columns)])
    caption = in_words(keys.loc[0, ~varied])
    return Table(["", *columns], body, 1, caption, words=ours.words).in_words()


def _link(out: Path, notebook: str, notebooks: Path) -> str | None:
    """A checkout's own notebook comes first, since executed copies are not committed."""
    nearest = [parent / "notebooks" for parent in (*out.parents, out)]
    for folder in [*nearest, notebooks]:
        path = folder / f"{notebook}.ipynb"
        if path.is_file():
            return Path(os.path.relpath(path, out)).as_posix()
    return None
