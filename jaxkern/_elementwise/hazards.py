"""Finds template code that would compile for dual numbers, but mean something else for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from jaxkern._source.declarations import Declaration, Role
from jaxkern._source.scan import Scan
from jaxkern._source.tokens import join

_CAST = r"(?:(?<![\w>] )|(?<=return ))\( [\w :]+ [*&] \)"  # to a pointer or a reference
_BITS = rf"reinterpret_cast|union|(__builtin_)?memcpy|void (const )?\*|{_CAST}"
_COUNT = r"sizeof \( [^()]+ \) / sizeof \( [^()]+ \)"  # of an array's elements, which is harmless
_TRAITS = r"is_(same|arithmetic|signed|scalar|fundamental|class|convertible)(_v)?|same_as"
_FLOATS = {"float", "double"}


def hazard(scan: Scan, name: str) -> str | None:
    """Why the function `name` cannot be trusted with dual numbers, if it cannot."""
    for declaration, namesakes in _reachable_templates(scan, name):
        if reason := _in_text(scan, declaration) or _in_namesakes(scan, namesakes):
            return f"`{declaration.name}` {reason}"
    return None


def _reachable_templates(scan: Scan, name: str) -> Iterator[tuple[Declaration, list[Declaration]]]:
    """Only a template, or a member of a class, can come to see the float type."""
    named = defaultdict(list)
    for declaration in scan.outline.declarations:
        named[declaration.name].append(declaration)
    queue = scan.overloads(name)
    for declaration in queue:
        if declaration.template or any(member.template for member in declaration.members):
            yield declaration, named[declaration.name]
            words = dict.fromkeys(scan.stream.texts[declaration.first : declaration.stop])
            found = (d for word in words for d in named.get(word, ()) if not d.is_kernel)
            queue += [d for d in found if d not in queue]


def _in_text(scan: Scan, declaration: Declaration) -> str | None:
    text = re.sub(_COUNT, "", " ".join(scan.stream.texts[declaration.first : declaration.stop]))
    if match := re.search(rf"(?<!\w)({_BITS})(?!\w)", text):
        return f"may read the bits of a number, with `{join(match[0].split())}`"
    if match := re.search(rf"\b({_TRAITS}|sizeof(?! \.\.\.))\b", text):
        return f"asks which type it has, with `{match[0]}`"
    return None


def _in_namesakes(scan: Scan, namesakes: list[Declaration]) -> str | None:
    """A dual number would take the general template where a float takes the special case."""
    for other in namesakes:
        is_overload = other.role is Role.FUNCTION and other.template is None
        if (other.specialized or is_overload) and not (other.is_instantiation or other.is_kernel):
            stop = other.body.start if other.body else other.stop
            words = scan.stream.texts[other.first : stop]
            if not _FLOATS.isdisjoint(words[words.index(other.name) :]):
                return "has a special case for float or double"
    return None
