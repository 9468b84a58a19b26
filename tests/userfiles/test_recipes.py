"""How columns become inputs, and that the recipe which every site is handed tells of no row."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from fedlib import InputError, personalize
from fedlib.data import Split
from fedlib.data.sources.samples import Samples
from fedlib.seeds import stream
from fedlib.userfiles import inputs
from fedlib.userfiles.personalizing.features import recipes
from fedlib.userfiles.personalizing.features.column_fits import fit_category, fit_number, unit_ranks
from fedlib.userfiles.personalizing.features.crowds import landmarks, once_a_subject

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"label": "ill", "client": "site"}


def fitted(x, clients=1, **options):
    """The recipe, inputs and notes for a table or an array whose samples all train."""
    n, none, roles = len(x), np.empty(0, int), {}
    client, form = np.arange(n) % clients, {"inputs": "arrays", "channels_last": False}
    if isinstance(x, pd.DataFrame):
        roles = {name: "number" if x[name].dtype.kind in "if" else "category" for name in x}
        x, form = inputs.plain(x.astype(object).map(str), ".")[0], {"inputs": "table"}
    names, y = tuple(map(str, range(clients))), np.arange(n) % 2
    samples = Samples(x, np.full(n, "train"), y, ("0", "1"), client, names, form, [], roles=roles)
    splits = [Split(np.flatnonzero(client == c), none, none) for c in range(clients)]
    return recipes.fit_inputs(samples, splits, True, **options)


def encode(column, values):
    return inputs.encoded([np.array(values, object if "categories" in column else float)], [column])


def test_a_rank_is_read_off_common_values_and_the_means_of_ten_others():
    column = fit_number("dose", np.r_[[0.0] * 10, 1:21])
    assert (column["quantiles"], column["fill"]) == ([0, 5.5, 15.5], 5.5)
    # The points get -z, 0 and z. The rows nearest to them number 12, 8 and 10.
    mean, std = -2 / 30, np.sqrt(22 / 30 - (2 / 30) ** 2)
    expected = (np.array([-1, 0, 0.5, 1, 0]) - mean) / std
    np.testing.assert_allclose(
        encode(column, [0, 5.5, 10.5, 99, np.nan])[:, 0], expected, atol=1e-6
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(0, 200), st.integers(0, 3), st.floats(0.1, 4))
def test_each_landmark_is_a_common_value_or_lies_inside_a_crowd_of_its_own(seed, n, places, spread):
    values = np.sort(stream(seed).lognormal(1, spread, n).round(places))
    common, means = landmarks(values)
    assert all(np.sum(values == value) >= 10 for value in common)
    rare = values[~np.isin(values, common)]
    assert len(rare) >= 10 or not len(means)
    if len(means) <= 2:  # they may be one mean, less and plus a deviation
        return
    used = 0  # rows that the crowds so far have taken
    for mean in means:
        used = next(
            end
            for end in range(used + 10, len(rare) + 1)
            for start in range(max(used, end - 15), end - 9)
            if abs(rare[start:end].mean() / mean - 1) < 1e-12
        )
        assert min(np.sum(rare <= mean), np.sum(rare >= mean)) >= 3


def test_one_rows_peculiarities_leave_no_trace_in_the_recipe():
    rng, n = stream(0), 300
    table = pd.DataFrame({"income": rng.normal(50, 5, n), "dose": np.resize([0.5, 1.5], n)})
    table = table.assign(ward=np.resize(["east", "west"], n), gene=0.0)

    def handed(*row):
        recipe, _, notes = fitted(pd.concat([table, pd.DataFrame([row], columns=list(table))]))
        assert len(notes) == 1 and "left out: gene." in notes[0]
        return json.dumps({key: recipe[key] for key in recipe if key != "usual_by_client"})

    assert handed(1e6, 1.21, "Mrs Doe's room", 1.0) == handed(7e4, 1.37, "EAST", 7.0)


def test_an_input_is_never_for_fewer_than_ten_rows():
    """Its weights would be moved by those rows alone."""
    dose = stream(0).normal(size=100)
    for rows, width in ((9, 3), (10, 6)):
        few = np.arange(100) < rows
        ward = np.where(few, "ICU", np.resize(["a", "b"], 100))
        table = pd.DataFrame({"dose": np.where(few, np.nan, dose), "gene": few * 1, "ward": ward})
        assert fitted(table)[0]["shape"] == (width,)


def test_one_subjects_many_rows_do_not_make_a_value_common():
    ages, subjects = np.r_[20:70, [97] * 30].astype(float), np.r_[0:50, [50] * 30]
    assert list(once_a_subject(ages, subjects)) == [*range(20, 70), 97]
    assert len(once_a_subject(np.zeros(80), np.arange(80) % 2)) == 40


def test_an_unknown_category_is_an_average_row_unless_rare_ones_were_learnt():
    words = ["a"] * 30 + ["b"] * 10 + ["c"] * 9
    column = fit_category("ward", np.array(words, object))
    assert encode(column, ["B", "c", "new"]).tolist() == [[0, 1], [0.75, 0.25], [0.75, 0.25]]
    column = fit_category("ward", np.array([*words, "d"], object))
    assert encode(column, ["B", "c", "new"]).tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 1]]


def test_a_few_whole_numbers_are_a_rank_and_categories():
    x = np.resize([1, 5, 7], (30, 1)).astype("f4")
    z = np.sqrt(1.5)
    np.testing.assert_allclose(
        fitted(x)[1][:3], [[-z, 1, 0, 0], [0, 0, 1, 0], [z, 0, 0, 1]], atol=1e-6
    )
    assert fitted(x, widen=False)[1].shape == fitted(x / 2)[1].shape == (30, 1)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_codes_that_decide_the_label_in_no_order_are_learnt(as_arrays):
    code = stream(0).integers(10, size=450)
    table = pd.DataFrame({"noise": stream(1).normal(size=450), "code": code, "ill": code % 2})
    table["site"] = table.index % 3
    data, options = table, COLUMNS
    if as_arrays:
        x = table[["noise", "code"]]
        data, options = {"x_train": x, "y_train": table.ill, "client_train": table.site}, {}
    assert personalize(data, "fedavg", rounds=25, lr=0.2, **options).summary["mean"] > 0.97


def test_a_value_is_also_ranked_among_those_of_its_own_unit():
    z = norm.ppf(0.75)
    np.testing.assert_allclose(unit_ranks([4, 6, 72, 108], [20]), [-z, z, -z, z])
    assert unit_ranks([4, 72, 108], [20]) == unit_ranks([4, 6], []) == []


def test_one_shared_model_serves_a_site_that_measures_in_another_unit():
    sugar, site = stream(0).lognormal(4.6, 0.25, 450), np.arange(450) % 3
    table = pd.DataFrame({"sugar": np.where(site, sugar, sugar / 18), "ill": sugar > 100})
    result = personalize(table.assign(site=site), "fedavg", rounds=30, lr=0.2, **COLUMNS)
    assert result.table.accuracy.min() > 0.9
    assert "also ranked on each scale" in result.notes[-1]


def test_a_table_too_small_for_a_crowd_is_read_on_a_fixed_scale():
    dose = np.array([-3.0, 0, 1, 20, 500, 7000])
    recipe, x, _ = fitted(pd.DataFrame({"dose": dose}))
    np.testing.assert_allclose(x[:, 0], np.arcsinh(dose) / 2, atol=0.07)
    assert recipe == fitted(pd.DataFrame({"dose": dose + 1}))[0]
    with pytest.raises(InputError, match=r"10 rows that differ.*more rows"):
        fitted(pd.DataFrame({"ward": list("aabbcc")}))


def test_no_images_own_brightness_is_in_the_recipe():
    x = stream(0).uniform(0, 900, (22, 1, 4, 4)).astype("f4")
    assert fitted(x, clients=2)[0]["peak"] == fitted(x, clients=11)[0]["peak"] == [1024, 1024]
    few = fitted(x[:9])[0]
    assert (few["mean"], few["std"], few["peak"]) == ([0], [1], [])
