"""Learns the layout of structs such as `glm::vec3` while their kernel is compiled.

Any other layout takes a second compilation, with debug information. That reads all headers again,
since it can share no precompiled ones, and so doubles the time of a source with heavy headers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jaxkern._compile import probe
from jaxkern._source.scan import Scan
from jaxkern._toolchain import precompiled
from jaxkern._types import CType, Field, Kind, Parameter

HEADER = "jaxkern/lanes.h"
_NAMES = "xyzw"


def is_worth_asking(scan: Scan) -> bool:
    """Whether the question costs much less than the compilation that it may save."""
    return bool(scan.stream.skimmed or precompiled.heavy_headers(scan.stream.foreign))


def question(kernel: str) -> str:
    """It needs `HEADER`."""
    return f"&__jk::__answer<__jk::__describe<decltype(__jk::__lanes_of({kernel}))>>"


def parameters(
    scan: Scan, name: str, types: Sequence[CType], answer: str
) -> tuple[Parameter, ...] | None:
    """A kernel's parameters, if the text gives their names, and the `answer` all their structs."""
    names, members = scan.parameter_names(name) or [], probe.read_types(answer)
    # A union of the source's own may put other types over the lanes, which an array may then have.
    if len(names) != len(types) or "union" in scan.stream.texts:
        return None
    found = []
    for index, ctype in enumerate(types):
        if ctype.kind is Kind.POINTER and ctype.element and ctype.element.kind is Kind.STRUCT:
            struct = _filled(ctype.element, members[4 * index : 4 * index + 4])
            if struct is None:
                return None
            ctype = replace(ctype, element=struct)
        elif _reaches_struct(ctype):
            return None
        found.append(Parameter(names[index], ctype))
    return tuple(found)


def _reaches_struct(ctype: CType) -> bool:
    return ctype.kind is Kind.STRUCT or bool(ctype.element and _reaches_struct(ctype.element))


def _filled(struct: CType, members: Sequence[CType]) -> CType | None:
    """The struct with its fields, if they are numbers of one type that leave room for no other."""
    fields = [
        Field(name, member.count - 1, member.element)
        for name, member in zip(_NAMES, members, strict=True)
        if member.element
    ]
    fields.sort(key=lambda field: field.offset)
    if len({field.ctype for field in fields}) != 1:
        return None
    lane = fields[0].ctype
    if lane.kind is not Kind.SCALAR or lane.const:
        return None
    ends = [field.offset + lane.size for field in fields]
    is_full = [0, *ends] == [*(field.offset for field in fields), struct.size]
    return replace(struct, fields=tuple(fields), uniform=lane) if is_full else None
