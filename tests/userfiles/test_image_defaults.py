"""Folders of images as people arrange them, and `predict` on images and on older folders."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from torch import nn

from fedlib import InputError, personalize, predict
from fedlib.seeds import stream
from fedlib.userfiles import commands, inputs
from fedlib.userfiles.personalizing.reading.image_folders import read_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASED = Path(__file__).parents[1] / "released"


def save(root, layout, parts=("Training", "Testing")):
    for i in range(32):
        names = {"site": "ab"[i % 2], "label": ["cat", "dog"][i // 2 % 2], "part": parts[i // 24]}
        (folder := root / layout.format(**names)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(stream(i).integers(255, size=(8, 8), dtype="u1")).save(folder / f"{i}.png")
    return root


@pytest.mark.parametrize(
    "layout", ["{site}/{part}/{label}", "{part}/{site}/{label}", "{site}/{label}/{part}"]
)
def test_the_users_own_split_is_kept_and_predict_agrees(tmp_path, layout, capsys):
    root = save(tmp_path / "in", layout)
    result = personalize(root, "fedavg-ft", model="lenet", rounds=1, out=tmp_path / "out")
    assert "Classes: cat (16), dog (16)" in capsys.readouterr().err
    assert result.table[["n_train", "n_test"]].to_numpy().tolist() == [[12, 4]] * 2
    both = result.predictions.merge(predict(tmp_path / "out", root), on=["client", "file"])
    assert len(both) == 8 and both.file.str.contains("Testing").all()
    np.testing.assert_allclose(both.p_cat_x, both.p_cat_y, atol=1e-5)
    one = predict(tmp_path / "out", root / both.file[0], both.client[0])
    assert one.p_cat.item() == pytest.approx(both.p_cat_x[0], abs=1e-5)


@pytest.mark.parametrize(
    ("layout", "parts", "message"),
    [
        ("{site}/{part}/{label}", ("2019", "2020"), "such names recur as classes do"),
        ("{site}/{label}/{part}/left", ("p1", "p2"), "a level of folders that is no site"),
        ("{site}/{label}/{part}", ("", "small"), "small/24.png lies a level deeper than a/cat/0"),
        ("{site}/{part}", ("train", "test"), "no images in site/class folders"),
        ("{part}/{label}", ("train", "test"), "no images in site/class folders"),
    ],
)
def test_an_unexplained_or_missing_level_is_refused(tmp_path, layout, parts, message):
    with pytest.raises(InputError, match=message):
        read_folder(save(tmp_path, layout, parts), None)


def test_several_pages_and_a_darker_depth_are_refused_by_file(tmp_path):
    odd, blank = save(tmp_path, "{site}/{label}") / "a" / "cat" / "odd.tif", Image.new("L", (8, 8))
    blank.save(odd, save_all=True, append_images=[Image.new("L", (8, 8), 99)])
    with pytest.raises(InputError, match=r"odd\.tif .*several pages"):
        read_folder(tmp_path, None)
    Image.fromarray(np.full((8, 8), 4095, "u2")).save(odd)
    with pytest.raises(InputError, match=r"over 8 bits, such as a/cat/odd\.tif"):
        read_folder(tmp_path, None)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_shape_on_a_transparent_ground_shows(tmp_path, ink):
    pixels = np.full((8, 8, 4), ink, "u1")
    pixels[..., 3] = 255 * np.eye(8)
    Image.fromarray(pixels).save(save(tmp_path, "{site}/{label}") / "a" / "cat" / "-.png")
    assert (read_folder(tmp_path, None).x[0, 0] == np.where(np.eye(8), ink, 255 - ink) / 255).all()
    assert inputs.read_images([pixels], (1, 8, 8), dark_ground=False).max() == 1


@pytest.mark.parametrize("model", ["vgg-small", "own"])
def test_predict_finds_a_built_in_network_and_asks_for_the_users_own(tmp_path, model):
    x = stream(0).integers(255, size=(40, 8, 8), dtype="u1")
    data = {"x_train": x, "y_train": np.arange(40) % 2, "client_train": np.arange(40) // 20}
    own = nn.Sequential(nn.Flatten(), nn.Linear(64, 2), nn.Tanh()) if model == "own" else None
    result = personalize(data, "local", model=own or model, rounds=1, out=tmp_path / "out")
    np.savez(tmp_path / "new.npz", x=x[20:])
    if own:
        with pytest.raises(InputError, match="--model"):
            predict(tmp_path / "out", data)
    expected = result.model(1)(result.prepare(x[20:])).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(
        predict(tmp_path / "out", data, model=own).p_1[20:], expected, atol=1e-6
    )
    np.testing.assert_allclose(
        predict(tmp_path / "out", tmp_path / "new.npz", 1, model=own).p_1, expected, atol=1e-6
    )
    with pytest.raises(InputError, match="same scale"):
        predict(tmp_path / "out", x / 255, 1, model=own)


def test_a_module_that_gives_probabilities_is_refused():
    data = {"x_train": np.eye(8), "y_train": [0, 1] * 4, "client_train": [0] * 8}
    with pytest.raises(InputError, match="Remove its last softmax"):
        personalize(data, model=nn.Sequential(nn.Linear(8, 2), nn.Softmax(1)))


@pytest.mark.parametrize("file", ["db08a7b/images.npz", "4899f52/table.csv"])
def test_a_released_folder_gives_the_probabilities_that_its_own_loader_gave(file):
    folder = (RELEASED / file).with_suffix("")
    printed = CliRunner().invoke(commands.predict, [str(folder), str(RELEASED / file)]).stdout
    answers = pd.read_csv(io.StringIO(printed)).filter(regex="^p_")
    np.testing.assert_allclose(answers[::2], np.loadtxt(f"{folder}-expected.txt")[::2], atol=1e-5)


def test_a_folder_that_personalize_did_not_save_is_named(tmp_path):
    with pytest.raises(InputError, match="not a whole folder that personalize saved"):
        predict(tmp_path, np.eye(2))


def test_predict_takes_one_client_for_all_samples_or_one_for_each(tmp_path):
    x = stream(0).normal(size=(40, 3))
    data = {"x_train": x, "y_train": np.arange(40) % 2, "client_train": np.arange(40) // 20}
    personalize(data, "local", rounds=1, out=tmp_path)
    assert predict(tmp_path, {"x": x, "client": 1}).equals(predict(tmp_path, x, 1))
    with pytest.raises(InputError, match="client has 2 entries, but x has 40 samples"):
        predict(tmp_path, {"x": x, "client": [0, 1]})
