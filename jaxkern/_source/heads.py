"""Reads the names in parameter lists. What type a name has is for the compiler to say."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxkern._source.declarations import ATTRIBUTES, TYPE_WORDS, Category, Declaration
from jaxkern._source.tokens import CLOSERS, OPENERS, is_name, nesting, split_list, words

_QUALIFIERS = words("""
    const volatile __restrict__ __restrict restrict __grid_constant__ register struct enum union
    mutable public private protected virtual
""")


class Declarator(NamedTuple):
    """A parameter of a function or a template, or a data member. `type` has no qualifiers."""

    name: str
    type: tuple[str, ...]
    default: tuple[str, ...] | None

    @property
    def is_pack(self) -> bool:
        return self.type[-1:] == ("...",)

    @property
    def is_type(self) -> bool:
        return self.type in (("class",), ("typename",), ("class", "..."), ("typename", "..."))


class Head(NamedTuple):
    """What deduction needs of a function, or of a class with its data members as `slots`."""

    template: tuple[Declarator, ...] | None
    slots: tuple[Declarator, ...]
    bases: tuple[tuple[str, ...], ...] = ()


def head(texts: list[str], declaration: Declaration) -> Head:
    """The head of a function, a class, or an alias, whose one slot is what it stands for."""
    template = None
    if (span := declaration.template) is not None:
        closing = [">"] * (texts[span.stop : span.stop + 1] == [">>"])
        template = _slots(texts[span.start : span.stop] + closing)
    if declaration.category is Category.FUNCTION:
        return Head(
            template, _slots(texts[declaration.parameters.start : declaration.parameters.stop])
        )
    if "using" in declaration.words:
        return Head(template, (_slot(texts[declaration.bases.start : declaration.stop - 1]),))
    members = [
        m for m in declaration.members if m.category is Category.OTHER and "static" not in m.words
    ]
    fields = [slot for m in members for slot in _members(texts[m.first : m.stop - 1])]
    bases = _slots(texts[declaration.bases.start : declaration.bases.stop])
    return Head(template, tuple(fields), tuple(base.type for base in bases))


def without_defaults(texts: list[str], function: Declaration) -> list[list[str]]:
    """The tokens of each parameter, as they may stand in a pointer to the function."""
    items = _parameters(texts[function.parameters.start : function.parameters.stop])
    kept = (itertools.takewhile(lambda pair: pair != (0, "="), nesting(item)) for item in items)
    return [[token for _, token in pairs if token != "__grid_constant__"] for pairs in kept]


def same_function(texts: list[str], one: Declaration, other: Declaration) -> bool:
    """Whether two declarations of a name are written with the same types."""

    def types(function: Declaration) -> list[tuple[object, ...]]:
        found = head(texts, function)
        own = {slot.name: index for index, slot in enumerate(found.template or ())}
        return [
            (_points_to_const(tokens), *(own.get(token, token) for token in slot.type))
            for slot, tokens in zip(found.slots, without_defaults(texts, function), strict=False)
        ]

    return types(one) == types(other)


def _points_to_const(tokens: list[str]) -> bool:
    return "const" in tokens and not {"*", "&", "[", ">"}.isdisjoint(
        tokens[tokens.index("const") :]
    )


def parameter_names(tokens: list[str]) -> list[str]:
    """The names in a parameter list. A pack has none, nor has what may be a macro of CUDA's."""
    return ["" if s.is_pack or s.name.startswith("__") else s.name for s in _slots(tokens)]


def _slots(tokens: list[str]) -> tuple[Declarator, ...]:
    return () if tokens == ["void"] else tuple(map(_slot, _parameters(tokens)))


def _parameters(tokens: list[str]) -> list[list[str]]:
    """The items of a list, where the `<` in `int a = N < 2, int b = 3` opens no brackets."""
    items, done = split_list(tokens), []
    while items:
        item = items.pop(0)
        is_crowded = item.count("=") > 1
        commas = (i for i, token in enumerate(item) if is_crowded and token == ",")
        at = next((i for i in commas if _starts_parameter(item, i)), len(item))
        done.append(item[:at])
        items[:0] = split_list(item[at + 1 :])
    return done


def _starts_parameter(item: list[str], comma: int) -> bool:
    """Whether a declaration with a default follows the comma, outside any brackets but angles."""
    if sum((token in OPENERS) - (token in CLOSERS) for token in item[:comma]):
        return False
    ends = (t for depth, t in nesting(item[comma + 1 :]) if not depth and t in ("=", ",", "<", ">"))
    before = list(itertools.takewhile("=".__ne__, ends))
    return "=" in item[comma:] and before == ["<", ">"] * (len(before) // 2)


def _members(tokens: Sequence[str]) -> list[Declarator]:
    """The members of `T *a, *b`, which share the type before the first star."""
    items = split_list(tokens)
    first = [_slot(item) for item in items[:1]]
    shared = [token for slot in first for token in slot.type if token != "*"]
    return first + [_slot(shared + item) for item in items[1:]]


def _slot(tokens: Sequence[str]) -> Declarator:
    kept: list[str] = []
    default, name_at, hidden = None, -1, False
    nested = list(nesting(tokens))
    for index, (depth, token) in enumerate(nested):
        following = nested[index + 1][1] if index + 1 < len(nested) else ""
        if not depth and token == "=":
            default = tuple(text for _, text in nested[index + 1 :])
            break
        if not depth and (token in ATTRIBUTES or token in ("[", "{")):
            hidden = True
            kept += ["*"] * (token == "[" and following != "[")
        elif hidden:
            hidden = bool(depth) or token not in (")", "]", "}")
        elif token not in _QUALIFIERS:
            follows_type = kept and kept[-1] != "::" and following not in ("::", "<", "(")
            if not depth and follows_type and is_name(token) and token not in TYPE_WORDS:
                name_at = len(kept)
            kept.append(token)
    # In `MACRO Type* ` or `Type (*f)(int)`, what looked like a name is not the last word.
    last = max((i for i, (_, t) in enumerate(nested) if kept and t == kept[name_at]), default=0)
    is_last = last + 1 >= len(nested) or nested[last + 1][1] in ("=", "[", "{", "__attribute__")
    name = kept.pop(name_at) if name_at >= 0 and (is_last or default is not None) else ""
    return Declarator(name, tuple(kept), default)
