"""The manual's examples run as they are printed, and its list of a profile's keys is current."""

import re
import runpy
import shlex
from contextlib import chdir
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedlib.cli import reproduce
from fedlib.cohort import LocalBatch, Update, sgd
from fedlib.experiments.markets import MarketJob
from fedlib.experiments.profile import load_profile
from fedlib.oneshot import Settings, selector, voter
from fedlib.oneshot.selectors import Uploads
from fedlib.personal import Round, make_method, run_rounds, score
from fedlib.runs.compute import compute
from fedlib.runs.parameters import parse_value
from fedlib.runs.reproduce import prepare

ROOT = Path(__file__).parents[1]


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def follow(page):
    """Save each Python block that begins with a file name. Run the rest, for their variables."""
    variables = {}
    for code in blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            exec(compile(code, page, "exec"), variables)
    return variables


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "scripts" / "profile_keys.py"))


def test_the_list_of_keys_is_what_the_source_gives(generator):
    assert text_of("profiles.md") == generator["page"](), "Run python scripts/profile_keys.py."


def test_a_key_without_a_description_is_refused(generator):
    section = {"title": "Training", "properties": {"epochs": {"type": "integer", "default": 1}}}
    with pytest.raises(ValueError, match=r"Training\.epochs has no description"):
        generator["table_of"](section)


def test_the_example_profile_changes_only_what_it_says(tmp_path):
    (example,) = blocks("profiles.md", "yaml")
    (tmp_path / "mine.yaml").write_text(example)
    mine, smoke = load_profile(tmp_path / "mine.yaml"), load_profile("smoke")
    assert (mine.name, mine.seeds, mine.oneshot.sizes(mine.oneshot.main)) == (
        "mine",
        (0, 1),
        (8, 3),
    )
    assert mine.oneshot.training == smoke.oneshot.training.model_copy(update={"epochs": 5})
    assert mine.personal.few == smoke.personal.few.model_copy(update={"rounds": 4})


def test_the_datasets_example(capsys):
    clients = follow("datasets.md")["clients"]
    assert len(clients) == len(capsys.readouterr().out.splitlines()) == 8


def test_the_api_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    team = follow("api.md")["team"]
    assert len(team) == 3 and 2 not in team  # the model with the low score
    assert "All models" in (tmp_path / "my-results/tables/everyone.md").read_text()


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plug-ins")
    (folder / "notebooks").mkdir()
    (folder / "notebooks/fedov.py").write_bytes((ROOT / "notebooks/fedov.py").read_bytes())
    with chdir(folder):
        return folder, follow("plug-ins.md")


@pytest.fixture
def example(followed, monkeypatch):
    """The variables of the page on plug-ins, in a folder that holds its files."""
    folder, variables = followed
    monkeypatch.chdir(folder)
    return variables


@pytest.fixture(scope="module")
def market(followed):
    """Trained with the page's network and loss."""
    folder, _ = followed
    own = {"model": f"{folder}/tiny.py:Tiny", "loss": f"{folder}/smooth.py:smoothed"}
    small = {"samples": 100, "epochs": 3, "batch_size": 16, "lr": 0.03, "test_images": 100}
    (market,), _ = compute(
        [MarketJob("digits", 0, "iid-dq", 8, probabilities=True, **own, **small)]
    )
    return market


def after_two_rounds(federation, name, **settings):
    method = make_method(name, lr=0.1, **settings)
    *_, progress = run_rounds(method, federation, 2)
    return method, progress


@pytest.mark.parametrize(
    ("name", "momentum"), [("damped.py:Damped", 0.0), ("momentum.py:Momentum", 0.9)]
)
def test_at_full_pace_the_example_methods_are_fedavg(example, name, momentum):
    _, ours = after_two_rounds(example["federation"], name, pace=1.0)
    _, fedavg = after_two_rounds(example["federation"], "fedavg", momentum=momentum)
    torch.testing.assert_close(ours.state["w"], fedavg.state["w"])
    assert (ours.down, ours.up) == (fedavg.down, fedavg.up)


