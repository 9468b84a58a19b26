"""pFedLA under the reading that the server mixes no stale model."""

from dataclasses import dataclass

from fedlib.personal.method import one_of
from fedlib.personal.methods.pfedla import PFedLA


@dataclass(frozen=True, kw_only=True)
class LastUploads(PFedLA):
    """Mixes the last round's uploads and the client's own model. If all take part, it is pFedLA."""

    label = "pFedLA (uploads)"

    mixing: str = one_of("uploads")
