"""Completes a kernel's template arguments from the dtypes and shapes of its arrays."""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxkern._compile import dtypes, views
from jaxkern._compile.base import ArrayHint, DType, Hint
from jaxkern._errors import ArgumentError
from jaxkern._source.heads import Declarator, Head
from jaxkern._source.scan import Scan
from jaxkern._source.tokens import join, nesting, split, split_list

_MAX_DEPTH = 16
_PARTS = {"complex64": "float32", "complex128": "float64"}
_HALVES = {  # PyTorch's name, then CUDA's
    "float16": ("Half", "__half", "half"),
    "bfloat16": ("BFloat16", "__nv_bfloat16", "nv_bfloat16"),
}

TemplateArgument = DType | str
_Pattern = tuple[str, ...]


class _Evidence(enum.IntEnum):
    """How an argument bears on a template parameter. Only the strongest kind counts."""

    USUAL = 0  # It leaves it open, and this value suits any array.
    POINTER = 1  # It is an array for a parameter of that very type, which may yet be a scalar's.
    ELEMENT = 2  # Its dtype or its shape says.


class _Finding(NamedTuple):
    """What the argument `where` says of the template parameter `name`."""

    name: str
    value: TemplateArgument
    where: str
    evidence: _Evidence = _Evidence.ELEMENT
    array: ArrayHint | None = None  # that a pointer is for


def describe(name: str, head: Head) -> str:
    """The template's name with its parameters."""
    slots = (f"{join(slot.type)} {slot.name}".strip() for slot in head.template or ())
    return f"{name}<{', '.join(slots)}>"


def beside(name: str, head: Head, declaration: str) -> str:
    """A class or an alias in the namespace of the function `name`, with its template parameters."""
    if head.template is not None:
        slots: list[str] = []
        may_default = True  # Unlike a function's, only the last ones may.
        for slot in reversed(head.template):
            may_default &= slot.default is not None or slot.is_pack
            default = ("=", *slot.default) if slot.default and may_default else ()
            slots.insert(0, " ".join((*slot.type, slot.name, *default)))
        declaration = f"template <{', '.join(slots)}> {declaration}"
    for namespace in reversed(name.split("::")[:-1]):
        declaration = f"namespace {namespace} {{ {declaration} }}"
    return declaration + "\n"


def neighbour(name: str, head: Head, declared: str, arguments: Sequence[str]) -> str:
    """The full name of what `beside` has `declared`, for the function's template arguments."""
    full = "::".join((*name.split("::")[:-1], declared))
    return full if head.template is None else f"{full}<{', '.join(arguments)}>"


def split_arguments(text: str) -> list[str]:
    """The arguments in the text between a template's angle brackets."""
    return [" ".join(tokens) for tokens in split_list(split(text))]


def check_explicit(name: str, head: Head, arguments: Sequence[TemplateArgument]) -> None:
    """Refuses too many arguments, and a type or a number in the place of the other."""
    if head.template is None:
        raise ArgumentError(
            f"{name} is not a template, so it takes no arguments in [...].\n"
            f"  A launch's sizes go in parentheses: {name}(grid, block)(arguments)."
        )
    if len(arguments) > len(head.template) and not any(slot.is_pack for slot in head.template):
        raise ArgumentError(
            f"{describe(name, head)} takes {len(head.template)} template arguments, "
            f"but got {len(arguments)}."
        )
    for slot, argument in zip(head.template, arguments, strict=False):
        is_value = isinstance(argument, str) and (
            argument.lstrip("-(")[:1].isdigit() or argument in ("true", "false")
        )
        takes_value = slot.type[-1:] in (("int",), ("bool",), ("unsigned",), ("size_t",), ("auto",))
        if (slot.is_type and is_value) or (takes_value and isinstance(argument, DType)):
            got = argument if isinstance(argument, str) else f"the dtype {argument.name}"
            wanted = "a dtype or a C++ type" if slot.is_type else "a value"
            raise ArgumentError(
                f"{describe(name, head)}: `{slot.name}` takes {wanted}, but got {got}."
            )


def check_complete(name: str, head: Head, given: int, deduced: Container[str] = ()) -> None:
    """Refuses a template that lacks an argument."""
    rest = (head.template or ())[given:]
    lacking = [s for s in rest if s.default is None and not s.is_pack and s.name not in deduced]
    if lacking:
        names = ", ".join(f"`{slot.name or join(slot.type)}`" for slot in lacking)
        example = ", ".join(
            "jnp.float32" if s.is_type else s.name or "..."
            for s in head.template or ()
            if s.default is None
        )
        why = (
            " Types are deduced only from the arrays of a launch, never from scalars, and from an "
            "output only if it has a dtype."
        )
        raise ArgumentError(
            f"{describe(name, head)} is a template, and nothing gives {names}."
            f"{why * any(slot.is_type for slot in lacking)} "
            f"Give the leading arguments in brackets: {name}[{example}]."
        )


