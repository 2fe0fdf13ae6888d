"""`op.check`: compares an op and its derivatives with its reference, or with finite differences."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments import scalars
from jaxkern._arguments.arrays import is_key
from jaxkern._errors import ArgumentError
from jaxkern._launch.origins import Origin
from jaxkern._op import call as calls
from jaxkern._op import compare, derivable, unwritten
from jaxkern._op.call import OpCall
from jaxkern._op.compare import Tolerance, difference, epsilon, wide
from jaxkern._op.definition import Definition
from jaxkern._op.leaves import Leaves, is_inexact
from jaxkern._op.rules import Rules
from jaxkern._op.structure import Structure
from jaxkern._op.whole import Carrier
from jaxkern._target import options

_DIGITS_OF_DIFFERENCES = 0.35
_ROUNDINGS = 32  # how many last places of its inputs a long computation may lose


class _Standard(NamedTuple):
    """A function whose derivatives are taken to be right. None stands for finite differences."""

    name: str
    function: Callable[[Leaves], Leaves] | None


class _Mapped(NamedTuple):
    """A tangent and the tangents that it gave, or the like for cotangents."""

    given: Leaves
    found: Leaves


_DIFFERENCES = _Standard("finite differences", None)


def check(
    definition: Definition, args: Any, kwargs: Any, tolerance: Tolerance, derived: bool | None
) -> None:
    """Raises `AssertionError` at the first disagreement."""

    def run(*args: Any, **kwargs: Any) -> None:
        definition.with_arguments(
            lambda xs: _check(definition, xs, tolerance, derived), args, kwargs
        )

    # The op is checked on the numbers that a call of it would get, and not on narrowed ones.
    Carrier(definition.name, run, definition.static_places())(args, kwargs)


def _check(
    definition: Definition,
    arguments: list[calls.Argument],
    tolerance: Tolerance,
    derived: bool | None,
) -> None:
    leaves = jax.tree.leaves(calls.traced(arguments))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ArgumentError(f"{definition.name}.check needs concrete arrays: call it outside jit.")
    with options.options(use_reference=False), scalars.poisoning(scalars.NAN):
        call = OpCall(definition.name, arguments)
        checker = _Checker(definition, call, [jnp.asarray(x) for x in leaves], tolerance)
        checker.values()
        checker.vmap()
        checker.rows()
        for index in checker.differentiable():
            if derived:
                checker.against_derived(index)
            checker.rules(index, checker.standard)
            if derived is None:
                checker.derived_in_use(index)


class _Checker:
    def __init__(
        self, definition: Definition, call: OpCall, leaves: Leaves, tolerance: Tolerance
    ) -> None:
        self.definition, self.call, self.leaves = definition, call, leaves
        self.tolerance = tolerance
        self.random = np.random.default_rng(0)
        self.jitted = jax.jit(lambda xs: definition.apply(call, xs))
        self.outs, tree = jax.tree.flatten(self.jitted(leaves))
        self.outputs = Structure.of(tree, [jax.typeof(out) for out in self.outs], "output")
        self.floats = [index for index, out in enumerate(self.outs) if is_inexact(out)]
        self.has_reference = definition.rules.reference is not None
        reference = _Standard("the reference's", self._reference)
        self.standard = reference if self.has_reference else _DIFFERENCES

    def values(self) -> None:
        names = [f"The `{name}` of op `{self.call.name}`" for name in self.outputs.names]
        unwritten.require_written(names, self.outs, lambda: self._op(self.leaves), self.tolerance)
        if not self.has_reference:
            unwritten.require_no_interpreter_poison(names, self.outs, self._op, self.leaves)
        else:
            subjects = [f"{name} differs from the reference" for name in names]
            self._compare_with_reference(subjects, self.outs, jax.jit(self._reference))

    def vmap(self) -> None:
        """The second example is the first scaled down, which keeps signs, order and ranges."""
        if self.leaves:
            other = [x * 0.75 if is_inexact(x) else x for x in self.leaves]
            mapped = jax.jit(jax.vmap(self._op))(_stack(self.leaves, other))
            looped = _stack(self.outs, self._op(other))
            self._compare_outputs("differs under vmap from a loop", mapped, looped)

    def rows(self) -> None:
        """Checks `batch_argnames`: a row comes out the same when other rows are put before it."""
        batched = self.definition.batched(self.call)
        pairs = zip(self.leaves, batched, strict=True)
        if not any(batched) or any(is_key(x.dtype) and not b for x, b in pairs):
            return
        more = [
            jnp.concatenate([x * 0.75 if is_inexact(x) else x, x]) if b else x
            for x, b in zip(self.leaves, batched, strict=True)
        ]
        try:
            self.jitted.trace(more)
        except Exception:  # An op that refuses more rows is not given them.
            return
        claim = "changes with the rows around it, which batch_argnames promises it does not"
        self._compare_outputs(claim, [x[len(x) // 2 :] for x in self._op(more)], self.outs)

    def differentiable(self) -> list[int]:
        """The leaves to check in. A number that is kept whole is a constant."""
        return [
            index
            for index, leaf in enumerate(self.leaves)
            if index not in self.call.whole and is_inexact(leaf) and leaf.size and self.floats
        ]

    def rules(self, index: int, standard: _Standard) -> None:
        """Checks each rule by itself, in one array."""
        rules = self.definition.rules
        if rules.fwd:
            alone = Rules(fwd=rules.fwd, bwd=rules.bwd, vjp_zeros=rules.vjp_zeros)
            self._reverse("backward rule", alone, index, standard)
        if rules.jvp:
            alone = Rules(jvp=rules.jvp, jvp_zeros=rules.jvp_zeros)
            self._forward("JVP rule", alone, index, standard)
        if self.call.owners[index] in rules.transposes:
            self._linear(self.call.owners[index])
            self._reverse("transpose rule", Rules(transposes=rules.transposes), index, standard)

    def against_derived(self, index: int) -> None:
        """Raises `jk.Error` if the op's function has no derivative without its rules."""
        self._both_modes(index, self.standard)
        self.rules(index, _Standard("the derived one", self._with(Rules())))

    def derived_in_use(self, index: int) -> None:
        """Checks the derivative that the op has for want of a rule, if a kernel gives it."""
        rules = self.definition.rules
        if rules.fwd or rules.jvp or rules.reference or self.call.owners[index] in rules.transposes:
            return
        function, leaf = _varying(self._with(Rules()), self.leaves, index), self.leaves[index]
        if derivable.is_derived(lambda x: [function(x)[i] for i in self.floats], leaf):
            is_meant = derivable.has_chosen_derivative(function, leaf)
            self._both_modes(index, None if is_meant else _DIFFERENCES)

    def _both_modes(self, index: int, standard: _Standard | None) -> None:
        """Then <cotangent, J tangent> must be <J' cotangent, tangent>, to rounding."""
        pushed = self._forward("derived JVP", Rules(), index, standard)
        pulled = self._reverse("derived VJP", Rules(), index, standard)
        with np.errstate(invalid="ignore"):
            forward, reverse = (
                np.concatenate([(wide(a) * wide(b)).real.ravel() for a, b in zip(*xs, strict=True)])
                for xs in ((pulled.given, pushed.found), (pulled.found, pushed.given))
            )
            size = np.linalg.norm(np.concatenate([forward, reverse]))
        if np.isfinite(size):
            limit = self.tolerance.of(*(x.dtype for x in (*pushed.found, *pulled.found)))
            subject = (
                f"Reverse mode of op `{self.call.name}` differs from forward mode along a random "
                f"direction of `{self.call.leaf_names[index]}`"
            )
            _require(subject, reverse.sum(), forward.sum(), limit.around(np.array(size)))

    def _forward(self, rule: str, rules: Rules, index: int, standard: _Standard | None) -> _Mapped:
        origin, leaf = Origin(self.call.name, rule), self.leaves[index]
        direction = compare.like(self._direction(leaf), leaf)

        def jvp(function: Callable[[Leaves], Leaves]) -> Callable[[Leaves], Any]:
            def run(xs: Leaves, tangent: jax.Array) -> tuple[Leaves, Leaves]:
                values, tangents = jax.jvp(_varying(function, xs, index), [xs[index]], [tangent])
                return values, [tangents[i] for i in self.floats]

            return functools.partial(jax.jit(run), tangent=direction)

        ruled = jvp(self._with(rules))
        values, tangents = ruled(self.leaves)
        self._compare_outputs(f"differs from the value that the {rule} returns", self.outs, values)
        subjects = [
            f"The tangent of `{self.outputs.names[i]}` along `{self.call.leaf_names[index]}` "
            f"from {origin}"
            for i in self.floats
        ]
        self._require_written(origin, subjects, ruled, [*values, *tangents])
        if standard is not None:
            subjects = [f"{subject} differs from {standard.name}" for subject in subjects]
            if standard.function is None:
                self._difference_forward(subjects, index, direction, tangents)
            else:
                expected = jvp(standard.function)
                self._compare_with_reference(
                    subjects, tangents, lambda xs: expected(xs)[1], leaf.dtype
                )
        return _Mapped([direction], tangents)

    def _difference_forward(
        self, subjects: list[str], index: int, direction: jax.Array, tangents: Leaves
    ) -> None:
        slopes = self._slopes(index, wide(direction))
        for subject, found, slope in zip(subjects, tangents, slopes, strict=True):
            limit = self.tolerance.of(direction.dtype, found.dtype, digits=_DIGITS_OF_DIFFERENCES)
            allowed = limit.around(slope.value) + slope.error + slope.resolution
            _require(subject, wide(found), slope.value, allowed)

    def _reverse(self, rule: str, rules: Rules, index: int, standard: _Standard | None) -> _Mapped:
        dtypes = [self.outs[i].dtype for i in self.floats]
        cts = [self._cotangent(self.outs[i]) for i in self.floats]

        def vjp(function: Callable[[Leaves], Leaves]) -> Callable[[Leaves], Any]:
            def run(xs: Leaves, cts: Leaves) -> tuple[Leaves, jax.Array]:
                def split(x: jax.Array) -> tuple[Leaves, Leaves]:
                    values = _varying(function, xs, index)(x)
                    return [values[i] for i in self.floats], values

                _, back, values = jax.vjp(split, xs[index], has_aux=True)
                return values, back(cts)[0]

            return functools.partial(jax.jit(run), cts=cts)

        ruled = vjp(self._with(rules))
        values, found = ruled(self.leaves)
        source = "forward rule" if rules else rule
        self._compare_outputs(
            f"differs from the value that the {source} returns", self.outs, values
        )
        name, origin = self.call.leaf_names[index], Origin(self.call.name, rule)
        subject = f"The cotangent of `{name}` from {origin}"
        self._require_written(origin, [subject], ruled, [*values, found])
        if standard is not None:
            subject += f" differs from {standard.name}"
            if standard.function is None:
                self._difference_reverse(subject, index, cts, found)
            else:
                expected = vjp(standard.function)
                self._compare_with_reference(
                    [subject], [found], lambda xs: expected(xs)[1:], *dtypes
                )
        return _Mapped(cts, [found])

    def _difference_reverse(self, subject: str, index: int, cts: Leaves, found: jax.Array) -> None:
        leaf, dtypes = self.leaves[index], [ct.dtype for ct in cts]
        limit = self.tolerance.of(leaf.dtype, *dtypes, digits=_DIGITS_OF_DIFFERENCES)
        for where, direction, unit in self._probes(leaf):
            pairs = list(zip(map(wide, cts), self._slopes(index, direction), strict=True))
            terms = np.concatenate([(ct * slope.value).real.ravel() for ct, slope in pairs]) / unit
            errors = np.concatenate([(abs(ct) * slope.error).ravel() for ct, slope in pairs]) / unit
            product = (wide(found)[direction != 0] * direction[direction != 0]).real.sum() / unit
            # The signs are random, so both the terms and their errors add in quadrature.
            allowed = limit.around(np.array(np.linalg.norm(terms))) + 2 * np.linalg.norm(errors)
            allowed += self._last_place(found)
            _require(f"{subject} {where}", product, terms.sum(), allowed)

    def _require_written(
        self, origin: Origin, subjects: list[str], ruled: Callable[[Leaves], Any], found: Leaves
    ) -> None:
        """`found` is what `ruled` gave: the op's values, then the derivatives in `subjects`."""
        names = [f"The `{name}` that goes with {origin}" for name in self.outputs.names]
        run = functools.partial(ruled, self.leaves)
        unwritten.require_written([*names, *subjects], found, run, self.tolerance)

    def _linear(self, argnum: int) -> None:
        if any(
            self.call.owners[i] == argnum and is_inexact(self.leaves[i]) for i in self.call.whole
        ):
            return  # A constant cannot be scaled.
        pairs = zip(self.leaves, self.call.owners, strict=True)
        scaled = [x * -2 if owner == argnum and is_inexact(x) else x for x, owner in pairs]
        expected = [out * -2 if is_inexact(out) else out for out in self.outs]
        name = self.call.dynamic[argnum].name
        claim = f"is not linear in `{name}`, as deftranspose says. It does not scale with it"
        self._compare_outputs(claim, self._op(scaled), expected)

    def _probes(self, leaf: jax.Array) -> Iterator[tuple[str, np.ndarray, float]]:
        """Single elements, which say where a fault is, then directions that move all of them."""
        scales = compare.scales(wide(leaf))
        picks = [0, leaf.size - 1, *self.random.integers(leaf.size, size=4)]
        for flat in range(leaf.size) if leaf.size <= 8 else picks:
            index = np.unravel_index(flat, leaf.shape)
            direction = np.zeros(leaf.shape)
            direction[index] = scales[index]
            yield f"at index {list(map(int, index))}", direction, float(scales[index])
        for _ in range(2):
            yield "along a random direction", self._direction(leaf), 1.0

    def _slopes(self, index: int, direction: np.ndarray) -> list[compare.Slope]:
        leaf = self.leaves[index]
        start, function = wide(leaf), _varying(self._op, self.leaves, index)

        def moved(step: float) -> list[np.ndarray]:
            outs = function(compare.like(start + step * direction, leaf))
            return [wide(outs[i]) for i in self.floats]

        return compare.slopes(moved, epsilon(leaf.dtype, *(out.dtype for out in self.outs)))

    def _direction(self, leaf: jax.Array) -> np.ndarray:
        return self._signs(leaf) * compare.scales(wide(leaf))

    def _cotangent(self, out: jax.Array) -> jax.Array:
        return compare.like(self._signs(out) * self.random.uniform(0.5, 1.5, out.shape), out)

    def _signs(self, x: jax.Array) -> np.ndarray:
        real, imaginary = self.random.choice([-1.0, 1.0], (2, *x.shape))
        return real + 1j * imaginary if jnp.iscomplexobj(x) else real

    def _op(self, leaves: Leaves) -> Leaves:
        return jax.tree.leaves(self.jitted(leaves))

    def _with(self, rules: Rules) -> Callable[[Leaves], Leaves]:
        definition = dataclasses.replace(self.definition, rules=rules)
        return lambda leaves: jax.tree.leaves(definition.apply(self.call, leaves))

    def _reference(self, leaves: Leaves) -> Leaves:
        with options.options(use_reference=True):
            result = self.definition.apply(self.call, leaves)
        try:
            return self.outputs.values(result, Origin(self.call.name, "reference"))
        except ArgumentError as error:
            raise AssertionError(str(error)) from None

    def _compare_outputs(self, claim: str, found: Leaves, expected: Leaves) -> None:
        for name, a, b in zip(self.outputs.names, found, expected, strict=True):
            self._compare(f"The `{name}` of op `{self.call.name}` {claim}", a, b)

    def _compare_with_reference(
        self, subjects: list[str], found: Leaves, reference: Callable[[Leaves], Any], *dtypes: Any
    ) -> None:
        """By default, allows what rounding the inputs does to the reference, as in cancellation."""
        nudges = range(3 if self.tolerance == Tolerance() else 0)
        pairs = [[reference(xs) for xs in self._nudged()] for _ in nudges]
        for i, expected in enumerate(reference(self.leaves)):
            slack = np.zeros(expected.shape)
            for pair in pairs if is_inexact(expected) else ():
                with np.errstate(invalid="ignore"):  # The lesser side ignores a jump.
                    moved = np.minimum(*(abs(wide(side[i]) - wide(expected)) for side in pair))
                slack = np.maximum(slack, np.where(np.isfinite(moved), moved, 0))
            slack += self._last_place(expected) if dtypes else 0
            self._compare(subjects[i], found[i], expected, *dtypes, slack=slack)

    def _nudged(self) -> Iterator[Leaves]:
        """The arguments with rounding errors of random signs, then with the opposite ones."""
        errors = [_ROUNDINGS * _unit(x) * self._signs(x) for x in self.leaves]
        for sign in (1, -1):
            yield [
                compare.like(wide(x) * (1 + sign * error), x) if is_inexact(x) else x
                for x, error in zip(self.leaves, errors, strict=True)
            ]

    def _last_place(self, derivative: jax.Array) -> float:
        """That of the largest element, by which cancellation may move the smallest ones."""
        sizes = abs(wide(derivative))
        largest = sizes[np.isfinite(sizes)].max(initial=0)
        return _unit(derivative) * largest if self.tolerance.atol is None else 0.0

    def _compare(
        self, subject: str, found: Any, expected: Any, *dtypes: Any, slack: Any = 0
    ) -> None:
        limit, want = self.tolerance.of(found.dtype, *dtypes), wide(expected)
        _require(subject, wide(found), want, limit.around(want * 1.0) + slack)


def _unit(x: jax.Array) -> float:
    """The epsilon of the arithmetic on `x`, which is float32 for narrower floats."""
    return min(epsilon(x.dtype), epsilon(np.float32))


def _require(subject: str, found: Any, expected: Any, allowed: Any) -> None:
    if where := difference(np.asarray(found), np.asarray(expected), allowed):
        raise AssertionError(f"{subject}: {where}.\n  If that is only rounding, pass rtol or atol.")


def _varying(function: Callable[[Leaves], Leaves], leaves: Leaves, index: int) -> Any:
    return lambda leaf: function([*leaves[:index], leaf, *leaves[index + 1 :]])


def _stack(first: Leaves, second: Leaves) -> Leaves:
    return [jnp.stack(pair) for pair in zip(first, second, strict=True)]
