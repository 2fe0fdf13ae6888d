"""Which indices an offset tells. If it tells all of a thread's, no other thread has that offset.

In `4 * lane + 128 * warp`, each factor is more than all below it can add up to, so the atoms can be
read off as digits. Those of `i` can also be read from `i / n` and `i % n` together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxkern._autodiff.linear import Atom, Context, Division, Integers, Linear


class Digits:
    """For offsets that are computed in any of the `contexts`."""

    def __init__(self, integers: Integers, contexts: Sequence[Context]) -> None:
        self.integers, self.contexts = integers, contexts
        self.spans: dict[Atom, int] = {}  # of atoms that no register holds

    def span(self, form: Linear) -> int:
        own = sum(abs(f) * self.spans[atom] for atom, f in form.terms.items() if atom in self.spans)
        rest = Linear({atom: f for atom, f in form.terms.items() if atom not in self.spans})
        high = max(self.integers.upper(rest, at) for at in self.contexts)
        return own + high - min(self.integers.lower(rest, at) for at in self.contexts)

    def told(self, form: Linear, size: int, constants: Sequence[int] = (0,)) -> set[Atom] | None:
        """The atoms on which two offsets must agree if `size` bytes from each overlap.

        None unless they must also have the same one of the constants.
        """
        if step := math.gcd(*(each - constants[0] for each in constants)):
            self.spans["constant"] = (max(constants) - min(constants)) // step
            form = form.plus(Linear({"constant": step}))
        divisions = list(self.integers.divisions.values())
        for division in reversed(divisions):
            form = self._with_remainder(form, division)
        if not self._is_positional(form, size):
            return None
        found = set(form.terms)
        for division in reversed(divisions):
            known = {kind for result, kind in division.results.items() if result in found}
            if id(division) in found:
                known.add("rem")
            if len(known) == 2 and self._is_positional(division.dividend, 1):
                found.update(division.dividend.terms)
        return found

    def _with_remainder(self, form: Linear, division: Division) -> Linear:
        """A compiler writes `i % n` as `i - i / n * n`. This puts `i / n * n + i % n` for `i`."""
        dividend, divisor, results = division
        quotient = next(
            (r for r, kind in results.items() if kind == "div" and r in form.terms), None
        )
        if quotient is None or not dividend.terms:
            return form
        atom, factor = next(iter(dividend.terms.items()))
        times = form.terms.get(atom, 0) // factor
        rest = form.plus(dividend, -times)
        if not times or not rest.terms.keys().isdisjoint(dividend.terms):
            return form
        self.spans[id(division)] = divisor - 1
        return rest.plus(Linear({quotient: divisor, id(division): 1}), times)

    def _is_positional(self, form: Linear, size: int) -> bool:
        lower = Linear({})
        for atom, factor in sorted(form.terms.items(), key=lambda term: abs(term[1])):
            if self.span(Linear({atom: 1})) > 0 and self.span(lower) + size > abs(factor):
                return False
            lower = lower.plus(Linear({atom: factor}))
        return True
