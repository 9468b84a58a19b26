"""The methods by name."""

from dataclasses import fields
from typing import Any

from fedlib.errors import choose, unknown
from fedlib.personal.method import Method
from fedlib.personal.methods.fedavg import FedAvg
from fedlib.personal.methods.fedavg_ft import FineTunedFedAvg
from fedlib.personal.methods.fedbn import FedBN
from fedlib.personal.methods.fedfomo import FedFomo
from fedlib.personal.methods.fedrep import FedRep
from fedlib.personal.methods.heurpfedla import HeurpFedLA
from fedlib.personal.methods.local import Local
from fedlib.personal.methods.per_fedavg import HessianFreePerFedAvg, PerFedAvg
from fedlib.personal.methods.pfedhn import PFedHN
from fedlib.personal.methods.pfedla import PFedLA
from fedlib.personal.methods.pfedla_auto import AutoPFedLA
from fedlib.personal.methods.pfedme import PFedMe
from fedlib.personal.methods.top_m import TopM

METHODS: dict[str, type[Method]] = {
    "pfedla": PFedLA,
    "heurpfedla": HeurpFedLA,
    "pfedla-topm": TopM,
    "pfedla-auto": AutoPFedLA,
    "local": Local,
    "fedavg": FedAvg,
    "fedavg-ft": FineTunedFedAvg,
    "per-fedavg": PerFedAvg,
    "per-fedavg-hf": HessianFreePerFedAvg,
    "pfedme": PFedMe,
    "pfedhn": PFedHN,
    "fedbn": FedBN,
    "fedrep": FedRep,
    "fedfomo": FedFomo,
}


def make_method(name: str, **settings: Any) -> Method:
    """The named method, with its defaults for any setting not given."""
    kind = choose("method", name, METHODS)
    valid = [spec.name for spec in fields(kind)]
    for key in settings:
        if key not in valid:
            raise unknown(f"{name} setting", key, valid)
    return kind(**settings)
