import pytest

from fedlib.data import DataUnavailable, load_dataset
from fedlib.errors import InputError
from fedlib.experiments.markets import market_case
from fedlib.experiments.profile import load_profile, override
from fedlib.runs import reproduce
from fedlib.runs.folders import default_out
from fedlib.runs.notebook import all_notebooks, find
from fedlib.runs.parameters import parse_value
from fedlib.runs.profile import NAMES


def written(tmp_path, text, name="mine.yaml", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding)
    return tmp_path / name


@pytest.mark.parametrize("name", NAMES)
def test_every_notebook_takes_every_profile(name):
    profile = load_profile(name)
    for notebook in all_notebooks():
        assert notebook.parameters[:4] == ("profile", "dataset", "seeds", "out")
        resolved = notebook.listing({"profile": name}).profile
        of_markets = notebook.name[:2] in {"02", "03", "04", "05", "06", "08", "11", "18"}
        seeds = profile.seeds_of(profile.oneshot) if of_markets else profile.seeds
        assert resolved.seeds == seeds, notebook.name
        assert resolved.model_copy(update={"seeds": profile.seeds}) == profile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_only_what_it_names(tmp_path, encoding):
    text = "extends: quick\r\nseeds: '3'\r\noneshot:\r\n  training: {lr: 1e-3}\r\n"
    mine, quick = load_profile(written(tmp_path, text, encoding=encoding)), load_profile("quick")
    many = quick.personal.many.model_copy(update={"seed_count": None})  # `seeds` replaces it
    personal = quick.personal.model_copy(update={"many": many})
    assert (mine.name, mine.seeds, mine.personal) == ("mine", (0, 1, 2), personal)
    assert mine.oneshot.training == quick.oneshot.training.model_copy(update={"lr": 0.001})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: digits\nseeds: 1", "oneshot is missing.*extends"),
        ("extends: quik", "Did you mean 'quick'"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: smoke\noneshot: {training: {epoch: 2}}", "training: .*Did you mean 'epochs'"),
        ("extends: smoke\noneshot: {training: {epochs: 0}}", "epochs is 0.*greater than 0"),
        ("extends: smoke\noneshot: {training: {epochs: true}}", "should be a number"),
        ("extends: smoke\noneshot: {training: {lr: .nan}}", "lr is nan"),
        ("extends: smoke\nseeds: [1, 1]", "repeated seed"),
        ("extends: smoke\nseeds: 0", r"a list such as \[0\]"),
        ("extends: smoke\nformat: 2", "format is 2"),
        ("extends: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_profile(written(tmp_path, text))


def test_a_parameter_reaches_every_row_of_its_sections_and_no_other():
    paper = load_profile("paper")
    changed = override(paper, ["oneshot"], {"dataset": "digits", "epochs": 1, "K": None})
    cases = [market_case(changed, setup, "homo", 0) for setup in changed.oneshot.ensembles]
    assert {case.dataset for case in cases} == {"digits"}
    personal = paper.personal.model_copy(update={"dataset": ()})  # `dataset` replaces its own
    assert (changed.oneshot.training.epochs, changed.personal) == (1, personal)


@pytest.mark.parametrize(
    ("typed", "value"),
    [("false", False), ("1e-3", 0.001), ("[1, 2e0]", [1, 2.0]), ("None", None), ("a: b", "a: b")],
)
def test_a_parameter_means_what_it_looks_like(typed, value):
    assert parse_value("x", typed) == value


def test_no_override_shares_a_folder_with_a_plain_run(tmp_path):
    changes = [{}, {"K": 5}, {"dataset": "a/cifar10.npz"}, {"seeds": 3}, {"seeds": [3]}]
    names = [default_out("quick", change).name for change in changes]
    assert names == ["quick", "quick-K5", "quick-cifar10", "quick-seeds3", "quick-seeds3_"]
    assert load_profile(written(tmp_path, "extends: quick", "quick.yaml")).name == "quick-custom"


def test_smoke_stands_in_only_when_nothing_was_asked_for(monkeypatch, capsys):
    def offline(name):
        if name != "digits":
            raise DataUnavailable("No Fashion-MNIST.")
        return load_dataset(name)

    monkeypatch.setattr(reproduce, "load_dataset", offline)
    monkeypatch.delenv("FEDLIB_PROFILE")
    assert reproduce.prepare(["06"], {})[1].name == "smoke"
    assert "Running the smoke profile" in capsys.readouterr().err
    with pytest.raises(DataUnavailable):
        reproduce.prepare(["06"], {"profile": "quick"})


@pytest.mark.parametrize(
    ("only", "parameters", "message"),
    [
        (["99"], {}, "Unknown notebook '99'"),
        (["06"], {"rounds": 3}, "Unknown parameter 'rounds'"),
        (["06"], {"K": 10**6}, "K from 1 to"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(only, parameters, message):
    with pytest.raises(InputError, match=message):
        reproduce.prepare(only, parameters)


def test_a_parameter_changes_its_own_setting_and_no_namesake():
    smoke = load_profile("smoke")
    changed = override(smoke, ["oneshot", "personal"], {"clients": 5, "seeds": 1})
    assert (changed.personal.few.clients, changed.oneshot) == (5, smoke.oneshot)


def test_a_value_typed_in_the_parameters_cell_gets_a_folder_of_its_own(tmp_path):
    text = find("06").path.read_text()
    (tmp_path / "mine.ipynb").write_text(text.replace('"K = None ', '"K = 3 '))
    (task,), folder = reproduce.prepare([str(tmp_path / "mine.ipynb")], {})
    assert (folder.name, task.listing.profile.oneshot.ensembles[0].K) == ("smoke-K3", 3)


def test_a_list_goes_to_the_setting_that_takes_one():
    smoke = load_profile("smoke")
    changed = override(smoke, ["oneshot", "coverage"], {"K": [2, 4]})
    assert (changed.coverage.K, changed.oneshot) == ((2, 4), smoke.oneshot)
    with pytest.raises(InputError, match="K is 50, but there are 40"):
        override(load_profile("quick"), ["oneshot.main", "coverage"], {"K": [5, 50]})
    with pytest.raises(InputError, match=r"K is \[2, 4\]"):
        override(smoke, ["oneshot"], {"K": [2, 4]})


def test_a_jobs_cell_that_names_no_jobs_is_refused(tmp_path):
    text = find("01").path.read_text()
    (tmp_path / "mine.ipynb").write_text(text.replace('"jobs = ', '"work = '))
    with pytest.raises(InputError, match="in a variable `jobs`"):
        find(str(tmp_path / "mine.ipynb")).listing({"profile": "smoke"})


@pytest.mark.parametrize(
    ("typed", "value"), [(1, "1"), ("1.10", "1.10"), ("[0, no]", ["0", "no"]), ("a, b", "a, b")]
)
def test_the_name_of_a_layer_or_column_stays_text(typed, value):
    assert parse_value("layer", typed) == parse_value("ignore", typed) == value
