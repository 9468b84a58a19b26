"""What a machine with GPUs needs, as far as it can be shown without one."""

import contextlib
import json
import os
import sys
import tempfile
import warnings

import nbformat
import numpy as np
import pytest
import torch

import fedlib
from fedlib.cohort.devices import default_device
from fedlib.personal.methods.local import Local
from fedlib.runs import machine
from fedlib.runs.notebook import Notebook

cudnn = torch.backends.cudnn
look_for_a_card = default_device.__wrapped__


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """The driver lists a card that PyTorch does not see."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho NVIDIA A100\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_card_that_pytorch_does_not_see_is_announced_unless_it_was_hidden(
    old_driver, monkeypatch
):
    with pytest.warns(UserWarning, match="cannot use the NVIDIA A100.*Update the NVIDIA driver"):
        assert look_for_a_card().type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with warnings.catch_warnings(action="error"):
        assert look_for_a_card().type == "cpu"


def test_a_card_that_the_build_has_no_code_for_is_announced(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no kernel image is available\nand more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match=r"\(no kernel image is available\)"):
        assert look_for_a_card().type == "cpu"


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_jobs_are_deterministic_and_keep_the_users_precision(precision):
    before = cudnn.conv.fp32_precision
    cudnn.conv.fp32_precision, cudnn.benchmark = precision, True
    try:
        with machine.one_thread():
            assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
            assert cudnn.conv.fp32_precision == precision
        assert (cudnn.deterministic, cudnn.benchmark) == (False, True)
    finally:
        cudnn.conv.fp32_precision, cudnn.benchmark = before, False


def test_personalize_is_deterministic_too():
    seen = set()

    class Watched(Local):
        def models(self, state, now):
            seen.add(cudnn.deterministic)
            return super().models(state, now)

    x, y, client = np.ones((8, 16, 16), np.uint8), np.arange(8) % 2, np.arange(8) // 4
    data = {"x_train": x, "y_train": y, "client_train": client}
    data |= {"x_test": x, "y_test": y, "client_test": client}
    fedlib.personalize(data, Watched(), rounds=1).model(0)
    assert seen == {True}


def test_jobs_take_the_cards_in_turn(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDLIB_WORKERS")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert machine.workers() == 3
    with contextlib.ExitStack() as running:
        with machine.claimed_device() as finishing:
            others = [running.enter_context(machine.claimed_device()).index for _ in range(4)]
        assert [finishing.index, *others] == [0, 1, 2, 0, 1]
        assert running.enter_context(machine.claimed_device()).index == 0


def test_notebooks_run_in_this_python_whatever_kernels_are_installed(tmp_path, monkeypatch):
    foreign = tmp_path / "kernels" / "python3"
    foreign.mkdir(parents=True)
    spec = {"argv": [str(tmp_path / "another-python")], "display_name": "", "language": "python"}
    (foreign / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    source = f"import sys; open({str(tmp_path / 'seen')!r}, 'w').write(sys.executable)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "", "language": "python"}
    nbformat.write(notebook, tmp_path / "which.ipynb")
    Notebook.read(tmp_path / "which.ipynb").execute({}, tmp_path / "out")
    assert (tmp_path / "seen").read_text() == sys.executable
