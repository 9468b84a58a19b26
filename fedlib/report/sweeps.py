"""A picture of a sweep: each method's result against the parameter that varied."""

import pandas as pd
import seaborn as sns

from fedlib.report.figures import Picture
from fedlib.report.style import BANDS, palette, plain
from fedlib.report.tables import SETTING

_MOST_PANELS = 24


def draw_sweep(gathered: pd.DataFrame) -> dict[str, Picture]:
    """A picture for each table in sweep.csv whose first metric has one value a method and seed."""
    parameters = [name for name in gathered if name.startswith("param_") and name != "param_seeds"]
    varied = [name for name in parameters if gathered[name].nunique() > 1]
    if not varied:
        return {}
    x = max(varied, key=lambda name: pd.api.types.is_numeric_dtype(gathered[name]))
    pictures = {}
    for id, rows in gathered.groupby("table", sort=False):
        rows = rows.dropna(axis=1, how="all")
        if not {"method", "metric", "seed", "value"} <= {*rows}:
            continue
        metric = rows["metric"].iloc[0]
        rows = rows[rows["metric"] == metric].assign(value=pd.to_numeric(rows["value"], "coerce"))
        apart = [name for name in varied if name != x]
        for name in (name for name in SETTING if name in rows):
            apart += [name] * int(rows.groupby([x, *apart])[name].nunique().max() > 1)
        panel = pd.Series("", rows.index, name="panel")
        for name in apart:
            panel += f"{name.removeprefix('param_')} = " + rows[name].map(plain) + "\n"
        if rows.duplicated([x, *apart, "method", "seed"]).any() or panel.nunique() > _MOST_PANELS:
            continue
        look = {"hue": "method", "palette": palette(rows["method"]), "marker": "o", **BANDS}
        look |= {"col": panel, "col_wrap": min(4, panel.nunique()), "height": 3.2}
        grid = sns.relplot(rows, x=x, y="value", kind="line", **look)
        grid.set_titles("{col_name}").set_axis_labels(
            plain(x.removeprefix("param_")), plain(metric)
        )
        if pd.api.types.is_numeric_dtype(rows[x]) and 0 < 20 * rows[x].min() <= rows[x].max():
            grid.set(xscale="log")
        pictures[str(id)] = Picture.of(grid, f"{id}: means, and the range of the seeds.")
    return pictures
