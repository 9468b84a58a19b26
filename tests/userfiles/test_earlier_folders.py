"""Folders that earlier releases saved, with the answers that those releases gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from fedlib import InputError, predict

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(params=["4899f52", "8330743"])
def folder(request, tmp_path):
    return shutil.copytree(RELEASED / request.param, tmp_path / "release") / "table"


@pytest.mark.parametrize("name", ["table", "table-new"])  # the second has values unseen in training
def test_format_2_gives_the_answers_that_it_gave(name):
    release = RELEASED / "8330743"
    answers = predict(release / "table", release / f"{name}.csv")[["p_no", "p_yes"]]
    np.testing.assert_allclose(answers, np.loadtxt(release / f"{name}-expected.txt"), atol=1e-6)


@pytest.mark.parametrize(("name", "factor"), [("dose", 100), ("ward", 2)])
def test_its_columns_are_checked_too(folder, name, factor):
    table = pd.read_csv(f"{folder}.csv")
    with pytest.raises(InputError, match=f"The data: {name} "):
        predict(folder, table.assign(**{name: table[name] * factor}))


def test_a_damaged_or_missing_file_is_named(folder):
    def refused(message):
        with pytest.raises(InputError, match=message):
            predict(folder, f"{folder}.csv")

    model, source = folder / "models" / "north.safetensors", folder / "client_model.py"
    save_file({key: t * torch.nan for key, t in load_file(model).items()}, model)
    refused(r"north\.safetensors gives no finite answer")
    source.write_text(source.read_text("utf-8").split("relu2=")[0], "utf-8")
    refused(r"client_model\.py is damaged")
    source.unlink()
    refused(r"client_model\.py is missing")
    record = json.loads((folder / "personalize.json").read_text())
    del record["classes"]
    (folder / "personalize.json").write_text(json.dumps(record))
    refused(r"personalize\.json is damaged \(it has no 'classes'\)")
