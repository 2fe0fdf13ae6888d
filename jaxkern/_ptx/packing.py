"""Decides whether several of a kernel's blocks can share a real one, and the room each takes.

It allows only what it knows to mean the same there. `passes/pack.py` then does the packing.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.analysis import Extent
from jaxkern._ptx.flow import Flow, names, reachable
from jaxkern._ptx.idle import busy_threads, is_plain_barrier
from jaxkern._ptx.known import Known
from jaxkern._ptx.opcodes import Effect

WARP = 32
_WIDEST = 3 * WARP  # A GPU starts wider blocks nearly as fast as it can run them.

_SPECIALS = ("%tid", "%ntid", "%ctaid", "%nctaid", "%dynamic_smem_size")  # The pass replaces these.
_LANE_SPECIALS = ("%laneid", *(f"%lanemask_{name}" for name in ("eq", "lt", "le", "gt", "ge")))
_EFFECTS = Effect.LOADS | Effect.STORES | Effect.WARP | Effect.JUMPS | Effect.CARRY
_OTHER_OPCODES = ("call", "fence", "membar")
_LIBRARY = ("vprintf", "__assertfail")
_POLLS = frozenset(("volatile", "relaxed", "acquire", "mmio", "cv", "cg"))  # of a load
SIZE_DIRECTIVES = ("maxntid", "reqntid", "minnctapersm", "maxnctapersm")


class Footprint(NamedTuple):
    """The part of a real block that runs one of the kernel's blocks."""

    block: Extent  # as the kernel sees it
    shape: Extent  # the threads that are kept count through this corner of the block
    threads: int  # how many are kept
    width: int  # that, rounded up so that a block never lies across part of a warp
    dynamic_shared: int  # as the kernel sees it
    dynamic_stride: int
    static_shared: int


def footprint(module: ir.Module, symbol: str, known: Known, shared: int) -> Footprint | None:
    """None where packing might change what the kernel does, or would gain nothing."""
    entry = module.entry(symbol)
    functions, variables = reachable(module, entry)
    arrays = shared_variables(functions, variables)
    code = [instruction for function in functions for instruction in function.instructions]
    specials = _specials(module, functions)
    if not (
        _has_independent_threads(module)
        and all(each.name in (*SIZE_DIRECTIVES, "maxnreg", "pragma") for each in entry.directives)
        and all(function.blocks or function.name in _LIBRARY for function in functions)
        and all(map(_is_allowed, code))
        and specials <= {*_SPECIALS, *_LANE_SPECIALS}
        and _names_its_shared_memory(code, arrays, shared)
    ):
        return None
    # Larger blocks may not all be resident where the kernel's own were.
    if math.prod(known.grid) > 1 and any(map(_may_wait, functions)):
        return None
    # A shuffle may read a lane that the block lacks. That is undefined, but kernels count on the
    # zero that they get, and ptxas drops a shuffle once it can see that all lanes hold one value.
    if math.prod(known.block) % WARP and any(each.opcode == "shfl" for each in code):
        return None
    by_warps = any(map(_needs_warps, code)) or not specials.isdisjoint(_LANE_SPECIALS)
    shape, threads = _kept(entry, known, by_warps)
    width = _rounded(threads, WARP) if by_warps or threads > WARP else _power_of_two(threads)
    if width > _WIDEST:
        return None
    dynamic = max((stride(v, shared, width) for v in arrays if not v.size), default=0)
    static = sum(stride(v, v.size, width) for v in arrays)
    return Footprint(known.block, shape, threads, width, shared, dynamic, static)


def shared_variables(
    functions: Iterable[ir.Function], variables: Iterable[ir.Variable]
) -> list[ir.Variable]:
    own = (variable for function in functions for variable in function.variables)
    return [variable for variable in (*variables, *own) if variable.space == "shared"]


def alignment(variable: ir.Variable, size: int, width: int) -> int:
    """Kernels cast shared arrays to vectors and tiles, and count on more than they declare."""
    return max(variable.align, min(_power_of_two(size), 128 if width >= WARP else 16))


def stride(variable: ir.Variable, size: int, width: int) -> int:
    """The bytes from one block's copy of a shared variable to the next one's."""
    return _rounded(size, alignment(variable, size, width))


def _rounded(number: int, step: int) -> int:
    return number + -number % step


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _has_independent_threads(module: ir.Module) -> bool:
    """Code for GPUs before Volta may count on a warp running in step."""
    return any(int(number) >= 70 for number in re.findall(r"\d+", " ".join(module.target)))


def _specials(module: ir.Module, functions: list[ir.Function]) -> set[str]:
    found = set().union(*(names(function) - function.own_names() for function in functions))
    found -= module.variables.keys() | module.functions.keys()
    return {name.partition(".")[0] for name in found if name.startswith("%")}


def _is_allowed(instruction: ir.Instruction) -> bool:
    if re.search("cluster|async|bulk|mapa|getctarank", instruction.spelling):
        return False
    return (
        opcodes.effect(instruction) in _EFFECTS
        or instruction.opcode in _OTHER_OPCODES
        or instruction.spelling == "bar.warp.sync"
        or is_plain_barrier(instruction)
    )


def _names_its_shared_memory(
    code: list[ir.Instruction], arrays: list[ir.Variable], dynamic: int
) -> bool:
    """A kernel may also reach shared memory by number, and the pass cannot move that."""
    if dynamic:
        return any(not variable.size for variable in arrays)
    return bool(arrays) or all(opcodes.space(each) != "shared" for each in code)


def _needs_warps(instruction: ir.Instruction) -> bool:
    """Volatile accesses are how old code has the lanes of a warp talk without synchronising."""
    if instruction.opcode == "call":
        return False
    is_volatile = "volatile" in instruction.modifiers and opcodes.space(instruction) != "local"
    return Effect.WARP in opcodes.effect(instruction) or instruction.opcode == "ldu" or is_volatile


def _may_wait(function: ir.Function) -> bool:
    """Whether it can see what another block writes while both run."""
    flow = Flow(function)
    guards = {leaf for each in function.instructions for leaf in ir.leaves(each.guard)}
    for instruction in function.instructions:
        if opcodes.space(instruction) in ("shared", "local", "param"):
            continue
        results = opcodes.writes(instruction)
        is_read = any(register in flow.uses or register in guards for register in results)
        if instruction.opcode in ("fence", "membar") or (instruction.opcode == "atom" and is_read):
            return True
        if instruction.opcode == "ld" and not _POLLS.isdisjoint(instruction.modifiers):
            return True
    return False


def _kept(entry: ir.Function, known: Known, by_warps: bool) -> tuple[Extent, int]:
    """A corner of the block, and how many of its threads hold all that are busy."""
    width, height, _ = known.block
    shape = (1, 1, 1)
    for x, y, z in busy_threads(entry, known):
        if by_warps:  # Every thread must keep its lane, so only the last warps can go.
            last = (z * height + y) * width + x
            return known.block, min(_rounded(last + 1, WARP), math.prod(known.block))
        shape = (max(shape[0], x + 1), max(shape[1], y + 1), max(shape[2], z + 1))
        if shape == known.block or math.prod(shape) > _WIDEST:
            return known.block, math.prod(known.block)
    return shape, math.prod(shape)
