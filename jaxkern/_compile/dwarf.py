"""Reads parameter names and struct layouts from the debug information in PTX."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from typing import Any, NamedTuple

from jaxkern._compile import probe
from jaxkern._compile.dtypes import classify
from jaxkern._errors import CompileError
from jaxkern._types import CType, Field, Kind

# Tags, attributes and forms, by their numbers in the DWARF standard.
_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _STRUCT = 0x1, 0x2, 0x4, 0x5, 0xD, 0xF, 0x13
_SUBROUTINE, _TYPEDEF, _UNION, _INHERITANCE, _CONST, _FUNCTION = 0x15, 0x16, 0x17, 0x1C, 0x26, 0x2E
_VOLATILE, _RESTRICT = 0x35, 0x37
_NAME, _SIZE, _BITS, _VALUE, _COUNT, _OFFSET = 0x3, 0xB, 0xD, 0x1C, 0x37, 0x38
_TYPE, _LINKAGE_NAME = 0x49, 0x2007
_FIXED_FORMS = {0x1: 8, 0x5: 2, 0x6: 4, 0x7: 8, 0xB: 1, 0xC: 1, 0x10: 4, 0x13: 4, 0x17: 4, 0x19: 0}
_BLOCK_FORMS = {0x3: 2, 0x4: 4, 0xA: 1}
_STRING_FORM, _SIGNED_FORM, _UNSIGNED_FORM = 0x8, 0xD, 0xF
_HEADER_SIZE = 11

# The information has no namespaces, so a library's number types are known by their first member.
_NAMESPACES = {
    "__re_": "cuda::std::",
    "real_": "c10::",
    "x": "c10::",
    "storage": "cutlass::",
}


class _Entry(NamedTuple):
    tag: int
    values: dict[int, Any]
    children: list[_Entry]


class _Bytes:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def take(self, count: int) -> bytes:
        self.position += count
        return self.data[self.position - count : self.position]

    def leb128(self, signed: bool = False) -> int:
        value = shift = 0
        while True:
            byte = self.take(1)[0]
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value - (1 << shift) * (signed and byte >= 0x40)

    def value(self, form: int) -> int | str | bytes:
        if form == _STRING_FORM:
            return self.take(self.data.index(0, self.position) + 1 - self.position)[:-1].decode()
        if form in (_SIGNED_FORM, _UNSIGNED_FORM):
            return self.leb128(form == _SIGNED_FORM)
        if form in _BLOCK_FORMS:
            return self.take(int.from_bytes(self.take(_BLOCK_FORMS[form]), "little"))
        return int.from_bytes(self.take(_FIXED_FORMS[form]), "little")


def _section(ptx: str, name: str) -> bytes:
    start = ptx.index(f".section\t.debug_{name}")
    data = bytearray()
    for bits, items in re.findall(r"\.b(\d+) (.*)", ptx[start : ptx.index("}", start)]):
        for item in items.split(","):
            value = int(item) if item.lstrip("-").isdigit() else 0  # Labels are addresses of code.
            data += (value % 2 ** int(bits)).to_bytes(int(bits) // 8, "little")
    return bytes(data)


def _entries(ptx: str) -> dict[int, _Entry]:
    table, shapes = _Bytes(_section(ptx, "abbrev")), {}
    while code := table.leb128():
        tag, nests = table.leb128(), table.leb128()
        shapes[code] = (tag, nests, list(iter(lambda: (table.leb128(), table.leb128()), (0, 0))))
    info, entries, parents = _Bytes(_section(ptx, "info"), _HEADER_SIZE), {}, [_Entry(0, {}, [])]
    while (position := info.position) < len(info.data) and parents:
        if not (code := info.leb128()):
            parents.pop()
            continue
        tag, nests, forms = shapes[code]
        entry = entries[position] = _Entry(tag, {key: info.value(form) for key, form in forms}, [])
        parents[-1].children.append(entry)
        if nests:
            parents.append(entry)
    return entries


def parameters(ptx: str, symbol: str) -> list[tuple[str, CType]]:
    """The name and the type, with the fields of structs, of each parameter of a function."""
    try:
        entries = _entries(ptx)
        functions = (e for e in entries.values() if e.tag == _FUNCTION)
        function = next(e for e in functions if e.values.get(_LINKAGE_NAME) == symbol)
        types = _Types(entries)
        return [
            (entry.values.get(_NAME, ""), types.of(entry, by_value=True))
            for entry in function.children
            if entry.tag == _PARAMETER
        ]
    except (LookupError, ValueError, StopIteration) as error:
        raise CompileError(
            f"NVRTC's debug information does not describe the parameters of {symbol} ({error!r}). "
            "Pass the fields of its structs as separate parameters."
        ) from None


class _Types(NamedTuple):
    entries: dict[int, _Entry]

    def of(self, owner: _Entry, by_value: bool) -> CType:
        """The type that `owner` refers to."""
        if _TYPE not in owner.values:
            return CType("void", Kind.VOID)
        entry = self.entries[owner.values[_TYPE]]
        name, size = entry.values.get(_NAME, "<unnamed>"), entry.values.get(_SIZE, 0)
        if entry.tag in (_TYPEDEF, _VOLATILE, _RESTRICT):
            return self.of(entry, by_value)
        if entry.tag == _CONST:
            return probe.const(self.of(entry, by_value))
        if entry.tag == _POINTER:
            return probe.pointer_to(self.of(entry, by_value=False))
        if entry.tag == _ARRAY:
            ctype = self.of(entry, by_value)
            for extent in reversed(entry.children):
                ctype = probe.array_of(ctype, extent.values.get(_COUNT, 0))
            return ctype
        if entry.tag == _ENUM:
            # The underlying type is not recorded. Either sign gives an enumerator the same bits.
            values = [child.values[_VALUE] for child in entry.children]
            is_narrow = size < 4 and min(values, default=0) >= 0  # mostly flags, which are unsigned
            sign = "u" * (is_narrow or max(values, default=0) >= 2 ** (8 * size - 1))
            name = "enum" if name.startswith("_Z") else name  # Scoped ones come mangled.
            return CType(name, Kind.ENUM, size, size, dtype=f"{sign}int{8 * size}")
        if entry.tag in (_STRUCT, _CLASS, _UNION):
            return self._record(entry, name, size, by_value)
        if entry.tag == _SUBROUTINE:
            return CType("void (...)", Kind.OPAQUE)
        return classify(name, size, size or 1, Kind.OPAQUE)

    def _record(self, entry: _Entry, name: str, size: int, by_value: bool) -> CType:
        members = [child for child in entry.children if child.tag in (_MEMBER, _INHERITANCE)]
        members = [member for member in members if _OFFSET in member.values]
        natural = min(size & -size, 16) or 1  # No alignment is recorded; none is larger.
        known = classify(self._namespace(entry) + name, size, natural, Kind.STRUCT)
        if known.kind is Kind.STRUCT:
            known = classify(name, size, natural, Kind.STRUCT)
        if not by_value:
            return known
        fields = self._visible(members)
        lanes = [(field.name, field.ctype.dtype) for field in fields]
        is_plain = known.kind is Kind.VECTOR and not name.startswith("__")
        if is_plain and lanes != [(lane, known.dtype) for lane in "xyzw"[: known.count]]:
            known = CType(name, Kind.STRUCT, size, natural)  # A namesake in another namespace.
        # So may any other be, which for a parameter the probe knows.
        return dataclasses.replace(known, fields=fields)

    def _visible(self, members: list[_Entry]) -> tuple[Field, ...]:
        """Those that a name alone selects, as in C++: not the ones that two bases have."""
        own: dict[str, Field] = {}
        inherited: list[Field] = []
        for member in members:
            field = self._field(member)
            moved = [Field(f.name, field.offset + f.offset, f.ctype) for f in field.ctype.fields]
            if member.tag == _INHERITANCE or field.name.startswith(("__b_", "__v_")):
                inherited += moved
            else:  # An unnamed struct or union lends its own fields.
                own |= {each.name: each for each in ([field] if field.name else moved)}
        counts = Counter(field.name for field in inherited)
        visible = {field.name: field for field in inherited if counts[field.name] == 1} | own
        return tuple(sorted(visible.values(), key=lambda field: field.offset))

    def _namespace(self, entry: _Entry) -> str:
        first = next((child for child in entry.children if child.tag == _MEMBER), entry)
        name = first.values.get(_NAME, "")
        if name.startswith("__b_"):
            return self._namespace(self.entries[first.values[_TYPE]])
        return _NAMESPACES.get(name, "")

    def _field(self, member: _Entry) -> Field:
        offset, ctype = member.values[_OFFSET], self.of(member, by_value=True)
        if isinstance(offset, bytes):
            offset = _Bytes(offset, 1).leb128()
        if _BITS in member.values:
            ctype = CType(f"{ctype.name} : {member.values[_BITS]}", Kind.OPAQUE, ctype.size)
        return Field(member.values.get(_NAME, ""), offset, ctype)
