"""Tidy results as a paper would print them, beside the published values."""

import html
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import pandas as pd

from fedlib.report import markup
from fedlib.report.intervals import interval

FORMAT = 1
SETTING = ("dataset", "model", "partition", "clients", "m", "K")  # the columns that say what ran


def setting(frame: pd.DataFrame) -> str:
    """The dataset, model, m, K and seeds that a frame's rows really used, for a caption."""
    prefixes = {"dataset": "", "model": "", "clients": "clients = ", "m": "m = ", "K": "K = "}
    parts = []
    for column, prefix in (prefixes | {"seed": "seeds "}).items():
        values = sorted(frame[column].dropna().unique()) if column in frame else []
        if column == "seed" and len(values) == 1:
            prefix = "seed "
        if len(values) > 8 and prefix:
            parts.append(f"{prefix}{_label(values[0])} to {_label(values[-1])}")
        elif len(values):
            parts.append(prefix + ", ".join(map(_label, values)))
    return "; ".join(parts)


@dataclass(frozen=True, repr=False)
class Table:
    """Cells of text under a header. The first `labels` columns name the rows."""

    header: list[str]
    body: list[list[str]]
    labels: int
    caption: str

    @classmethod
    def of(
        cls,
        tidy: pd.DataFrame,
        caption: str,
        rows: Sequence[str] | None,
        columns: str | Sequence[str] | None,
        digits: int = 2,
        published: pd.DataFrame | None = None,
    ) -> "Table":
        """Pivot a tidy frame. Without `rows`, its `columns` are printed as they are."""
        across = [columns] if isinstance(columns, str) else list(columns or ())
        if rows is None or "value" not in tidy:
            tidy = tidy[across] if across and rows is None else tidy
            shown = tidy.astype(object).itertuples(index=False)
            body = [[_cell(value, digits) for value in row] for row in shown]
            return cls([str(name) for name in tidy], body, len(tidy.columns), caption)

        tidy = tidy.assign(seed=tidy.get("seed", 0), published=_published_values(tidy, published))
        down = _with_varying_settings(tidy, list(rows), across)
        cells: dict[tuple[str, ...], dict[str, str]] = {}
        for keys, group in tidy.groupby(down + across, sort=False, dropna=False):
            names = [_label(key) for key in keys]
            column = " ".join(filter(None, names[len(down) :])) or "value"
            cells.setdefault(tuple(names[: len(down)]), {})[column] = _summary(group, digits)
        header = list(dict.fromkeys(column for row in cells.values() for column in row))
        body = [[*names, *(row.get(c, "n/a") for c in header)] for names, row in cells.items()]
        if any(" ± " in cell for row in body for cell in row):
            caption += " Mean ± half the 95% interval over seeds."
        return cls(down + header, body, len(down), caption)

    def files(self, id: str) -> dict[str, bytes]:
        """What a results folder keeps of it, by path. The page reads the cells from the JSON."""
        cells = json.dumps({"format": FORMAT, **vars(self)}, ensure_ascii=False) + "\n"
        texts = {"md": self.markdown(), "tex": self.latex(), "json": cells}
        return {f"tables/{id}.{suffix}": text.encode() for suffix, text in texts.items()}

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return "| " + " | ".join(map(markup.markdown, cells)) + " |"

        rule = "|" + "---|" * self.labels + "--:|" * (len(self.header) - self.labels)
        lines = [markup.markdown(self.caption), "", line(self.header), rule]
        return "\n".join([*lines, *map(line, self.body)]) + "\n"

    def latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(markup.latex, cells)) + r" \\"

        alignment = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = [
            r"% Needs \usepackage{booktabs,adjustbox}",
            r"\begin{table}",
            rf"\centering\caption{{{markup.latex(self.caption)}}}",
            r"\begin{adjustbox}{max width=\linewidth,max totalheight=0.85\textheight}",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", line(self.header), r"\midrule", *map(line, self.body), r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"),
        ]
        return "\n".join(lines) + "\n"

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "\n".join(line("td", row) for row in self.body)
        return (
            f"<p><em>{html.escape(self.caption)}</em></p>\n"
            f"<table><thead>{line('th', self.header)}</thead><tbody>\n{body}\n</tbody></table>"
        )

    def __repr__(self) -> str:
        return pd.DataFrame(self.body, columns=self.header).to_string(index=False)


def _with_varying_settings(tidy: pd.DataFrame, down: list[str], across: list[str]) -> list[str]:
    """Add the settings that differ within a cell, so that unlike results are never averaged."""
    extra: list[str] = []
    for name in (*SETTING, "metric"):
        keys = [*extra, *down, *across, "seed"]
        if name in tidy and name not in keys:
            extra += [name] * int(tidy.groupby(keys, dropna=False)[name].nunique().max() > 1)
    return extra + down


def _published_values(tidy: pd.DataFrame, theirs: pd.DataFrame | None) -> list[Any]:
    """For each row, the published value of exactly that setting, if there is one."""
    if theirs is None or "metric" not in theirs:
        return [math.nan] * len(tidy)
    keys = [name for name in theirs if name != "value" and theirs[name].notna().all()]
    if any(name not in tidy for name in keys):
        return [math.nan] * len(tidy)
    values = dict(zip(map(tuple, theirs[keys].map(_label).values), theirs["value"], strict=True))
    return [values.get(tuple(row), math.nan) for row in tidy[keys].map(_label).values]


def _summary(group: pd.DataFrame, digits: int) -> str:
    values = group["value"].dropna()
    if values.empty:
        return "n/a"
    several = "metric" not in group and group["seed"].nunique() == 1  # a list, not measurements
    if several or not all(isinstance(value, Real) for value in values):
        return ", ".join(dict.fromkeys(_cell(value, digits) for value in values))
    mean, low, _ = interval(values.astype(float).groupby(group["seed"], dropna=False).mean())
    counted = (values % 1 == 0).all() and not str(group.iloc[0].get("metric")).endswith("pct")
    places = 0 if counted and float(mean).is_integer() else digits
    spread = not math.isnan(low) and (places or low != mean)
    text = _numbers(places, mean, mean - low) if spread else _numbers(places, mean)
    theirs = group["published"].dropna()
    return text if theirs.empty else f"{text} (published {theirs.iloc[0]:.7g})"


def _numbers(digits: int, *values: float) -> str:
    """A value, or a mean ± its spread: to `digits` places, unless only zeros would be left."""
    tiny = digits > 0 and 1e-12 < max(map(abs, values)) < 10.0**-digits / 2
    return " ± ".join(f"{value:.2g}" if tiny else f"{value:z.{digits}f}" for value in values)


def _cell(value: Any, digits: int) -> str:
    fractional = isinstance(value, float) and not math.isnan(value) and not value.is_integer()
    return _numbers(digits, value) if fractional else _label(value)


def _label(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return f"{float(value):.10g}" if is_number else str(value)
