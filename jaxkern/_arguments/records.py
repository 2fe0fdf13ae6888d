"""NumPy's structured dtypes as structs. Fields go by name, so the two layouts need not agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import Mismatch, describe, innermost
from jaxkern._types import CType, Kind


def field_names(ctype: CType, dtype: np.dtype) -> Sequence[str]:
    """The record's names. Those that NumPy makes up, as for "i4,f4", go by position."""
    given = dtype.names or ()
    own = list("xyzw"[: ctype.count]) if ctype.kind is Kind.VECTOR else []
    own = own or [field.name for field in ctype.fields]
    is_unnamed = given == tuple(f"f{i}" for i in range(len(own))) and not set(given) & set(own)
    return own if is_unnamed else given


def as_bytes(pointee: CType, records: Any) -> np.ndarray:
    """An array of records as the bytes of as many `pointee`s, along a new last axis."""
    records = np.asarray(records)
    if pointee.kind not in (Kind.STRUCT, Kind.VECTOR):
        raise Mismatch(
            f"points to {pointee.name}, but got {describe(records)}.\n"
            "Pass one of its fields, or .view(np.uint8) if the bytes are meant."
        )
    data = np.zeros((*records.shape, pointee.size), np.uint8)
    try:
        _store(data, pointee, records, "")
    except Mismatch as mismatch:
        raise Mismatch(
            f"points to {pointee.name}, but got records {mismatch}.\nGive each field its name and "
            "its type, or pass .view(np.uint8) if the bytes are meant."
        ) from None
    return data


def _store(data: np.ndarray, ctype: CType, values: np.ndarray, path: str) -> None:
    """Fills `data`, whose last axis is the bytes of one `ctype`. Nothing is cast."""
    lead, where = data.shape[:-1], f"whose `{path.lstrip('.')}` is" if path else "that are"
    is_record = values.dtype.names is not None
    if ctype.kind is Kind.ARRAY or (ctype.kind is Kind.VECTOR and not is_record):
        assert ctype.element is not None
        if values.shape[len(lead) :][:1] != (ctype.count,):
            raise Mismatch(f"{where} of the shape {values.shape[len(lead) :]}, for {ctype.name}")
        size = ctype.element.size
        _store(data.reshape(*lead, ctype.count, size), ctype.element, values, path)
    elif values.shape != lead:
        raise Mismatch(f"{where} an array, for {ctype.name}")
    elif is_record and ctype.kind in (Kind.STRUCT, Kind.VECTOR):
        _store_fields(data, ctype, values, path)
    elif ctype.dtype is not None and _is_same(ctype, values.dtype):
        native = values.astype(values.dtype.newbyteorder("="), order="C")
        data[...] = native.reshape(-1).view(np.uint8).reshape(data.shape)
    else:
        raise Mismatch(f"{where} {values.dtype}, for {ctype.name}")


def _store_fields(data: np.ndarray, ctype: CType, values: np.ndarray, path: str) -> None:
    given = dict(zip(field_names(ctype, values.dtype), values.dtype.names or (), strict=True))
    places = {field.name: (field.offset, field.ctype) for field in ctype.fields}
    if ctype.kind is Kind.VECTOR:
        lane = innermost(ctype)
        places = {name: (i * lane.size, lane) for i, name in enumerate("xyzw"[: ctype.count])}
    if given.keys() != places.keys():
        raise Mismatch(f"with the fields {', '.join(given)}, for {', '.join(places) or 'none'}")
    ends = [0, *(field.bits.stop for field in ctype.fields)]
    if any(f.width or f.bits.start < end for f, end in zip(ctype.fields, ends, strict=False)):
        raise Mismatch("for a struct with bit-fields or a union")
    for name, (offset, inner) in places.items():
        _store(
            data[..., offset : offset + inner.size], inner, values[given[name]], f"{path}.{name}"
        )


def _is_same(ctype: CType, dtype: np.dtype) -> bool:
    if ctype.kind in (Kind.CHAR, Kind.ENUM):
        return dtype.kind in "iu" and dtype.itemsize == ctype.size
    return jnp.dtype(ctype.dtype) == (dtype if dtype.isnative else dtype.newbyteorder("="))
