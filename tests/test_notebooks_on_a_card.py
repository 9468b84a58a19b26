"""Every notebook, and `personalize`, on the pretend card."""

import warnings

import numpy as np
import pytest
import torch
from cells import Session, skip_rendering
from pretend_cuda import GIB, on_card, pretend_card
from torch import nn

import fedlib
from fedlib.errors import InputError
from fedlib.runs import manifest
from fedlib.runs.estimate import dry_run
from fedlib.runs.notebook import all_notebooks
from fedlib.runs.reproduce import prepare
from fedlib.seeds import drawing_from, stream, torch_stream

pytestmark = pytest.mark.filterwarnings("error::fedlib.cohort.network.UnstackedWarning")

ON_THE_HOST = {"00", "01", "13", "15"}  # they train nothing, or only a small example
SHORTER = {"16": {"budget": 1}}
ROWS = {
    "x_train": stream(0).normal(size=(60, 4)),
    "y_train": np.arange(60) % 2,
    "client_train": np.arange(60) // 30,
}


@pytest.mark.parametrize("notebook", all_notebooks(), ids=lambda n: n.name)
def test_a_notebook(notebook, tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    monkeypatch.setattr("fedlib.userfiles.personalizing.training.MAX_ROUNDS", 2)
    number = notebook.name[:2]
    with pretend_card() as card:
        notebook.listing({})
        assert card.operations == 0, "Listing the jobs would open a context in `reproduce` itself."
        Session(notebook, out=tmp_path, **SHORTER.get(number, {})).run()
    record = manifest.read(tmp_path)[notebook.name]
    is_cached = record["jobs"] and not record["trained"]
    assert card.operations or is_cached or number in ON_THE_HOST


def test_a_dry_run_names_the_card_that_it_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path))
    monkeypatch.setattr("fedlib.runs.estimate._SECONDS", 0)
    with pretend_card():
        table, summary = dry_run(prepare(["10"], {})[0])
    assert table.splitlines()[1].endswith(",Pretend card")
    assert "one worker on Pretend card" in summary


class _Unrepeatable(torch.autograd.Function):
    """On a card it rounds its gradient anew each time, as a layer with atomic additions does."""

    @staticmethod
    def forward(ctx, x):
        ctx.on_card = on_card(x) if isinstance(x, torch.Tensor) else False
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 + ctx.on_card * np.random.default_rng().uniform(0, 1e-3))


class Unrepeatable(nn.Linear):
    def forward(self, x):
        return _Unrepeatable.apply(super().forward(x))


def test_personalize_resumes_although_a_gradient_differs_from_run_to_run(tmp_path, capsys):
    with drawing_from(torch_stream(stream(0))):
        model = nn.Sequential(Unrepeatable(4, 8), nn.ReLU(), nn.Linear(8, 2))
    with pretend_card(), warnings.catch_warnings(action="ignore"):  # that it is not stacked
        for rounds in (2, 3):
            fedlib.personalize(ROWS, "fedavg", model=model, rounds=rounds, out=tmp_path)
    assert "FedAvg resumes after round 2." in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*held")
def test_personalize_on_a_full_card_says_what_to_do(monkeypatch):
    with pretend_card(free=1000), pytest.raises(InputError, match=r"One client takes.*Free the"):
        fedlib.personalize(ROWS, "local", rounds=1)

    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("fedlib.cohort.network.Network.gradient", out_of_memory)
    monkeypatch.setattr("fedlib.cohort.network.Network._check_stacked_form", lambda *_: None)
    with pretend_card(free=GIB), pytest.raises(InputError, match=r"ran out of memory\. Free the"):
        fedlib.personalize(ROWS, "local", rounds=1)
