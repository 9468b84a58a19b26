"""Whatever a user sets either changes what runs, or is refused."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cells import Session, skip_rendering

from fedlib.data import load_dataset
from fedlib.errors import InputError, NoEffect
from fedlib.experiments import start
from fedlib.experiments.federations import tuned_method
from fedlib.experiments.markets import MarketCase
from fedlib.experiments.papers import GUIDE
from fedlib.experiments.profile import load_profile
from fedlib.runs import manifest
from fedlib.runs.cells import names_read
from fedlib.runs.notebook import all_notebooks, find
from fedlib.runs.reproduce import prepare
from fedlib.runs.tasks import plan

EXAMPLES = Path(__file__).parents[1] / "notebooks"
QUICK = {"profile": "quick", "dataset": "digits"}
FARTHEST = f"{EXAMPLES}/your_method.py:farthest"

# For each name, a value that smoke does not have.
VALUES = {
    **{"seeds": [5], "m": 7, "K": 2, "model": "lenet-plain", "partitions": "iid-dq"},
    **{"samples": 60, "alpha": 5.0, "epochs": 5, "lr": 0.003, "test_images": 70, "row": 1},
    **{"loss": "fedlib.oneshot.training:logit_adjusted", "selectors": FARTHEST, "oracle": False},
    **{"clustering": "single", "tau": 0.0, "s": 0, "layer": "layer_1", "reduction": "pca"},
    **{"kernel": "rbf", "rounds": 3, "steps": 2, "evaluations": 1, "methods": "local"},
    **{"clients": 5, "participation": 0.5, "train": 8, "settings": {"pfedla": {"hyper_lr": 3}}},
    **{"against": "local", "heatmap_rate": 9.0, "votes": f"{EXAMPLES}/fedov.py:open_vote"},
    **{"partition": "homo", "method": "cv", "vote": "hard", "budget": 2, "pool": 13, "larger": 36},
    # The rest of the profile's settings, which no parameters cell lists.
    **{"batch_size": 4, "momentum": 0.5, "weight_decay": 0.1, "least": 5, "checkpoints": False},
    **{"validation_images": 3, "probabilities": False, "draws": 3, "kernels": "poly", "M": 3},
    **{"shared_oracle": False, "timed_images": 9, "k": 2, "calibration": 3, "readings": "ditto"},
    **{"batch": 4, "latent": 4, "width": 2, "generator_lr": 1.0, "bn_weight": 3.0, "padding": 1},
    **{"boundary_weight": 2.0, "crop_pool": True, "passes": 1, "student_lr": 1.0, "l1": 1.0},
    **{"temperature": 2.0, "l2": 1.0, "weight_noise": 7.0, "output_noise": 7.0, "owners": 2},
    **{"triggers": 3, "rate": 1.0, "images": 30, "pools": 14, "sizes": 12, "swapped": "mnist"},
    **{"dominance": 9, "dominances": 9, "one_seed": "local", "rounds_of": {"split1": {"local": 9}}},
}
# Values for one notebook, and the other parameters without which a name has no meaning.
OWN = {
    ("06", "parts"): ("table7", {}),
    ("06", "kernel"): ("rbf", {"reduction": "kernel-pca"}),
    ("07", "alpha"): (5.0, {"partitions": "noniid-lds"}),
    ("08", "alpha"): (5.0, {"partitions": "noniid-lds"}),
    ("09", "parts"): ("few", {}),
    ("09", "alpha"): (5.0, {"partitions": "noniid-lds"}),
    ("09", "resume"): ("nowhere", {}),
    ("17", "resume"): ("nowhere", {}),
    ("18", "resume"): ("nowhere", {}),
    ("13", "layer"): ("1", {}),
    ("14", "method"): ("fedavg", {}),
    ("14", "rounds"): (2, {}),
    ("14", "label"): ("other", {"file": "table.csv", "label": "ill", "client": "site"}),
    ("14", "client"): ("ward", {"file": "table.csv", "label": "ill", "client": "site"}),
    ("14", "group"): ("bed", {"file": "table.csv", "label": "ill", "client": "site"}),
    ("14", "ignore"): ("a", {"file": "table.csv", "label": "ill", "client": "site"}),
    ("14", "category"): ("grade", {"file": "table.csv", "label": "ill", "client": "site"}),
    ("14", "number"): ("nr", {"file": "table.csv", "label": "ill", "client": "site"}),
    ("14", "file"): ("sites.npz", {}),
    ("14", "save_to"): ("models", {}),
    ("13", "market"): ("market", {}),
    ("16", "file"): ("mine.py", {}),
}
# Less to run, where it is tables that must differ.
LESS = {
    "06": {"parts": "table6", "row": 1},
    "09": {"parts": "few", "methods": ["pfedla", "local", "fedavg"], "partitions": "split1"},
    "11": {"partitions": "noniid-lds", "K": 3},
    "14": {"rounds": 1, "method": "local"},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a user's own files."""
    folder, digits = tmp_path_factory.mktemp("files"), load_dataset("digits")
    x, y = digits.pixels[:1700, 0, ::-1], digits.y[:1700]
    np.savez(folder / "flipped.npz", x_train=x, y_train=y)
    np.savez(folder / "sites.npz", x_train=x[:80], y_train=y[:80], client_train=np.arange(80) // 40)
    (folder / "other.yaml").write_text("extends: smoke\nseeds: [7]\n")
    (folder / "mine.py").write_text((EXAMPLES / "your_method.py").read_text())
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(240, 2)), columns=["a", "b"])
    table["ill"], table["site"] = rng.integers(2, size=240), np.arange(240) // 120
    table["other"], table["nr"] = rng.integers(2, size=240), np.arange(240)
    table["ward"], table["grade"] = rng.choice([*"xyz"], 240), rng.integers(4, size=240)
    table["bed"] = np.arange(240) // 120 * 6 + rng.integers(6, size=240)
    table.to_csv(folder / "table.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        skip_rendering(patch)
        made = Session(find("13"), out=folder / "made", seeds=[9]).run().variables["folder"]
    made.rename(folder / "market")
    return folder


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    skip_rendering(monkeypatch)


def what_is_shown(notebook, given, out):
    """The tables that a run keeps. A how-to keeps none, so there it is what it computed."""
    session = Session(notebook, **{"out": out} | given)
    how_to = {"00": "last_round", "13": "team = select(", "14": "result = personalize("}
    last = session.cell(how_to.get(notebook.name[:2], "run.finish()"))
    found = session.run(range(last + 1)).variables
    match notebook.name[:2]:
        case "00":
            return found["accuracy"].tolist(), found["voted"].tolist()
        case "13":
            return found["team"].table.to_csv(), found["team"].vote
        case "14":
            folder = Path(found["models_folder"])
            return found["result"].predictions.to_csv(), folder.is_relative_to(out)
    paths = (path for path in sorted(out.glob("tables/*.csv")) if path.stem not in GUIDE.timings)
    return {path.name: path.read_text() for path in paths}


@pytest.mark.parametrize("notebook", all_notebooks(), ids=lambda n: n.name)
def test_every_parameter_gives_another_job_or_table(notebook, files, tmp_path, monkeypatch):
    monkeypatch.chdir(files)
    number, values = notebook.name[:2], VALUES | {"profile": "other.yaml", "dataset": "flipped.npz"}
    runs = iter(range(100))

    @cache
    def shown(given):
        return what_is_shown(notebook, json.loads(given), tmp_path / str(next(runs)))

    for name in notebook.parameters:
        if name == "out":
            assert Session(notebook, out="here").run_to("= start(").out == files / "here"
            continue
        if name == "to_train":  # it needs saved runs, as in test_resume.py
            continue
        value, others = OWN.get((number, name)) or (values[name], {})
        before, after = (notebook.listing(given) for given in (others, others | {name: value}))
        if before.parts != after.parts:
            continue
        if number == "15":  # it judges the tables of the folder that these parameters name
            folders = [Session(notebook, **g).run_to("= start(").out for g in ({}, {name: value})]
            assert folders[0] != folders[1], name
            continue
        others = LESS.get(number, {}) | others
        assert shown(json.dumps(others)) != shown(json.dumps(others | {name: value})), name


# Settings that a notebook takes although they change no job, since they shape its analysis.
ANALYSIS = {"draws", "kernels", "timed_images"}


@pytest.mark.parametrize("notebook", all_notebooks(), ids=lambda n: n.name)
def test_a_setting_that_the_cell_does_not_list_changes_a_job_or_is_refused(notebook):
    plain = notebook.listing({}).parts
    for name in VALUES.keys() - {*notebook.parameters}:
        try:
            changed = notebook.listing({name: VALUES[name]}).parts
        except NoEffect:
            continue
        if notebook.name[:2] == "01":  # it has no jobs, and lists the markets in Table 5
            assert name in ("least", "model", "partitions", "row")
        elif name in ANALYSIS:
            assert any(word in "".join(notebook.code) for word in (name, "teams(")), name
        else:
            assert changed != plain, name


def rates(listing):
    return {job.method.lr for job in listing.jobs}


def typed(number, line):
    """The notebook with one more line in its parameters cell."""
    notebook = find(number)
    name = line.partition(" ")[0]
    code = (f"{notebook.code[0]}\n{line}", *notebook.code[1:])
    return replace(notebook, code=code, parameters=(*notebook.parameters, name))


def profile_file(folder, text):
    (folder / "mine.yaml").write_text(text)
    return str(folder / "mine.yaml")


def test_a_rate_wins_over_the_tuned_ones_however_it_is_given(tmp_path):
    by_file = profile_file(tmp_path, "extends: quick\npersonal: {lr: 0.003}")
    assert len(rates(find("09").listing(QUICK))) > 5
    for listing in (
        find("09").listing(QUICK | {"lr": "3e-3"}),
        typed("09", "lr = 0.003").listing(QUICK),
        find("09").listing(QUICK | {"profile": by_file}),
    ):
        assert rates(listing) == {0.003}
        assert "personal.lr: 0.1 → 0.003\n    in place of personal." in listing.changes
        assert listing.profile.personal.origin.endswith("Set by hand: lr = 0.003 for every method.")
        assert listing.profile.personal.few.tuned["pfedla"].keys() == {"hyper_lr"}


def test_every_caption_of_a_comparison_says_what_was_set_by_hand(tmp_path):
    Session(find("09"), out=tmp_path, lr=0.003, methods="pfedla,local").run()
    outputs = manifest.read(tmp_path)["09_pfedla"]["outputs"]
    silent = {id for id, kinds in outputs.items() if "lr = 0.003" not in "".join(kinds.values())}
    assert silent == {"pfedla_figure1", "pfedla_client_size"}  # which the rate does not reach


@pytest.mark.parametrize(
    ("personal", "dataset", "local", "fedavg"),
    [
        ("{fixed: {local: {lr: 0.7}}}", None, 0.7, "tuned"),
        ("{lr: 0.5, fixed: {local: {lr: 0.7}}}", None, 0.7, 0.5),
        ("{lr: 0.5, few: {tuned: {local: {lr: 0.7}}}}", None, 0.7, 0.5),
        ("{rates: {fashion-mnist: 0.5}}", None, 0.5, 0.5),
        ("{rates: {digits: 0.5}}", "digits", 0.5, 0.5),
        ("{rates: {digits: 0.5}}", None, "tuned", "tuned"),
    ],
)
def test_a_later_file_wins_and_within_it_the_narrower_value(
    tmp_path, personal, dataset, local, fedavg
):
    mine = load_profile(profile_file(tmp_path, f"extends: quick\npersonal: {personal}"), dataset)
    for name, expected in {"local": local, "fedavg": fedavg}.items():
        tuned = load_profile("quick").personal.few.tuned[name]["lr"]
        method = tuned_method(mine, mine.personal.few, dataset or mine.dataset, name)
        assert method.lr == (tuned if expected == "tuned" else expected)


def test_a_rate_that_its_own_file_hides_is_refused(tmp_path):
    copy = (EXAMPLES.parent / "fedlib/profiles/quick.yaml").read_text()
    mine = profile_file(tmp_path, copy.replace("\npersonal:\n", "\npersonal:\n  lr: 0.003\n"))
    with pytest.raises(InputError, match=r"personal\.lr would change nothing.*`tuned`"):
        load_profile(mine)


def test_a_profiles_dataset_replaces_those_that_it_inherits(tmp_path):
    mine = {"profile": profile_file(tmp_path, "extends: paper\ndataset: digits")}
    assert {job.dataset for job in find("02").listing(mine).jobs} == {"digits"}
    assert {job.case.dataset for job in find("10").listing(mine).jobs} == {"digits"}


def test_a_method_setting_replaces_the_heatmaps_own_rate():
    first, *_ = find("10").listing(QUICK | {"pfedla.hyper_lr": 2}).jobs
    assert first.method.hyper_lr == 2


def test_a_change_through_a_yaml_alias_reaches_only_its_own_place(tmp_path):
    scales = "{few: &both {clients: 4, rounds: 9}, many: *both}"
    (tmp_path / "base.yaml").write_text(f"extends: smoke\npersonal: {scales}")
    mine = load_profile(profile_file(tmp_path, "extends: base.yaml\npersonal: {few: {rounds: 1}}"))
    assert (mine.personal.few.rounds, mine.personal.many.rounds) == (1, 9)


@pytest.mark.parametrize("number", ["02", "09"])  # 02 has a loop over `epoch`
def test_a_misspelt_name_in_the_cell_is_refused_before_training(number, tmp_path):
    notebook, message = typed(number, "epoch = 3"), "Unknown parameter 'epoch'.*mean 'epochs'"
    with pytest.raises(InputError, match=message):
        notebook.listing({})
    with pytest.raises(InputError, match=message):
        Session(notebook, out=tmp_path).run_to("= start(")


def test_a_name_of_ones_own_must_be_read_by_some_cell(tmp_path):
    idle = typed("01", "banana = 3")
    with pytest.raises(InputError, match="Unknown parameter 'banana'"):
        idle.listing({})
    with pytest.raises(InputError, match="Unknown parameter 'banana'"):
        Session(idle, out=tmp_path).run()
    assert not manifest.read(tmp_path)

    used = replace(idle, code=(*idle.code[:-1], "print(banana)\nrun.finish()"))
    assert "banana: the default → 3" in used.listing({}).changes
    Session(used, out=tmp_path).run()
    assert manifest.read(tmp_path)[used.name]["parameters"] == {"banana": 3}


@pytest.mark.parametrize(
    ("code", "is_read"),
    [
        ("print(x)", True),
        ("x = x or 4", True),
        ("x += 1", True),
        ("def f():\n    return x", True),
        ("%time f(1)\nrun.parameters['x']", True),
        ("run.parameters.get('x', 1)", True),
        ("for x in range(3):\n    print(x)", False),
        ("[x for x in range(3)]", False),
        ("def f(x):\n    return x", False),
        ("x = 1\nprint(x)", False),
        ("f(x=1)['x']", False),
        ("run = start('a', x=x)", False),
    ],
)
def test_what_counts_as_reading_a_parameter(code, is_read):
    assert ("x" in names_read([code])) == is_read


def test_start_says_which_rows_take_a_team_size_and_why_not_the_others(tmp_path, capsys):
    Session(find("06"), out=tmp_path, K=30, **QUICK).run_to("= start(")
    said = capsys.readouterr().err
    assert "oneshot.ensembles[1].K: 20 → 30" in said
    assert "table6 row 2 (it has only 20 clients, and keeps K = 10); figure3 (it tries" in said


@pytest.mark.parametrize(
    ("number", "given", "message"),
    [
        ("09", {"alpha": 0.1}, r"few, many, client_size \(only the partitions iid-dq and"),
        ("02", {"alpha": 0.1, "partitions": "homo"}, "only the partitions iid-dq and"),
        ("02", {"K": 3}, "no team is chosen"),
        ("06", {"K": 3, "parts": "figure3"}, "it tries its own team sizes"),
        ("06", {"row": 1, "parts": "table7"}, "row = 1 would change nothing"),
        ("06", {"kernel": "rbf"}, "Set reduction to kernel-pca"),
        ("06", {"layer": "fc9"}, "Choose from: layer_1, last_layer, rnd_layer"),
        ("06", {"clustering": "wart"}, "Did you mean 'ward'"),
        ("06", {"oracle": "maybe"}, "Give True or False"),
        ("09", {"M": 3, "parts": "few"}, "M = 3 would change nothing"),
        ("09", {"ditto.lam": 1}, "ditto is not run there"),
        ("09", {"heurpfedla.k": 1, "parts": "kept_layers"}, "it tries several"),
        ("09", {"clients": 5, "parts": "many"}, "nothing to run"),
        ("09", {"against": "ditto"}, "Ditto, which is not compared"),
        ("09", {"settings": 3}, r"Write \{method"),
        ("09", {"settings": 3, "local.lr": 1}, r"Write \{method"),
        ("09", {"lr": 1, "local.lr": 2, "methods": "local", "parts": "few"}, "lr = 1 would change"),
        ("09", {"rates": {"mnist": 0.1}}, "rates = .* would change nothing"),
        ("09", {"fixed": {"ditto": {"lam": 1}, "local": {"lr": 1}}}, "would change nothing"),
        ("10", {"heatmap_rate": 1, "pfedla.hyper_lr": 2}, "heatmap_rate takes its place"),
        ("06", {"oracle": False, "parts": "figure3"}, "only the part table6"),
        ("11", {"votes": "nope"}, "Unknown vote"),
        ("13", {"K": "x"}, "Give a whole number"),
        ("16", {"methods": "local"}, "would change nothing"),
        ("16", {"budget": 0}, "The budget is 0"),
        ("17", {"pool": 9, "dataset": "mnist"}, "pool = 9 would change nothing"),
    ],
)
def test_a_value_that_would_change_nothing_is_refused_with_the_reason(number, given, message):
    with pytest.raises(InputError, match=message):
        find(number).listing(given)


def test_a_script_cannot_misspell_a_keyword_either(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        start("mine", ["personal"], epoch=3, out=tmp_path)


def test_a_parameter_goes_to_the_notebooks_that_it_changes(capsys):
    tasks, _ = prepare(["02", "09", "10"], {"alpha": 0.1, "local.lr": 0.5, "pfedla.lr": 0.2})
    assert [list(task.parameters) for task in tasks] == [
        ["alpha"],
        ["local.lr", "pfedla.lr"],
        ["pfedla.lr"],
    ]
    assert "alpha does not reach 09_pfedla, 10_heatmaps." in capsys.readouterr().err
    with pytest.raises(InputError, match="Did you mean 'heatmap_rate'"):
        prepare(["00", "10", "15"], {"heatmap_rat": 1})


def test_a_grids_value_may_miss_some_points_but_not_all():
    def points(*partitions):
        return plan((find("02"), {"partitions": p, "alpha": 0.1}) for p in partitions)

    assert ["alpha" in task.parameters for task in points("homo", "iid-dq")] == [False, True]
    with pytest.raises(InputError, match=r"alpha = 0\.1 would change nothing"):
        points("homo", "noniid-lk")


@pytest.mark.parametrize(
    ("number", "name", "values"),
    [
        ("09", "methods", ["fedavg", "local"]),
        ("09", "methods", [f"{EXAMPLES}/your_method.py:Blend", "local"]),
        ("09", "partitions", ["split2", "rotated"]),
        ("09", "parts", ["few", "top_m"]),
        ("09", "M", [3, 5]),
        ("06", "model", ["lenet", "lenet-plain"]),
        ("11", "K", [2, 4]),
    ],
)
@pytest.mark.parametrize("comma", [",", ", "])
def test_commas_make_a_list(number, name, values, comma):
    as_text, as_list = (
        find(number).listing({name: v}) for v in (comma.join(map(str, values)), values)
    )
    assert (as_text.parts, as_text.profile) == (as_list.parts, as_list.profile)


def test_a_comma_in_a_plug_ins_path_makes_no_list(tmp_path):
    (file := tmp_path / "a,b.py").write_text((EXAMPLES / "your_method.py").read_text())
    jobs = find("09").listing({"methods": f"{file}:Blend", "parts": "few"}).jobs
    assert {job.method.label for job in jobs} == {"Blend"}


def test_without_the_oracle_table_6_trains_and_shows_none(tmp_path):
    given = {"parts": "table6", "row": 1, "oracle": "false", "clustering": "ward", "tau": 0.5}
    assert not any(job.oracle for job in find("06").listing(given).jobs)
    Session(find("06"), out=tmp_path, **given).run()
    assert "Oracle" not in set(pd.read_csv(tmp_path / "tables" / "dedes_table6.csv").method)
    caption = manifest.read(tmp_path)["06_ensembles"]["outputs"]["dedes_table6"]["table"]
    assert "set by hand: clustering = ward, tau = 0.5." in caption and "Oracle" not in caption


@pytest.mark.parametrize(
    "draw", [lambda rng: rng.spawn(1)[0], lambda rng: np.random.default_rng()], ids=["spawn", "own"]
)
def test_a_selector_is_drawn_as_often_as_the_caption_says_whatever_it_draws_from(draw):
    case = MarketCase("digits", ("lenet",), "homo", 10, 5, seed=0, draws=20)
    assert len(case.teams(lambda rng: draw(rng).permutation(10)[:5])) == 20


BY_DATASET = """
extends: smoke
personal:
  dataset: [digits, cifar10]
  methods: [local, fedavg]
  few: {rounds: 7, tuned: {local: {lr: 0.2}}}
  by_dataset:
    cifar10:
      methods: [local, fedbn]
      few: {rounds: 9, one_seed: [fedbn], tuned: {fedbn: {lr: 0.3}}}
      many: {rounds: 5}
"""
FEDBN_LONGER = "{by_dataset: {cifar10: {few: {rounds_of: {split1: {fedbn: 20}}}}}}"


def compared_on_cifar(tmp_path, extension="{}", **given):
    """The method, rate, rounds and seed of each job on CIFAR-10, with few clients and with many."""
    (tmp_path / "base.yaml").write_text(BY_DATASET + "seeds: 2")
    profile = profile_file(tmp_path, f"extends: base.yaml\npersonal: {extension}")
    listing = find("09").listing({"profile": profile, "partitions": "split1"} | given)
    return [
        {
            (job.method.label, job.method.lr, job.case.rounds, job.case.seed)
            for job in listing.parts.get(part, ())
            if job.case.dataset == "cifar10"
        }
        for part in ("few", "many")
    ]


def test_a_datasets_own_settings_reach_that_dataset_alone(tmp_path):
    few, _ = compared_on_cifar(tmp_path)
    assert few == {("Local", 0.2, 9, 0), ("Local", 0.2, 9, 1), ("FedBN", 0.3, 9, 0)}
    on_digits = load_profile(tmp_path / "base.yaml").on("digits").personal
    assert (on_digits.methods, on_digits.few.rounds) == (("local", "fedavg"), 7)


@pytest.mark.parametrize(
    ("extension", "given", "expected"),
    [
        ("{}", {"rounds": 3}, {("Local", 0.2, 3), ("FedBN", 0.3, 3)}),
        ("{few: {rounds: 3}}", {}, {("Local", 0.2, 3), ("FedBN", 0.3, 3)}),
        ("{}", {"lr": 0.5}, {("Local", 0.5, 9), ("FedBN", 0.5, 9)}),
        ("{}", {"fedbn.lr": 0.5}, {("Local", 0.2, 9), ("FedBN", 0.5, 9)}),
        ("{}", {"methods": "local"}, {("Local", 0.2, 9)}),
        ("{by_dataset: {cifar10: {lr: 0.5}}}", {}, {("Local", 0.5, 9), ("FedBN", 0.5, 9)}),
        ("{by_dataset: {cifar10: {lr: 1}}}", {"fedbn.lr": 2}, {("Local", 1, 9), ("FedBN", 2, 9)}),
        (FEDBN_LONGER, {}, {("Local", 0.2, 9), ("FedBN", 0.3, 20)}),
        (FEDBN_LONGER, {"rounds": 3}, {("Local", 0.2, 3), ("FedBN", 0.3, 3)}),
        ("{few: {rounds_of: {split1: {local: 20}}}}", {}, {("Local", 0.2, 20), ("FedBN", 0.3, 9)}),
        (FEDBN_LONGER.replace("split1", "split2"), {}, {("Local", 0.2, 9), ("FedBN", 0.3, 9)}),
    ],
)
def test_a_later_value_wins_over_a_datasets_own(tmp_path, extension, given, expected):
    few, _ = compared_on_cifar(tmp_path, extension, **given)
    assert {job[:3] for job in few} == expected


def test_a_rate_for_a_scale_that_a_dataset_leaves_out_does_not_bring_it_back(tmp_path):
    own = "{many: {clients: 8, rounds: 2}, by_dataset: {digits: {lr: 0.5, many: null}}}"
    (tmp_path / "base.yaml").write_text(f"extends: smoke\npersonal: {own}")
    later = "extends: base.yaml\npersonal: {many: {tuned: {local: {lr: 0.1}}}}"
    assert load_profile(profile_file(tmp_path, later)).on("digits").personal.many is None


def test_given_seeds_reach_every_method_and_a_scale_that_is_left_out_stays_out(tmp_path):
    few, many = compared_on_cifar(tmp_path, seeds=[4, 5], clients=3)
    assert {(job[0], job[3]) for job in few} == {(m, s) for m in ("Local", "FedBN") for s in (4, 5)}
    assert not many and not compared_on_cifar(tmp_path, "{many: null}")[1]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("{cifar10: {few: {round: 3}}}", r"by_dataset\.cifar10.*Did you mean 'rounds'"),
        ("{cifar10: {few: {rounds_of: {split1: {fedbm: 3}}}}}", "Did you mean 'fedbn'"),
        ("{cifar-10: {few: {rounds: 3}}}", "Did you mean 'cifar10'"),
    ],
)
def test_a_mistake_among_a_datasets_own_settings_is_refused(tmp_path, own, message):
    with pytest.raises(InputError, match=message):
        load_profile(profile_file(tmp_path, f"extends: smoke\npersonal: {{by_dataset: {own}}}"))
