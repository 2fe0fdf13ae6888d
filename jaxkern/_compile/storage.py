"""A compiled kernel as bytes for the cache: JSON, then the cubin."""

from __future__ import annotations

import dataclasses
import json
from functools import partial
from typing import Any

from jaxkern._compile.base import Compiled
from jaxkern._types import ArrayView, CType, DeviceVariable, Field, Kind, Parameter

_CLASSES = {
    cls.__name__: cls for cls in (Compiled, CType, Field, ArrayView, Parameter, DeviceVariable)
}


def dumps(compiled: Compiled) -> bytes:
    """The bytes of `compiled`."""
    text = json.dumps(dataclasses.replace(compiled, cubin=None), default=partial(_encode, {}))
    return text.encode() + b"\n" + (compiled.cubin or b"")


def loads(data: bytes) -> Compiled:
    """The inverse of `dumps`."""
    text, _, cubin = data.partition(b"\n")
    return dataclasses.replace(
        json.loads(text, object_hook=partial(_decode, {})), cubin=cubin or None
    )


def _encode(numbers: dict[CType, int], value: Any) -> Any:
    """A type is written once, and then by its number: nested unions repeat theirs exponentially."""
    if isinstance(value, Kind):
        return value.value
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, CType):
        if value in numbers:
            return {"#": numbers[value]}
        fields["#"] = numbers[value] = len(numbers)
    return {"": type(value).__name__, **fields}


def _decode(types: dict[int, Any], fields: dict[str, Any]) -> Any:
    number = fields.pop("#", None)
    if not fields:
        return types[number]
    cls = _CLASSES[fields.pop("")]
    if cls is CType:
        fields["kind"] = Kind(fields["kind"])
    value = cls(**{name: _frozen(value) for name, value in fields.items()})
    return value if number is None else types.setdefault(number, value)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
