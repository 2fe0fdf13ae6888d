"""Folds a launch's integer arguments, grid and block into its kernel.

ld.param.u32 %w, [width];           ld.param.u32 %w, [width];   // ptxas drops what is now unused
div.s32 %y, %i, %w;                 mul.hi.s32 %t, %i, ...;     // see `division`
mad.lo.s32 %j, %y, %w, %x;          mad.lo.s32 %j, %y, 37, %x;

No float may change, and ptxas computes an approximate instruction of a constant otherwise than the
hardware does. So only integer instructions that mix constants with other values get literals, and
a conversion to a float still starts from the parameter. For the same reason, a kernel with
approximate instructions keeps its choices and the bounds of its loops.
"""

import collections
from collections.abc import Iterator

from jaxkern._ptx import division, ir, opcodes
from jaxkern._ptx.builder import Builder, rebuilt
from jaxkern._ptx.control import graph
from jaxkern._ptx.known import Evaluator, Known, Values, as_type, is_integer

Constants = tuple[tuple[ir.Register, int], ...]
"""The registers of a kernel that get literals, with their bits. Equal ones give equal code."""

_DIVISIONS = ("div", "rem")
_ARITHMETIC = (*_DIVISIONS, "add", "sub", "mul", "mad", "and", "or", "xor", "shl", "shr")
_CHOICES = ("setp", "selp", "min", "max", "mov")


def constants(entry: ir.Function, known: Known) -> Constants:
    """A register is constant if one instruction alone writes it, from constants."""
    evaluator = Evaluator(entry, known)
    writers = collections.Counter(r for each in entry.instructions for r in opcodes.writes(each))
    values = evaluator.start
    for each in entry.instructions:
        if each.guard is None and all(writers[r] == 1 for r in opcodes.writes(each)):
            values |= evaluator.results(each, values)
    read = (x for each in _foldable(entry, values) for x in each.operands[1:])
    return tuple({x: values[x] for x in read if isinstance(x, ir.Register) and x in values}.items())


def removes_division(entry: ir.Function, folded: Constants, where_it_loops: bool) -> bool:
    """With `where_it_loops`, a kernel that has loops must lose one inside them."""
    values: Values = dict(folded)
    loops = graph(entry).loops.values() if where_it_loops else ()
    blocks = [entry.blocks[i] for loop in loops if loop.parent is None for i in loop.blocks]
    return any(_divisor(each, values) for b in blocks or entry.blocks for each in b.instructions)


def fold_constants(module: ir.Module, symbol: str, folded: Constants) -> ir.Module:
    entry = module.entry(symbol)
    values: Values = dict(folded)
    changed = set(map(id, _foldable(entry, values)))  # Two instructions may be equal.

    def replace(code: Builder, each: ir.Instruction) -> None:
        if id(each) not in changed:
            code.add(each)
            return
        kind, (result, *sources) = each.modifiers[-1], each.operands
        sources = [_literal(kind, source, values) for source in sources]
        if divisor := _divisor(each, values):
            build = division.quotient if each.opcode == "div" else division.remainder
            value = build(code, kind, sources[0], divisor)
            code.emit(f"mov.b{kind[1:]}", result, value, guard=each.guard)
        else:
            code.add(each._replace(operands=(result, *sources)))

    return module.with_functions(rebuilt(entry, replace))


def _foldable(entry: ir.Function, values: Values) -> Iterator[ir.Instruction]:
    """The instructions that read a constant, and may get its literal."""
    is_approximate = any({"approx", "full"} & set(each.modifiers) for each in entry.instructions)
    names = _ARITHMETIC if is_approximate else _ARITHMETIC + _CHOICES
    for each in entry.instructions:
        kinds = opcodes.types(each)
        if each.opcode not in names or kinds != [each.modifiers[-1]] or not is_integer(kinds[0]):
            continue
        is_constant = [x in values or isinstance(x, int) for x in each.operands[1:]]
        if kinds == ["pred"] or not any(x in values for x in each.operands[1:]):
            continue
        # What a division by zero gives is up to the code that ptxas makes, so that stays as it is.
        if each.opcode in _DIVISIONS and not _divisor(each, values):
            continue
        if not (is_approximate and all(is_constant)):
            yield each


def _divisor(each: ir.Instruction, values: Values) -> int | None:
    """That of an integer division, if it is constant and positive."""
    if each.opcode not in _DIVISIONS or len(each.modifiers) != 1:
        return None
    kind, bits = each.modifiers[0], values.get(each.operands[-1])
    if bits is None or not is_integer(kind):
        return None
    return max(as_type(kind, bits), 0) or None


def _literal(kind: str, source: ir.Operand, values: Values) -> ir.Operand:
    if not isinstance(source, ir.Register) or source not in values or source.type == "pred":
        return source
    return as_type(f"{'s' if kind[0] == 's' else 'u'}{source.bits}", values[source])
