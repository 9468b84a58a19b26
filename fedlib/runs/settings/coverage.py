"""The profile's `coverage` section. The markets are the `oneshot` section's `main` ones."""

from typing import Annotated

from pydantic import Field, PositiveInt

from fedlib.runs.section import Section


class Coverage(Section):
    """The team sizes to compare. One above the number of models means all of them."""

    K: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (3, 5, 10, 20, 50)

    def team_sizes(self, m: int) -> list[int]:
        return sorted({min(K, m) for K in self.K})
