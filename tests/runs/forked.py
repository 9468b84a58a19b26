"""`python -m module`, forked from a process that has already imported the large libraries.

Importing those is most of a short run's time. fedlib itself is imported afresh, and the kernels and
workers that it starts are ordinary processes.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["ipykernel.kernelapp", "nbclient", "numba", "seaborn", "sklearn.datasets", "torch"]
)


class Forked:
    """As much of `subprocess.Popen` as the tests and Jupyter use."""

    stdin = stdout = stderr = None

    def __init__(self, command, env, cwd=None, capture=False, **_):
        self._messages, stderr = _CONTEXT.Pipe(duplex=False) if capture else (None, None)
        alone = _CONTEXT.Event()
        arguments = command[command.index("-m") + 1 :], dict(env), cwd, stderr, alone
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        if stderr:
            stderr.close()
        self.pid, self.kill = self._process.pid, self._process.kill
        assert alone.wait(120)  # Jupyter signals the process group, which until then is pytest's

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def messages(self, timeout):
        """The captured stderr, once this process and all that it started have closed it."""
        text, deadline = b"", time.monotonic() + timeout
        while self._messages.poll(deadline - time.monotonic()):
            if not (more := os.read(self._messages.fileno(), 2**16)):
                return text.decode()
            text += more
        self.kill()
        raise TimeoutError(f"Still running after {timeout} s: {text.decode()}")


def _run(arguments, env, cwd, stderr, alone):
    import matplotlib

    os.setsid()
    alone.set()
    threading.Thread(target=_end_with_pytest, daemon=True).start()
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(stderr.fileno() if stderr else nowhere, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background ignores it
    if arguments[0] == "ipykernel_launcher":  # as a kernel that imported it would have it
        matplotlib.rcParams["backend"] = "module://matplotlib_inline.backend_inline"
    sys.argv[:], sys.path[:0] = arguments, [""]
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _end_with_pytest():
    multiprocessing.parent_process().join()
    os._exit(1)
