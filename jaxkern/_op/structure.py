"""The structure and types that a rule or a reference must return, and the errors if it does not."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxkern._errors import ArgumentError
from jaxkern._launch.origins import Origin
from jaxkern._op.call import is_array_like
from jaxkern._op.leaves import Leaves, is_inexact


@dataclasses.dataclass(frozen=True)
class Structure:
    """A pytree of array types, with a name for each leaf."""

    tree: Any
    avals: Sequence[Any]
    names: Sequence[str]

    @classmethod
    def of(cls, tree: Any, avals: Sequence[Any], name: str) -> Structure:
        """Names the leaves by their paths under `name`."""
        paths = jax.tree.leaves_with_path(tree.unflatten(range(len(avals))))
        return cls(tree, avals, [name + jax.tree_util.keystr(path) for path, _ in paths])

    def values(self, result: Any, origin: Origin) -> Leaves:
        """The leaves of `result`, which must match in structure, shapes and dtypes."""
        leaves, tree = jax.tree.flatten(result)
        if tree != self.tree:
            raise self._wrong_structure(result, "value", origin)
        return [self._conform(leaf, i, "value", origin) for i, leaf in enumerate(leaves)]

    def derivatives(self, result: Any, what: str, origin: Origin) -> Leaves:
        """The tangents or cotangents in `result`. None is zero, also for a whole subtree."""
        leaves: Leaves = [None] * len(self.avals)

        def place(leaf: Any, indices: Any) -> None:
            if leaf is None or indices is None or type(leaf) is SymbolicZero:
                return
            if is_array_like(indices):
                indices = self._held_by(indices)
            if not isinstance(indices, _Index):
                raise ValueError
            leaves[indices.value] = leaf

        indices = self.tree.unflatten(map(_Index, range(len(leaves))))
        try:
            jax.tree.map(place, result, indices, is_leaf=lambda leaf: leaf is None)
        except ValueError:
            raise self._wrong_structure(result, what, origin) from None
        return [
            self._conform(leaf, i, what, origin) if leaf is not None and is_inexact(aval) else None
            for i, (leaf, aval) in enumerate(zip(leaves, self.avals, strict=True))
        ]

    def _held_by(self, wrapper: Any) -> Any:
        """The leaf that an object such as a Flax `Param` stands for, if it does no more."""
        indices, tree = jax.tree.flatten(wrapper)
        structs = [jax.ShapeDtypeStruct((a := self.avals[i.value]).shape, a.dtype) for i in indices]
        jaxpr = jax.make_jaxpr(lambda xs: jax.tree.unflatten(tree, xs).__jax_array__())(
            structs
        ).jaxpr
        pairs = zip(indices, jaxpr.invars, strict=True)
        return next((index for index, var in pairs if var is jaxpr.outvars[0]), None)

    def _conform(self, leaf: Any, index: int, what: str, origin: Origin) -> Any:
        want = self.avals[index]
        if core.valid_jaxtype(leaf):
            have = jax.typeof(leaf)
            castable = have.weak_type or (what == "cotangent" and is_inexact(have))
            if have.dtype != want.dtype and castable and _keeps_kind(have.dtype, want.dtype):
                leaf = jax.lax.convert_element_type(leaf, want.dtype)
                have = jax.typeof(leaf)
            if (have.shape, have.dtype) == (want.shape, want.dtype):
                return _placed_like(leaf, want)
        raise ArgumentError(
            f"{origin} returned {describe(leaf)} as the {what} of `{self.names[index]}`, "
            f"which is {_spell(want)}.\n  Return an array of that shape and dtype"
            + ("." if what == "value" else ", or None for zero.")
        )

    def _wrong_structure(self, result: Any, what: str, origin: Origin) -> ArgumentError:
        expected = self.tree.unflatten([_Text(_spell(aval)) for aval in self.avals])
        return ArgumentError(
            f"{origin} returned the {what} {describe(result)}, "
            f"but the structure must be {expected!r}.\n"
            f"  Return a {what} for each of: {', '.join(self.names)}."
        )


def pair(result: Any, expected: str, origin: Origin) -> tuple[Any, Any]:
    """The two parts of what a rule returned."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError(
            f"{origin} must return a pair ({expected}), but returned {describe(result)}."
        )
    return result[0], result[1]


def describe(tree: Any) -> str:
    """A pytree with its arrays shown as types, such as `(float32[8], None)`."""

    def text(leaf: Any) -> _Text:
        return _Text(_spell(jax.typeof(leaf)) if core.valid_jaxtype(leaf) else repr(leaf))

    return repr(jax.tree.map(text, tree))


@dataclasses.dataclass(frozen=True)
class _Index:
    value: int


class _Text(str):
    __repr__ = str.__str__


def _spell(aval: Any) -> str:
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"


def _keeps_kind(source: Any, target: Any) -> bool:
    if jnp.issubdtype(target, jnp.complexfloating):
        return True
    return jnp.issubdtype(target, jnp.floating) and not jnp.issubdtype(source, jnp.complexfloating)


def _placed_like(leaf: Any, want: Any) -> Any:
    """Gives a constant the varying axes and the sharding of the array that it stands for."""
    have = jax.typeof(leaf)
    if missing := want.manual_axis_type.varying - have.manual_axis_type.varying:
        leaf = jax.lax.pcast(leaf, tuple(sorted(missing)), to="varying")
    if want.sharding.mesh.explicit_axes and have.sharding != want.sharding:
        leaf = jax.sharding.reshard(leaf, want.sharding)
    return leaf
