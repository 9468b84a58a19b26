"""Run a notebook's cells in this process, in any order, as a person in Jupyter might."""

import contextlib
import io
import warnings

import matplotlib.pyplot as plt
from IPython.core.inputtransformer2 import TransformerManager

from fedlib.report import Picture


class Session:
    def __init__(self, notebook, **parameters):
        self.notebook, self.parameters = notebook, parameters
        self.variables = {"__name__": "__main__"}

    def run(self, cells=None):
        for i in range(len(self.notebook.code)) if cells is None else cells:
            source = TransformerManager().transform_cell(self.notebook.code[i])
            with (
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
            ):
                exec(compile(source, f"{self.notebook.name} cell {i}", "exec"), self.variables)
            if "parameters" in self.notebook.tags[i]:
                self.variables |= self.parameters
        plt.close("all")
        return self

    def cell(self, text):
        return next(i for i, source in enumerate(self.notebook.code) if text in source)


def skip_rendering(monkeypatch):
    """Figures are still built. Rendering them takes most of the time, and nbval covers that."""
    blank = classmethod(lambda cls, drawing, caption: cls(b"png", b"pdf", caption))
    monkeypatch.setattr(Picture, "of", blank)
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda self, renderer: None)
    monkeypatch.setattr("seaborn.FacetGrid.tight_layout", lambda self, *_, **__: self)
