"""What is held out: runs of each class, with subjects and copies whole, in every format."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedlib import InputError, personalize, predict
from fedlib.data.sources.samples import Samples
from fedlib.seeds import stream
from fedlib.userfiles import commands
from fedlib.userfiles.personalizing.reading import splits
from fedlib.userfiles.personalizing.reading.copies import join_copies, original_rows
from fedlib.userfiles.personalizing.reading.image_folders import image_files
from fedlib.userfiles.personalizing.reading.preparation import read_samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"label": "ill", "client": "site"}


def read(data, **flags):
    named = COLUMNS | flags if isinstance(data, pd.DataFrame) else {}
    return join_copies(read_samples(data, named, None, True))


def parts(samples, seed=0, validation=True):
    """Each sample's part, or a blank."""
    part = np.full(len(samples.y), "", "U5")
    for split in splits.split_clients(samples, seed, validation)[0]:
        assert not any(part[np.r_[split.train, split.val, split.test]])
        part[split.train], part[split.val], part[split.test] = "train", "val", "test"
    return part


def recognised(part, who):
    """The share of test samples whose subject was trained on."""
    who = np.asarray(who)
    return np.isin(who[part == "test"], who[part == "train"]).mean()


def bare(y, client):
    names = tuple(map(str, range(max(client) + 1)))
    y, form = np.array(y), {"inputs": "arrays"}
    return Samples(None, np.full(len(y), "train"), y, (), np.array(client), names, form, [])


def table_of(x, y, site):
    return pd.DataFrame(x).add_prefix("f").assign(ill=y, site=site)


def save(root, files, seeds=None):
    for file, seed in zip(files, seeds or files, strict=True):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stream(0, seed).integers(255, size=(4, 4), dtype="u1")).save(root / file)
    return root


def test_the_run_lies_around_the_point_that_the_seed_gives():
    """Ten samples lie at 0.05, 0.15 and so on. Three are tested, and the next nearest validates."""
    assert stream(0, "middle", 0).random() == pytest.approx(0.6001, abs=0.00001)
    assert (
        list(parts(bare([0] * 10, [0] * 10)))
        == ["train"] * 4 + ["val"] + ["test"] * 3 + ["train"] * 2
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(4, 60), min_size=1, max_size=3), st.integers(1, 9), st.integers(0, 99))
def test_each_client_holds_out_its_share_of_each_class_as_one_run(sizes, classes, seed):
    client = stream(seed, "client").permutation(np.repeat(range(len(sizes)), sizes))
    y = stream(seed, "label").integers(classes, size=len(client))
    part = parts(bare(y, client), seed)
    assert all(part)
    assert ((part == "test") == (parts(bare(y, client), seed, False) == "test")).all()
    for site, size in enumerate(sizes):
        tested = round(0.3 * size)
        assert np.sum(part[client == site] == "test") == tested
        assert np.sum(part[client == site] == "val") == round(0.2 * (size - tested))
        for label in range(classes):
            own = part[(client == site) & (y == label)]
            assert abs(np.sum(own == "test") - len(own) * tested / size) < 1
            # A run has two ends at most, when the last sample is followed by the first.
            for run in (own == "test", own[own != "test"] == "val"):
                assert np.sum(run != np.roll(run, 1)) <= 2


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999))
def test_no_subject_is_divided_whatever_its_clients_and_labels(seed):
    y, client, subject = stream(seed).integers([3, 3, 60], size=(200, 3)).T
    part = parts(replace(bare(y, client), subject=subject), seed)
    assert all(part) and pd.Series(part).groupby(subject).nunique().max() == 1


@pytest.mark.parametrize("seed", range(4))
def test_ids_that_start_again_cost_no_small_client_or_rare_class_its_share(seed):
    subject, second = np.r_[np.arange(100), np.arange(10)], np.repeat([0, 1], [100, 10])
    for samples in (bare([0] * 110, second), bare(second, [0] * 110)):
        tested = parts(replace(samples, subject=subject), seed) == "test"
        assert (tested[:100].sum(), tested[100:].sum()) == (30, 3)


def test_every_sample_is_as_likely_to_be_tested():
    samples = bare([0] * 10, [0] * 10)
    tested = np.mean([parts(samples, seed) == "test" for seed in range(100)], axis=0)
    assert np.abs(tested - 0.3).max() < 0.15


