"""Everything that needs a GPU: the tests against the CPU, the benchmarks, and one notebook."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec

import torch

TESTS = ("tests/cohort", "tests/personal", "tests/test_devices.py")
FALLBACK = "error::fedlib.cohort.network.UnstackedWarning"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. Run this on a CUDA machine, or `make test` here.")
    print(torch.cuda.get_device_name(), flush=True)
    with tempfile.TemporaryDirectory() as out:
        steps = [
            ["pytest", "-q", "-m", "cuda", "-W", FALLBACK, *TESTS],
            ["benchmarks", "training", "server"],
        ]
        if find_spec("papermill") and find_spec("ipykernel"):
            steps += [
                ["fedlib.cli", "reproduce", "--profile", "smoke", "--only", "09", "--out", out]
            ]
        else:
            print("No notebook will be run: papermill or ipykernel is not installed.", flush=True)
        failed = [step[0] for step in steps if subprocess.call([sys.executable, "-m", *step])]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
