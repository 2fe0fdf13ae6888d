"""The primitive behind transposes, pairs of derivative rules and the fallback to a reference.

A form is a scalar that is linear in each of its slots, and depends in any way on some fixed
arrays. It is never computed itself. Each slot has a function that gives the form's gradient in
that slot from all the others, so transposing only changes which slot is the result:

- `<y, f(x, w)>` has three slots, for an op and its two transposes;
- `<cotangent, J tangent>` has two, for a JVP and a VJP rule;
- `<y, f()>` has one, for any function that has a reference.

A function is traced only when it is needed, so a gradient never compiles the JVP's kernel.

JAX cannot see into a form. So where a function holds what a transformation looks for, such as a
check or a named residual, it runs in the open, and the form is given its results as `known`. The
form then adds only the derivatives, and the reference on other platforms.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxkern._errors import Error
from jaxkern._op.identities import cut
from jaxkern._op.leaves import (
    Leaves,
    instantiate,
    is_inexact,
    leading,
    present,
    push,
    scatter,
    tangent_avals,
    transpose,
)
from jaxkern._op.rules import closed_over_error, is_native
from jaxkern._op.staging import Staged, axis_effects, is_eager, quietly

SlotFunction = Callable[[Leaves, list[Leaves]], Leaves]
"""Takes the fixed arrays and all slots, its own being all None."""

NATIVE_PLATFORMS = ("cuda", "cpu")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearForm:
    """A function for each slot, and the same in plain JAX if the op has a reference."""

    name: str
    native: Sequence[SlotFunction]
    portable: Sequence[SlotFunction] | None = None
    effects: frozenset[Any] = frozenset()
    reversible: bool = True  # False for a VJP rule alone, which its transpose simply calls

    def __repr__(self) -> str:
        return self.name

    def __call__(self, fixed: Leaves, slots: list[Leaves], slot: int, avals: Leaves) -> Leaves:
        """The value of `slot`, for those of its leaves that have a type in `avals`."""
        operands, tree = jax.tree.flatten((fixed, _with(slots, slot, [None] * len(avals))))
        outs = form_p.bind(*operands, form=self, tree=tree, slot=slot, avals=tuple(avals))
        return scatter(outs, [aval is not None for aval in avals])

    def given(self, known: Leaves, fixed: Leaves, slots: list[Leaves], slot: int) -> Leaves:
        """The value of `slot`, which its function has made of `cut` operands."""
        operands, tree = jax.tree.flatten((fixed, _with(slots, slot, [None] * len(known))))
        avals = tuple(None if x is None else jax.typeof(x) for x in known)
        params = {"form": self, "tree": tree, "slot": slot, "avals": avals}
        outs = known_p.bind(*operands, *present(known), **params)
        return scatter(outs, [x is not None for x in known])

    def traced(
        self,
        staged: Staged,
        leaves: Leaves,
        fixed: Leaves,
        slots: list[Leaves],
        slot: int,
        avals: Leaves,
    ) -> Leaves:
        """The value of `slot`, which is `staged(leaves)`."""
        form = dataclasses.replace(self, effects=frozenset(staged.effects))
        # With a side effect the open function cannot be dropped, as transposing it needs.
        is_wanted = self.portable and not staged.is_inert and not staged.has_side_effects
        if not (is_wanted or staged.must_be_seen):
            return form(fixed, slots, slot, avals)
        confined = staged.rewritten(functools.partial(_confined, bool(self.portable)))

        def native() -> Leaves:
            return _wanted(confined(cut(leaves)), avals)

        def portable() -> Leaves:
            assert self.portable
            operands, tree = jax.tree.flatten((fixed, _with(slots, slot, [None] * len(avals))))
            return _wanted(self.portable[slot](*jax.tree.unflatten(tree, cut(operands))), avals)

        if self.portable and staged.has_side_effects:  # They run even if no result is used.
            branches = dict.fromkeys(NATIVE_PLATFORMS, native)
            known = jax.lax.platform_dependent(default=portable, **branches)
        else:
            known = native()
        return form.given(scatter(known, [aval is not None for aval in avals]), fixed, slots, slot)


def _confined(has_reference: bool, equation: Any) -> Any:
    """Hides a call of a kernel in a form, which gives zeros where the reference takes its place.

    Whatever is in the open is lowered for every platform of an export. On jax 0.10 and 0.11 that
    includes a branch of `platform_dependent`.
    """
    primitive, params = equation.primitive, equation.params
    if not primitive.name.startswith(("jaxkern_", "ffi_call", "pallas_call")):
        return None
    if not primitive.multiple_results or primitive.name == "jaxkern_rows":  # It computes nothing.
        return None
    avals = tuple(var.aval for var in equation.outvars)
    form = LinearForm(
        primitive.name,
        [lambda fixed, _: primitive.bind(*fixed, **params)],
        [lambda *_: [None] * len(avals)] if has_reference else None,
        frozenset(equation.effects),
    )
    tree = jax.tree.structure(([0] * len(equation.invars), [[None] * len(avals)]))
    hidden = {"form": form, "tree": tree, "slot": 0, "avals": avals}
    return equation.replace(primitive=form_p, params=hidden)


def _with(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def _wanted(leaves: Leaves, avals: Sequence[Any]) -> Leaves:
    filled = instantiate(leaves, avals)
    return [leaf for leaf, aval in zip(filled, avals, strict=True) if aval is not None]


def _evaluate(
    native: bool, *operands: Any, form: LinearForm, tree: Any, slot: int, avals: Leaves
) -> Leaves:
    functions = form.native if native or form.portable is None else form.portable
    return _wanted(functions[slot](*tree.unflatten(operands)), avals)


def _impl(*operands: Any, **params: Any) -> Leaves:
    return _evaluate(is_native(), *operands, **params)


def _abstract_eval(*_: Any, form: LinearForm, avals: Leaves, **params: Any) -> tuple[Leaves, Any]:
    return present(avals), form.effects


def _jvp(primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    pushed = _tangents(primals, tangents, **params)
    return form_p.bind(*primals, **params), pushed


def _tangents(
    primals: Leaves, tangents: Leaves, *, form: LinearForm, tree: Any, slot: int, avals: Leaves
) -> Leaves:
    fixed, slots = tree.unflatten(primals)
    d_fixed, d_slots = tree.unflatten([None if type(t) is ad.Zero else t for t in tangents])
    d_avals = tangent_avals(avals)
    terms = [
        form(fixed, _with(slots, index, d_slot), slot, d_avals)
        for index, d_slot in enumerate(d_slots)
        if present(d_slot)
    ]
    if present(d_fixed):
        function = (form.portable or form.native)[slot]
        pushed = push(quietly(lambda xs: _wanted(function(xs, slots), d_avals)), fixed, d_fixed)
        terms.append(scatter(pushed, [aval is not None for aval in d_avals]))
    return [
        functools.reduce(jax.lax.add, parts) if present(parts) else ad.Zero(aval.to_tangent_aval())
        for aval, *parts in zip(avals, *terms, strict=True)
        if aval is not None
    ]


def _transpose(
    cts: Leaves, *operands: Any, form: LinearForm, tree: Any, slot: int, avals: Leaves
) -> Leaves:
    result: Leaves = [None] * len(operands)
    cts = scatter([None if type(c) is ad.Zero else c for c in cts], [a is not None for a in avals])
    if not present(cts):
        return result
    linear = [x.aval.to_ct_aval() if ad.is_undefined_primal(x) else None for x in operands]
    fixed, slots = tree.unflatten([None if ad.is_undefined_primal(x) else x for x in operands])
    fixed_avals, slot_avals = tree.unflatten(linear)
    fixed_indices, slot_indices = tree.unflatten(range(len(operands)))
    chosen = [index for index, group in enumerate(slot_avals) if present(group)]
    if len(chosen) == 1 and not present(fixed_avals):
        (target,) = chosen
        indices, wanted = slot_indices[target], slot_avals[target]
        slots = _with(_with(slots, slot, cts), target, [None] * len(wanted))
        found = _turned(form, fixed, slots, target, wanted)
    elif not chosen and form.portable:
        function, indices, wanted = form.portable[slot], fixed_indices, fixed_avals
        found = transpose(
            quietly(lambda xs: instantiate(function(xs, slots), avals)), fixed, wanted, cts
        )
    else:
        raise Error(
            f"op `{form.name}` is transposed in arguments that it is not known to be linear in.\n"
            f"  Declare each linear argument with {form.name}.deftranspose(rule, argnum), "
            "and transpose in one at a time."
        )
    for index, aval, value in zip(indices, wanted, found, strict=True):
        if aval is not None:
            result[index] = value
    return result


def _turned(
    form: LinearForm, fixed: Leaves, slots: list[Leaves], slot: int, avals: Leaves
) -> Leaves:
    """The transposed form. This slot is sure to be needed, so it is traced now, for its errors."""
    function = form.native[slot]
    if not form.reversible:
        return function(fixed, slots)
    tree: Any
    operands, tree = jax.tree.flatten((fixed, slots))
    if is_eager():
        known = _wanted(function(*tree.unflatten(cut(operands))), avals)
        return form.given(scatter(known, [aval is not None for aval in avals]), fixed, slots, slot)
    staged = Staged(lambda xs: function(*tree.unflatten(xs)), operands)
    closed_over = staged.take_tracers()
    if closed_over or staged.holds_refs:  # They would be gone by the time of lowering.
        return staged([*operands, *closed_over])

    def replay(fixed: Leaves, slots: list[Leaves]) -> Leaves:
        operands, structure = jax.tree.flatten((fixed, slots))
        return staged(operands) if tree == structure else function(fixed, slots)

    turned = dataclasses.replace(form, native=_with(form.native, slot, replay))
    return turned.traced(staged, operands, fixed, slots, slot, avals)


def _batch(axis: Any, operands: Leaves, dims: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    count = len(present(params["avals"]))
    if not _varies(axis, dims, params["form"]):
        return form_p.bind(*operands, **params), [None] * count
    return form_p.bind(*operands, **_batched(axis, dims, **params)), [0] * count


def _varies(axis: Any, dims: Leaves, form: LinearForm) -> bool:
    """Whether the examples may differ: by their operands, or by asking for their `axis_index`."""
    return bool(present(dims)) or any(e.name == axis.name for e in axis_effects(form.effects))


def _batched(
    axis: Any, dims: Leaves, *, form: LinearForm, tree: Any, slot: int, avals: Leaves
) -> dict[str, Any]:
    """The parameters for a batch, which leads each result."""
    fixed_dims, slot_dims = tree.unflatten(dims)
    slot_dims = _with(slot_dims, slot, [None if aval is None else 0 for aval in avals])

    def mapped(functions: Sequence[SlotFunction]) -> list[SlotFunction]:
        return [_vmap(f, axis, fixed_dims, slot_dims, index) for index, f in enumerate(functions)]

    form = dataclasses.replace(
        form,
        native=mapped(form.native),
        portable=form.portable and mapped(form.portable),
        effects=form.effects - {e for e in axis_effects(form.effects) if e.name == axis.name},
    )
    batched = tuple(
        None if aval is None else core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
        for aval in avals
    )
    return {"form": form, "tree": tree, "slot": slot, "avals": batched}


def _vmap(
    function: SlotFunction, axis: Any, fixed_dims: Leaves, slot_dims: list[Leaves], slot: int
) -> SlotFunction:
    """Maps a slot's function. A leaf that the whole batch shares gets the sum over the batch."""

    def mapped(fixed: Leaves, slots: list[Leaves]) -> Leaves:
        outs = jax.vmap(
            function,
            in_axes=(fixed_dims, slot_dims),
            axis_size=axis.size,
            axis_name=axis.name,
            spmd_axis_name=axis.spmd_name,
        )(fixed, slots)
        return [
            None if out is None else _place(out, dim)
            for out, dim in zip(outs, slot_dims[slot], strict=True)
        ]

    return mapped


