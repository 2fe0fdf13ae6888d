"""Completes a kernel's template arguments from the dtypes of its arrays."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence

from jaxkern._compile import dtypes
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
_Finding = tuple[str, str, str]  # a template parameter, its dtype, and the argument that says so


def describe(name: str, head: Head) -> str:
    """The template's name with its parameters."""
    slots = (f"{join(slot.type)} {slot.name}".strip() for slot in head.template or ())
    return f"{name}<{', '.join(slots)}>"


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
        why = " Types are deduced only from the arrays of a launch, never from scalars."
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
    unknown = {slot.name for slot in open_}
    found: dict[str, list[_Finding]] = {}
    for index, slot in enumerate(head.slots):
        named = args[index] if index < len(args) else kwargs.get(slot.name)
        for hint in args[index:] if slot.is_pack else [named]:
            pattern = tuple(token for token in slot.type if token != "...")
            for finding in _match(scan, pattern, hint, slot.name or f"parameter {index + 1}", 0):
                if finding[0] in unknown:
                    found.setdefault(finding[0], []).append(finding)
    arguments = list(explicit)
    while found:
        slot = open_[len(arguments) - len(explicit)]
        if findings := found.pop(slot.name, None):
            if not slot.is_pack:
                _check_agreement(describe(name, head), findings)
            arguments += [DType(f[1]) for f in (findings if slot.is_pack else findings[:1])]
        elif slot.default is not None:
            arguments.append(_default(scan, name, head, slot, arguments))
        else:
            break
    check_complete(name, head, len(arguments), deduced=found)
    return tuple(arguments)


def _check_agreement(template: str, findings: list[_Finding]) -> None:
    parameter, dtype, where = findings[0]
    for _, other, elsewhere in findings:
        if other != dtype:
            raise ArgumentError(
                f"{template}: `{parameter}` is {dtype} according to `{where}`, but {other} "
                f"according to `{elsewhere}`. Cast one of them with astype, or give the kernel a "
                "type parameter for each."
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
    return text.replace("cuda::std::complex", "thrust::complex") if is_cupy else text


def _wants_pytorch(scan: Scan, dtype: str) -> bool:
    """An extension gets PyTorch's types, unless that would pass by its code for CUDA's own."""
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
            yield name, hint.dtype, where
        elif name == "complex" and len(arguments) == 1 and hint.dtype in _PARTS:
            yield join(arguments[0]), _PARTS[hint.dtype], where
    elif isinstance(hint, ArrayHint):
        yield from _match(scan, pattern, hint.fields, where, depth)
    elif isinstance(hint, Mapping) and depth < _MAX_DEPTH:
        name, arguments = _template_id(pattern)
        head = scan.class_head(name) if arguments else None
        if head is None and arguments and "PackedTensorAccessor" in name:
            yield from _match(scan, (*arguments[0], "*"), hint.get("data_"), where, depth)
        if head is None or head.template is None:
            return
        own = {slot.name for slot in head.template}
        members = [(slot.type, hint.get(slot.name), f"{where}.{slot.name}") for slot in head.slots]
        for inner, value, path in members + [(base, hint, where) for base in head.bases]:
            if not own.isdisjoint(inner):
                yield from _match(scan, _filled(inner, head, arguments), value, path, depth + 1)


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
