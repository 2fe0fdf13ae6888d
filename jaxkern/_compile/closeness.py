"""How well an argument fits a parameter, for choosing among overloads.

It rules out only what binding would surely refuse, since binding explains itself better.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from jaxkern._compile.base import ArrayHint, Hint, ScalarHint
from jaxkern._types import ArrayView, CType, Kind

_EXACT, _OTHER_CONST, _NEAR, _CONVERTED, _NARROWED, _UNTYPED, _UNLIKELY = range(7)
_NUMBERS = (Kind.SCALAR, Kind.CHAR, Kind.ENUM)
_KINDS = ("bool", "int", "float", "complex")  # Each converts to those after it.


def describe(hint: Hint) -> str:
    if isinstance(hint, ArrayHint):
        return f"{'an output of ' if hint.written else ''}{hint.dtype}{list(hint.shape)}"
    if isinstance(hint, ScalarHint):
        return f"a Python {_KINDS[_kind(hint.dtype)]}" if hint.weak else hint.dtype
    return "no number" if hint is None else f"the fields {', '.join(hint)}"


def distance(ctype: CType, hint: Hint) -> int | None:
    """Less is better, and None does not fit. No hint is an untyped output, a tuple or a null."""
    if hint is None:
        return None if ctype.kind in (Kind.SCALAR, Kind.CHAR) else _EXACT
    if isinstance(hint, Mapping):
        return _of_fields(ctype, hint)
    is_number = isinstance(hint, ScalarHint) or not (hint.shape or hint.marked)
    if ctype.kind in _NUMBERS:
        return _of_number(ctype, hint) if is_number else None
    if ctype.kind in (Kind.POINTER, Kind.REFERENCE) and isinstance(hint, ArrayHint):
        found = _of_array(ctype.element or ctype, hint)
        # Under jit every number is such an array, and must choose as it does outside.
        return _UNLIKELY if is_number and found is not None else found
    if ctype.kind is Kind.STRUCT and isinstance(hint, ArrayHint):
        if ctype.view:
            return _of_view(ctype.view, hint)
        return _of_fields(ctype, hint.fields) if hint.fields else None if ctype.fields else _UNTYPED
    if ctype.kind in (Kind.VECTOR, Kind.ARRAY):
        shape = hint.shape if isinstance(hint, ArrayHint) and not hint.marked else ()
        is_pair = is_number and hint.dtype.startswith("complex") and ctype.count == 2
        return _UNTYPED if is_pair or shape[:1] == (ctype.count,) else None
    return _UNLIKELY if ctype.kind is Kind.FOREIGN and isinstance(hint, ScalarHint) else None


def _of_fields(ctype: CType, hints: Mapping[str, Hint]) -> int | None:
    if ctype.kind is Kind.VECTOR and ctype.element:
        types = dict.fromkeys("xyzw"[: ctype.count], ctype.element)
        if not hints.keys() <= types.keys():  # A named tuple may go by position.
            return _UNLIKELY if len(hints) == ctype.count else None
    elif ctype.kind is Kind.STRUCT and ctype.fields:
        types = {field.name: field.ctype for field in ctype.fields}
    elif ctype.kind is Kind.POINTER and ctype.element and ctype.element.kind is Kind.STRUCT:
        return _UNLIKELY  # An array of one record.
    else:
        return _UNTYPED if ctype.kind is Kind.STRUCT else None  # Its fields are not yet known.
    found = [distance(types[name], hint) if name in types else None for name, hint in hints.items()]
    if None in found:
        return None
    return max([_EXACT if len(hints) == len(types) else _NEAR, *filter(None, found)])


def _of_view(view: ArrayView, hint: ArrayHint) -> int | None:
    element = view.data.ctype.element
    assert element is not None
    if view.family in ("accessor", "mdspan") and element.kind is Kind.SCALAR:
        sizes = zip(view.extents, hint.shape, strict=False)
        if len(view.extents) != len(hint.shape) or any(e not in (None, n) for e, n in sizes):
            return None
    return _of_array(element, hint)


def _of_array(pointee: CType, hint: ArrayHint) -> int | None:
    if pointee.const and hint.written:
        return None
    element = pointee
    while element.kind in (Kind.VECTOR, Kind.ARRAY) and element.element:
        element = element.element
    dtype = (element.uniform or element).dtype
    if dtype is None:
        return _UNTYPED if element.kind in (Kind.VOID, Kind.STRUCT, Kind.FOREIGN) else None
    if dtype == hint.dtype and pointee.kind is Kind.SCALAR:
        return _EXACT if pointee.const != hint.written else _OTHER_CONST
    takes_either_sign = element.kind in (Kind.CHAR, Kind.ENUM)
    if dtype == hint.dtype or (takes_either_sign and dtype.lstrip("u") == hint.dtype.lstrip("u")):
        return _NEAR
    is_pairs = element is not pointee and hint.dtype == f"complex{2 * _bits(dtype)}"
    if is_pairs and dtype.startswith("float"):
        return _CONVERTED
    return _UNLIKELY if element.kind is Kind.STRUCT else None


def _of_number(ctype: CType, hint: ArrayHint | ScalarHint) -> int | None:
    dtype = ctype.dtype or "int64"
    source, target = _kind(hint.dtype), _kind(dtype)
    if source > max(target, _KINDS.index("int")):
        return None
    if dtype == hint.dtype:
        return _EXACT if ctype.kind is Kind.SCALAR else _NEAR
    is_python_float = isinstance(hint, ScalarHint) and hint.weak and source >= _KINDS.index("float")
    if is_python_float and source == target and _bits(dtype) >= 32:
        return _EXACT  # C++ takes it for a double and JAX for a float, so both together are a tie.
    if source != target:
        return _UNTYPED
    is_signed_alike = dtype.startswith("u") == hint.dtype.startswith("u")
    holds_all = _bits(dtype) > _bits(hint.dtype) and (is_signed_alike or hint.dtype[0] == "u")
    if not holds_all:
        return _NARROWED
    return _NEAR if _bits(dtype) <= 32 else _CONVERTED


def _kind(dtype: str) -> int:
    return next((i for i, kind in enumerate(_KINDS) if kind in dtype), len(_KINDS))


def _bits(dtype: str) -> int:
    return int(match[0]) if (match := re.search(r"\d+", dtype)) else 1
