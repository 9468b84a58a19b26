"""Tidy results as a paper would print them, beside the published values."""

import html
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import pandas as pd

from fedlib.report import markup
from fedlib.report.guide import Guide
from fedlib.report.intervals import interval

FORMAT = 1
SETTING = ("dataset", "model", "partition", "clients", "m", "K")  # the columns that say what ran
# A metric whose name ends like this is no count, even when its values happen to be whole.
_MEASURED = ("pct", "points", "correlation")
_MOST_LISTED = 8  # a caption gives more numbers than this as a range


def setting(frame: pd.DataFrame) -> str:
    """The dataset, model, m, K and seeds that a frame's rows really used, for a caption."""
    prefixes = {
        "dataset": "",
        "model": "",
        "clients": "clients = ",
        "m": "m = ",
        "K": "K = ",
        "seed": "seeds ",
    }
    parts = []
    for column, prefix in prefixes.items():
        if column not in frame:
            continue
        values = [_label(value) for value in sorted(frame[column].dropna().unique())]
        if column == "seed" and len(values) == 1:
            prefix = "seed "
        if len(values) > _MOST_LISTED and column not in ("dataset", "model"):
            parts.append(f"{prefix}{values[0]} to {values[-1]}")
        elif values:
            parts.append(prefix + ", ".join(values))
    return "; ".join(parts)


