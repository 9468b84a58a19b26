"""The methods by name."""

import inspect
from dataclasses import fields
from typing import Any

from fedlib.errors import InputError, unknown
from fedlib.personal.method import Method
from fedlib.personal.methods.ditto import Ditto
from fedlib.personal.methods.fedavg import FedAvg
from fedlib.personal.methods.fedavg_ft import FineTunedFedAvg
from fedlib.personal.methods.fedavg_la import LogitAdjustedFedAvg
from fedlib.personal.methods.fedbabu import FedBABU
from fedlib.personal.methods.fedbn import FedBN
from fedlib.personal.methods.fedfomo import FedFomo
from fedlib.personal.methods.fedrep import FedRep
from fedlib.personal.methods.heurpfedla import HeurpFedLA
from fedlib.personal.methods.last_uploads import LastUploads
from fedlib.personal.methods.local import Local
from fedlib.personal.methods.per_fedavg import HessianFreePerFedAvg, PerFedAvg
from fedlib.personal.methods.pfedhn import PFedHN
from fedlib.personal.methods.pfedla import PFedLA
from fedlib.personal.methods.pfedla_auto import AutoPFedLA
from fedlib.personal.methods.pfedla_la import LogitAdjustedPFedLA
from fedlib.personal.methods.pfedme import PFedMe
from fedlib.personal.methods.pooled import Pooled
from fedlib.personal.methods.top_m import TopM
from fedlib.plugins import broken, is_plugin, load_plugin

METHODS: dict[str, type[Method]] = {
    "pfedla": PFedLA,
    "heurpfedla": HeurpFedLA,
    "pfedla-topm": TopM,
    "pfedla-uploads": LastUploads,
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
    "pooled": Pooled,
    "ditto": Ditto,
    "fedbabu": FedBABU,
    "fedavg-la": LogitAdjustedFedAvg,
    "pfedla-la": LogitAdjustedPFedLA,
}


def make_method(name: str | type[Method], **settings: Any) -> Method:
    """The named method, with its defaults for any setting not given. See also `plugins`."""
    if not isinstance(name, str):
        kind = name
        name = getattr(kind, "__name__", repr(kind))
    elif is_plugin(name):
        kind = load_plugin(name)
    elif name in METHODS:
        kind = METHODS[name]
    else:
        raise InputError(
            f"{unknown('method', name, METHODS)} Name your own as file.py:Name, also before a "
            "setting, as in file.py:Name.lr. Or define its class in a cell above the one that "
            "calls `start`."
        )
    _check(kind, name)
    valid = [spec.name for spec in fields(kind)]
    for key in settings:
        if key not in valid:
            raise unknown(f"{name} setting", key, valid)
    try:
        return kind(**settings)
    except TypeError as error:  # an abstract method is missing, or a setting has no default
        raise broken(name, "cannot be made", error) from None


def _check(kind: Any, name: str) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(f"The plug-in {name} is not a method. Derive it from personal.Method.")
    annotated = set(inspect.get_annotations(kind)) - {"label", "search"}
    if not annotated <= set(kind.__dataclass_fields__):
        raise InputError(
            f"The plug-in {name} has settings but is no dataclass. Put "
            "@dataclass(frozen=True, kw_only=True) above it."
        )
    if "label" not in vars(kind):  # an inherited one would pass for its parent in tables
        kind.label = kind.__name__
