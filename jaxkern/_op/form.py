"""The primitive behind transposes, pairs of derivative rules and the fallback to a reference.

A form is a scalar that is linear in each of its slots, and depends in any way on some fixed
arrays. It is never computed itself. Each slot has a function that gives the form's gradient in
that slot from all the others, so transposing only changes which slot is the result:

- `<y, f(x, w)>` has three slots, for an op and its two transposes;
- `<cotangent, J tangent>` has two, for a JVP and a VJP rule;
- `<y, f()>` has one, for any function that has a reference.

A function is traced only when it is needed, so a gradient never compiles the JVP's kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxkern._errors import Error
from jaxkern._op.leaves import (
    Leaves,
    Staged,
    instantiate,
    is_inexact,
    present,
    push,
    scatter,
    tangent_avals,
    transpose,
)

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
    return _evaluate(jax.default_backend() in ("gpu", "cpu"), *operands, **params)


def _abstract_eval(*_: Any, form: LinearForm, avals: Leaves, **params: Any) -> tuple[Leaves, Any]:
    return present(avals), form.effects


def _jvp(
    primals: Leaves, tangents: Leaves, *, form: LinearForm, tree: Any, slot: int, avals: Leaves
) -> tuple[Leaves, Leaves]:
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
        pushed = push(lambda xs: _wanted(function(xs, slots), d_avals), fixed, d_fixed)
        terms.append(scatter(pushed, [aval is not None for aval in d_avals]))
    sums = [
        functools.reduce(jax.lax.add, parts) if present(parts) else ad.Zero(aval.to_tangent_aval())
        for aval, *parts in zip(avals, *terms, strict=True)
        if aval is not None
    ]
    return present(form(fixed, slots, slot, avals)), sums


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
        found = transpose(lambda xs: instantiate(function(xs, slots), avals), fixed, wanted, cts)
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
    staged = Staged(lambda xs: function(*tree.unflatten(xs)), operands)
    if closed_over := staged.take_tracers():  # They would be gone by the time of lowering.
        return staged([*operands, *closed_over])

    def replay(fixed: Leaves, slots: list[Leaves]) -> Leaves:
        operands, structure = jax.tree.flatten((fixed, slots))
        return staged(operands) if tree == structure else function(fixed, slots)

    native, effects = _with(form.native, slot, replay), frozenset(staged.effects)
    return dataclasses.replace(form, native=native, effects=effects)(fixed, slots, slot, avals)


def _batch(
    axis: Any,
    operands: Leaves,
    dims: Leaves,
    *,
    form: LinearForm,
    tree: Any,
    slot: int,
    avals: Leaves,
) -> tuple[Leaves, Leaves]:
    count = len(present(avals))
    if not present(dims):
        outs = form_p.bind(*operands, form=form, tree=tree, slot=slot, avals=avals)
        return outs, [None] * count
    fixed_dims, slot_dims = tree.unflatten(dims)
    slot_dims = _with(slot_dims, slot, [None if aval is None else 0 for aval in avals])

    def mapped(functions: Sequence[SlotFunction]) -> list[SlotFunction]:
        return [_vmap(f, axis, fixed_dims, slot_dims, index) for index, f in enumerate(functions)]

    form = dataclasses.replace(
        form, native=mapped(form.native), portable=form.portable and mapped(form.portable)
    )
    batched = tuple(
        None if aval is None else core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
        for aval in avals
    )
    return form_p.bind(*operands, form=form, tree=tree, slot=slot, avals=batched), [0] * count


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
