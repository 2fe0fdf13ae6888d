"""Shuffles of derivatives, and their transposes: a lane sums what the lanes that read it return."""

from __future__ import annotations

from typing import NamedTuple

from jaxkern._autodiff.arithmetic import piece
from jaxkern._autodiff.code import Code, number
from jaxkern._autodiff.tree import TRUE, constant, value_of
from jaxkern._autodiff.values import total
from jaxkern._ptx import ir
from jaxkern._ptx.ir import Instruction, Register

FULL = 0xFFFFFFFF


class Shuffle(NamedTuple):
    """The mode and the operands of `shfl.sync`."""

    mode: str
    lane: ir.Operand
    bounds: ir.Operand
    mask: ir.Operand

    @classmethod
    def of(cls, instruction: Instruction) -> Shuffle:
        mode = next(m for m in instruction.modifiers if m in ("up", "down", "bfly", "idx"))
        return cls(mode, *(*instruction.operands[2:], FULL)[:3])


def shuffled(code: Code, shuffle: Shuffle, value: Register) -> Register:
    words = [piece(code, value, 32, index) for index in range(value.bits // 32)]
    moved = [code.op(32, f"shfl.sync.{shuffle.mode}.b32", word, *shuffle[1:]) for word in words]
    return code.op(64, "mov.b64", ir.Vector(tuple(moved))) if moved[1:] else moved[0]


def is_full(code: Code) -> Register:
    """Whether all 32 lanes are here."""
    return code.op(1, "setp.eq.u32", code.op(32, "activemask.b32"), FULL)


def summed(code: Code, value: Register, segments: int = 0) -> Register:
    """The sum over a whole warp, or over the lanes that agree in the bits `segments`."""
    for bit in (16, 8, 4, 2, 1):
        if not segments & bit:
            value = total(code, value, shuffled(code, Shuffle("bfly", bit, 31, FULL), value))
    return value


def _has_bit(code: Code, bit: int) -> Register:
    """Whether the lane's number has it."""
    return code.op(1, "setp.ne.u32", code.op(32, "and.b32", code.special("laneid"), bit), 0)


def summed_apart(code: Code, values: list[Register]) -> Register:
    """The sums of 1, 2, 4 or up to 32 values over a whole warp, each in an equal run of its lanes.

    At each step a lane keeps half of its values and hands over the rest. Four then take six
    shuffles, and not twenty.
    """
    width = 32
    while values[1:]:
        width, half = width // 2, len(values) // 2
        is_upper, shuffle = _has_bit(code, width), Shuffle("bfly", width, 31, FULL)
        pairs, values = zip(values[:half], values[half:], strict=True), []
        for a, b in pairs:
            theirs = shuffled(code, shuffle, code.select(is_upper, a, b))
            values.append(total(code, code.select(is_upper, b, a), theirs))
    return summed(code, values[0], 32 - width)


def own_of(code: Code, values: list[Register], bit: int = 16) -> Register:
    """The one of the values that belongs to this lane's run, as in `summed_apart`."""
    if not (half := len(values) // 2):
        return values[0]
    lower, upper = (own_of(code, part, bit // 2) for part in (values[:half], values[half:]))
    return code.select(_has_bit(code, bit), upper, lower)


def transposed(code: Code, shuffle: Shuffle, cotangent: Register, is_regular: bool) -> Register:
    """`is_regular` says that all lanes gave the shuffle the same operands."""
    # The mask may name lanes that have exited.
    present = code.op(32, "vote.sync.ballot.b32", TRUE, shuffle.mask)
    me, zero = code.special("laneid"), number(0, cotangent.bits)
    source = _source(code, shuffle, me)
    stays = code.op(1, "setp.eq.s32", source, me)
    if is_regular and shuffle.mode != "idx":
        inverse = {"up": "add.s32", "down": "sub.s32", "bfly": "xor.b32"}[shuffle.mode]
        reader = code.op(32, "and.b32", code.op(32, inverse, me, shuffle.lane), 31)
        reads_me = code.op(1, "setp.eq.s32", _source(code, shuffle, reader), me)
        reads_me = code.both(reads_me, code.op(1, "setp.ne.s32", reader, me))
        theirs = _fetched(code, shuffle, cotangent, reader, reads_me, present)
        return total(code, code.select(stays, cotangent, zero), theirs)
    bounds = value_of(shuffle.bounds)
    if not is_regular or bounds is None or bounds & 31 != 31:
        return _gathered(code, shuffle, cotangent, source, present)
    has_all = code.op(1, "setp.eq.u32", present, FULL)
    with code.when(has_all):
        quick = code.select(stays, summed(code, cotangent, bounds >> 8 & 31), zero)
    with code.when(code.negation(has_all)):
        slow = _gathered(code, shuffle, cotangent, source, present)
    return code.select(has_all, quick, slow)


def _gathered(
    code: Code, shuffle: Shuffle, cotangent: Register, source: Register, present: Register
) -> Register:
    """Asks each lane in turn whom it read."""
    with code.loop() as loop:
        reader, so_far = (
            code.carry(loop, constant(0, 32)),
            code.carry(loop, number(0, cotangent.bits)),
        )
        read = shuffled(code, Shuffle("idx", reader, 31, shuffle.mask), source)
        reads_me = code.op(1, "setp.eq.s32", read, code.special("laneid"))
        found = total(code, so_far, _fetched(code, shuffle, cotangent, reader, reads_me, present))
        following = code.op(32, "add.s32", reader, 1)
        code.advance(loop, {reader: following, so_far: found})
        loop.again = code.op(1, "setp.lt.s32", following, 32)
    return found


def _fetched(
    code: Code,
    shuffle: Shuffle,
    value: Register,
    lane: Register,
    wanted: Register,
    present: Register,
) -> Register:
    """The value in another lane, or zero unless it is wanted and that lane takes part."""
    bit = code.op(32, "and.b32", code.op(32, "shr.u32", present, lane), 1)
    theirs = shuffled(code, Shuffle("idx", lane, 31, shuffle.mask), value)
    is_taken = code.both(wanted, code.op(1, "setp.ne.u32", bit, 0))
    return code.select(is_taken, theirs, number(0, value.bits))


def _source(code: Code, shuffle: Shuffle, lane: Register) -> Register:
    """The lane that `lane` reads, as the PTX manual defines it."""

    def op(name: str, *operands: ir.Operand) -> Register:
        return code.op(32, name, *operands)

    given, segments = op("and.b32", shuffle.lane, 31), op("shr.u32", shuffle.bounds, 8)
    segments = op("and.b32", segments, 31)
    first, within = op("and.b32", lane, segments), op("xor.b32", segments, 31)
    edge = op("or.b32", first, op("and.b32", shuffle.bounds, within))
    if shuffle.mode == "idx":
        source = op("or.b32", first, op("and.b32", given, within))
    else:
        source = op(
            {"up": "sub.s32", "down": "add.s32", "bfly": "xor.b32"}[shuffle.mode], lane, given
        )
    relation = "ge" if shuffle.mode == "up" else "le"
    return code.select(code.op(1, f"setp.{relation}.s32", source, edge), source, lane)
