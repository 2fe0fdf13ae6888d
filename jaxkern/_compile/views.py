"""Which structs are views of an array, and where they keep its address, sizes and strides.

A struct counts only if all of its members are understood, so an array never leaves one unset.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxkern._source.mangling import parse
from jaxkern._types import ArrayView, CType, Field, Kind

_DYNAMIC = 2**64 - 1  # std::dynamic_extent
_LAYOUTS = ("layout_right", "layout_left", "layout_stride")


def family(name: str) -> str | None:
    """The kind of view that a class of this name should be, before its members are known."""
    bare = re.split(r"::| ", name.partition("<")[0].rstrip())[-1]
    if "PackedTensorAccessor" in bare:
        return "accessor"
    if bare == "TensorInfo":
        return bare
    if bare.endswith("mdspan"):
        return "mdspan"
    return "span" if bare.lower().endswith("span") else None


def of_fields(name: str, fields: Sequence[Field]) -> ArrayView | None:
    """An accessor, a TensorInfo or a span. Copies and subclasses of them have the same fields."""
    named = {field.name: field for field in fields}
    if named.keys() == {"data_", "sizes_", "strides_"}:
        data, sizes, strides = named["data_"], named["sizes_"], named["strides_"]
        if _is_strided(data, sizes, strides):
            return ArrayView("accessor", data, (None,) * sizes.ctype.count, sizes, strides)
    if named.keys() == {"data", "sizes", "strides", "dims"}:
        data, sizes, strides, rank = (named[key] for key in ("data", "sizes", "strides", "dims"))
        if _is_strided(data, sizes, strides) and _is_integer(rank.ctype):
            return ArrayView("TensorInfo", data, (), sizes, strides, rank)
    return _span(name, fields) if family(name) == "span" else None


def _span(name: str, fields: Sequence[Field]) -> ArrayView | None:
    pointers = [field for field in fields if field.ctype.kind is Kind.POINTER]
    sizes = [f for f in fields if _is_integer(f.ctype) and re.fullmatch("(m?_+)?size_*", f.name)]
    if len(pointers) != 1 or len(sizes) > 1 or len(fields) != 1 + len(sizes):
        return None
    stated = _extents(parse(name).arguments[1:2])
    extents = stated or (None,)
    if extents == (None,) and not sizes:
        return None
    return ArrayView("span", pointers[0], extents, sizes[0] if sizes else None)


def mdspan(name: str | None, parts: Sequence[Field]) -> ArrayView | None:
    """An mdspan, whose members have no usable names. `parts` are all of them, in order.

    `name` is the compiler's own, without aliases, or None if it could not be asked.
    """
    if not parts or parts[0].ctype.kind is not Kind.POINTER:
        return None
    data, *arrays = parts

    def unfit(obstacle: str) -> ArrayView:
        return ArrayView("mdspan", data, obstacle=obstacle)

    if name is None:
        return unfit("it is a private member, whose layout the compiler does not tell")
    arguments = parse(name).arguments
    extents = _extents(parse(arguments[1]).arguments[1:]) if len(arguments) == 4 else None
    if extents is None:
        return None
    layout = parse(arguments[2]).base.rpartition("::")[2]
    if layout not in _LAYOUTS:
        return unfit(f"its layout is none of {', '.join(_LAYOUTS)}")
    if "shared_memory" in name:
        return unfit("it refers to shared memory")
    counts = extents.count(None), len(extents) if layout == "layout_stride" else 0
    if [_integers(part.ctype) for part in arrays] != [count for count in counts if count]:
        return unfit("its accessor holds values of its own")
    sizes, strides = (arrays.pop(0) if count else None for count in counts)
    return ArrayView("mdspan", data, extents, sizes, strides, column_major=layout == "layout_left")


def _extents(texts: Sequence[str]) -> tuple[int | None, ...] | None:
    numbers = [re.fullmatch(r"(\d+)[ULul]*", text) for text in texts]
    values = [int(number[1]) for number in numbers if number]
    return tuple(None if n == _DYNAMIC else n for n in values) if all(numbers) else None


def _is_strided(data: Field, sizes: Field, strides: Field) -> bool:
    count = _integers(sizes.ctype)
    return data.ctype.kind is Kind.POINTER and count > 0 and count == _integers(strides.ctype)


def _integers(ctype: CType) -> int:
    """The length of an array of integers, or 0 for any other type."""
    is_array = ctype.kind is Kind.ARRAY and ctype.element and _is_integer(ctype.element)
    return ctype.count if is_array else 0


def _is_integer(ctype: CType) -> bool:
    return ctype.kind is Kind.SCALAR and "int" in (ctype.dtype or "")
