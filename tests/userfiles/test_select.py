import io
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from torch import nn

from fedlib import oneshot, select
from fedlib.errors import InputError
from fedlib.oneshot.coverage import coverage_vote, select_by_coverage
from fedlib.oneshot.shares import estimate_shares, smoothed_counts
from fedlib.seeds import drawing_from, stream
from fedlib.userfiles import checkpoints, commands
from fedlib.userfiles.selecting import last_layers
from fedlib.userfiles.selecting.ensemble import Ensemble
from fedlib.userfiles.selecting.market_csv import read_market_csv

SCORES = [0.9, 0.8, 0.85, 0.7, 0.95, 0.1]
SIZES = [10, 60, 30, 50, 20, 40]
X = torch.randn(50, 5, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Its classifier is declared first, and sorts first."""

    def __init__(self, seed=0, width=8, classes=3):
        super().__init__()
        with drawing_from(torch.Generator().manual_seed(seed)):
            self.answer = nn.Linear(width, classes)
            self.body = nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU())

    def forward(self, x):
        return self.answer(self.body(x))


def write(folder, saved, architectures=None):
    """A market of these {file: what it holds}."""
    lines = ["file,score,size,architecture"]
    for i, (name, content) in enumerate(saved.items()):
        (save_file if name.endswith("safetensors") else torch.save)(content, folder / name)
        lines.append(f"{name},{SCORES[i]},{SIZES[i]},{architectures[i] if architectures else ''}")
    (folder / "market.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture
def folder(tmp_path):
    suffixes = ["safetensors", "pt", "pth"] * 2
    return write(tmp_path, {f"{i}.{s}": Net(i).state_dict() for i, s in enumerate(suffixes)})


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


FORMS = {
    "plain.safetensors": lambda s: s,
    "parallel.safetensors": lambda s: prefixed("module.", s),
    "parallel.pth": lambda s: prefixed("module._orig_mod.", s),
    "nested.pt": lambda s: {"epoch": 3, "state_dict": s, "optimizer": {"m": torch.ones(2, 9)}},
    "lightning.ckpt": lambda s: {"state_dict": prefixed("model.", s) | {"loss.w": torch.ones(3)}},
    "any_key.pt": lambda s: {"mine": s, "accuracy": 0.9},
    "parameters.pt": lambda s: {k: nn.Parameter(v.double()) for k, v in s.items()},
    "half.safetensors": lambda s: {k: v.half() for k, v in s.items()},
    "bfloat.pt": lambda s: {k: v.bfloat16() for k, v in s.items()},
}


@pytest.mark.parametrize("name", [*FORMS, "legacy.pt"])
def test_every_form_gives_the_same_representation_and_module(tmp_path, name):
    state = {k: v.bfloat16().half().to(v.dtype) for k, v in Net(1).state_dict().items()}
    write(tmp_path, {name: FORMS.get(name, dict)(state)})
    if name == "legacy.pt":
        torch.save(state, tmp_path / name, _use_new_zipfile_serialization=False)
    (head,), _ = last_layers.read_heads(read_market_csv(tmp_path), [], needed=True)
    assert head.vector.equal(torch.cat([state["answer.weight"].flatten(), state["answer.bias"]]))
    (member,) = select(tmp_path, 1, "cv").module(Net).members
    assert all(member.state_dict()[key].equal(value) for key, value in state.items())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, self.path)


def test_an_object_is_never_unpickled(folder):
    torch.save({"state_dict": {}, "trap": Trap(str(folder / "sprung"))}, folder / "1.pt")
    with pytest.raises(InputError, match=r"1.pt holds a Python object.*model.state_dict\(\)"):
        select(folder, 2)
    assert not (folder / "sprung").exists()
    torch.save(nn.Linear(2, 2), folder / "1.pt")
    with pytest.raises(InputError, match=r"1.pt holds a Python object \(torch.nn.*Linear"):
        select(folder, 2)


def test_the_teams_are_those_of_the_methods(folder):
    heads = [Net(i).answer.requires_grad_(False) for i in range(6)]
    vectors = [torch.cat([head.weight.flatten(), head.bias]) for head in heads]
    shares = estimate_shares([head.weight for head in heads], [head.bias for head in heads])
    counts = smoothed_counts(shares, SIZES)
    expected = {
        "dedes": oneshot.dedes(vectors, SCORES, SIZES, 2, stream(0, "select")).team,
        "coverage": np.sort(select_by_coverage(counts, 2)),
        "cv": [0, 4],
        "ds": [1, 3],
        "rs": oneshot.rs(6, 2, stream(0, "select")),
    }
    for method, ids in expected.items():
        team = select(folder, 2, method, vote=method if method == "coverage" else "hard")
        assert [int(path.stem) for path in team.files] == list(ids)
        assert np.flatnonzero(team.table["reason"].str.startswith("chosen")).tolist() == list(ids)
        sizes = np.array(SIZES)[ids]
        assert team.members["weight"].tolist() == pytest.approx(sizes / sizes.sum())
        logits = torch.stack([Net(int(i)).eval()(X) for i in ids]).detach()
        if method == "coverage":
            right = coverage_vote(logits.softmax(2), counts[ids]).argmax(1)
        else:
            right = oneshot.vote(logits.argmax(2), sizes)
        assert team.module(Net).predict(X).tolist() == right.tolist()
    assert "below the threshold" in select(folder, 2, "dedes").table["reason"][5]


@pytest.mark.parametrize(("method", "vote"), [("dedes", "hard"), ("cv", "soft")])
def test_class_shares_are_estimated_only_for_coverage(folder, monkeypatch, method, vote):
    monkeypatch.setattr(sys.modules[select.__module__], "estimate_shares", None)
    assert select(folder, 2, method, vote=vote).vote == vote


class Always(nn.Module):
    def __init__(self, *logits):
        super().__init__()
        self.logits = torch.tensor([logits])

    def forward(self, x):
        return self.logits.expand(len(x), -1)


def test_the_vote_by_hand():
    members = [Always(0, 0, 1), Always(1, 0, 0), Always(1, 0, 0)]
    assert Ensemble(members, [1, 2, 1])(X)[0].tolist() == pytest.approx([0.75, 0, 0.25])
    assert Ensemble(members, [3, 2, 1])(X)[0].argmax() == 2  # a tie goes to the first member
    assert Ensemble([Always(0.5), Always(-2.0)], [2, 1]).predict(X)[0] == 1


def test_a_mixed_market_takes_a_factory_for_each_architecture(tmp_path):
    saved = {f"{i}.pt": Net(i, width=8 + 4 * (i % 2)).state_dict() for i in range(4)}
    write(tmp_path, saved, ["narrow", "wide"] * 2)
    with pytest.warns(oneshot.SelectionWarning, match="own axes"):
        team = select(tmp_path, 4, s=0)
    shared = Net(width=12)
    module = team.module({"narrow": Net, "wide": lambda: shared})
    assert all(
        m.answer.bias.equal(saved[f"{i}.pt"]["answer.bias"]) for i, m in enumerate(module.members)
    )
    with pytest.raises(InputError, match=r"1.pt does not fit.*answer.weight is \(3, 12\)"):
        team.module(Net)
    with pytest.raises(InputError, match="architecture 'wide'"):
        team.module({"narrow": Net})


def test_a_market_of_lone_architectures_still_gives_k_members(tmp_path):
    write(tmp_path, {f"{i}.pt": Net(i, width=6 + i).state_dict() for i in range(4)})
    with pytest.warns(oneshot.SelectionWarning) as caught:
        team = select(tmp_path, 3, s=0)
    assert team.members["file"].tolist() == ["0.pt", "1.pt", "2.pt"]
    assert "Only 1 of 3 clusters" in str(caught[-1].message) and len(caught) == 2


def test_an_ambiguous_classifier_is_asked_for(tmp_path):
    write(tmp_path, {"a.pt": {"student": Net(0).state_dict(), "teacher": Net(1).state_dict()}})
    with pytest.raises(InputError, match=r"a.pt.*student.answer \(3 outputs\), teacher.*--layer"):
        select(tmp_path, 1)
    (member,) = select(tmp_path, 1, layer="teacher.answer").module(Net).members
    assert member.answer.weight.equal(Net(1).answer.weight)
    assert len(select(tmp_path, 1, "ds").files) == 1  # which needs no classifier


def test_of_the_models_left_out_only_the_last_layer_is_read(folder, monkeypatch):
    read, stored = set(), checkpoints.Checkpoint._stored

    def spy(self, name):
        read.add((self.path, name))
        return stored(self, name)

    monkeypatch.setattr(checkpoints.Checkpoint, "_stored", spy)
    team = select(folder, 2)
    assert {n for path, n in read if path not in team.files} == {"answer.weight", "answer.bias"}


def spoil(key, value):
    state = Net(1).state_dict()
    state[key].view(-1)[-1] = value
    return state


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (spoil("answer.bias", torch.inf), "answer holds NaN"),
        (spoil("body.0.weight", torch.nan), "body.0.weight holds NaN"),
        (Net(1, classes=4).state_dict(), r"has 4 classes.*0.safetensors has 3"),
        (prefixed("module.", Net(0).state_dict()), "duplicate of 0.safetensors"),
        ({"scale": torch.ones(3)}, "no linear layer"),
        ([torch.ones(3, 8)], "no named tensors"),
        ({"fc.weight": torch.ones(3, 8, dtype=torch.int8)}, "unquantised"),
    ],
)
def test_a_bad_checkpoint_is_named(folder, monkeypatch, content, message):
    monkeypatch.setattr(checkpoints, "_PIECE", 12)  # so that tensors are read in several pieces
    torch.save(content, folder / "1.pt")
    with pytest.raises(InputError, match=f"1.pt.*{message}"):
        select(folder, 6, s=0)


def test_sharing_a_last_layer_is_not_being_a_duplicate(folder):
    torch.save(
        Net(1).state_dict() | prefixed("answer.", Net(0).answer.state_dict()), folder / "1.pt"
    )
    assert len(select(folder, 2, "cv").files) == 2


@pytest.mark.parametrize("name", ["0.safetensors", "1.pt"])
@pytest.mark.parametrize("kept", [0, 5, 100, -1, -100])
def test_a_truncated_checkpoint_is_named(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} is .*damaged"):
        select(folder, 2, "rs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "from 1 to 6"),
        ({"k": 7}, "from 1 to 6"),
        ({"method": "best"}, "dedes, coverage, pairs, cv, ds, rs"),
        ({"layer": "anwser"}, "Did you mean 'answer'"),
        ({"tau": 2}, "tau is 2"),
        ({"tau": "high"}, "valid number"),
        ({"tua": 1}, "Unknown setting 'tua'"),
        ({"method": "cv", "tau": 1}, "not of cv"),
    ],
)
def test_bad_settings_are_named(folder, options, message):
    with pytest.raises(InputError, match=message):
        select(folder, **{"k": 2} | options)


def test_a_market_too_large_is_refused_before_any_tensor_is_read(folder, monkeypatch):
    monkeypatch.setattr(last_layers, "MAX_VALUES", 100)
    monkeypatch.setattr(checkpoints.Checkpoint, "_stored", lambda *_: pytest.fail("read"))
    with pytest.raises(InputError, match="6 last layers of 24 values are beyond the limit"):
        select(folder, 2)


def test_the_command_prints_members_and_explains_the_rest_apart(folder):
    result = CliRunner().invoke(commands.select, [str(folder), "-k", "2", "--method", "ds"])
    table = pd.read_csv(io.StringIO(result.stdout))
    assert table["file"].tolist() == ["1.pt", "3.safetensors"]
    assert table["weight"].tolist() == pytest.approx([6 / 11, 5 / 11])
    assert "0.safetensors was passed over: number 6 by size" in result.stderr


def test_the_command_reads_settings_as_they_look_and_warns_plainly(folder):
    settings = ["-p", "s", "1e3", "-p", "reduction", "none", "-p", "p-low", ".1"]
    command = [sys.executable, "-m", "fedlib.cli", "select", folder, "-k2", "--all", *settings]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(pd.read_csv(io.StringIO(result.stdout))) == 6
    assert result.stderr.startswith("Warning: Only 0 models reach the threshold")
