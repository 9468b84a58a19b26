"""The memory that checks see, on a node of 256 GiB."""

from functools import partial
from types import SimpleNamespace

import joblib
import psutil
import pytest
import torch

from fedlib.cohort import devices
from fedlib.errors import InputError
from fedlib.personal import Federation
from fedlib.runs import machine
from fedlib.userfiles.personalizing.reading.image_folders import check_memory

GIB = 2**30
UNLIMITED = 2**63 - 4096  # as cgroups v1 writes it


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A function that puts this process in control groups, and writes their limits."""
    whole = SimpleNamespace(total=256 * GIB, available=250 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: whole)
    monkeypatch.setattr(devices, "_cgroup_limits", partial(devices._cgroup_limits, tmp_path))
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)

    def join(groups, limits):
        files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
        for name, content in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return join


@pytest.mark.parametrize(
    ("groups", "limits", "seen"),
    [
        ("0::/", {"memory.max": 8 * GIB}, 8),
        ("0::/job/step", {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"}, 8),
        ("0::/ours", {"ours/memory.max": "max", "theirs/memory.max": GIB}, 256),
        ("5:cpu,cpuacct:/\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 8 * GIB}, 8),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 8 * GIB}, 8),
        ("4:memory:/", {"memory/memory.limit_in_bytes": UNLIMITED}, 256),
    ],
)
def test_the_least_limit_of_our_control_groups_counts(node, groups, limits, seen):
    node(groups, limits)
    assert devices.memory() == seen * GIB


@pytest.mark.parametrize(
    ("job", "seen"),
    [
        ({"MEM_PER_NODE": "8192"}, 8),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "4"}, 8),
        ({"MEM_PER_NODE": "0"}, 256),
    ],
)
def test_a_slurm_jobs_limit_counts_without_control_groups(node, monkeypatch, job, seen):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert devices.memory() == seen * GIB


def test_every_check_sees_the_limit(node, monkeypatch):
    node("0::/", {"memory.max": 8 * GIB})
    monkeypatch.delenv("FEDLIB_WORKERS")
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert machine.workers() == 4
    assert ", 8 GiB" in machine.hardware()

    with pytest.raises(InputError, match=r"takes 8\.0 GiB"):
        check_memory("The array", 2 * GIB)

    class Clients(list):
        initial = torch.zeros(1)

    Federation.reserve(Clients(), GIB)
    with pytest.raises(InputError, match=r"8\.0 GiB here"):
        Federation.reserve(Clients(), GIB + 1)
