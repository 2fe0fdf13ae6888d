"""Reads parameter names and struct layouts from the debug information in PTX."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxkern._compile import probe, views
from jaxkern._compile.dtypes import classify
from jaxkern._errors import CompileError
from jaxkern._source.mangling import demangle
from jaxkern._types import MOST_NESTING, CType, Field, Kind

# Tags, attributes and forms, by their numbers in the DWARF standard.
_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _STRUCT = 0x1, 0x2, 0x4, 0x5, 0xD, 0xF, 0x13
_SUBROUTINE, _TYPEDEF, _UNION, _INHERITANCE, _CONST, _FUNCTION = 0x15, 0x16, 0x17, 0x1C, 0x26, 0x2E
_REFERENCE, _VARIABLE, _VOLATILE, _RESTRICT, _RVALUE_REFERENCE = 0x10, 0x34, 0x35, 0x37, 0x42
_NAME, _SIZE, _BITS, _VALUE, _COUNT, _OFFSET = 0x3, 0xB, 0xD, 0x1C, 0x37, 0x38
_BIT_OFFSET, _TYPE, _LINKAGE_NAME = 0xC, 0x49, 0x2007
_RECORDS = (_STRUCT, _CLASS, _UNION)
_WRAPPERS = {
    _CONST: probe.const,
    _POINTER: probe.pointer_to,
    _REFERENCE: probe.reference_to,
    _RVALUE_REFERENCE: probe.reference_to,
}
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


class _DebugEntry(NamedTuple):
    tag: int
    values: dict[int, Any]
    children: list[_DebugEntry]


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


def _entries(ptx: str) -> dict[int, _DebugEntry]:
    table, shapes = _Bytes(_section(ptx, "abbrev")), {}
    while code := table.leb128():
        tag, nests = table.leb128(), table.leb128()
        shapes[code] = (tag, nests, list(iter(lambda: (table.leb128(), table.leb128()), (0, 0))))
    info, entries, parents = (
        _Bytes(_section(ptx, "info"), _HEADER_SIZE),
        {},
        [_DebugEntry(0, {}, [])],
    )
    while (position := info.position) < len(info.data) and parents:
        if not (code := info.leb128()):
            parents.pop()
            continue
        tag, nests, forms = shapes[code]
        entry = entries[position] = _DebugEntry(
            tag, {key: info.value(form) for key, form in forms}, []
        )
        parents[-1].children.append(entry)
        if nests:
            parents.append(entry)
    return entries


def parameters(
    ptx: str,
    symbol: str,
    probed: Sequence[CType],
    ask: Callable[[dict[int, tuple[int, str]]], Mapping[int, CType]],
) -> list[tuple[str, CType]]:
    """The name and the type, with the fields of structs, of each parameter of a function.

    An enum's underlying type is not recorded, and an mdspan's layout may hide behind an alias. For
    parameters, `probed` says. For each such field, `ask` gets a parameter and a path into it, and
    gives the types of those that it can.
    """
    try:
        entries = _entries(ptx)
        functions = (e for e in entries.values() if e.tag == _FUNCTION)
        function = next(e for e in functions if e.values.get(_LINKAGE_NAME) == symbol)
        types = _Types(entries, {})
        found = types.parameters(function, probed)
        if types.paths:
            found = _Types(entries, ask(types.paths)).parameters(function, probed)
        return found
    except (LookupError, ValueError, StopIteration) as error:
        raise CompileError(
            f"NVRTC's debug information does not describe the parameters of {symbol} ({error!r}). "
            "Pass the fields of its structs as separate parameters."
        ) from None


def variable(ptx: str, symbol: str) -> CType | None:
    """The type of a variable, or None if it is not described."""
    entries = _entries(ptx)
    for entry in entries.values():
        if entry.tag == _VARIABLE and entry.values.get(_LINKAGE_NAME) == symbol:
            return _Types(entries, {}).of(entry, by_value=False)
    return None


class _Types:
    """Reads each struct once, however many members have it as their type."""

    def __init__(
        self,
        entries: dict[int, _DebugEntry],
        asked: Mapping[int, CType],
        is_behind_pointer: bool = False,
    ) -> None:
        self._is_behind_pointer = is_behind_pointer
        self.entries, self._asked = entries, dict(asked)
        self.paths: dict[int, tuple[int, str]] = {}  # to the types that need asking about
        self._parameter, self._path = 0, ""  # of the field that is being read
        self._records: dict[int, CType] = {}
        self._pointees: dict[int, CType] = {}
        self._heights: dict[int, int] = {}  # the levels of each record, its own among them
        self._open: list[int] = []  # the records that are being read, outermost first
        self._depth = 0  # their levels, with the axes of arrays between them

    def parameters(self, function: _DebugEntry, probed: Sequence[CType]) -> list[tuple[str, CType]]:
        found, entries = [], [entry for entry in function.children if entry.tag == _PARAMETER]
        for entry, ctype in zip(entries, probed, strict=False):
            if ctype.kind is Kind.STRUCT and (key := self._unwrapped(entry)[1]) is not None:
                self._asked[key] = ctype
        for index, entry in enumerate(entries):
            self._parameter, self._path = index, ""
            found.append((entry.values.get(_NAME, ""), self.of(entry, by_value=True)))
        return found

    def of(self, owner: _DebugEntry, by_value: bool) -> CType:
        """The type that `owner` refers to."""
        layers, key = self._unwrapped(owner)
        by_value = by_value and all(layer.tag in (_CONST, _ARRAY) for layer in layers)
        axes = sum(len(layer.children) for layer in layers)
        self._path += "[0]" * axes
        if key is None:
            ctype = CType("void", Kind.VOID)
        elif self.entries[key].tag in _RECORDS:
            ctype = self._record(key, axes) if by_value else self._pointee(key)
        else:
            ctype = self._plain(key)
            if ctype.kind is Kind.ENUM and by_value and self._path:
                self.paths.setdefault(key, (self._parameter, self._path))
        for layer in reversed(layers):
            if layer.tag in _WRAPPERS:
                ctype = _WRAPPERS[layer.tag](ctype)
            for extent in reversed(layer.children):
                ctype = probe.array_of(ctype, extent.values.get(_COUNT, 0))
        return ctype

    def _unwrapped(self, owner: _DebugEntry) -> tuple[list[_DebugEntry], int | None]:
        """The const, pointer and array layers of a type, and what they wrap. None is void."""
        layers = []
        while (key := owner.values.get(_TYPE)) is not None:
            owner = self.entries[key]
            if owner.tag in (_ARRAY, *_WRAPPERS):
                layers.append(owner)
            elif owner.tag not in (_TYPEDEF, _VOLATILE, _RESTRICT):
                break
        return layers, key

    def _plain(self, key: int) -> CType:
        """A type that has no parts."""
        entry = self.entries[key]
        name, size = entry.values.get(_NAME, "<unnamed>"), entry.values.get(_SIZE, 0)
        if entry.tag == _ENUM:
            # The path may have led to a namesake in a derived class.
            if (asked := self._asked.get(key)) and (asked.kind, asked.size) == (Kind.ENUM, size):
                return dataclasses.replace(
                    asked, name=asked.name.removeprefix("const "), const=False
                )
            # Otherwise a guess will do, since either sign gives an enumerator the same bits.
            values = [child.values[_VALUE] for child in entry.children]
            is_narrow = size < 4 and min(values, default=0) >= 0  # mostly flags, which are unsigned
            sign = "u" * (is_narrow or max(values, default=0) >= 2 ** (8 * size - 1))
            name = "enum" if name.startswith("_Z") else name  # Scoped ones come mangled.
            return CType(name, Kind.ENUM, size, size, dtype=f"{sign}int{8 * size}")
        if entry.tag == _SUBROUTINE:
            return CType("void (...)", Kind.FOREIGN)
        return classify(name, size, size or 1, Kind.FOREIGN)

    def _named(self, entry: _DebugEntry) -> CType:
        """A record without its fields."""
        name, size = entry.values.get(_NAME, "<unnamed>"), entry.values.get(_SIZE, 0)
        natural = min(size & -size, 16) or 1  # No alignment is recorded; none is larger.
        if name.startswith("_Z"):  # NVRTC 12.8 mangles the names in a namespace.
            full = demangle(name)
            name = str(full._replace(base=full.base.rpartition("::")[2]))
        known = classify(self._namespace(entry) + name, size, natural, Kind.STRUCT)
        return classify(name, size, natural, Kind.STRUCT) if known.kind is Kind.STRUCT else known

    def _pointee(self, key: int) -> CType:
        """A record behind a pointer."""
        known = self._named(self.entries[key])
        if known.kind is not Kind.STRUCT:
            return known
        known = dataclasses.replace(known, uniform=self._uniform(key))
        if self._is_behind_pointer:  # No call can fill it, and it may well point to itself.
            return known
        if key not in self._pointees:
            self._pointees[key] = known
            # One that cannot be read, or nests too deep, still takes any array but of records.
            with contextlib.suppress(CompileError, LookupError, ValueError):
                whole = _Types(self.entries, {}, is_behind_pointer=True)._record(key, 0)
                self._pointees[key] = dataclasses.replace(
                    known, fields=whole.fields, view=whole.view
                )
        return self._pointees[key]

    def _uniform(self, key: int) -> CType | None:
        """The one type of all the numbers in a record, if it holds nothing else."""
        numbers: dict[str | None, CType] = {}
        queue, seen = [key], set()
        for part in queue:
            if part in seen:
                continue
            seen.add(part)
            entry = self.entries[part]
            if entry.tag in (_TYPEDEF, _VOLATILE, _CONST, _ARRAY):
                queue.append(entry.values[_TYPE])
                continue
            ctype = self._named(entry) if entry.tag in _RECORDS else self._plain(part)
            if ctype.kind is not Kind.STRUCT:
                numbers.setdefault(ctype.dtype, ctype.element or ctype)
            elif any(_BITS in member.values for member in entry.children):
                return None
            else:
                queue += [member.values[_TYPE] for member in _members(entry)]
        return numbers.popitem()[1] if len(numbers) == 1 and None not in numbers else None

    def _record(self, key: int, axes: int) -> CType:
        """A record by value, in an array that has so many `axes`."""
        if self._depth + axes + self._heights.setdefault(key, 1) > MOST_NESTING:
            outermost = self.entries[self._open[0]].values.get(_NAME, "A parameter")
            raise CompileError(
                f"{outermost} nests structs, unions, bases and arrays more than {MOST_NESTING} "
                "deep.\n  Flatten it, or take it through a pointer."
            )
        if key not in self._records:
            self._open.append(key)
            self._depth += axes + 1
            self._records[key] = self._with_fields(key)
            self._depth -= axes + 1
            self._open.pop()
        for outer in self._open[-1:]:
            self._heights[outer] = max(self._heights[outer], 1 + axes + self._heights[key])
        return self._records[key]

    def _with_fields(self, key: int) -> CType:
        entry, path = self.entries[key], self._path
        known, fields = self._named(entry), self._visible(_members(entry))
        lanes = [(field.name, field.ctype.dtype) for field in fields]
        is_plain = known.kind is Kind.VECTOR and not known.name.startswith("__")
        if is_plain and lanes != [(lane, known.dtype) for lane in "xyzw"[: known.count]]:
            # A namesake in another namespace.
            known = CType(known.name, Kind.STRUCT, known.size, known.align)
        # So may any other be, which for a parameter the probe knows.
        if views.family(known.name) != "mdspan":
            return dataclasses.replace(
                known, fields=fields, view=views.of_fields(known.name, fields)
            )
        asked = self._asked.get(key)
        if asked is None:
            self.paths.setdefault(key, (self._parameter, path))
        name = asked.name if asked and asked.size == known.size else None
        view = views.mdspan(name, sorted(self._parts(entry, 0), key=lambda part: part.offset))
        return dataclasses.replace(known, fields=fields, view=view)

    def _parts(self, record: _DebugEntry, offset: int) -> Iterator[Field]:
        """All that a record holds but other records, whether or not a name selects it."""
        for member in _members(record):
            field = self._field(member)
            layers, key = self._unwrapped(member)
            if key and self.entries[key].tag in _RECORDS and not layers:
                yield from self._parts(self.entries[key], offset + field.offset)
            else:
                yield Field("", offset + field.offset, field.ctype)

    def _visible(self, members: list[_DebugEntry]) -> tuple[Field, ...]:
        """Those that a name alone selects, as in C++: not the ones that two bases have."""
        own: dict[str, Field] = {}
        inherited: list[Field] = []
        for member in members:
            field = self._field(member)
            moved = [
                dataclasses.replace(f, offset=field.offset + f.offset) for f in field.ctype.fields
            ]
            if member.tag == _INHERITANCE or field.name.startswith(("__b_", "__v_")):
                inherited += moved
            else:  # An unnamed struct or union lends its own fields.
                own |= {each.name: each for each in ([field] if field.name else moved)}
        counts = Counter(field.name for field in inherited)
        visible = {field.name: field for field in inherited if counts[field.name] == 1} | own
        return tuple(sorted(visible.values(), key=lambda field: field.bits.start))

    def _namespace(self, entry: _DebugEntry) -> str:
        while True:
            first = next((child for child in entry.children if child.tag == _MEMBER), entry)
            name = first.values.get(_NAME, "")
            if not name.startswith("__b_"):
                return _NAMESPACES.get(name, "")
            entry = self.entries[first.values[_TYPE]]

    def _field(self, member: _DebugEntry) -> Field:
        values, outer = member.values, self._path
        name, offset = values.get(_NAME, ""), values[_OFFSET]
        if name and not name.startswith(("__b_", "__v_")):
            self._path += f".{name}"
        ctype, self._path = self.of(member, by_value=True), outer
        if isinstance(offset, bytes):
            offset = _Bytes(offset, 1).leb128()
        if _BITS not in values:
            return Field(name, offset, ctype)
        # It is counted from the top of a word, and is negative if a packed field runs past that.
        from_top = (values[_BIT_OFFSET] + 2**63) % 2**64 - 2**63
        start = 8 * (offset + values[_SIZE]) - from_top - values[_BITS]
        # An enumerator may need the bit that would be the sign, as in `enum {a, b, c, d} e : 2`.
        enumerators = self._enumerators(member)
        if enumerators and min(enumerators) >= 0 and max(enumerators) >> values[_BITS] - 1:
            ctype = dataclasses.replace(ctype, dtype=f"uint{8 * ctype.size}")
        return Field(name, start // 8, ctype, values[_BITS], start % 8)

    def _enumerators(self, member: _DebugEntry) -> list[int]:
        _, key = self._unwrapped(member)
        return [child.values[_VALUE] for child in self.entries[key].children] if key else []


def _members(record: _DebugEntry) -> list[_DebugEntry]:
    """Its bases, and the data members that are not static."""
    members = (child for child in record.children if child.tag in (_MEMBER, _INHERITANCE))
    return [member for member in members if _OFFSET in member.values]
