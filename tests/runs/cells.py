"""Run a notebook's cells in this process, in any order, as a person in Jupyter might."""

import contextlib
import io
import warnings

import matplotlib.pyplot as plt
from IPython.core.inputtransformer2 import TransformerManager

from fedlib.report import Picture


class Session:
    """The `parameters` are typed into the parameters cell, in place of its own values."""

    def __init__(self, notebook, **parameters):
        self.notebook, self.parameters = notebook, parameters
        self.variables = {"__name__": "__main__", "In": [""]}

    def run(self, cells=None):
        for i in range(len(self.notebook.code)) if cells is None else cells:
            self.execute(self.notebook.code[i], f"{self.notebook.name} cell {i}")
            if "parameters" in self.notebook.tags[i]:
                self.variables |= self.parameters
                self.variables["In"][-1] += "".join(f"\n{name} = ..." for name in self.parameters)
        plt.close("all")
        return self

    def execute(self, code, name="cell"):
        self.variables["In"].append(source := TransformerManager().transform_cell(code))
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            exec(compile(source, name, "exec"), self.variables)

    def run_to(self, text):
        """The notebook's `run`, once the cell that has this text has run."""
        return self.run(range(self.cell(text) + 1)).variables["run"]

    def cell(self, text):
        return next(i for i, source in enumerate(self.notebook.code) if text in source)


def skip_rendering(monkeypatch):
    """Figures are still built. Rendering them takes most of the time, and nbval covers that."""
    blank = classmethod(lambda cls, drawing, caption: cls(b"png", b"pdf", caption))
    monkeypatch.setattr(Picture, "of", blank)
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda self, renderer: None)
    monkeypatch.setattr("seaborn.FacetGrid.tight_layout", lambda self, *_, **__: self)
