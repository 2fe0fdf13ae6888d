"""Integers as linear forms of the thread's indices and the loops' counters, with their ranges.

A form gives a register's value up to the wrapping of its width. What is not linear is an atom of
its own, with a range. A guard is a form that is at most 0 wherever an instruction runs.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, MutableMapping
from typing import NamedTuple

from jaxkern._autodiff import fold, tree
from jaxkern._autodiff.tree import Carried, If, Loop, Node, Routine, value_of
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register

Atom = Hashable  # An index such as "tid.y", a `Loop` for its counter, or a register.
ENDLESS = 2**62
_WIDE = 2**16  # An atom that reaches further stands for data, about which nothing is known.
_MOST_GUARDS = 12
_DEEPEST = 40


class Linear(NamedTuple):
    terms: dict[Atom, int]
    constant: int = 0

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + times * factor
            if not terms[atom]:
                del terms[atom]
        return Linear(terms, self.constant + times * other.constant)

    def times(self, factor: int) -> Linear:
        return ZERO.plus(self, factor) if factor else ZERO

    def shifted(self, more: int) -> Linear:
        return Linear(self.terms, self.constant + more)

    def without(self, atom: Atom) -> Linear:
        return Linear({a: f for a, f in self.terms.items() if a != atom}, self.constant)

    @property
    def modulus(self) -> int:
        return math.gcd(*self.terms.values())


ZERO = Linear({})


class Context(NamedTuple):
    """Where an instruction runs. If `is_exact`, it runs wherever the guards hold."""

    guards: tuple[Linear, ...] = ()  # innermost first
    is_exact: bool = True
    around: tuple[If | Loop, ...] = ()

    def inside(self, node: If | Loop, guards: list[Linear], is_exact: bool) -> Context:
        every = (*guards, *self.guards)
        is_exact = is_exact and self.is_exact and len(every) <= _MOST_GUARDS
        return Context(every[:_MOST_GUARDS], is_exact, (*self.around, node))


class Division(NamedTuple):
    dividend: Linear  # It is not negative.
    divisor: int
    results: dict[Register, str]  # each with "div" or "rem"


class Trips(NamedTuple):
    """The most iterations of a loop. They are decided if the launch's integers bound them."""

    most: int = ENDLESS
    is_decided: bool = False
    is_needed: bool = False  # whether some thread makes about that many, whatever the data is
    is_exact: bool = False  # whether every thread makes that many