@dataclass(frozen=True, repr=False)
class Table:
    """Cells of text under a header. The first `labels` columns name the rows.

    Attributes:
        words: What LaTeX and HTML print for the names of columns and metrics.
        best: The row and column of each cell that holds the best method's value.
    """

    header: list[str]
    body: list[list[str]]
    labels: int
    caption: str
    id: str = field(default="", compare=False)
    words: Mapping[str, str] = field(default_factory=dict, compare=False)
    best: list[list[int]] = field(default_factory=list, compare=False)

    @classmethod
    def of(
        cls,
        id: str,
        tidy: pd.DataFrame,
        caption: str,
        rows: Sequence[str] | None,
        columns: str | Sequence[str] | None,
        digits: int,
        guide: Guide,
    ) -> "Table":
        """Pivot a tidy frame. Without `rows`, its `columns` are printed as they are."""
        across = [columns] if isinstance(columns, str) else list(columns or ())
        metrics = tidy["metric"].unique() if "metric" in tidy else []
        names = [str(name) for name in [*tidy.columns, *metrics]]
        words = {name: name_in_words(name, guide.words) for name in names}
        if rows is None or "value" not in tidy:
            if across and rows is None:
                tidy = tidy[across]
            shown = tidy.astype(object).itertuples(index=False)
            body = [[_cell(value, digits) for value in row] for row in shown]
            return cls([str(name) for name in tidy], body, len(tidy.columns), caption, id, words)

        theirs = _published_values(tidy, guide, id)
        tidy = tidy.assign(seed=tidy.get("seed", 0), published=theirs)
        down = _with_varying_settings(tidy, list(rows), across)
        winners = _winners(tidy, down + across, guide)
        cells: dict[tuple[str, ...], dict[str, str]] = {}
        bold = []
        for keys, group in tidy.groupby(down + across, sort=False, dropna=False):
            labels = [_label(key) for key in keys]
            row = tuple(labels[: len(down)])
            heads = labels[len(down) :]
            column = " ".join(head for head in heads if head) or "value"
            cells.setdefault(row, {})[column] = _summary(group, digits)
            headings = [_heading(words, *pair) for pair in zip(across, heads, strict=True)]
            words[column] = ", ".join(headings) or "Value"
            if tuple(labels) in winners:
                bold.append((row, column))
        header = list(dict.fromkeys(column for row in cells.values() for column in row))
        body = [[*labels, *(row.get(c, "n/a") for c in header)] for labels, row in cells.items()]
        best = [[list(cells).index(row), len(down) + header.index(column)] for row, column in bold]
        if any(" ± " in cell for row in body for cell in row):
            caption += " Mean ± half the 95% interval over seeds."
        if best:
            present = set(tidy["method"])
            bounds = "".join(f", {name} aside" for name in guide.bounds if name in present)
            caption += f" Bold marks the best mean{bounds}."
        return cls(down + header, body, len(down), caption, id, words, best)

    @classmethod
    def from_markdown(cls, text: str) -> "Table":
        """Read a table from an early results folder, which has no JSON of its cells."""

        def unescape(cell: str) -> str:
            return re.sub(r"\\(.)", r"\1", cell.removeprefix("**").removesuffix("**"))

        caption, _, header, rule, *body = text.splitlines()
        rows = [list(map(unescape, line[2:-2].split(" | "))) for line in [header, *body]]
        return cls(rows[0], rows[1:], rule.count("---"), unescape(caption))

    def in_words(self) -> "Table":
        """The same table, with words for the names of its columns and metrics."""
        header = [self.words.get(name, name) for name in self.header]
        body = [list(row) for row in self.body]
        if "metric" in self.header:
            at = self.header.index("metric")
            for row in body:
                row[at] = self.words.get(row[at], row[at])
        return replace(self, header=header, body=body, words={})

    def files(self) -> dict[str, bytes]:
        """What a results folder keeps of it, by path. The page reads the cells from the JSON."""
        cells = json.dumps({"format": FORMAT, **vars(self)}, ensure_ascii=False) + "\n"
        texts = {"md": self.markdown(), "tex": self.latex(), "json": cells}
        return {f"tables/{self.id}.{suffix}": text.encode() for suffix, text in texts.items()}

    def _marked(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The header and then the rows, escaped, with the best cells put into the format `bold`."""
        rows = [list(map(escape, row)) for row in [self.header, *self.body]]
        for row, column in self.best:
            rows[1 + row][column] = bold.format(rows[1 + row][column])
        return rows

    def markdown(self) -> str:
        rows = self._marked(markup.markdown, "**{}**")
        return f"{markup.markdown(self.caption)}\n\n{markup.table(rows, self.labels)}\n"

    def latex(self) -> str:
        rows = self.in_words()._marked(markup.latex, r"\textbf{{{}}}")
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        alignment = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = [
            r"% Needs \usepackage{booktabs,adjustbox}",
            r"\begin{table}",
            rf"\centering\caption{{{markup.latex(self.caption)}}}\label{{tab:{self.id}}}",
            r"\begin{adjustbox}{max width=\linewidth,max totalheight=0.85\textheight}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _repr_html_(self) -> str:
        header, *rows = self.in_words()._marked(html.escape, "<b>{}</b>")
        body = "\n".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        return (
            f"<p><em>{html.escape(self.caption)}</em></p>\n"
            f"<table><thead><tr><th>{'</th><th>'.join(header)}</th></tr></thead>"
            f"<tbody>\n{body}\n</tbody></table>"
        )

    def __repr__(self) -> str:
        return pd.DataFrame(self.body, columns=self.header).to_string(index=False)


def name_in_words(name: str, words: Mapping[str, str]) -> str:
    """The given words for a name, or else its own: `worst_tenth_pct` is "Worst tenth (%)".

    A symbol, such as m, stays as it is.
    """
    if name in words:
        return words[name]
    text = re.sub("_pct$", " (%)", name).replace("_", " ")
    return text[0].upper() + text[1:] if len(text) > 1 else text


def _heading(words: Mapping[str, str], name: str, label: str) -> str:
    """A column's heading, for one value of the column `name` that was pivoted."""
    if name == "metric":
        return words.get(label, label)
    is_number = re.fullmatch(r"[\d.e+-]+", label)  # which would say nothing without its name
    return f"{name} = {label}" if is_number else label


def _winners(tidy: pd.DataFrame, keys: list[str], guide: Guide) -> set[tuple[str, ...]]:
    """The keys of the cells whose method has a better mean than its rivals, or ties with them."""
    if "method" not in keys or "metric" not in tidy:
        return set()
    rivals = tidy[tidy["metric"].isin(list(guide.best)) & ~tidy["method"].isin(guide.bounds)]
    values = rivals["value"].astype(float)
    lower_is_better = rivals["metric"].map(guide.best) == "min"
    values = values.mask(lower_is_better, -values)
    # Rounded, so that equal means tie even when their values were read from a CSV.
    means = values.groupby([rivals[key].map(_label) for key in keys]).mean().round(6).reset_index()
    scores = means.iloc[:, -1]

    # Cells compete if they differ only in their method.
    contest_of = [means[key] for key in keys if key != "method"]
    if not contest_of:
        contest_of = [pd.Series("the only one", means.index)]
    contests = scores.groupby(contest_of)
    is_highest = scores == contests.transform("max")
    won = is_highest & (contests.transform("nunique") > 1)  # if all are equal, none has won
    return set(means.loc[won, keys].itertuples(index=False, name=None))


def _with_varying_settings(tidy: pd.DataFrame, down: list[str], across: list[str]) -> list[str]:
    """Add the settings that differ within a cell, so that unlike results are never averaged."""
    extra: list[str] = []
    for name in (*SETTING, "metric"):
        keys = [*extra, *down, *across, "seed"]
        if name not in tidy or name in keys:
            continue
        if tidy.groupby(keys, dropna=False)[name].nunique().max() > 1:
            extra.append(name)
    return extra + down


def _published_values(tidy: pd.DataFrame, guide: Guide, id: str) -> list[Any]:
    """For each row, the published value of exactly that setting, if there is one."""
    theirs = guide.published(id)
    if theirs is None or "metric" not in theirs:
        return [math.nan] * len(tidy)
    theirs = guide.as_in(tidy, theirs)
    keys = [name for name in theirs if name != "value" and theirs[name].notna().all()]
    if any(name not in tidy for name in keys):
        return [math.nan] * len(tidy)

    def settings_of(frame: pd.DataFrame) -> list[tuple[str, ...]]:
        return [tuple(row) for row in frame[keys].map(_label).values]

    values = dict(zip(settings_of(theirs), theirs["value"], strict=True))
    return [values.get(row, math.nan) for row in settings_of(tidy)]


def _summary(group: pd.DataFrame, digits: int) -> str:
    """One cell's text: its mean over seeds, with any interval and published value."""
    values = group["value"].dropna()
    if values.empty:
        return "n/a"
    is_list = "metric" not in group and group["seed"].nunique() == 1  # such as the m of Table 5
    if is_list or not all(isinstance(value, Real) for value in values):
        return ", ".join(dict.fromkeys(_cell(value, digits) for value in values))

    mean, low, _ = interval(values.astype(float).groupby(group["seed"], dropna=False).mean())
    is_measured = str(group.iloc[0].get("metric")).endswith(_MEASURED)
    is_count = (values % 1 == 0).all() and not is_measured
    places = 0 if is_count and float(mean).is_integer() else digits
    one_seed = math.isnan(low)
    same_whole_number = places == 0 and low == mean
    if one_seed or same_whole_number:
        text = _numbers(places, mean)
    else:
        text = _numbers(places, mean, mean - low)
    theirs = group["published"].dropna()
    return text if theirs.empty else f"{text} (published {theirs.iloc[0]:.7g})"


def _numbers(digits: int, *values: float) -> str:
    """A value, or a mean ± its spread: to `digits` places, unless only zeros would be left."""
    largest = max(abs(value) for value in values)
    rounds_to_zero = digits > 0 and largest < 10.0**-digits / 2
    if rounds_to_zero and largest > 1e-12:  # anything smaller is the arithmetic's own error
        return " ± ".join(f"{value:.2g}" for value in values)
    return " ± ".join(f"{value:z.{digits}f}" for value in values)


def _cell(value: Any, digits: int) -> str:
    fractional = isinstance(value, float) and not math.isnan(value) and not value.is_integer()
    return _numbers(digits, value) if fractional else _label(value)


def _label(value: Any) -> str:
    if pd.isna(value) is True:  # for a list, isna gives an array
        return ""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return f"{float(value):.10g}" if is_number else str(value)
