"""Teams of folders that only their own library can load, as Transformers and PEFT save them."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fedlib import InputError, Team, select
from fedlib.files import sha256

NAMES, ORDERS = ["cat", "dog", "eel"], [[0, 1, 2], [1, 2, 0], [2, 1, 0]]
SIZES = [1_200_000, 800_000, 1_500_000]  # so large that the vote's smoothing does not show
DRAW = torch.Generator().manual_seed(0)
X, WEIGHTS = torch.randn(60, 4, generator=DRAW), torch.randn(3, 3, 4, generator=DRAW)
ANSWERS = (X @ WEIGHTS.mT).softmax(2)  # each model's, in the order of NAMES
MEAN = torch.tensordot(torch.tensor(SIZES) / sum(SIZES), ANSWERS, dims=1)


class Wrapped(nn.Module):
    """Its weight has another name on disk, and its logits come inside an object."""

    def __init__(self, classes=3):
        super().__init__()
        self.head = nn.Linear(4, classes, bias=False)

    def forward(self, values, mask=1):
        return SimpleNamespace(logits=self.head(values * mask))

    @classmethod
    def from_pretrained(cls, folder):
        model = cls()
        weight = load_file(folder / "model.safetensors")["classifier.weight"]
        model.load_state_dict({"head.weight": weight})
        return model


def write_market(root, save):
    rows = ["file,score,size"]
    for i, order in enumerate(ORDERS):
        (folder := root / f"site{i}").mkdir(parents=True)
        save(WEIGHTS[i, order], folder)
        labels = {"id2label": {place: NAMES[c] for place, c in enumerate(order)}}
        (folder / "config.json").write_text(json.dumps(labels))
        rows.append(f"site{i},0.9,{SIZES[i]}")
    (root / "market.csv").write_text("\n".join(rows))
    return root


def save_whole(weight, folder):
    save_file({"classifier.weight": weight}, folder / "model.safetensors")


def save_adapter(weight, folder, whole=()):
    """LoRA's two factors on the classifier of a base model whose weights are zero."""
    tensors = {"base.classifier.lora_A.weight": torch.eye(4)}
    tensors["base.classifier.lora_B.weight"] = weight
    tensors |= {f"base.{name}.weight": weight.clone() for name in whole}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"modules_to_save": whole or None}))


@pytest.fixture
def team(tmp_path):
    return select(write_market(tmp_path / "market", save_whole), 3, vote="soft")


def test_a_loader_runs_and_scores_members_whose_labels_differ_in_order(team):
    torch.testing.assert_close(team.module(loader=Wrapped.from_pretrained)(X), MEAN)
    y = ANSWERS[1].argmax(1)
    scores = team.evaluate(loader={"": Wrapped.from_pretrained}, x=X, y=y, batch_size=25)
    assert (scores["team"], scores["best member"]) == ((MEAN.argmax(1) == y).double().mean(), 1)
    named = {"mask": -torch.ones(60, 1).numpy(), "values": -X}
    assert team.evaluate(loader=Wrapped.from_pretrained, x=named, y=y, batch_size=25) == scores


def test_adapters_may_share_one_base_and_its_classifier(tmp_path):
    base = Wrapped()

    def load(folder):
        factors = load_file(folder / "adapter_model.safetensors")
        base.load_state_dict({"head.weight": factors["base.classifier.lora_B.weight"]})
        return base

    team = select(write_market(tmp_path, save_adapter), 3)
    assert (team.vote, set(team.table.layer)) == ("soft", {""})
    torch.testing.assert_close(team.module(loader=load)(X), MEAN)
    for options in ({"method": "dedes"}, {"vote": "coverage"}):
        with pytest.raises(InputError, match=r"site0 is an adapter without.*merge_and_unload"):
            select(tmp_path, 3, **options)
    with pytest.raises(InputError, match="gives 4 outputs, but its files state 3 labels"):
        team.module(loader=lambda folder: Wrapped(4))(X)


def test_an_adapters_classifier_is_the_layer_that_it_holds_whole(tmp_path):
    write_market(tmp_path, lambda weight, folder: save_adapter(weight, folder, ["answer"]))
    assert set(select(tmp_path, 2, "coverage").table.layer) == {"base.answer"}
    (tmp_path / "site1" / "adapter_config.json").write_text('{"modules_to')
    with pytest.raises(InputError, match=r"site1.adapter_config\.json cannot be read"):
        select(tmp_path, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"factory": Wrapped}, r"site0.*does not fit this Wrapped.*loader="),
        ({"factory": Wrapped.from_pretrained}, "factory failed.*'folder'.*give it as loader="),
        ({}, "either a factory.*or loader="),
        ({"factory": Wrapped, "loader": Wrapped.from_pretrained}, "either a factory"),
        ({"loader": lambda: Wrapped()}, r"loader failed on .*site0 \(TypeError"),
        ({"loader": str}, "loader gave a str for .*site0"),
        ({"loader": {"vit": Wrapped.from_pretrained}}, "only loaders for 'vit'"),
    ],
)
def test_code_that_cannot_make_a_member_is_told_the_remedy(team, given, message):
    with pytest.raises(InputError, match=message):
        team.module(**given)


def test_members_must_give_the_classes_that_were_selected_on(tmp_path):
    write_market(tmp_path, save_whole)
    for config in tmp_path.glob("*/config.json"):
        config.unlink()
    team = select(tmp_path, 2, "ds", vote="coverage")
    with pytest.raises(InputError, match="members give 2, 4 outputs"):
        team.module(loader=lambda folder: Wrapped(2 + int(folder.name[-1])))(X)
    with pytest.raises(InputError, match=r"members give 5 outputs.*classifier has 3"):
        team.module(loader=lambda folder: Wrapped(5))(X)


@pytest.mark.parametrize("changed", ["model.safetensors", "config.json"])
def test_a_saved_team_loads_its_folders_until_one_changes(team, tmp_path, changed):
    weights = team.files[1]  # a download's cache links to its files
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    team.save(tmp_path / "market" / "team.json")
    moved = shutil.move(tmp_path / "market", tmp_path / "moved")
    loaded = Team.load(moved / "team.json")
    torch.testing.assert_close(loaded.module(loader=Wrapped.from_pretrained)(X), MEAN)
    shutil.copy(moved / "site0" / changed, moved / "site1")
    with pytest.raises(InputError, match=f"site1.{changed} is missing, or has changed"):
        Team.load(moved / "team.json")
    shutil.rmtree(moved / "site2")
    with pytest.raises(InputError, match=r"site2.model\.safetensors is missing"):
        loaded.module(loader=Wrapped.from_pretrained)


def test_a_team_of_the_second_format_gives_its_loader_the_folders(team, tmp_path):
    record = {
        "format": 2,
        "method": "auto",
        "vote": "soft",
        "table": team.table.to_dict("list"),
        "models": [f"market/site{i}/model.safetensors" for i in range(3)],
        "checksums": list(map(sha256, team.files)),
        "counts": [[size + 0.5] for size in SIZES],
        "orders": [None, [2, 0, 1], [2, 1, 0]],
    }
    (path := tmp_path / "team.json").write_text(json.dumps(record))
    torch.testing.assert_close(Team.load(path).module(loader=Wrapped.from_pretrained)(X), MEAN)
    shutil.copy(team.files[0], team.files[2])
    with pytest.raises(InputError, match=r"site2.*has changed"):
        Team.load(path)