def _place(batch: jax.Array, dim: int | None) -> jax.Array | None:
    if dim is not None:
        return jnp.moveaxis(batch, 0, dim)
    return batch.sum(0) if is_inexact(batch) else None


# The rules of a form whose operands end with its known results.


def _known_jvp(primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    count = params["tree"].num_leaves
    if any(type(tangent) is not ad.Zero for tangent in tangents[count:]):
        raise closed_over_error(params["form"].name)
    return known_p.bind(*primals, **params), _tangents(primals[:count], tangents[:count], **params)


def _known_transpose(cts: Leaves, *operands: Any, **params: Any) -> Leaves:
    return _transpose(cts, *operands[: params["tree"].num_leaves], **params) + [None] * len(cts)


def _known_batch(axis: Any, operands: Leaves, dims: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    count = params["tree"].num_leaves
    if not _varies(axis, dims, params["form"]):
        return known_p.bind(*operands, **params), list(dims[count:])
    known = [leading(axis, x, dim) for x, dim in zip(operands[count:], dims[count:], strict=True)]
    outs = known_p.bind(*operands[:count], *known, **_batched(axis, dims[:count], **params))
    return outs, [0] * len(outs)


def _known_partial_eval(trace: Any, *operands: Any, **params: Any) -> Leaves:
    """What may be transposed goes back into the form, and leaves the open function unused."""
    own, effects = operands[: params["tree"].num_leaves], params["form"].effects
    if effects == axis_effects(effects) and not all(
        trace.to_jaxpr_tracer(x).is_known() for x in own
    ):
        return trace.default_process_primitive(form_p, own, params)
    return trace.default_process_primitive(known_p, operands, params)


def _known(*operands: Any, tree: Any, **_: Any) -> Leaves:
    return list(operands[tree.num_leaves :])


def _known_elsewhere(*operands: Any, **params: Any) -> Leaves:
    form = params["form"]
    if form.portable is None or form.effects != axis_effects(form.effects):
        return _known(*operands, **params)  # With side effects, the reference is in the open too.
    return _evaluate(False, *operands[: params["tree"].num_leaves], **params)


known_p = core.Primitive("jaxkern_known")
known_p.multiple_results = True
known_p.def_impl(lambda *xs, **params: (_known if is_native() else _known_elsewhere)(*xs, **params))
known_p.def_abstract_eval(_known)
ad.primitive_jvps[known_p] = _known_jvp
ad.primitive_transposes[known_p] = _known_transpose
batching.fancy_primitive_batchers[known_p] = _known_batch
partial_eval.custom_partial_eval_rules[known_p] = _known_partial_eval
mlir.register_lowering(known_p, mlir.lower_fun(_known_elsewhere))

form_p = core.Primitive("jaxkern_op")
form_p.multiple_results = True
form_p.def_impl(_impl)
form_p.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[form_p] = _jvp
ad.primitive_transposes[form_p] = _transpose
batching.fancy_primitive_batchers[form_p] = _batch
mlir.register_lowering(form_p, mlir.lower_fun(functools.partial(_evaluate, False)))
for _platform in NATIVE_PLATFORMS:
    mlir.register_lowering(form_p, mlir.lower_fun(functools.partial(_evaluate, True)), _platform)
    mlir.register_lowering(known_p, lambda _, *xs, **params: _known(*xs, **params), _platform)