def deduce(
    scan: Scan,
    name: str,
    head: Head,
    explicit: Sequence[TemplateArgument],
    args: Sequence[Hint],
    kwargs: Mapping[str, Hint],
) -> tuple[TemplateArgument, ...]:
    """The `explicit` arguments, then all up to the last one that the arrays give."""
    open_ = (head.template or ())[len(explicit) :]
    unknown = {slot.name: slot for slot in open_}
    found: dict[str, list[_Finding]] = {}
    for index, slot in enumerate(head.slots):
        named = args[index] if index < len(args) else kwargs.get(slot.name)
        for hint in args[index:] if slot.is_pack else [named]:
            pattern = tuple(token for token in slot.type if token != "...")
            for finding in _match(scan, pattern, hint, slot.name or f"parameter {index + 1}", 0):
                if finding.name in unknown and _counts(finding, unknown[finding.name]):
                    found.setdefault(finding.name, []).append(finding)
    arguments = list(explicit)
    while found:
        slot = open_[len(arguments) - len(explicit)]
        if findings := found.pop(slot.name, None):
            strongest = max(finding.evidence for finding in findings)
            findings = [finding for finding in findings if finding.evidence == strongest]
            for group in [[finding] for finding in findings] if slot.is_pack else [findings]:
                _check_agreement(describe(name, head), group)
                arguments.append(_argument(scan, group))
        elif slot.default is not None:
            arguments.append(_default(scan, name, head, slot, arguments))
        else:
            break
    check_complete(name, head, len(arguments), deduced=found)
    return tuple(arguments)


def _counts(finding: _Finding, slot: Declarator) -> bool:
    """A default stands against a guess. A bare array may be the value of a default float4."""
    if slot.default is None or finding.evidence is _Evidence.ELEMENT:
        return True
    return finding.array is not None and (finding.array.marked or slot.default[-1:] == ("*",))


def _argument(scan: Scan, findings: list[_Finding]) -> TemplateArgument:
    if findings[0].evidence is not _Evidence.POINTER:
        return findings[0].value
    is_written = any(finding.array and finding.array.written for finding in findings)
    return f"{'' if is_written else 'const '}{spell(scan, findings[0].value)}*"


def _check_agreement(template: str, findings: list[_Finding]) -> None:
    first = findings[0]
    for other in findings:
        if other.value != first.value:
            one, two = (getattr(finding.value, "name", finding.value) for finding in (first, other))
            fix = "Cast one of them with astype, or give the kernel a type parameter for each."
            raise ArgumentError(
                f"{template}: `{first.name}` is {one} according to `{first.where}`, but {two} "
                f"according to `{other.where}`. "
                + (fix if isinstance(first.value, DType) else "Check their shapes.")
            )


def _default(
    scan: Scan, name: str, head: Head, slot: Declarator, earlier: Sequence[TemplateArgument]
) -> str:
    """The default of `slot`, as text that means the same outside the template and its namespace."""
    values = {}
    for other, argument in zip(head.template or (), earlier, strict=False):
        text = spell(scan, argument)
        is_compound = not other.is_type and not re.fullmatch(r"[\w:]+", text)
        values[other.name] = f"({text})" if is_compound else text
    scope = tuple(name.split("::")[:-1])
    return " ".join(
        token if before in ("::", ".", "->") else values.get(token) or scan.qualify(token, scope)
        for before, token in itertools.pairwise(("", *(slot.default or ())))
    )


def spell(scan: Scan, argument: TemplateArgument) -> str:
    """A template argument as C++ text for this source."""
    if isinstance(argument, str):
        tokens = split(argument)
        closes_early = (
            any(not depth and t == ">" for depth, t in nesting(tokens)) and "<" not in tokens
        )
        return f"({argument})" if closes_early else argument
    text = dtypes.spell(argument.name, pytorch=_wants_pytorch(scan, argument.name))
    is_cupy = "cupy/complex.cuh" in scan.stream.foreign
    return text.replace("cuda::std::complex", "thrust::complex") if is_cupy else scan.spell(text)


def _wants_pytorch(scan: Scan, dtype: str) -> bool:
    """An extension gets PyTorch's types, unless that would pass by its code for CUDA's own."""
    if dtype.startswith("float8"):
        return scan.uses_pytorch and dtype.capitalize() in scan.stream.texts
    if not scan.uses_pytorch or dtype not in _HALVES:
        return scan.uses_pytorch
    theirs, *own = _HALVES[dtype]
    is_dispatched = any(token.startswith("AT_DISPATCH") for token in scan.stream.texts)
    return is_dispatched or scan.specializes_for([theirs]) or not scan.specializes_for(own)


