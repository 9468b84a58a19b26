"""The profile's `privacy` section: one market, and the strengths at which it is defended."""

from typing import Annotated

from pydantic import Field, PositiveInt

from fedlib.runs.section import Section
from fedlib.runs.settings.oneshot import Partition, Rate

Strength = Annotated[Rate, Field(gt=0)]


class Watermark(Section):
    """How the first few clients mark their models."""

    owners: PositiveInt = 5
    triggers: PositiveInt = 32
    passes: PositiveInt = 20  # epochs of fine-tuning, both to embed the mark and to attack it
    rate: Strength = 0.05


class Privacy(Section):
    """Whatever is left out is as in the `oneshot` section's `main` markets."""

    partition: Partition = "noniid-lds"
    m: Annotated[int, Field(ge=2)] | None = None
    epochs: PositiveInt | None = None
    l1: tuple[Strength, ...] = (1e-3, 3e-3, 1e-2)
    l2: tuple[Strength, ...] = (0.01, 0.03, 0.1)  # in place of the usual weight decay
    weight_noise: tuple[Strength, ...] = (0.5, 1.0, 2.0)  # its norm over the clipping bound
    output_noise: tuple[Strength, ...] = (1.0, 3.0, 10.0)  # its deviation on each logit
    watermark: Watermark = Watermark()
