"""Whom a cluster admits, and what `fedlib` connects to. Every socket here is on loopback."""

import gc
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from toys import Walk, steps_taken, wait_until, walked, write_notebook

from fedlib.errors import InputError
from fedlib.runs import compute, workers

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

ROOT = Path(__file__).parents[2]
WALK = """
from toys import Walk
run.table("walk", pd.DataFrame({"value": [float(run.compute(Walk()))]}), "Its end.")
"""


def slurm_script(folder, port):
    """The manual's, for one machine and a small notebook."""
    script = re.search(r"#!/bin/bash.*?(?=```)", (ROOT / "docs/running.md").read_text(), re.S)[0]
    notebook = write_notebook(folder / "walk.ipynb", WALK)
    for theirs, ours in {
        "/shared/fedlib": folder,
        "$(hostname):8786": f"127.0.0.1:{port}",
        "srun ": "",
        "--profile paper": f"--only {notebook} --out {folder}/out",
    }.items():
        assert theirs in script
        script = script.replace(theirs, str(ours))
    return script


def test_the_slurm_script_trains_and_admits_no_one_else(hold, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, other = f"tls://127.0.0.1:{port}", tmp_path / "other.pem"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    hold.touch()
    command = ["bash", "-ec", slurm_script(tmp_path, port)]
    job = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=fedlib -keyout -"
        other.write_bytes(subprocess.run(make.split(), capture_output=True, check=True).stdout)
        wait_until(lambda: len(steps_taken()) == 3 or job.poll() is not None)
        (pem,) = tmp_path.glob("key.*")
        assert pem.stat().st_mode & 0o777 == 0o600

        anonymous = ssl.create_default_context(cafile=pem)
        anonymous.check_hostname = False
        with (
            pytest.raises((ssl.SSLError, ConnectionError)),
            anonymous.wrap_socket(socket.create_connection(("127.0.0.1", port))) as line,
        ):
            line.recv(1)  # Dask greets those whom it admits

        def threads(at, certificate, patience="0.5s"):
            tls = {"tls.ca-file": str(pem), "tls.client.cert": certificate and str(certificate)}
            settings = tls | {"timeouts.connect": patience}
            with (
                dask.config.set({f"distributed.comm.{k}": v for k, v in settings.items()}),
                workers.dask_client(at) as client,
            ):
                return client.nthreads()

        for stranger in ((address, other), (address, None), (f"tcp://127.0.0.1:{port}", None)):
            with pytest.raises(InputError, match="TLS with your certificate"):
                threads(*stranger)
            gc.collect()  # a refused client that is collected while the next one starts blocks it
        assert [name[:6] for name in threads(f"127.0.0.1:{port}", pem, "30s")] == ["tls://"]
        hold.unlink()
        assert job.wait(240) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    assert pd.read_csv(tmp_path / "out/tables/walk.csv")["value"][0] == pytest.approx(walked(0))
    assert not pem.exists()


@pytest.mark.parametrize(
    ("given", "used", "encrypted"),
    [
        ("node.invalid:8786", "tls://node.invalid:8786", True),
        ("tcp://node.invalid:8786", "tcp://node.invalid:8786", True),
        ("tcp://localhost.invalid:8786", "tcp://localhost.invalid:8786", True),
        ("tcp://127.0.0.1:8786", "tcp://127.0.0.1:8786", False),
    ],
)
def test_encryption_is_required_beyond_loopback(monkeypatch, given, used, encrypted):
    asked = []

    def client(address, security, **_):
        asked.append((address, security.require_encryption))
        raise OSError("nothing was sent")

    monkeypatch.setattr(distributed, "Client", client)
    with pytest.raises(InputError, match="nothing was sent"), workers.dask_client(given):
        pass
    assert asked == [(used, encrypted)]


@pytest.fixture
def cluster(monkeypatch):
    """A scheduler in this process, with no workers yet."""
    where = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=0, processes=False, threads_per_worker=1, **where
    ) as cluster:
        monkeypatch.setenv("FEDLIB_SCHEDULER", cluster.scheduler_address)
        monkeypatch.setenv("FEDLIB_WAIT", "1")
        yield cluster


def test_plain_tcp_is_refused_under_any_other_name(cluster):
    short_for_loopback = cluster.scheduler_address.replace("127.0.0.1", "127.1")
    with (
        pytest.raises(InputError, match="encryption required"),
        workers.dask_client(short_for_loopback),
    ):
        pass


def test_workers_that_never_come_are_an_error(cluster):
    with pytest.raises(InputError, match=r"no worker for 1 s.*FEDLIB_WAIT"):
        workers.training_device()


def test_workers_that_have_all_left_are_an_error(cluster, hold):
    cluster.scale(1)
    cluster.wait_for_workers(1)
    entries = compute.cache_entries([Walk()])
    with workers.executor(1, long=True) as pool:
        cluster.scale(0)
        wait_until(lambda: not cluster.scheduler.workers)
        with pytest.raises(InputError, match="no worker for 1 s"):
            list(compute._fill(entries, pool, lambda: None))