def _match(scan: Scan, pattern: _Pattern, hint: Hint, where: str, depth: int) -> Iterator[_Finding]:
    """What an argument says about the names in its parameter's type."""
    if depth < _MAX_DEPTH and (aliased := _without_alias(scan, pattern)):
        yield from _match(scan, aliased, hint, where, depth + 1)
    elif isinstance(hint, ArrayHint) and pattern[-1:] == ("*",):
        name, arguments = _template_id(tuple(token for token in pattern if token != "*"))
        if not arguments and name == pattern[0]:
            yield _Finding(name, DType(hint.dtype), where)
        elif name == "complex" and len(arguments) == 1 and hint.dtype in _PARTS:
            yield _Finding(join(arguments[0]), DType(_PARTS[hint.dtype]), where)
    elif isinstance(hint, ArrayHint) and len(pattern) == 1:
        if hint.shape or hint.marked:  # Any other is a traced number.
            yield _Finding(pattern[0], DType(hint.dtype), where, _Evidence.POINTER, hint)
    elif isinstance(hint, ArrayHint):
        name, arguments = _template_id(pattern)
        if arguments and views.family(name):
            yield from _match(scan, (*arguments[0], "*"), hint, where, depth + 1)
            yield from _match_view(pattern, hint.shape, where)
        else:  # It may be a copy of a view, or derive from one.
            fields = {"data_": hint, "data": hint, **(hint.fields or {})}
            yield from _match(scan, pattern, fields, where, depth)
    elif isinstance(hint, Mapping) and depth < _MAX_DEPTH:
        name, arguments = _template_id(pattern)
        head = scan.class_head(name) if arguments else None
        if head is None and arguments and views.family(name):
            data = hint.get("data_") or hint.get("data")
            yield from _match(scan, (*arguments[0], "*"), data, where, depth)
            if isinstance(data, ArrayHint):  # Other fields may give it another shape.
                findings = _match_view(pattern, data.shape, where)
                yield from (each for each in findings if each.evidence is _Evidence.USUAL)
        if head is None or head.template is None:
            return
        own = {slot.name for slot in head.template}
        members = [(slot.type, hint.get(slot.name), f"{where}.{slot.name}") for slot in head.slots]
        for inner, value, path in members + [(base, hint, where) for base in head.bases]:
            if not own.isdisjoint(inner):
                yield from _match(scan, _filled(inner, head, arguments), value, path, depth + 1)


def _match_view(pattern: _Pattern, shape: tuple[int, ...], where: str) -> Iterator[_Finding]:
    """What an array says about the arguments of a view after the first: its sizes and its rank."""
    name, (_, *arguments) = _template_id(pattern)
    family = views.family(name)

    def fact(tokens: list[str], value: int) -> _Finding:
        return _Finding(join(tokens), str(value), where)

    def usual(tokens: list[str], value: TemplateArgument) -> _Finding:
        return _Finding(join(tokens), value, where, _Evidence.USUAL)

    if family == "span":
        yield from (fact(tokens, math.prod(shape)) for tokens in arguments[:1])
    elif family == "TensorInfo":
        yield from (usual(tokens, DType("int64")) for tokens in arguments[:1])
    elif family == "accessor":
        yield from (fact(tokens, len(shape)) for tokens in arguments[:1])
        yield from (usual(tokens, DType("int64")) for tokens in arguments[2:3])
    elif arguments:
        extents = f"cuda::std::dextents<size_t, {len(shape)}>"
        yield _Finding(join(arguments[0]), extents, where)
        yield from (usual(tokens, "cuda::std::layout_right") for tokens in arguments[1:2])
        kind, inner = _template_id(tuple(arguments[0]))
        if kind in ("extents", "dextents") and inner:
            yield usual(inner[0], DType("int64"))
            yield from map(fact, inner[1:], shape if kind == "extents" else [len(shape)])


def _without_alias(scan: Scan, pattern: _Pattern) -> _Pattern | None:
    """What `Alias<T>` or `Alias<T>*` stands for, if it is an alias template."""
    stars = ("*",) * (pattern[-1:] == ("*",))
    name, arguments = _template_id(pattern[: len(pattern) - len(stars)])
    head = scan.alias_head(name) if arguments else None
    return None if head is None else _filled(head.slots[0].type, head, arguments) + stars


def _filled(pattern: _Pattern, head: Head, arguments: list[list[str]]) -> _Pattern:
    """The pattern with `arguments` in place of the template parameters of `head`."""
    names = [slot.name for slot in head.template or ()]
    values = {name: ["?"] for name in names} | dict(zip(names, arguments, strict=False))
    return tuple(part for token in pattern for part in values.get(token, [token]))


def _template_id(pattern: _Pattern) -> tuple[str, list[list[str]]]:
    """The unqualified name and the arguments of `a::b<c, d>`."""
    if "<" not in pattern or pattern[-1] != ">":
        return "".join(pattern[-1:]), []
    at = pattern.index("<")
    return pattern[at - 1], split_list(pattern[at + 1 : -1])
