"""Takes a float instruction apart into lanes, and builds the slopes of each by its rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jaxkern._autodiff import rules
from jaxkern._autodiff.bits import BitSlot, Move
from jaxkern._autodiff.code import Code, number
from jaxkern._autodiff.tree import constant
from jaxkern._autodiff.values import Real, converted
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register

_SLOTS = {"f16": 1, "bf16": 1, "f32": 2, "tf32": 2, "f64": 4}
_WHOLE = frozenset(("rni", "rzi", "rmi", "rpi"))
_ROUNDINGS = frozenset(("rn", "rz", "rm", "rp", "rna", "ftz", "approx", "full"))
_HARMLESS = _ROUNDINGS | {"sat", "satfinite", "relu", "NaN"}

Get = Callable[[Register], Register]  # the register that now holds an old one's value


class Part(NamedTuple):
    """A number in an operand. `kind` is its type in PTX, or "int"."""

    operand: ir.Operand
    kind: str
    lane: int = 0

    @property
    def slots(self) -> list[BitSlot]:
        """The last has the sign and the exponent."""
        if self.kind == "int" or not isinstance(self.operand, Register):
            return []
        count = _SLOTS[self.kind]
        return [BitSlot(self.operand, self.lane * count + index) for index in range(count)]


class Lane(NamedTuple):
    """Without a rule, the result is constant between its steps."""

    result: Part
    sources: list[Part]
    rule: rules.Rule | None


def lanes(instruction: Instruction) -> list[Lane] | None:
    """None unless it computes with floats in a way that is known."""
    types = opcodes.types(instruction)
    kind, _, pairs = (types or [""])[-1].partition("x")
    if kind not in _SLOTS:
        return None
    result, *sources = instruction.operands
    if instruction.opcode == "jk":
        return _function(instruction.modifiers[0], kind, result, sources)
    if instruction.opcode == "cvt":
        return _conversion(instruction, types)
    if instruction.opcode == "set":
        return [Lane(Part(result, "int"), [Part(x, kind) for x in sources[:2]], None)]
    rule = rules.INSTRUCTIONS.get(instruction.opcode)
    is_plain = _HARMLESS.issuperset(instruction.modifiers[:-1])
    if rule is None or not is_plain or rule.__code__.co_argcount != len(sources) + 1:
        return None
    return [
        Lane(Part(result, kind, lane), [Part(x, kind, lane) for x in sources], rule)
        for lane in range(int(pairs or 1))
    ]


def _function(name: str, kind: str, result: ir.Operand, sources: list[ir.Operand]) -> list[Lane]:
    own = rules.MathFunction(
        "fi" if name != "times" else "ff", rules.INSTRUCTIONS.get(f"jk.{name}")
    )
    arguments, rule, gives_int = rules.FUNCTIONS.get(name, own)
    pairs = zip(sources, arguments, strict=True)
    parts = [Part(source, kind if each == "f" else "int") for source, each in pairs]
    return [Lane(Part(result, "int" if gives_int else kind), parts, rule)]


def _conversion(instruction: Instruction, types: list[str]) -> list[Lane] | None:
    if len(types) != 2 or types[1] not in _SLOTS:
        return None
    result, *sources = instruction.operands
    kind = types[0].partition("x")[0]
    if kind not in _SLOTS or not _WHOLE.isdisjoint(instruction.modifiers):
        return [Lane(Part(result, "int"), [Part(sources[0], types[1])], None)]
    if not _HARMLESS.issuperset(instruction.modifiers[:-2]):
        return None
    return [
        Lane(Part(result, kind, lane), [Part(source, types[1])], rules.INSTRUCTIONS["cvt"])
        for lane, source in enumerate(reversed(sources))
    ]


def slopes(
    code: Code, get: Get, instruction: Instruction, lane: Lane
) -> list[tuple[BitSlot, Register]]:
    """The slope of the lane's result in each float that it reads, in the type of the result."""
    assert lane.rule is not None
    result = real(code, get, lane.result)
    arguments = [
        _integer(get, part) if part.kind == "int" else real(code, get, part)
        for part in lane.sources
    ]
    found = lane.rule(*arguments, result)
    pairs = zip(lane.sources, found if isinstance(found, tuple) else (found,), strict=True)
    own = [(part.slots[-1], result.like(slope)) for part, slope in pairs if part.slots]
    if (passed := _unclamped(instruction, arguments[0], result)) is not None:
        own = [(slot, passed.apply("jk.times", slope)) for slot, slope in own]
    return [(slot, slope.register) for slot, slope in own]


def _unclamped(instruction: Instruction, first: object, r: Real) -> Real | None:
    """1 where `.sat` or `.relu` leaves the result as it is. At an edge it is a half, as for a
    maximum, but only a conversion shows whether it came to the edge or past it."""
    if "sat" in instruction.modifiers:
        is_inside = r.code.both(r > 0, r.compare("lt", 1))
    elif "relu" in instruction.modifiers:
        is_inside = r > 0
    else:
        return None
    if instruction.opcode != "cvt" or not isinstance(first, Real):
        return r.where(is_inside, 1, 0)
    before = Real(r.code, converted(r.code, first.register, r.bits))
    return r.where(is_inside, 1, r.if_is(before, 0.5, 0))


def _integer(get: Get, part: Part) -> ir.Operand:
    return get(part.operand) if isinstance(part.operand, Register) else part.operand


def real(code: Code, get: Get, part: Part) -> Real:
    """A narrow float is widened."""
    bits = 16 * _SLOTS[part.kind]
    if not isinstance(part.operand, Register):
        assert isinstance(part.operand, int)
        return Real(code, number(part.operand, max(bits, 32)))
    value = piece(code, get(part.operand), bits, part.lane)
    if part.kind == "f16":
        value = code.op(32, "cvt.f32.f16", value)
    elif part.kind == "bf16":
        value = code.op(32, "mov.b32", ir.Vector((constant(0, 16), value)))
    return Real(code, value)


def piece(code: Code, value: Register, bits: int, index: int) -> Register:
    """One of the equal parts of a register, counted from the low end."""
    while value.bits > bits:
        half = value.bits // 2
        template = ir.Vector((constant(0, half), constant(1, half)))
        upper, index = divmod(index, half // bits)
        value = code.emit(f"mov.b{value.bits}", template, value)[upper]
    return value


def signed_like(code: Code, get: Get, move: Move, derivative: Register) -> Register:
    """The derivative, negated where the move has changed its slot's sign."""
    a, b = (piece(code, get(slot.register), 16, slot.position) for slot in move[:2])
    differs = code.op(1, "setp.lt.s16", code.op(16, "xor.b16", a, b), 0)
    negated = code.op(derivative.bits, f"neg.f{derivative.bits}", derivative)
    return code.select(differs, negated, derivative)