def test_three_balanced_classes_have_a_majority_of_a_third():
    data = {"x_train": stream(0).normal(size=(30, 2)), "y_train": np.arange(30) // 10}
    table = personalize(data | {"client_train": [0] * 30}, "local", rounds=1).table
    assert table.majority.item() == 1 / 3


@pytest.mark.parametrize("seed", range(3))
def test_recordings_in_order_stay_together_though_no_column_names_the_speaker(seed):
    rng, who = stream(seed), np.arange(720) // 6
    table = table_of(rng.normal(size=(720, 2)), rng.integers(2, size=120)[who], who % 2)
    table["name"] = [f"S{i // 6}_{i % 6}" for i in range(720)]
    assert recognised(parts(read(table), seed), who) == 0
    with pytest.raises(InputError, match="No two rows have the same name, so --group name"):
        read(table, group="name")


def test_rows_in_time_order_are_never_tested_beside_a_training_row_of_their_class():
    y = np.repeat(stream(0).integers(2, size=20), 30)
    table = table_of(stream(1).normal(size=(600, 2)).cumsum(axis=0), y, 0)
    part = parts(read(table.assign(second=60 * np.arange(600))))
    for label in (0, 1):
        own = part[y == label]
        assert not np.any(
            (own == "test") & ((np.roll(own, 1) == "train") | (np.roll(own, -1) == "train"))
        )


def test_images_are_held_out_in_the_order_that_people_count_in(tmp_path):
    files = [f"0/{label}/person{i // 6}_{i % 6}.png" for label in "xy" for i in range(120)]
    samples = read(save(tmp_path, files))
    who = pd.Series(samples.places["file"]).str[:-6]
    for seed in range(3):
        part = parts(samples, seed)
        assert recognised(part, who) == 0
        in_order = pd.Series(part, samples.places["file"])[files[:120]].to_numpy()
        assert (in_order == parts(bare([0] * 120, [0] * 120), seed)).all()


@pytest.mark.parametrize("count_again", [False, True])
def test_a_level_of_folders_names_the_subjects_and_predict_reads_it(tmp_path, count_again):
    files = [
        f"{'ab'[p % 2]}/{'xy'[p // 2 % 2]}/patient{p // 4 if count_again else p}/{view}.png"
        for p in range(20)
        for view in range(3)
    ]
    root = save(tmp_path / "in", files)
    samples = read(root)
    who = [file.split("/")[2] for file in samples.places["file"]]
    assert samples.class_names == ("x", "y")
    assert recognised(parts(samples, validation=False), who) == 0
    assert {tuple(folders) for _, folders in image_files(root)[0].values()} == {
        (site, label) for site in "ab" for label in "xy"
    }
    result = personalize(root, "local", model="mlp", rounds=1, out=tmp_path / "out")
    both = result.predictions.merge(predict(tmp_path / "out", root), on=["client", "file"])
    np.testing.assert_allclose(both.p_x_x, both.p_x_y, atol=1e-5)


def test_patients_above_the_classes_or_on_both_sides_are_refused(tmp_path):
    above = [f"a/patient{p}/class{p % 2}/1.png" for p in range(6)]
    with pytest.raises(InputError, match="'class0' should be a subject"):
        read(save(tmp_path / "above", above))
    divided = [
        f"a/{part}/{c}/{c}{p}/1.png" for part in ("train", "test") for c in "xy" for p in "12"
    ]
    with pytest.raises(InputError, match="'x1' has samples in both test and train"):
        read(save(tmp_path / "divided", divided))


@pytest.mark.parametrize("form", ["table", "numbered table", "rows", "images"])
def test_copies_of_the_rare_class_are_counted_and_stay_together(form, capsys):
    who = stream(0).permutation(np.r_[np.arange(180), np.repeat(np.arange(180, 200), 9)])
    x, y = stream(1).integers(100, size=(200, 16))[who], who >= 180
    data = {"x_train": x, "y_train": y, "client_train": who % 2}
    if form == "images":
        data["x_train"] = x.reshape(-1, 4, 4)
    elif form != "rows":
        data = table_of(x[:, :6], y, who % 2)
    if form == "numbered table":
        data["line"] = range(360)
    part = parts(read(data))
    assert recognised(part, who) == 0 and y[part == "test"].mean() == 0.5
    personalize(data, "local", model="mlp", rounds=1, **(COLUMNS if "table" in form else {}))
    assert "Copies of an earlier sample: 160." in capsys.readouterr().err


def test_a_table_twice_over_has_the_roles_and_the_split_of_the_table_once():
    rng = stream(0)
    x = rng.integers([30, 100, 90, 0], [80, 400, 180, 2], size=(200, 4))
    once = table_of(x, rng.integers(2, size=200), rng.integers(2, size=200))
    twice = read(pd.concat([once, once]))
    assert twice.roles == read(once).roles and twice.copies == 200
    assert (parts(twice) == np.tile(parts(read(once)), 2)).all()


def test_identical_rows_are_copies_only_if_a_stranger_could_hardly_match():
    """Eight rivals have a chance of 1/9 each in the first column, and of 1/3 in each other."""

    def copies(thirds, repeats):
        rows = pd.DataFrame([[i] + [i % 3] * thirds for i in [*range(9), *[0] * repeats]])
        return np.sum(original_rows(rows) != range(len(rows)))

    assert copies(1, 50) == 0  # 8/27 is usual
    assert (copies(2, 4), copies(2, 5)) == (0, 5)  # five times 9 × 8/81 is 4.4
    assert (copies(3, 1), copies(4, 1)) == (0, 1)  # five times 9 × 8/243 is 1.5


@pytest.mark.parametrize("columns", ["five", "ten", "symptoms", "one-hot", "derived"])
def test_different_people_with_the_same_yes_and_no_are_split_as_strangers(columns):
    rng = stream(0)
    five = rng.random((600, 5)) < 0.5
    x = {
        "five": five,
        "ten": rng.random((600, 10)) < 0.5,
        "symptoms": (rng.random((600, 20)) < 0.05) ^ (rng.random((600, 1)) < 0.5),
        "one-hot": np.eye(3)[rng.integers(3, size=(600, 5))].reshape(600, -1),
        "derived": np.c_[five, five.any(axis=1), five[:, :3] & five[:, 1:4]],
    }[columns]
    table = table_of(x.astype(int), rng.integers(2, size=600), 0)
    samples = read(table.assign(fold=["train", "test"] * 300))
    assert samples.copies == 0 and all(parts(samples))


def test_a_users_own_split_is_refused_for_many_copies_and_mended_for_a_few(tmp_path):
    train = [f"a/training/{'xy'[i % 2]}/{i}.png" for i in range(10)]
    test = [f"a/testing/{'xy'[i % 2]}/{i}.png" for i in range(4)]
    pair = r"file a/testing/x/0.png is identical to file a/training/x/0.png"
    with pytest.raises(InputError, match=f"4 of the 4 test samples have a copy.*{pair}"):
        read(save(tmp_path, train + test, [*range(10), *range(4)]))
    samples = read(save(tmp_path, test, [0, 11, 12, 13]))
    part = pd.Series(parts(samples), samples.places["file"])
    assert part.index[part == ""].tolist() == [train[0]] and set(part[test]) == {"test"}
    assert samples.notes == [f"Copies of test samples were left out: 1. For one, {pair}."]


def test_validation_arrays_that_repeat_the_test_arrays_are_refused():
    x, data = stream(0).normal(size=(30, 3)), {}
    for part, rows in (("train", x[:20]), ("val", x[20:]), ("test", x[20:])):
        data |= {f"x_{part}": rows, f"y_{part}": np.arange(len(rows)) % 2}
    with pytest.raises(InputError, match=r"x_test\[0\] is identical to sample x_val\[0\]"):
        read(data)


@pytest.mark.parametrize("ignored", [["case_id", "slide_id"], ["case_id"]])
def test_slides_are_grouped_by_their_case(ignored):
    rng, case, slide = stream(0), np.arange(720) // 12, np.arange(720) // 4
    x = rng.normal(size=(180, 4))[slide] + rng.normal(0, 0.01, (720, 4))
    table = table_of(x, rng.integers(2, size=60)[case], case % 3)
    table = table.assign(case_id=case, slide_id=slide).sample(frac=1, random_state=0)
    samples = read(table, ignore=ignored)
    assert samples.group == "case_id" and recognised(parts(samples), table.case_id) == 0
    with pytest.raises(InputError, match="--group case_id"):
        read(table)


@pytest.mark.parametrize("seed", range(4))
def test_a_split_far_from_its_share_is_refused_on_whichever_side_the_crowd_falls(seed):
    gain = stream(0).permutation(np.r_[np.zeros(170), np.arange(30) * 7 + 100])
    table = table_of(stream(1).normal(size=(200, 2)), np.arange(200) % 2, 0).assign(gain=gain)
    with pytest.raises(InputError, match=r"one subject has 170\. If gain does not name subjects"):
        parts(read(table, group="gain"), seed)


def test_the_random_split_is_the_released_one(tmp_path):
    """The rows are those that commit 8330743 gave, in its order. Rows 12 to 23 are copies."""
    x = np.tile(stream(0).normal(size=(12, 3)), (2, 1))
    data = {"x_train": x, "y_train": np.arange(24) % 3, "client_train": np.arange(24) // 12}
    result = personalize(data, ["local", "fedavg"], rounds=1, seed=3, split="random")
    found = [
        [s.train.tolist(), s.val.tolist(), s.test.tolist()]
        for s in result._outcome.federation.splits
    ]
    assert found == [
        [[8, 0, 7, 4, 10, 5], [3, 1], [2, 6, 9, 11]],
        [[14, 23, 17, 19, 18, 20], [16, 12], [22, 15, 13, 21]],
    ]
    np.savez(tmp_path / "d.npz", **data)
    options = f"--method local --rounds 1 --seed 3 --split random --out {tmp_path}/out"
    CliRunner().invoke(commands.personalize, [f"{tmp_path}/d.npz", *options.split()])
    tested = pd.read_csv(tmp_path / "out" / "predictions.csv")["sample"]
    assert tested.tolist() == [f"x_train[{i}]" for i in sorted(found[0][2] + found[1][2])]
    with pytest.raises(InputError, match="Unknown split 'shuffled'"):
        personalize(data, split="shuffled")


def test_a_checkpoint_of_one_split_is_never_resumed_by_the_other(tmp_path):
    x = stream(0).normal(size=(40, 3))
    data = {"x_train": x, "y_train": np.arange(40) % 2, "client_train": [0] * 40}
    options = {"method": "fedavg", "rounds": 2, "standardise": False}
    personalize(data, split="random", out=tmp_path, **options)
    after = personalize(data, out=tmp_path, **options)
    assert after.predictions.equals(personalize(data, **options).predictions)
