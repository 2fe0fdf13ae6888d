"""Finds template code that would compile for dual numbers, but mean something else for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from jaxkern._source.declarations import Declaration, Role
from jaxkern._source.heads import head
from jaxkern._source.scan import Scan

_CASTS = r"(?<![\w>] )\( [\w :]+ (\* \) (\( )?&|& \))|return \( [\w :]+ & \)"  # (int*)&x, (int&)x
_BITS = rf"reinterpret_cast|union|(__builtin_)?memcpy|{_CASTS}"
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
    texts = scan.stream.texts
    text = " ".join(texts[declaration.first : declaration.stop])
    if match := re.search(rf"(?<!\w)({_BITS})(?!\w)", text):
        return f"may read the bits of a number, with `{match[0]}`"
    owners = [declaration, *declaration.members]
    slots = (s for owner in owners if owner.template for s in head(texts, owner).template or ())
    types = "|".join(re.escape(slot.name) for slot in slots if slot.is_type and slot.name)
    sizes = rf"(?<!/ )sizeof \( (?:{types}) \)|sizeof \( \w+ \) [=!<>]"
    if match := re.search(rf"(?<!\w)({_TRAITS})(?!\w)|{sizes}", text):
        return f"asks which type it has, with `{match[0].replace(' ', '').rstrip('=!<>')}`"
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
