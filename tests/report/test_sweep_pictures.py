"""A sweep's pictures can be read without its CSV."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from fedlib.experiments.papers import GUIDE
from fedlib.report import Picture
from fedlib.report.sweeps import draw_sweep


@pytest.fixture(autouse=True)
def _figures_in_place_of_pictures(monkeypatch):
    monkeypatch.setattr(Picture, "of", lambda grid, caption: grid.figure)
    yield
    plt.close("all")


def drawn(parameter, values, partitions=("homo",)):
    gathered = pd.DataFrame(
        {f"param_{parameter}": value, "partition": partition, "method": method, "seed": seed}
        for value in values
        for partition in partitions
        for method in ("DeDES", "RS")
        for seed in (0, 1)
    )
    gathered = gathered.assign(table="t", metric="accuracy_pct", value=50.0)
    return draw_sweep(gathered, GUIDE.words)["t"]


@pytest.mark.parametrize(
    ("parameter", "values", "label", "ticks", "scale"),
    [
        ("rounds", [1, 2], "Rounds", ["1", "2"], "linear"),
        ("lr", [0.001, 0.03], "Learning rate", ["0.001", "0.03"], "log"),
        ("K", range(1, 13), "Models in the team, K", ["1", "3", "5", "7", "9", "11"], "linear"),
        ("oracle", [False, True], "Oracle", ["False", "True"], "linear"),
    ],
)
def test_labels_are_words_and_ticks_are_values_that_ran(parameter, values, label, ticks, scale):
    (ax,) = drawn(parameter, values).axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == (label, "Accuracy (%)")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ticks
    assert ax.get_xscale() == scale


def test_settings_get_panels_and_methods_that_tie_can_be_told_apart():
    figure = drawn("m", [10, 20], partitions=["homo", "iid-dq"])
    assert [ax.get_title() for ax in figure.axes] == ["Partition: homo", "Partition: iid-dq"]
    first, second = figure.legends[0].get_lines()
    assert first.get_marker() != second.get_marker()
    assert any("lowest seed" in text.get_text() for text in figure.texts)
