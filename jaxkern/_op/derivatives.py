"""Builds one call of an op from its function, its rules and its reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, zero_from_primal
from jax.extend import core

from jaxkern._errors import ArgumentError, Error
from jaxkern._launch.origins import Origin
from jaxkern._op.call import OpCall
from jaxkern._op.form import LinearForm, SlotFunction
from jaxkern._op.identities import cut, either, tied
from jaxkern._op.leaves import (
    Leaves,
    instantiate,
    is_inexact,
    is_ref,
    present,
    pull,
    push,
    scatter,
    tangent_avals,
    transpose,
)
from jaxkern._op.rules import Rules, UserFunction
from jaxkern._op.staging import Staged, axis_effects, is_eager, quietly
from jaxkern._op.structure import Structure, describe, pair


class Operation:
    """An op for one set of argument types. Its function is traced once, and its rules on demand.

    Methods take flat operands: the leaves of the arguments, then the traced values that the
    function closes over.

    While debugging (`is_eager`) nothing is traced, and there is no `body`. Whichever of the
    function and its rules runs first then tells what the `outputs` are.
    """

    outputs: Structure

    def __init__(self, function: UserFunction, rules: Rules, call: OpCall, leaves: Leaves) -> None:
        self.rules, self.call = rules, call
        self.inputs = Structure(call.tree, [jax.typeof(x) for x in leaves], call.leaf_names)
        self._function = function
        self.body = None
        self.holds_refs = any(map(is_ref, leaves))
        if not is_eager():
            self.body = Staged(self._run, leaves, call.leaf_names, call.name)
            self.holds_refs = self.body.holds_refs

    def __call__(self, operands: Leaves) -> Leaves:
        if self.rules.fwd and self.holds_refs:
            return self._with_refs(operands)
        if not (self.rules.fwd or self.rules.jvp):
            return self._value(operands)

        def value(*xs: Any) -> Leaves:
            return tied(self._value(list(xs)), list(xs))

        needs_guard = self.rules.fwd and not (self.rules.transposes or self.rules.reference)
        wrapped = jax.custom_jvp(self._guarded(value) if needs_guard else value)
        wrapped.defjvp(self._jvp, symbolic_zeros=True)
        return wrapped(*operands)

    def _guarded(self, value: UserFunction) -> UserFunction:
        """`value`, with the op's derivative once more.

        Differentiating a loop strips the `custom_jvp`s in its body but keeps the `custom_vjp`s. A
        second derivative would otherwise come from the op's function, and not from its rule.
        """
        guarded = jax.custom_vjp(value)
        guarded.defvjp(
            lambda *xs: jax.vjp(lambda *ys: self(list(ys)), *xs), lambda back, cts: back(cts)
        )
        return lambda *xs: guarded(*xs)

    def _with_refs(self, operands: Leaves) -> Leaves:
        """Only JAX's own `custom_vjp` keeps a Ref for the backward pass, without symbolic zeros."""

        def fwd(*xs: Any) -> tuple[Leaves, Any]:
            outs, residuals, rule = self._fwd(list(xs), [is_inexact(x) for x in xs])
            return tied(outs, list(xs)), jax.tree_util.Partial(rule, residuals)

        def bwd(rule: UserFunction, cts: Leaves) -> tuple[Any, ...]:
            return tuple(_padded(rule(cts), count))

        count = len(operands)
        wrapped = jax.custom_vjp(lambda *xs: tied(self._body(list(xs)), list(xs)))
        wrapped.defvjp(fwd, bwd)
        return wrapped(*operands)

    def _body(self, operands: Leaves) -> Leaves:
        return self.body(operands) if self.body else self._run(operands)

    def _run(self, operands: Leaves) -> Leaves:
        result = self.call.body(self._function, self._arguments(operands))
        return self._values(result, Origin(self.call.name))

    def _values(self, result: Any, origin: Origin) -> Leaves:
        """The leaves of the op's value, as one of the user's functions gave it."""
        if not hasattr(self, "outputs"):
            leaves, tree = jax.tree.flatten(result)
            self.outputs = Structure.of(tree, [jax.typeof(x) for x in leaves], "output")
            return leaves
        return self.outputs.values(result, origin)

    # The value, which is all that an op with only transposes or a reference needs.

    def _value(self, operands: Leaves) -> Leaves:
        if not (self.rules.transposes or self.rules.reference):
            return self._body(operands)
        argnums = sorted(self.rules.transposes)
        masks = [self._linear_leaves(argnum, len(operands)) for argnum in argnums]
        form = LinearForm(
            self.call.name,
            self._linear_functions(self._body, self._transpose_rule, argnums, masks),
            self.rules.reference
            and self._linear_functions(self._reference, self._transpose_reference, argnums, masks),
        )
        slots = [[x if m else None for x, m in zip(operands, mask, strict=True)] for mask in masks]
        fixed = [None if any(ms) else x for x, *ms in zip(operands, *masks, strict=True)]
        if self.body is None:
            return form.given(self._body(cut(operands)), fixed, [[], *slots], 0)
        return form.traced(self.body, operands, fixed, [[], *slots], 0, list(self.outputs.avals))

    def _linear_leaves(self, argnum: int, count: int) -> list[bool]:
        if argnum >= len(self.call.dynamic):
            raise ArgumentError(
                f"op `{self.call.name}` has a transpose for argnum={argnum}, but was called with "
                f"{len(self.call.dynamic)} arguments that are not static."
            )
        pairs = zip(self.call.owners, self.inputs.avals, strict=True)
        mask = [owner == argnum and is_inexact(aval) for owner, aval in pairs]
        return mask + [False] * (count - len(mask))

    def _linear_functions(
        self, value: UserFunction, turn: UserFunction, argnums: list[int], masks: list[list[bool]]
    ) -> list[SlotFunction]:
        def gather(fixed: Leaves, slots: list[Leaves], skip: int | None = None) -> Leaves:
            operands = list(fixed)
            for argnum, mask, slot in zip(argnums, masks, slots[1:], strict=True):
                avals = self._only(mask) if argnum != skip else [None] * len(mask)
                for index, leaf in enumerate(instantiate(slot, avals)):
                    operands[index] = operands[index] if leaf is None else leaf
            return operands

        def transposed(argnum: int, mask: list[bool]) -> SlotFunction:
            return lambda fixed, slots: turn(
                argnum, gather(fixed, slots, argnum), self._only(mask), slots[0]
            )

        return [lambda fixed, slots: value(gather(fixed, slots)), *map(transposed, argnums, masks)]

    def _transpose_rule(self, argnum: int, operands: Leaves, avals: Leaves, cts: Leaves) -> Leaves:
        structs = [
            x if aval is None else _struct(aval) for x, aval in zip(operands, avals, strict=True)
        ]
        cotangent = self.outputs.tree.unflatten(_zeros_filled(cts, self.outputs.avals, False))
        rule = self.rules.transposes[argnum]
        result = self.call.like_body(rule, "transpose rule", self._arguments(structs), cotangent)
        mine = [owner == argnum for owner in self.call.owners]
        layout = Structure.of(
            self.call.tree.children()[argnum],
            present(self._only(mine)),
            self.call.dynamic[argnum].name,
        )
        found = layout.derivatives(result, "cotangent", self._origin("transpose rule"))
        return _padded(scatter(found, mine), len(operands))

    def _transpose_reference(self, _: int, operands: Leaves, avals: Leaves, cts: Leaves) -> Leaves:
        return pull(quietly(self._reference), instantiate(operands, avals), avals, cts)

    def _reference(self, operands: Leaves) -> Leaves:
        assert self.rules.reference
        result = self.call.like_body(self.rules.reference, "reference", self._arguments(operands))
        return self.outputs.values(result, self._origin("reference"))

    # The derivative of an op with a JVP rule, a VJP rule or both.

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Leaves, Leaves]:
        operands = list(primals)
        given = [None if type(t) is SymbolicZero else t for t in tangents]
        if self.rules.fwd or self.rules.transposes or self.rules.reference:
            outs, pushed = self._paired(operands, given)
        else:
            outs, pushed = self._jvp_alone(operands, given)
        return tied(outs, operands), _zeros_filled(pushed, self.outputs.avals, True)

    def _jvp_alone(self, operands: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """Runs the JVP rule in the open, where reverse mode can transpose it."""
        if self.body is None:
            outs, pushed = self._jvp_rule(operands, tangents)
            reads_tangents = any(isinstance(out, jax.core.Tracer) for out in outs)
        else:
            count, mask = len(operands), [tangent is not None for tangent in tangents]
            leaves = [*operands, *present(tangents)]
            staged = Staged(
                lambda xs: self._jvp_rule(xs[:count], scatter(xs[count:], mask)), leaves
            )
            outs, pushed = staged([*leaves, *staged.take_tracers()])
            reads_tangents = any(staged.reads(len(outs))[count:])
        if reads_tangents and not self.holds_refs:  # A Ref must not be written twice.
            outs = list(map(either, self(operands), outs))
        return outs, pushed

    def _paired(self, operands: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """Sends the tangents through a form, whose two slots are forward and reverse mode."""
        rules, count = self.rules, len(operands)
        avals = [None if t is None else jax.typeof(t) for t in tangents]
        if rules.fwd:
            outs, residuals, bwd = self._fwd(operands, [a is not None for a in avals])
        else:
            outs, residuals = self._value(operands), []

        def forward(fixed: Leaves, slots: list[Leaves]) -> Leaves:
            if rules.jvp:
                return self._jvp_rule(fixed[:count], slots[1])[1]
            if not derivable:
                raise _no_forward_mode(self.call.name)
            return self._inexact(push(self._value, fixed[:count], slots[1]))

        def backward(fixed: Leaves, slots: list[Leaves]) -> Leaves:
            if rules.fwd:
                return _padded(bwd(fixed[count:], slots[0]), count)
            return self._jvp_transposed(fixed, avals, slots[0])

        reference = quietly(self._reference)
        portable: list[SlotFunction] = [
            lambda fixed, slots: self._inexact(push(reference, fixed[:count], slots[1])),
            lambda fixed, slots: pull(reference, fixed[:count], avals, slots[0]),
        ]
        derivable = bool(rules.jvp or rules.transposes or rules.reference)
        form = LinearForm(
            self.call.name,
            [forward, backward],
            rules.reference and portable,
            axis_effects(self.body.effects if self.body else ()),
            reversible=derivable,
        )
        kept = operands if derivable else [None] * count
        fixed, slots = [*kept, *residuals], [[], tangents]
        out_avals = tangent_avals(self.outputs.avals)
        if rules.jvp and not rules.fwd and self.body:  # Either mode will trace this rule.
            leaves, tree = jax.tree.flatten((fixed, slots))
            staged = Staged(lambda xs: forward(*jax.tree.unflatten(tree, xs)), leaves)
            if staged.effects and not staged.holds_refs and not staged.take_tracers():
                return outs, form.traced(staged, leaves, fixed, slots, 0, out_avals)
        return outs, form(fixed, slots, 0, out_avals)

    def _jvp_transposed(self, operands: Leaves, avals: Leaves, cts: Leaves) -> Leaves:
        """Transposes the JVP rule if that can be done, and else turns to the other rules."""
        out_avals, mask = tangent_avals(self.outputs.avals), [a is not None for a in avals]
        zeros = present(instantiate([None] * len(avals), avals))

        def rule(ts: Leaves) -> Leaves:
            return instantiate(self._jvp_rule(operands, scatter(ts, mask))[1], out_avals)

        # Faults of the rule itself are raised here, and not passed over.
        linear: UserFunction = rule
        closed_over: Leaves = []
        if is_eager():
            rule(zeros)
        else:
            linear = staged = Staged(rule, zeros)
            closed_over = staged.take_tracers()
        try:
            return transpose(
                lambda ts: linear([*present(ts), *closed_over]), [None] * len(avals), avals, cts
            )
        except Exception:  # JAX has no one class for a function that it cannot transpose.
            return pull(self._value, operands, avals, cts)

    def _jvp_rule(self, operands: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        assert self.rules.jvp
        symbolic, origin = self.rules.jvp_zeros, self._origin("JVP rule")
        filled = _zeros_filled(tangents[: len(self.inputs.avals)], self.inputs.avals, symbolic)
        directions = self.call.unflatten(filled, lambda leaf: _zero_tangent(leaf, symbolic))
        result = self.call.rule(self.rules.jvp, "JVP rule", self._arguments(operands), directions)
        value, tangent = pair(result, "value, tangent", origin)
        return self._values(value, origin), self.outputs.derivatives(tangent, "tangent", origin)

    def _fwd(self, operands: Leaves, perturbed: list[bool]) -> tuple[Leaves, Leaves, UserFunction]:
        """The outputs, the residual arrays, and the backward rule as a function of those."""
        rebuild: UserFunction

        def run(operands: Leaves) -> Leaves:
            nonlocal rebuild
            outs, residuals = self._fwd_rule(operands, perturbed)
            leaves, tree = jax.tree.flatten(residuals)
            mask = [isinstance(leaf, jax.Array | jax.Ref) for leaf in leaves]
            others = [None if m else leaf for leaf, m in zip(leaves, mask, strict=True)]
            rebuild = lambda xs: jax.tree.unflatten(tree, scatter(xs, mask, others))  # noqa: E731
            return outs + [leaf for leaf, m in zip(leaves, mask, strict=True) if m]

        results = self._or_reference(run, operands) if self.rules.reference else run(operands)
        count = len(self.outputs.avals)
        return results[:count], results[count:], lambda res, cts: self._bwd_rule(rebuild(res), cts)

    def _or_reference(self, fwd: UserFunction, operands: Leaves) -> Leaves:
        """Runs `fwd`. Where the reference stands in for the rules, no residual is needed."""
        count = len(operands)
        staged = self.body and Staged(fwd, operands)
        if staged:
            operands = [*operands, *staged.take_tracers()]
            values = staged.variables()
        else:
            values = cut(operands)
            values += fwd(values[:])
        total, first = len(values) - count, {id(value): i for i, value in enumerate(values[:count])}
        # A residual that is an operand or an output is passed on as it is, and so is stored once.
        sources = [first.setdefault(id(values[i]), i) for i in range(count, len(values))]
        outputs = range(count, count + len(self.outputs.avals))
        sources[: len(outputs)] = outputs
        is_own = [source == index for index, source in enumerate(sources, count)]
        form = LinearForm(
            self.call.name,
            [lambda fixed, _: staged(fixed) if staged else fwd(fixed)],
            [lambda fixed, _: _padded(self._reference(fixed), total)],
        )
        made = staged.avals if staged else values[count:]
        wanted = [x if own else None for x, own in zip(made, is_own, strict=True)]
        if staged:
            results = form.traced(staged, operands, operands, [[]], 0, wanted)
        else:
            results = form.given(wanted, operands, [[]], 0)
        return [[*operands[:count], *results][source] for source in sources]

    def _fwd_rule(self, operands: Leaves, perturbed: list[bool]) -> tuple[Leaves, Any]:
        assert self.rules.fwd
        if self.rules.vjp_zeros:
            marked = list(map(CustomVJPPrimal, self._primals(operands), perturbed))
            values = self.call.unflatten(marked, lambda leaf: CustomVJPPrimal(leaf, False))
        else:
            values = self._arguments(operands)
        origin = self._origin("forward rule")
        result = self.call.like_body(self.rules.fwd, "forward rule", values)
        value, residuals = pair(result, "value, residuals", origin)
        return self._values(value, origin), residuals

    def _bwd_rule(self, residuals: Any, cts: Leaves) -> Leaves:
        assert self.rules.bwd
        filled = _zeros_filled(cts, self.outputs.avals, self.rules.vjp_zeros)
        cotangent = self.outputs.tree.unflatten(filled)
        result = self.call.rule(self.rules.bwd, "backward rule", residuals, cotangent)
        origin, dynamic = self._origin("backward rule"), self.call.dynamic
        if not isinstance(result, tuple | list) or len(result) != len(dynamic):
            raise ArgumentError(
                f"{origin} must return a tuple with a cotangent for each argument that is not "
                f"static ({', '.join(a.name for a in dynamic)}), but returned {describe(result)}.\n"
                "  Use None for a zero, and write a tuple of one as (dx,)."
            )
        given = tuple(None if a.omitted else ct for a, ct in zip(dynamic, result, strict=True))
        return self.inputs.derivatives(given, "cotangent", origin)

    def _arguments(self, operands: Leaves) -> tuple[Any, ...]:
        return self.call.unflatten(self._primals(operands))

    def _primals(self, operands: Leaves) -> Leaves:
        return self.call.restored(operands[: len(self.inputs.avals)])

    def _only(self, mask: list[bool]) -> Leaves:
        """The types of the operands that `mask` picks, and None for the others."""
        return [self.inputs.avals[index] if m else None for index, m in enumerate(mask)]

    def _inexact(self, tangents: Leaves) -> Leaves:
        pairs = zip(tangents, self.outputs.avals, strict=True)
        return [tangent if is_inexact(aval) else None for tangent, aval in pairs]

    def _origin(self, rule: str) -> Origin:
        return Origin(self.call.name, rule)


def _no_forward_mode(name: str) -> Error:
    return Error(
        f"op `{name}` has a rule for reverse mode only, but jax.jvp, jax.jacfwd and jax.hessian "
        f"need forward mode.\n  Add {name}.defjvp(rule), or give the op a `reference`."
    )


def _padded(leaves: Leaves, count: int) -> Leaves:
    return leaves + [None] * (count - len(leaves))


def _zeros_filled(leaves: Leaves, primal_avals: Sequence[Any], symbolic: bool) -> Leaves:
    avals = [aval.to_tangent_aval() for aval in primal_avals]
    if not symbolic:
        return instantiate(leaves, avals)
    return [SymbolicZero(a) if x is None else x for x, a in zip(leaves, avals, strict=True)]


def _zero_tangent(leaf: Any, symbolic: bool) -> Any:
    return zero_from_primal(leaf, symbolic) if core.valid_jaxtype(leaf) else None


def _struct(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
