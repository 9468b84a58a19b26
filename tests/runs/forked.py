"""`python -m module`, forked from a process that has already imported the large libraries.

Importing those is most of a short run's time. fedlib itself is imported afresh, and the kernels and
workers that it starts are ordinary processes.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["ipykernel.kernelapp", "nbclient", "numba", "seaborn", "sklearn.datasets", "torch"]
)


class Forked:
    """As much of `subprocess.Popen` as the tests and Jupyter use. Output goes to `messages`."""

    stdin = stdout = stderr = None

    def __init__(self, command, env, cwd=None, **_):
        self._folder = tempfile.TemporaryDirectory()
        self.messages, alone = Path(self._folder.name, "messages"), _CONTEXT.Event()
        arguments = command[command.index("-m") + 1 :], dict(env), cwd, self.messages, alone
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        assert alone.wait(120)  # Jupyter signals the process group, which until then is pytest's

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


def _run(arguments, env, cwd, messages, alone):
    import matplotlib

    os.setsid()
    alone.set()
    threading.Thread(target=_end_with_pytest, daemon=True).start()
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    with messages.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background ignores it
    if arguments[0] == "ipykernel_launcher":  # as a kernel that imported it would have it
        matplotlib.rcParams["backend"] = "module://matplotlib_inline.backend_inline"
    sys.argv[:], sys.path[:0] = arguments, [""]
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _end_with_pytest():
    multiprocessing.parent_process().join()
    os._exit(1)
