"""Rewrites a kernel to read scalars from device memory, and to run a whole batch in one launch.

The new parameters are 8 bytes each, and follow the old ones in this order:

1. a pointer for each traced scalar;
2. if batched, the size of each level but the outermost;
3. for each pointer that moves, its stride in bytes on each level, outermost first;
4. the row-major index of the launch's first example.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._ptx.analysis import extent, layout_size, writes_variables
from jaxkern._ptx.code import Code
from jaxkern._ptx.code import Unrewritable as Unrewritable
from jaxkern._ptx.conversions import load_converted
from jaxkern._ptx.flow import find_entry, mentions, opcodes, reachable, references
from jaxkern._ptx.parser import parse
from jaxkern._ptx.patches import Edit, Patch, apply_patches, read_parameter
from jaxkern._ptx.syntax import Function, Module, Variable

_GRID_REGISTER = re.compile(r"(?<![\w$])%(n?)(?:ctaid|clusterid)(?![\w$])(?:\s*\.(\w+))?")
_SELECTORS = (("x", "r"), ("y", "g"), ("z", "b"))
_REGISTERS = 65536  # For one block.
_MAX_REGISTERS = 255  # For one thread.


class TracedScalar(NamedTuple):
    """A parameter whose value is loaded from device memory. The types are names of dtypes."""

    parameter: int
    source: str
    target: str


class Batch(NamedTuple):
    """Nested batch axes, folded into a grid dimension that the kernel still sees as 1 wide."""

    dimension: int
    levels: int
    pointers: tuple[tuple[int, int], ...]  # Those that move: a parameter and a byte offset in it.


def rewrite(
    ptx: str,
    symbol: str,
    scalars: tuple[TracedScalar, ...] = (),
    batch: Batch | None = None,
    max_threads: int | None = None,
) -> str:
    """PTX whose kernel `symbol` takes the new parameters, and fits a block of `max_threads`."""
    module = parse(ptx)
    entry = find_entry(module, symbol)
    code = Code(module.text)
    count = len(scalars) + (batch.levels * (1 + len(batch.pointers)) if batch else 0)
    added = [Variable(f"{code.prefix}param_{i}", "param", "u64", align=8) for i in range(count)]
    _check_parameters(module, entry, added)
    edits = [*_other_entries(module, entry), *_new_parameters(entry, added)]
    if max_threads:
        edits += _register_limit(entry, max_threads)
    patches = []
    if batch:
        _check_batch(ptx, entry, batch)
        edits += _hide_dimension(module, entry, batch.dimension)
        patches = _move_pointers(code, (*entry.parameters, *added), added[len(scalars) :], batch)
    for scalar, pointer in zip(scalars, added, strict=False):
        moved = [patch.register for patch in patches if patch.parameter is pointer]
        address = moved[0] if moved else read_parameter(code, pointer, 0, 8)
        patches += _load_scalar(code, entry.parameters[scalar.parameter], address, scalar)
    prologue, loads = apply_patches(code, module, entry, patches)
    start = (entry.body_start, entry.body_start)
    return _edited(module.text, [*edits, (start, f"\n{code.declarations()}{prologue}"), *loads])


def _check_parameters(module: Module, entry: Function, added: list[Variable]) -> None:
    if module.address_size != 64:
        raise Unrewritable("the PTX does not have 64-bit addresses")
    size = layout_size([*entry.parameters, *added])
    limit = 32764 if module.version >= (8, 1) else 4096
    if size > limit:
        raise Unrewritable(f"the parameters would take {size} bytes, and the limit is {limit}")


def _check_batch(ptx: str, entry: Function, batch: Batch) -> None:
    if writes_variables(ptx, entry.name):
        raise Unrewritable("the kernel may write a variable, which the examples would share")
    cluster = extent(entry, "reqnctapercluster")
    if cluster and cluster[batch.dimension] > 1:
        raise Unrewritable("the kernel's clusters span the batch dimension")


def _other_entries(module: Module, entry: Function) -> Iterator[Edit]:
    """Drops the other kernels, unless debug information or an address refers to them."""
    used: set[str] = set()
    for function in module.functions.values():
        used |= mentions(module, function)
    for variable in module.variables.values():
        used |= references(variable)
    if entry.name in used:
        raise Unrewritable("the kernel's address is taken on the device")
    if all(name != ".debug_info" for name, _ in module.sections):
        for function in module.functions.values():
            if function.is_entry and function is not entry and function.name not in used:
                yield function.span, ""


def _new_parameters(entry: Function, added: list[Variable]) -> Iterator[Edit]:
    start, end = entry.parameter_span
    text = ",".join(f"\n\t.param .u64 {parameter.name}" for parameter in added)
    if added and entry.parameters:
        yield (end - 1, end - 1), f",{text}\n"
    elif added:
        yield (start, end), f"({text}\n)"


def _register_limit(entry: Function, threads: int) -> Iterator[Edit]:
    if {"maxntid", "reqntid"} & entry.directives.keys():
        return  # Those already make ptxas leave room for the block.
    # Four warps at a time take their registers, eight a thread at a time.
    threads += -threads % 128
    cap = _REGISTERS // threads // 8 * 8
    own = entry.directives.get("maxnreg")
    if own and cap < max(own.values, default=0):
        yield own.span, f".maxnreg {cap}"
    elif not own and cap < _MAX_REGISTERS:
        # Not `.maxnreg`, which ptxas takes as leave to use that many, at the cost of occupancy.
        yield (entry.body_start - 1, entry.body_start - 1), f"\n.maxntid {threads}, 1, 1\n"


def _hide_dimension(module: Module, entry: Function, dimension: int) -> Iterator[Edit]:
    for function in reachable(module, entry)[0]:
        if function.is_entry and function is not entry:
            raise Unrewritable("the kernel launches another")
        if "clusterlaunchcontrol" in opcodes(function):
            raise Unrewritable("the kernel takes over other blocks with `clusterlaunchcontrol`")
        for match in _GRID_REGISTER.finditer(module.text, function.body_start, function.span[1]):
            if match[2] is None:
                raise Unrewritable(f"the kernel reads `{match[0]}` as a vector")
            if match[2] in _SELECTORS[dimension]:
                yield match.span(), "1" if match[1] else "0"


def _move_pointers(
    code: Code, parameters: tuple[Variable, ...], own: list[Variable], batch: Batch
) -> list[Patch]:
    values = [read_parameter(code, parameter, 0, 8) for parameter in own]
    sizes, strides = values[: batch.levels - 1], iter(values[batch.levels - 1 : -1])
    block = code.value(32, "mov.u32", f"%ctaid.{'xyz'[batch.dimension]}")
    indices = [code.value(64, "add.s64", code.value(64, "cvt.u64.u32", block), values[-1])]
    for size in reversed(sizes):
        outer = code.value(64, "div.u64", indices[0], size)
        inner = code.value(64, "sub.s64", indices[0], code.value(64, "mul.lo.s64", outer, size))
        indices[:1] = outer, inner
    patches = []
    for parameter, offset in batch.pointers:
        pointer = read_parameter(code, parameters[parameter], offset, 8)
        for index in indices:
            pointer = code.value(64, "mad.lo.s64", index, next(strides), pointer)
        patches.append(Patch(parameters[parameter], offset, 8, pointer))
    return patches


def _load_scalar(
    code: Code, parameter: Variable, address: str, scalar: TracedScalar
) -> list[Patch]:
    address = code.value(64, "cvta.to.global.u64", address)
    parts = load_converted(code, address, scalar.source, scalar.target)
    if sum(size for size, _ in parts) != parameter.size:
        raise Unrewritable(f"`{parameter.name}` has {parameter.size} bytes, unlike {scalar.target}")
    return [Patch(parameter, i * size, size, value) for i, (size, value) in enumerate(parts)]


def _edited(text: str, edits: list[Edit]) -> str:
    pieces, position = [], 0
    for (start, end), replacement in sorted(edits, key=lambda edit: edit[0]):
        pieces += [text[position:start], replacement]
        position = end
    return "".join([*pieces, text[position:]])
