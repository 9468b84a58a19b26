"""Checking settings with pydantic, and wording what it finds."""

import reprlib
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fedlib.errors import InputError, unknown

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


def check(name: str, value: Any, kind: Any) -> None:
    """Refuse a value that is not of this type. NaN and True do not count as numbers."""
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise unknown(name, value, get_args(kind))
    try:
        _adapter(kind).validate_python(value.item() if isinstance(value, np.generic) else value)
    except ValidationError as error:
        raise InputError(explain(name, error.errors()[0])) from None


def check_fields(settings: Any, owner: str = "") -> None:
    """Check each field of a dataclass against its annotation."""
    for spec in fields(settings):
        check(owner + spec.name, getattr(settings, spec.name), spec.type)


def explain(name: str, problem: Mapping[str, Any]) -> str:
    """One of pydantic's findings about the setting `name`, as a sentence."""
    if problem["type"] == "missing":
        return f"{name} is missing. Add it, or start from a profile with `extends: quick`."
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"]).rstrip(".")
        return f"{name}: {reason}." if name else f"{reason}."
    return f"{name} is {reprlib.repr(problem['input'])}. {problem['msg']}."


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False))
