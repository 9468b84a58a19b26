"""Share a cohort's gradient among threads, some clients to each.

PyTorch's own threads split single operations, which are too short here, and miss our kernels.
"""

import os
from itertools import pairwise

import torch
from torch import Tensor

from fedlib.cohort.batches import Batch
from fedlib.cohort.devices import thread_pool
from fedlib.cohort.network import Network, Question

_FEWEST = 96  # samples for a thread; with fewer, it mostly waits for the interpreter


def gradient(net: Network, question: Question, threads: int) -> tuple[Tensor, Tensor]:
    """`net.gradient(question)`, on up to this many threads. PyTorch should be set to one."""
    clients = len(question.w)
    threads = min(threads, clients, sum(question.batch.counts) // _FEWEST)
    if threads <= 1:
        return net.gradient(question)
    ends = [clients * i // threads for i in range(threads + 1)]
    first, *others = (_part(question, slice(*pair)) for pair in pairwise(ends))
    waiting = [thread_pool(os.getpid()).submit(net.gradient, part) for part in others]
    losses, gradients = zip(net.gradient(first), *(job.result() for job in waiting), strict=True)
    return torch.cat(losses), torch.cat(gradients)


def _part(question: Question, rows: slice) -> Question:
    w, buffers, batch, generators, loss, state = question
    return Question(
        w[rows],
        {key: buffer[rows].data for key, buffer in buffers.items()},  # `data` shares no history
        Batch(batch.x[rows], batch.y[rows], batch.counts[rows], batch.real[rows]),
        generators[rows],
        loss,
        {name: values[rows] for name, values in state.items()},
    )
