"""Adds to the probe's types what takes further compilations: all that is inside structs."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

from jaxkern._compile import probe
from jaxkern._compile.program import SourceProgram
from jaxkern._errors import CompileError
from jaxkern._source.declarations import Category
from jaxkern._types import CType, Kind, Parameter

_DEBUG = ["--device-debug"]
_MEMBERS = '#include "jaxkern/members.h"\n'


def parameters(
    program: SourceProgram, name: str, expression: str, types: Sequence[CType]
) -> tuple[Parameter, ...]:
    """Plain names are read from the text. Any others, and layouts, take a debug compilation."""
    names = program.scan.parameter_names(name) or []
    is_enough = len(names) == len(types) and all(t.kind is not Kind.STRUCT for t in types)
    if is_enough and not any(map(_reaches_struct, types)):
        return tuple(map(Parameter, names, types))
    from jaxkern._compile import dwarf

    result = program.run([expression, probe.trivial_parameters(expression)], ["PTX"], _DEBUG)
    if not result.ok and is_enough:  # Only a warning about pointers is lost.
        return tuple(map(Parameter, names, types))
    if not result.ok:
        raise program.failure(result, f"compile {expression} with debug information")
    described = dwarf.parameters(
        result.ptx, result.names[0], types, lambda paths: _field_types(program, expression, paths)
    )
    if [ctype.size for _, ctype in described] != [ctype.size for ctype in types]:
        raise CompileError(
            f"The parameters of {expression} have other sizes when it is compiled with -G, which "
            "jaxkern does to read their layout. Keep them independent of __CUDACC_DEBUG__."
        )
    names = names if is_enough else [name for name, _ in described]
    found = []
    for index, is_trivial in enumerate(probe.read_flags(result.names[1])):
        ctype = _merged(types[index], described[index][1])
        if _lost_constructor(program, ctype):
            ctype = dataclasses.replace(ctype, initial=None)
        elif ctype.view and ctype.name.startswith("cuda::std::"):
            pass  # It starts empty, which is not worth a compilation to learn.
        elif ctype.kind is Kind.STRUCT and ctype.fields and not is_trivial:
            start = initial(program, parameter_type(expression, index), ctype.size)
            ctype = dataclasses.replace(ctype, initial=start)
        found.append(Parameter(names[index] if names.count(names[index]) == 1 else "", ctype))
    return tuple(found)


def variable_type(program: SourceProgram, name: str, answer: str) -> CType:
    """The probe's `answer` for a variable, with the insides of its structs."""
    (ctype,) = probe.read_types(answer)
    if not _reaches_struct(ctype):
        return ctype
    from jaxkern._compile import dwarf

    result = program.run([f"&{name}"], ["PTX"], _DEBUG)
    described = dwarf.variable(result.ptx, result.names[0]) if result.ok else None
    return ctype if described is None else _merged(ctype, described)


def _reaches_struct(ctype: CType) -> bool:
    return ctype.kind is Kind.STRUCT or bool(ctype.element and _reaches_struct(ctype.element))


def _merged(ctype: CType, described: CType) -> CType:
    """The probe's type, whose names are the fuller, with the insides of the `described` one."""
    if ctype.element and described.element and _reaches_struct(ctype):
        return dataclasses.replace(ctype, element=_merged(ctype.element, described.element))
    return dataclasses.replace(
        ctype, fields=described.fields, uniform=described.uniform, view=described.view
    )


def _lost_constructor(program: SourceProgram, ctype: CType) -> bool:
    """Whether the struct, or one in it, had a `__host__` constructor, which NVRTC never saw."""
    dropped = {
        d.name for d in program.pruner.dropped if d.category is Category.FUNCTION and d.parent
    }
    queue, seen = [ctype], set()
    for each in queue:
        if dropped and each not in seen:
            seen.add(each)
            if re.split(r"::| ", each.name.partition("<")[0])[-1] in dropped:
                return True
            queue += [field.ctype for field in each.fields]
            if each.kind is Kind.ARRAY and each.element:
                queue.append(each.element)
    return False


def _extended(program: SourceProgram, text: str) -> SourceProgram:
    """A program of its own, since one that fails drops declarations and reports that."""
    return SourceProgram(
        program.source, program.arch, program.wanted, _MEMBERS + program.epilogue + text
    )


def parameter_type(expression: str, index: int) -> str:
    return f"decltype(__jk::__parameter<{index}>({expression}))::__result"


def _field_types(
    program: SourceProgram, expression: str, paths: Mapping[int, tuple[int, str]]
) -> dict[int, CType]:
    """The types of the fields at `paths`, such as (0, ".a.mode"), that are not private."""
    text = "".join(
        f"template <class _Tp> __device__ auto __jk_field{key}(_Tp* __p)"
        f" -> decltype((*__p){path});\n__device__ void __jk_field{key}(...);\n"
        for key, (_, path) in paths.items()
    )
    calls = [
        f"__jk_field{key}(({parameter_type(expression, i)}*)0)" for key, (i, _) in paths.items()
    ]
    result = _extended(program, text).run([probe.variable_type(call) for call in calls], [])
    answers = zip(paths, result.names, strict=False)
    types = {key: probe.read_types(answer)[0] for key, answer in answers}
    return {key: t.element or t if t.kind is Kind.REFERENCE else t for key, t in types.items()}


def initial(program: SourceProgram, name: str, size: int) -> str | None:
    """The bytes of `name{}` in hex, or None if the compiler cannot fold them."""
    kernel = f"__jk::__initial<{name}>"
    result = _extended(program, "").run([kernel], ["PTX"])
    if not result.ok:
        return None
    body = result.ptx.partition(f".entry {result.names[0]}(")[2].partition("\n}")[0]
    constants = dict(re.findall(r"mov\.[bus]32\s+(%\w+), (-?\d+);", body))
    words = [constants.get(register) for register in re.findall(r"__jk_word (%\w+)", body)]
    if len(words) != -(-size // 4) or None in words or re.search(r"\bbra\b", body):
        return None
    data = b"".join((int(word or 0) % 2**32).to_bytes(4, "little") for word in words)
    return data[:size].hex()
