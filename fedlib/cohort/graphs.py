"""Record a small gradient on a card once, and replay it.

A step of a small network is some hundred operations, and the card finishes each sooner than Python
can ask for the next. A CUDA graph asks for them all at once.
"""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedlib.cohort.batches import Batch

if TYPE_CHECKING:
    from fedlib.cohort.network import Question

Answer = Callable[["Question"], tuple[Tensor, Tensor]]

_BEFORE_RECORDING = 2  # plain passes of one shape, which also compile and load its kernels
_MOST_GRAPHS = 32


class Graphs:
    """One network's recordings, one for each shape of batch that keeps coming."""

    def __init__(self) -> None:
        self._seen: Counter[object] = Counter()
        self._recorded: dict[object, _Graph] = {}
        self._floats = 0  # in the recordings' own questions and answers

    def answer(self, plain: Answer, question: "Question", room: int) -> tuple[Tensor, Tensor]:
        """What `plain(question)` gives. It must not draw at random, or read the batch's counts.

        Nothing more is recorded once the questions and answers that are kept fill `room` floats.
        """
        shape = question.w.shape, question.batch.x.shape, question.batch.ragged
        if shape not in self._recorded:
            self._seen[shape] += 1
            floats = 2 * question.w.numel() + question.batch.x.numel()
            full = len(self._recorded) == _MOST_GRAPHS or self._floats + floats > room
            if full or self._seen[shape] <= _BEFORE_RECORDING:
                return plain(question)
            self._floats += floats
            # Only one graph runs at a time, so all can use the first one's memory.
            pool = next((each.graph.pool() for each in self._recorded.values()), None)
            self._recorded[shape] = _Graph(plain, question, pool)
        return self._recorded[shape].replay(question)


class _Graph:
    """A graph reads and writes fixed addresses, so it keeps a question and an answer of its own."""

    def __init__(self, plain: Answer, like: "Question", pool: object) -> None:
        batch = like.batch
        self.question = like._replace(
            w=like.w.clone(),
            buffers={key: buffer.clone() for key, buffer in like.buffers.items()},
            batch=Batch(batch.x.clone(), batch.y.clone(), batch.counts, batch.real.clone()),
            state={},
        )
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            self.loss, self.gradient = plain(self.question)

    def replay(self, question: "Question") -> tuple[Tensor, Tensor]:
        own, batch = self.question, question.batch
        own.w.copy_(question.w)
        own.batch.x.copy_(batch.x)
        own.batch.y.copy_(batch.y)
        if batch.ragged:
            own.batch.real.copy_(batch.real)
        _copy(own.buffers, question.buffers)
        self.graph.replay()
        _copy(question.buffers, own.buffers)
        return self.loss.clone(), self.gradient.clone()


def _copy(to: dict[str, Tensor], source: dict[str, Tensor]) -> None:
    for dtype in {buffer.dtype for buffer in to.values()}:  # one launch serves one type
        keys = [key for key in to if to[key].dtype == dtype]
        torch._foreach_copy_([to[key] for key in keys], [source[key] for key in keys])