class Integers:
    """The forms of a routine's registers, the context of each node, and each loop's trips."""

    def __init__(self, routine: Routine) -> None:
        self.definitions = {r: node for node in tree.walk(routine.body) for r in tree.written(node)}
        self.ranges: dict[Atom, tuple[int, int]] = {}
        self.contexts: dict[int, Context] = {}  # by the identity of the node
        self.trips: dict[Loop, Trips] = {}
        self.steps: dict[Register, ir.Operand] = {}  # of carried registers that only count
        self._forms: MutableMapping[Register, Linear] = {}
        # The quotient and the remainder of each division by a constant that is no plain digit.
        self.divisions: dict[Hashable, Division] = {}
        self._entering: Loop | None = None
        self._indices: dict[str, Linear] = {}
        self._declare_indices(routine)
        self._visit(routine.body, Context())

    def _declare_indices(self, routine: Routine) -> None:
        for name, sizes in (("tid", routine.block), ("ctaid", routine.grid)):
            for axis, size in zip("xyz", sizes, strict=True):
                self._indices[f"%{name}.{axis}"] = self._index(f"{name}.{axis}", size)
        if routine.block[0] % 32 == 0:
            del self.ranges["tid.x"]
            lane = self._indices["%laneid"] = self._index("lane", 32)
            self._indices["%tid.x"] = lane.plus(self._index("warp", routine.block[0] // 32), 32)
        self.indices = [atom for atom, (_, last) in self.ranges.items() if last]

    def _index(self, name: str, size: int) -> Linear:
        self.ranges[name] = (0, size - 1)
        return Linear({name: 1}) if size > 1 else ZERO

    def _visit(self, nodes: list[Node], context: Context) -> None:
        for node in nodes:
            self.contexts[id(node)] = context
            if isinstance(node, If):
                guards, is_exact = self.guards(node.condition, True, context)
                self._visit(node.body, context.inside(node, guards, is_exact))
            elif isinstance(node, Loop):
                self._visit(node.body, self._enter(node, context))
            else:
                for result in opcodes.writes(node):
                    self.form(result, context)

    def source(self, operand: object) -> Instruction | None:
        """The instruction that writes a register."""
        found = self.definitions.get(operand) if isinstance(operand, Register) else None
        return found if isinstance(found, Instruction) else None

    # Bounds

    def _box(self, form: Linear) -> int:
        ranges = self.ranges
        return form.constant + sum(f * ranges[atom][f > 0] for atom, f in form.terms.items())

    def _tightest(self, form: Linear, context: Context, depth: int = 0) -> Linear:
        """A form that is no less where the guards hold, with the lowest bound that is found."""
        best, bound = form, self._box(form)
        for guard in context.guards:
            for atom, factor in guard.terms.items():
                times, rest = divmod(best.terms.get(atom, 0), factor)
                if times > 0 and not rest and self._box(other := best.plus(guard, -times)) < bound:
                    best, bound = other, self._box(other)
                    break
        for atom, factor in form.terms.items() if depth < 2 else ():
            for operand in self._extremes(atom, factor > 0, context):
                other = self._tightest(form.without(atom).plus(operand, factor), context, depth + 1)
                if self._box(other) < bound:
                    best, bound = other, self._box(other)
        return best

    def _extremes(self, atom: Atom, is_upper: bool, context: Context) -> list[Linear]:
        """The operands of a minimum, each of which bounds it above, or those of a maximum."""
        source = self.source(atom)
        if source is None or source.opcode != ("min" if is_upper else "max"):
            return []
        kind = fold.integer_operation(source)[1]
        found = [self.exact(x, kind, Context()) for x in source.operands[1:]] if kind else []
        return [form for form in found if form]

    def upper(self, form: Linear, context: Context) -> int:
        if not form.terms:
            return form.constant
        bound = self._box(self._tightest(form, context))
        return bound - (bound - form.constant) % form.modulus

    def lower(self, form: Linear, context: Context) -> int:
        return -self.upper(form.times(-1), context)

    # Forms

    def form(self, operand: ir.Operand | None, context: Context, depth: int = 0) -> Linear:
        if not isinstance(operand, Register):
            return Linear({}, operand) if isinstance(operand, int) else ZERO
        if (known := value_of(operand)) is not None:
            return Linear({}, tree.signed(known, operand.bits))
        if operand not in self._forms:
            source = self.definitions.get(operand)
            found: Linear | tuple[int, int] | None = None
            if isinstance(source, Instruction) and operand.bits > 1 and depth < _DEEPEST:
                found = self._computed(source, context, depth + 1)
            if not isinstance(found, Linear):
                self.ranges[operand] = found or _limits(f"s{max(operand.bits, 2)}")
                found = Linear({operand: 1})
            self._forms[operand] = found
        return self._forms[operand]

    def exact(
        self, operand: ir.Operand, kind: str, context: Context, depth: int = 0
    ) -> Linear | None:
        """The form, if it is the operand's very value as that type."""
        form = self.form(operand, context, depth)
        if not form.terms:
            return Linear({}, fold.as_type(form.constant, kind))
        low, high = _limits(kind)
        if self._box(form) > high and self.upper(form, context) > high:
            return None
        return (
            form if -self._box(form.times(-1)) >= low or self.lower(form, context) >= low else None
        )

    def _computed(
        self, source: Instruction, at: Context, depth: int
    ) -> Linear | tuple[int, int] | None:
        """The form of an instruction's result, or else perhaps its range."""
        result, *operands = source.operands
        if not operands:
            return None
        if source.opcode == "mov" and isinstance(operands[0], ir.Name):
            return self._indices.get(operands[0].name) or _SPECIALS.get(operands[0].name)
        name, kind = fold.integer_operation(source)
        if source.opcode == "ld" and isinstance(result, Register):
            kind = source.modifiers[-1]
            return _limits(kind) if kind[0] in "su" and fold.width(kind) < result.bits else None
        if not (name and isinstance(result, Register)):
            return None
        if not all(isinstance(operand, int | Register) for operand in operands):
            return None
        forms = [self.form(operand, at, depth) for operand in operands]
        if name.endswith(".wide") or name == "cvt":
            return self._widened(source, name, kind, at, depth)
        if found := _arithmetic(name, forms):
            return found
        if name in ("popc", "clz"):
            return 0, 64
        values = [self.exact(x, kind, at, depth) for x in operands[:2]]
        ranges = [(self.lower(v, at), self.upper(v, at)) if v else _limits(kind) for v in values]
        if name == "selp":
            ranges = [self._signed_range(x, result.bits, at) for x in operands[:2]]
            return min(ranges[0][0], ranges[1][0]), max(ranges[0][1], ranges[1][1])
        if values[0] and len(forms) == 2 and not forms[1].terms and ranges[0][0] >= 0:
            found = self._digits(name, values[0], ranges[1][0], result, at)
        return found or _range(name, ranges, result.bits)

    def _signed_range(self, operand: ir.Operand, bits: int, at: Context) -> tuple[int, int]:
        value = self.exact(operand, f"s{bits}", at)
        return (self.lower(value, at), self.upper(value, at)) if value else _limits(f"s{bits}")

    def _widened(
        self, source: Instruction, name: str, kind: str, at: Context, depth: int
    ) -> Linear | tuple[int, int] | None:
        result, *operands = source.operands
        assert isinstance(result, Register)
        if name == "cvt" and fold.width(source.modifiers[0]) == result.bits <= fold.width(kind):
            return self.form(operands[0], at, depth)
        values = [self.exact(x, kind, at, depth) for x in operands[:2]]
        if name == "cvt":
            is_plain = fold.width(source.modifiers[0]) >= fold.width(kind)
            return (values[0] or _limits(kind)) if is_plain else None
        a, b = values
        if a is None:  # It is some number of that type, so the product is a multiple.
            self.ranges[operands[0], kind] = _limits(kind)
            a = Linear({(operands[0], kind): 1})
        if b is None:
            return None
        rest = [self.form(x, at, depth) for x in operands[2:]]
        return _arithmetic(name.replace("wide", "lo"), [a, b, *rest])

    def _digits(
        self, name: str, value: Linear, operand: int, result: Register, at: Context
    ) -> Linear | None:
        """A division or a mask that only takes a form apart, as `tid >> 5` does."""
        if self._entering in value.terms:  # The range of that counter is not yet known.
            return None
        if name == "or":
            is_free = value.modulus % (step := 1 << operand.bit_length()) == 0
            return value.shifted(operand) if is_free and value.constant % step == 0 else None
        if name == "and" and operand > 0 and operand & operand + 1 == 0:
            name, operand = "rem", operand + 1
        elif name == "shr" and 0 <= operand < 64:
            name, operand = "div", 1 << operand
        if name not in ("div", "rem") or operand <= 0:
            return None
        high = Linear({a: f // operand for a, f in value.terms.items() if f % operand == 0})
        low = value.plus(high, -operand)
        more = self.lower(low, at) // operand
        if self.upper(low, at) // operand != more:
            key = frozenset(value.terms.items()), value.constant, operand
            if self._entering is None:
                self.divisions.setdefault(key, Division(value, operand, {})).results[result] = name
            return None
        return high.shifted(more) if name == "div" else low.shifted(-more * operand)

    # Conditions

    def guards(self, condition: ir.Operand, holds: bool, at: Context) -> tuple[list[Linear], bool]:
        """What follows from a predicate's value, and whether that is all that it says."""
        found: list[Linear] = []
        pending, is_exact = [(condition, holds)], True
        for condition, holds in pending:
            source = self.source(condition)
            if len(pending) > _DEEPEST:
                return found, False
            if source and source.opcode in ("not", "and" if holds else "or"):
                pending += [(x, holds != (source.opcode == "not")) for x in source.operands[1:]]
            elif source and (own := self._compared(source, holds, at)) is not None:
                found += [_reduced(form) for form in own]
            else:
                is_exact = False
        return found, is_exact

    def difference(self, source: Instruction, at: Context) -> tuple[str, Linear] | None:
        """For a comparison of integers, its relation such as "lt", and one side less the other."""
        name, kind = fold.integer_operation(source)
        relation = fold.COMPARISONS.get(name.removeprefix("setp."))
        if relation is None or not isinstance(source.operands[0], Register):
            return None
        if relation.__name__ in ("eq", "ne"):
            kind = f"s{kind[1:]}"
        a, b = (self.exact(operand, kind, at) for operand in source.operands[1:])
        return (relation.__name__, a.plus(b, -1)) if a and b else None

    def _compared(self, source: Instruction, holds: bool, at: Context) -> list[Linear] | None:
        found = self.difference(source, at)
        if found is None:
            return None
        relation, form = (found[0] if holds else _OPPOSITES[found[0]]), found[1]
        if relation == "ne":
            relation = "lt" if self.upper(form, at) <= 0 else relation
            relation = "gt" if self.lower(form, at) >= 0 else relation
        above = form.times(-1)
        return {
            "lt": [form.shifted(1)],
            "le": [form],
            "gt": [above.shifted(1)],
            "ge": [above],
            "eq": [form, above],
        }.get(relation)

    def decide(self, comparison: Instruction) -> bool | None:
        """The result of a comparison that is the same wherever it runs."""
        at = self.contexts[id(comparison)]
        found = self.difference(comparison, at)
        if found is None:
            return None
        relation, form = fold.COMPARISONS[found[0]], found[1]
        low, high = self.lower(form, at), self.upper(form, at)
        answers = {relation(value, 0) for value in (low, high, max(low, min(high, 0)))}
        return answers.pop() if len(answers) == 1 else None

    # Loops

    def _enter(self, loop: Loop, outer: Context) -> Context:
        inside = tree.defined_in(loop)
        for each in loop.carried:
            if (step := self._step(each, inside)) is not None:
                self.steps[each.register] = step
                if not (by := self.form(step, outer)).terms:
                    first = self.form(each.first, outer)
                    self._forms[each.register] = first.plus(Linear({loop: 1}), by.constant)
        # The condition is read as in the first iteration, since its own bound is not yet known.
        self.ranges[loop], settled = (0, 0), self._forms
        self._forms, self._entering = collections.ChainMap({}, settled), loop
        guards, is_exact = self.guards(loop.again, True, outer)
        counted = [guard for guard in guards if guard.terms.get(loop, 0) > 0]
        counted = [g for g in counted if all(is_outside(a, loop, inside) for a in g.terms)]
        self._forms, self._entering = settled, None
        is_exact = is_exact and len(guards) == len(counted) == 1
        found = [self._trips(loop, guard, outer, is_exact) for guard in counted]
        self.trips[loop] = min([*found, self._doubling(loop, inside)])
        self.ranges[loop] = (0, self.trips[loop].most - 1)
        # What let the last iteration go on holds in this one, and in the first if its guard does.
        earlier = [guard.shifted(-guard.terms[loop]) for guard in counted]
        held = [guard for guard in earlier if self.upper(guard.without(loop), outer) <= 0]
        return outer.inside(loop, held, is_exact and bool(held))

    def _step(self, carried: Carried, inside: set[Register]) -> ir.Operand | None:
        source = self.definitions.get(carried.next)
        if not isinstance(source, Instruction) or fold.integer_operation(source)[0] != "add":
            return None
        others = [x for x in source.operands[1:] if x != carried.register]
        return others[0] if len(others) == 1 and others[0] not in inside else None

    def _trips(self, loop: Loop, guard: Linear, outer: Context, is_only: bool) -> Trips:
        room = self._tightest(guard.without(loop).times(-1), outer)
        most = max(self._box(room) // guard.terms[loop] + 2, 1)
        ends = [
            self.ranges[a][f > 0] for a, f in room.terms.items() if not isinstance(a, str | Loop)
        ]
        loops = [self.trips[atom] for atom in room.terms if isinstance(atom, Loop)]
        is_decided = all(abs(end) <= _WIDE for end in ends) and all(t.is_decided for t in loops)
        is_needed = is_only and not ends and all(each.is_needed for each in loops)
        return Trips(min(most, ENDLESS), is_decided, is_needed, is_only and len(guard.terms) == 1)

    def _doubling(self, loop: Loop, inside: set[Register]) -> Trips:
        """A loop that ends by a number that it halves or doubles runs out of bits."""
        test = self.source(loop.again)
        if test and test.opcode == "not":
            test = self.source(test.operands[1])
        if test is None or test.opcode != "setp":
            return Trips()
        changing = [operand for operand in test.operands[1:] if operand in inside]
        for each in loop.carried:
            source = self.source(each.next)
            if source is None or source.operands[1:2] != (each.register,):
                continue
            name, by = fold.integer_operation(source)[0], value_of(source.operands[-1]) or 0
            is_step = {"shl": by > 0, "shr": by > 0, "div": by > 1, "mul.lo": by and by % 2 == 0}
            if is_step.get(name) and changing in ([each.next], [each.register]):
                return Trips(each.register.bits + 2, is_decided=True)
        return Trips()


_SPECIALS = {"%laneid": (0, 31)}
_OPPOSITES = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}


def is_outside(atom: Atom, loop: Loop, inside: set[Register]) -> bool:
    """Whether it is the loop's counter, or the same in every iteration."""
    if isinstance(atom, Loop):
        return atom is loop or not any(each.register in inside for each in atom.carried)
    return (atom[0] if type(atom) is tuple else atom) not in inside


def _limits(kind: str) -> tuple[int, int]:
    bits = fold.width(kind)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if kind[0] == "s" else (0, 2**bits - 1)


def _reduced(guard: Linear) -> Linear:
    divisor = guard.modulus or 1
    return Linear({a: f // divisor for a, f in guard.terms.items()}, -(-guard.constant // divisor))


def _arithmetic(name: str, forms: list[Linear]) -> Linear | None:
    a, b = forms[0], forms[-1]
    if name in ("add", "sub"):
        return a.plus(b, 1 if name == "add" else -1)
    if name in ("neg", "not"):
        return a.times(-1).shifted(0 if name == "neg" else -1)
    if name == "shl" and not b.terms and 0 <= b.constant < 64:
        return a.times(1 << b.constant)
    if name in ("mul.lo", "mad.lo") and not (a.terms and forms[1].terms):
        product = forms[1].times(a.constant) if forms[1].terms else a.times(forms[1].constant)
        return product.plus(b) if name == "mad.lo" else product
    return None


def _range(name: str, ranges: list[tuple[int, int]], bits: int) -> tuple[int, int] | None:
    """Of a result as a signed number, from those of its first two sources."""
    (low, high), (least, most) = ranges[0], ranges[-1]
    found = None
    if name in ("min", "max"):
        pick = min if name == "min" else max
        found = pick(low, least), pick(high, most)
    elif name == "and" and max(low, least) >= 0:
        found = 0, min(end for start, end in ranges if start >= 0)
    elif name == "shr" and least >= 0:
        found = min(low >> min(least, 64), 0), max(high >> min(least, 64), 0)
    elif name == "div" and least > 0:
        found = min(-(-low // least), 0), max(high // least, 0)
    elif name == "rem" and least > 0:
        found = (0 if low >= 0 else 1 - most), most - 1
    return found if found and found[1] < 2 ** (bits - 1) else None
