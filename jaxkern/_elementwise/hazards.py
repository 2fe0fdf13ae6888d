"""Finds template code that would compile for dual numbers, but mean something else for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from jaxkern._source.declarations import Category, Declaration
from jaxkern._source.scan import Scan
from jaxkern._source.tokens import join

_OPERAND = r"(?! (?:[{;=]|->|const\b|noexcept\b))"  # These follow parameters, and no cast.
_CAST = rf"\( [\w :]+(?: < [\w :,]+ >)? [*&] (?:const )?\){_OPERAND}"  # to a pointer or a reference
_ADDRESS = r'(?:size_t|u?intptr_t|u?int64_t|long|"l") [()] &'  # taken as an integer
_UNTYPED = r"void (?:(?:const|volatile) )*\*"
_BITS = rf"reinterpret_cast|union|(?:__builtin_)?memcpy|{_UNTYPED}|{_CAST}|{_ADDRESS}"
_COUNT = r"sizeof \( [^()]+ \) / sizeof \( [^()]+ \)"  # of an array's elements, which is harmless
_TRAITS = r"is_(same|arithmetic|signed|scalar|fundamental|class|convertible)(_v)?|same_as"


def hazard(scan: Scan, name: str) -> str | None:
    """Why the function `name` cannot be trusted with dual numbers, if it cannot."""
    floats = _with_aliases(scan, {"float", "double"})
    pointers = "|".join(sorted(_with_aliases(scan, {"*", "&"}) - {"*", "&"}))
    bits = _BITS + rf"|\( (?:{pointers}) \){_OPERAND}|(?:{pointers}) \( &" * bool(pointers)
    for declaration, namesakes in _reachable(scan, name):
        text = re.sub(_COUNT, "", " ".join(_words(scan, declaration)))
        is_template = declaration.template or any(m.template for m in declaration.members)
        # Other code never sees the float type, but may be handed a number's address.
        if match := re.search(rf"(?<!\w)({bits if is_template else _UNTYPED})(?!\w)", text):
            reason = f"may read the bits of a number, with `{join(match[0].split())}`"
        elif not is_template:
            continue
        elif match := re.search(rf"\b({_TRAITS}|sizeof(?! \.\.\.))\b", text):
            reason = f"asks which type it has, with `{match[0]}`"
        elif any(_is_special_case(scan, other, floats) for other in namesakes):
            reason = "has a special case for float or double"
        else:
            continue
        return f"`{declaration.name}` {reason}"
    return None


def _words(scan: Scan, declaration: Declaration) -> list[str]:
    return scan.stream.texts[declaration.first : declaration.stop]


def _with_aliases(scan: Scan, words: set[str]) -> set[str]:
    """The words, and the type aliases that are spelt with them."""
    for declaration in scan.outline.declarations:
        text = _words(scan, declaration)
        if text and text[0] in ("typedef", "using") and "{" not in text and words & set(text):
            words = words | set(declaration.names)
    return words


def _reachable(scan: Scan, name: str) -> Iterator[tuple[Declaration, list[Declaration]]]:
    """What the function may use, each with its namesakes. A class brings its operators."""
    named, operators = defaultdict(list), defaultdict(list)
    for declaration in scan.outline.declarations:
        if declaration.name == "operator":
            for word in set(_words(scan, declaration)):
                operators[word].append(declaration)
        elif not declaration.is_kernel:
            named[declaration.name].append(declaration)
    queue = scan.overloads(name)
    for declaration in queue:
        yield declaration, named[declaration.name]
        found = [d for word in _words(scan, declaration) for d in named.get(word, ())]
        found += operators[declaration.name] if declaration.category is Category.CLASS else []
        queue += [d for d in dict.fromkeys(found) if d not in queue]


def _is_special_case(scan: Scan, other: Declaration, floats: set[str]) -> bool:
    """A dual number would take the general template where a float takes the special case."""
    is_overload = other.category is Category.FUNCTION and other.template is None
    if not (other.specialized or is_overload) or other.is_instantiation:
        return False
    words = scan.stream.texts[other.first : other.body.start if other.body else other.stop]
    return not floats.isdisjoint(words[words.index(other.name) :])
