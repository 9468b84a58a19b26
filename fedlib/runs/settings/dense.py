"""The profile's `dense` section: Table 8's markets, and how DENSE distils them."""

from typing import Annotated

from pydantic import Field

from fedlib.oneshot.dense import Recipe
from fedlib.runs.section import Section
from fedlib.runs.settings.oneshot import PARTITIONS, Models, Partitions, Training


class Dense(Section):
    """The defaults are the published ones, apart from the dataset and the model."""

    dataset: str | None = None
    model: Annotated[Models, Field(max_length=1)] = ("lenet",)  # FedAvg needs a single one
    m: Annotated[int, Field(ge=2)] = 5
    partitions: Partitions = PARTITIONS
    training: Training = Training()
    recipe: Recipe = Recipe()