def test_own_heads_are_learnt_and_never_shared(example):
    federation, state = example["federation"], example["progress"].state
    head = federation.head("OwnHead")
    assert torch.equal(state["w"][head], federation.initial[head])
    assert len(state["heads"].unique(dim=0)) == len(federation)
    assert example["accuracy"].mean() > 0.5  # a client has four classes


def test_the_careful_step_is_pytorchs(example):
    federation = replace(example["federation"], batch_size=1000)  # so an epoch is one step
    now = Round(federation, 1, np.array([0]))
    step = make_method("careful.py:Careful", lr=0.1).step()
    (trained,) = now.train(now.broadcast(federation.initial), step, epochs=2)

    module, own = federation.net.module(federation.initial), federation.splits[0].train
    optimiser = torch.optim.SGD(module.parameters(), momentum=0.9)
    for rate in (0.1, 0.05):
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        F.cross_entropy(module(federation.pool.x[own]), federation.pool.y[own]).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimiser.step()
    torch.testing.assert_close(trained, federation.net.flatten(module))


def test_ruling_out_unseen_classes_helps_every_client(example):
    federation, correct = example["federation"], []
    for name in ("damped.py:Damped", "own_classes.py:OwnClasses"):
        method, progress = after_two_rounds(federation, name)
        correct.append(score(method, federation, progress).correct)
    plain, ruled_out = correct
    assert (ruled_out >= plain).all() and ruled_out.sum() > plain.sum()


def test_the_example_loss_is_label_smoothing(example):
    def pytorchs(batch):
        logits = batch.outputs.logits.transpose(1, 2)
        return F.cross_entropy(logits, batch.y, reduction="none", label_smoothing=0.1)

    federation = example["federation"]
    now = Round(federation, 1, np.arange(len(federation)))
    sent, step = now.broadcast(federation.initial), make_method("smooth.py:Smooth", lr=0.1).step()
    torch.testing.assert_close(now.train(sent, step), now.train(sent, sgd(0.1, loss=pytorchs)))


def test_the_example_network_learns_and_its_selectors_pick(example, market):
    team = selector("merit.py:by_merit")(market, 3, np.random.default_rng(0))
    merit = market.scores**2 * market.sizes
    assert merit[team].min() >= np.delete(merit, team).max()
    assert market.accuracy(team) > 50

    by_data = market.dedes(2, np.random.default_rng(0), Settings(representative="data")).team
    ours = selector("largest.py:largest_of_each")(market, 2, np.random.default_rng(0))
    assert ours.tolist() == by_data.tolist()


def test_the_example_vote(example, market):
    pair = replace(Uploads.of(market).members([0, 1]), scores=np.array([0.9, 0.3]))
    each_sure_of_another_class = torch.eye(market.classes)[:2, None].log()
    (scores,) = voter("trust.py:by_score")(pair, each_sure_of_another_class)
    assert scores[:3].tolist() == pytest.approx([0.9, 0.3, 0])


@pytest.mark.parametrize(
    "command", blocks("plug-ins.md", "sh"), ids=range(len(blocks("plug-ins.md", "sh")))
)
def test_the_commands_pass_the_checks_that_precede_training(example, command):
    words = shlex.split(command.replace("\\\n", ""))
    assert words[:2] == ["fedlib", "reproduce"]
    given = reproduce.make_context("reproduce", words[2:]).params
    parameters = {name: parse_value(name, value) for name, value in given["changes"]}
    (task,), _ = prepare([given["only"]], {"profile": given["profile"], **parameters})
    assert task.listing.jobs and not task.left_out


def test_every_member_that_the_page_names_exists(example, market):
    federation = example["federation"]
    owners = {
        "net": dir(federation.net),
        "federation": dir(federation),
        "now": dir(Round(federation, 1, np.array([0]))),
        "u": [field.name for field in fields(Update)],
        "batch": dir(LocalBatch) + [field.name for field in fields(LocalBatch)],
        "market": dir(Uploads.of(market)),
    }
    for owner, members in owners.items():
        named = set(re.findall(rf"`{owner}\.(\w+)", text_of("plug-ins.md")))
        assert named and named <= set(members), owner
