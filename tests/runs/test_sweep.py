import os

import pandas as pd
import pytest
from toys import finish, launch, write_notebook

from fedlib.errors import InputError
from fedlib.runs.notebook import Notebook
from fedlib.runs.sweep import read_grid, sweep

BODY = """
import os, pathlib, sys
with open(os.environ["TOY_LOG"], "a") as log:
    print(rate, file=log)
if rate == 2 and pathlib.Path(os.environ["TOY_HOLD"]).exists():
    sys.exit(0)  # papermill takes this for success
meant = run.parameters
run.table("t", pd.DataFrame({"value": [meant["rate"] * (1 if meant["flag"] else -1)]}), "Signed.")
"""


@pytest.fixture
def notebook(tmp_path):
    return write_notebook(tmp_path / "toy.ipynb", BODY, rate=1, flag=True)


def grid_of(tmp_path, text):
    (tmp_path / "grid.yaml").write_text(text)
    return tmp_path / "grid.yaml"


def test_a_failed_point_is_survived_and_only_it_is_run_again(hold, notebook, tmp_path):
    grid, out = grid_of(tmp_path, "rate: [2, 1e-3]\nflag: false\n"), tmp_path / "out"
    hold.touch()
    code, messages = finish(launch("sweep", notebook, grid, "--out", out))
    assert (code, "1 of 2 points failed" in messages) == (1, True)
    assert pd.read_csv(out / "sweep.csv")["value"].tolist() == [-0.001]
    assert len(list(out.glob("points/*/notebooks/toy.ipynb"))) == 1

    hold.unlink()
    environment = dict(os.environ)
    sweep(Notebook.read(notebook), read_grid(grid), out)
    assert dict(os.environ) == environment  # only its kernels get a share of the workers
    assert pd.read_csv(out / "sweep.csv").to_dict("list") == {
        "param_rate": [2, 0.001],
        "param_flag": [False, False],
        "table": ["t", "t"],
        "value": [-2, -0.001],
    }
    assert (tmp_path / "steps.log").read_text().split() == ["2", "0.001", "2"]
    assert not list(out.glob("points/*/notebooks/*.failed.ipynb"))


def test_bare_papermill_means_what_was_typed_and_refuses_a_misspelling(hold, notebook, tmp_path):
    def papermill(*pairs):
        options = [word for pair in [*pairs, ("out", tmp_path)] for word in ("-p", *pair)]
        return finish(launch(notebook, tmp_path / "o.ipynb", *options, module="papermill"))

    assert papermill(("flag", "false"), ("rate", "1e-3"))[0] == 0
    assert pd.read_csv(tmp_path / "tables" / "t.csv")["value"].tolist() == [-0.001]
    code, messages = papermill(("rat", 3))
    assert (code, "Did you mean 'rate'?" in messages) == (1, True)


def test_a_misspelt_parameter_stops_the_sweep_before_it_starts(notebook, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'rate'"):
        sweep(Notebook.read(notebook), [{"rat": 1}], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_grid_is_a_product_in_which_a_list_of_seeds_is_one_value(tmp_path):
    assert read_grid(grid_of(tmp_path, "K: [5, 010, 5]\nseeds: [3, 4]\nm: 20")) == [
        {"K": 5, "seeds": [3, 4], "m": 20},
        {"K": 10, "seeds": [3, 4], "m": 20},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("K: []", "no values"),
        ("K: [1]\nK: [2]", "line 2: 'K' is given twice"),
        ("K: [1, 2", "line 1"),
        ("out: x", "--out"),
        ("\n".join(f"p{i}: [1, 2]" for i in range(40)), "points"),
    ],
)
def test_a_bad_grid_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_grid(grid_of(tmp_path, text))
