"""A compiled kernel as bytes for the cache: JSON, then the cubin."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from jaxkern._compile.base import Compiled
from jaxkern._types import CType, Field, Kind, Parameter, Variable

_CLASSES = {cls.__name__: cls for cls in (Compiled, CType, Field, Parameter, Variable)}


def dumps(compiled: Compiled) -> bytes:
    """The bytes of `compiled`."""
    text = json.dumps(dataclasses.replace(compiled, cubin=None), default=_encode)
    return text.encode() + b"\n" + (compiled.cubin or b"")


def loads(data: bytes) -> Compiled:
    """The inverse of `dumps`."""
    text, _, cubin = data.partition(b"\n")
    return dataclasses.replace(json.loads(text, object_hook=_decode), cubin=cubin or None)


def _encode(value: Any) -> Any:
    if isinstance(value, Kind):
        return value.value
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {"": type(value).__name__, **fields}


def _decode(fields: dict[str, Any]) -> Any:
    cls = _CLASSES[fields.pop("")]
    if cls is CType:
        fields["kind"] = Kind(fields["kind"])
    return cls(**{name: _frozen(value) for name, value in fields.items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
