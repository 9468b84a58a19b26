"""Python imports this in each process that the tests start.

Collecting garbage while PyTorch loads, and again at exit, takes a fifth of a short run.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
