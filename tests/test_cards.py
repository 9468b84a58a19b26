"""What a machine with GPUs needs, as far as it can be shown without one."""

import os
import tempfile
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from joblib.externals import loky
from pretend_cuda import CARD, GIB, forget_devices, pretend_card
from toys import Walk

import fedlib
from fedlib.cohort import Network, cohort_size, devices
from fedlib.errors import InputError
from fedlib.models import build
from fedlib.personal.methods.local import Local
from fedlib.runs import compute, machine, workers
from fedlib.runs.provenance import provenance
from fedlib.seeds import stream

cudnn = torch.backends.cudnn
TAKEN = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nand more"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """The driver lists a card that PyTorch does not see."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho NVIDIA A100\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    forget_devices()
    yield
    forget_devices()


@pytest.fixture
def cards(driver, tmp_path, monkeypatch):
    """Three cards. `free` has each one's free percent or its error, and `opened` those touched."""
    cards, ones = SimpleNamespace(free=[100] * 3, opened=[], current=0), torch.ones

    def ones_on(*shape, device=None, **options):
        if device and device.type == "cuda":
            cards.opened.append(device.index)
            if isinstance(fault := cards.free[device.index], str):
                raise RuntimeError(fault)
        return ones(*shape, **options)

    for name, function in {
        "is_available": lambda: True,
        "is_initialized": lambda: False,
        "device_count": lambda: len(cards.free),
        "current_device": lambda: cards.current,
        "set_device": lambda card: setattr(cards, "current", card.index),
        "mem_get_info": lambda card: (cards.free[card.index], 100),
        "get_device_properties": lambda card: SimpleNamespace(total_memory=100),
        "_lazy_init": lambda: cards.opened.append("CUDA"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "ones", ones_on)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "_claims", [])
    monkeypatch.delenv("FEDLIB_WORKERS")
    return cards


def test_a_card_that_pytorch_does_not_see_is_an_error_unless_it_was_hidden(driver, monkeypatch):
    with pytest.raises(InputError, match=r"cannot use the NVIDIA A100.*CUDA_VISIBLE_DEVICES"):
        devices.default_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.default_device().type == "cpu"


@pytest.mark.parametrize("choose", [devices.default_device, machine.claimed_device])
@pytest.mark.parametrize(
    ("free", "chosen", "opened"),
    [
        ([50, 100, 100], 0, [0]),
        ([TAKEN, 100, 100], 1, [0, 1]),
        ([5, TAKEN, 60], 2, [0, 1, 2]),
        ([5, 20, 10], 1, [0, 1, 2]),
    ],
)
def test_a_busy_card_gives_way_to_another(cards, choose, free, chosen, opened):
    cards.free = free
    assert choose() == torch.device("cuda", chosen)
    assert (cards.current, cards.opened) == (chosen, opened)


@pytest.mark.parametrize("choose", [devices.default_device, machine.claimed_device])
def test_with_no_card_that_works_the_error_gives_each_ones_cause(cards, choose):
    cards.free = [TAKEN, "no kernel image is available"]
    with pytest.raises(InputError, match=r"Card 0: .*unavailable\. Card 1: no kernel image"):
        choose()


def test_workers_take_the_cards_in_turn_and_keep_them(cards):
    def new_worker():
        forget_devices()
        return machine.claimed_device().index

    assert machine.workers() == 3
    assert [new_worker() for _ in range(5)] == [0, 1, 2, 0, 1]
    assert machine.claimed_device().index == 1
    machine._claims[2].lock.release()
    assert new_worker() == 2


def test_a_user_without_a_name_can_take_a_card(cards, monkeypatch):
    def unknown_user(uid):
        raise KeyError(uid)

    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown_user)
    assert machine.claimed_device().index == 0


@pytest.mark.parametrize(
    ("free", "variables", "share"),
    [
        (15.5, {"FEDLIB_WORKERS": "1"}, 16),  # a context's own memory changes no cohort
        (8, {"FEDLIB_WORKERS": "1"}, 8),
        (16, {"FEDLIB_WORKERS": "4"}, 4),
        (8, {"FEDLIB_WORKERS": "1", machine.ALL_WORKERS: "4"}, 2),
    ],
)
def test_workers_share_what_is_free_on_a_card(free, variables, share, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    net = Network(build("lenet", (1, 28, 28), 10, stream(0)), torch.zeros(2, 1, 28, 28))
    with pretend_card(free=int(free * GIB), total=16 * GIB):
        net.device = machine.claimed_device()
        assert net.device == CARD
        assert cohort_size(net, 512) == share * GIB // 2 // (4 * net.training_floats(512))


def test_the_parent_opens_no_context_even_for_one_short_job(cards, tmp_path, monkeypatch):
    sent = []

    def submit(function, *arguments):
        sent.extend(entry.job for stack in arguments for entry in stack)
        (done := Future()).set_result([])
        return done

    pool = SimpleNamespace(submit=submit)
    monkeypatch.setattr(loky, "get_reusable_executor", lambda *_, **__: pool)
    monkeypatch.setattr(workers, "_started", [])
    monkeypatch.setattr(compute, "job_flops", lambda job: 1)
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path))
    cards.free = [100]
    compute.train_missing(compute.cache_entries([Walk()]), "walks")
    assert provenance()["hardware"].endswith("GiB, NVIDIA A100")
    assert (sent, cards.opened) == ([Walk()], [])


@pytest.mark.parametrize(("card", "users", "ours"), [(True, 0, 1), (True, 2, 2), (False, 0, 0)])
def test_every_operation_is_made_deterministic_on_a_card(monkeypatch, card, users, ours):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: card)
    torch.set_deterministic_debug_mode(users)
    try:
        with machine.one_thread():
            assert torch.get_deterministic_debug_mode() == ours
        assert torch.get_deterministic_debug_mode() == users
    finally:
        torch.set_deterministic_debug_mode(0)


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
