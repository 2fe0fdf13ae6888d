"""Atomic sums: as sources spell them where the hardware has none, and as they are emitted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jaxkern._autodiff import tree, warps
from jaxkern._autodiff.code import Code, number
from jaxkern._autodiff.tree import Loop, Node, constant, value_of
from jaxkern._ptx import ir
from jaxkern._ptx.ir import Instruction, Register

_ONES = {"bf16": 0x3F80, "bf16x2": 0x3F803F80}


def as_atomic(
    loop: Loop, definitions: Mapping[Register, Node]
) -> tuple[Instruction, Register] | None:
    """The sum that a loop around `atomicCAS` stands for, and the register with its result.

    Before sm_90, CUDA's own `atomicAdd` of a bfloat16 is such a loop.
    """
    effects = [x for x in loop.body if not (isinstance(x, Instruction) and tree.is_pure(x))]
    swap = effects[0] if len(effects) == len(loop.carried) == 1 else None
    if not isinstance(swap, Instruction) or "cas" not in swap.modifiers:
        return None
    (carried,), (result, place, expected, new) = loop.carried, swap.operands
    inside, test, add = tree.defined_in(loop), definitions.get(loop.again), definitions.get(new)  # type: ignore[arg-type]
    if not (isinstance(test, Instruction) and isinstance(add, Instruction)):
        return None
    differs = "setp.ne."
    if test.opcode == "not" and isinstance(inner := definitions.get(test.operands[1]), Instruction):  # type: ignore[arg-type]
        test, differs = inner, "setp.eq."
    is_retry = test.spelling.startswith(differs) and {*test.operands[1:]} == {result, expected}
    if not (is_retry and (expected, result) == (carried.register, carried.next)):
        return None
    kind, terms = add.modifiers[-1], list(add.operands[1:])
    if add.opcode == "fma":
        terms = [x for x in terms[:2] if kind not in _ONES or value_of(x) != _ONES[kind]] + terms[
            2:
        ]
    others = [term for term in terms if term != expected]
    if add.opcode not in ("add", "fma") or "f" not in kind or (len(terms), len(others)) != (2, 1):
        return None
    if not inside.isdisjoint([*ir.leaves(place), others[0]]):
        return None
    spelling = f"atom.add.noftz.{kind}" if "16" in kind else f"atom.add.{kind}"
    return tree.retyped(swap, spelling, result, place, others[0]), carried.next


def expand(code: Code, add: Instruction, is_global: bool, capability: int) -> list[Register]:
    """Builds an atomic sum from instructions that the target has."""
    place, value = add.operands[-2:]
    kind, values = add.modifiers[-1], ir.lanes(value)
    assert isinstance(place, ir.Element)
    if kind in _ONES and capability < 90:
        return [_swapped(code, place, value, kind)][: add.opcode == "atom"]
    if "together" in add.modifiers:
        is_full = tree.TRUE if "whole" in add.modifiers else warps.is_full(code)
        with code.when(code.negation(is_full)):
            _add_each(code, place, list(values), kind)  # type: ignore[arg-type]
        with code.when(is_full):
            add_by_warp(code, [add])
    elif values[1:] and not (is_global and capability >= 90 and kind != "f64"):
        _add_each(code, place, list(values), kind)  # type: ignore[arg-type]
    else:
        return code.add(add)
    return []


def _swapped(code: Code, place: ir.Element, value: ir.Operand, kind: str) -> Register:
    bits = 8 * ir.TYPE_SIZES[kind]
    with code.loop() as loop:
        expected = code.carry(loop, constant(0, bits))
        new = code.op(bits, f"fma.rn.{kind}", value, constant(_ONES[kind], bits), expected)
        found = code.op(bits, f"atom.cas.b{bits}", place, expected, new)
        code.advance(loop, {expected: found})
        loop.again = code.op(1, f"setp.ne.b{bits}", found, expected)
    return found


def _add_each(code: Code, place: ir.Element, values: list[Register], kind: str) -> None:
    for index, value in enumerate(values):
        if value != number(0, value.bits):
            own = place.at._replace(offset=place.at.offset + index * value.bits // 8)
            code.emit(f"red.add.{kind}", place._replace(at=own), value)


def add_by_warp(code: Code, adds: list[Instruction]) -> None:
    """One atomic for copies of a sum, in each of which all 32 lanes add to one place."""
    lane, kind = code.special("laneid"), adds[0].modifiers[-1]
    places: list[Any] = [add.operands[0] for add in adds]
    values: list[Any] = [value for add in adds for value in ir.lanes(add.operands[1])]
    whole = warps.summed_apart(code, values)
    bases = [place.at.base or constant(0, 32) for place in places]
    bits, first = bases[0].bits, places[0].at.offset
    gaps = [constant(place.at.offset - first, bits) for place in places]
    width, count = 32 // len(values), len(values) // len(adds)
    index = code.op(32, "and.b32", code.op(32, "shr.u32", lane, width.bit_length() - 1), count - 1)
    index = code.op(bits, f"cvt.u{bits}.u32", index)
    # The gap is apart from the base, since it is the same each time round a loop.
    gap = code.op(bits, f"mad.lo.s{bits}", index, whole.bits // 8, warps.own_of(code, gaps))
    base = code.op(bits, f"add.s{bits}", warps.own_of(code, bases), gap)
    is_first = code.op(1, "setp.eq.u32", code.op(32, "and.b32", lane, width - 1), 0)
    with code.when(is_first if width > 1 else tree.TRUE):
        code.emit(f"red.add.{kind}", places[0]._replace(at=places[0].at._replace(base=base)), whole)
