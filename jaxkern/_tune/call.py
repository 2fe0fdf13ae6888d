"""The function under test with its arguments, lowered for one configuration at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkern._arguments.arrays import needs_x64
from jaxkern._errors import ArgumentError
from jaxkern._target import options
from jaxkern._tune import keys

OUTSIDE = (
    "Tune once outside jit, vmap and grad, on arrays of the same shapes and dtypes, and pass "
    "**tuning.best inside."
)
# JAX keeps these for each thread, and they change what a function traces to.
_SETTINGS = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


class Candidate(NamedTuple):
    """A program, and a hash of the arrays that it closes over."""

    lowered: jax.stages.Lowered
    constants: str


class TunedCall:
    """`function(*args, **config)`. Arrays are traced; other arguments reach it as they are.

    Any thread may lower it, under the settings of the one that made it.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.name = getattr(getattr(function, "func", function), "__name__", "the function")
        self._function = function
        self._leaves, self._tree = jax.tree.flatten(tuple(args))
        self.arrays = [
            x if isinstance(x, jax.Array) else jax.device_put(x)
            for x in filter(_is_array, self._leaves)
        ]
        placed = [x for x in self.arrays if x.committed] or [jax.device_put(0)]
        self.devices = sorted({d for x in placed for d in x.devices()}, key=lambda d: d.id)
        if any(device.process_index != jax.process_index() for device in self.devices):
            raise ArgumentError(
                "jk.tune times within one process, but the arguments span several.\n"
                "  Tune on arrays of one shard's shape."
            )
        self._contexts: list[Callable[[], Any]] = [
            options.capture(),
            functools.partial(jax.set_mesh, jax.sharding.get_mesh()),
            *(functools.partial(setting, setting.value) for setting in _SETTINGS),
        ]
        # A number may be a length or a count of steps, so unlike an array's values it sets a time.
        self.setting = (
            keys.machine(self.devices),
            keys.digest(x for x in self.arrays if not x.ndim),
        )
        self._digests: dict[int, tuple[Any, str]] = {}

    @functools.cached_property
    def values(self) -> str:
        """A hash of the arguments."""
        return keys.digest(self.arrays)

    def lower(self, config: Mapping[str, Any]) -> Candidate:
        """The program of a configuration, which takes `arrays`. This compiles its kernels."""

        def tuned(*arrays: jax.Array) -> Any:
            traced = iter(arrays)
            leaves = [next(traced) if _is_array(leaf) else leaf for leaf in self._leaves]
            return self._function(*jax.tree.unflatten(self._tree, leaves), **config)

        with self._settings():
            traced = jax.jit(tuned).trace(*self.arrays)
            if len(traced.jaxpr.in_avals) > len(self.arrays):
                raise ArgumentError(f"{self.name} closes over a tracer.\n  {OUTSIDE}")
            constants = " ".join(map(self._digest, keys.constants(traced.jaxpr)))
            return Candidate(traced.lower(), constants)

    def _digest(self, array: Any) -> str:
        """Configurations share their weights, so each is read once, and held to keep its id."""
        if not isinstance(array, jax.Array):
            return keys.digest([array])
        if id(array) not in self._digests:
            self._digests[id(array)] = (array, keys.digest([array]))
        return self._digests[id(array)][1]

    def compile(self, program: Candidate) -> Callable[[], Any]:
        """The function that runs a program on the arguments."""
        with self._settings():
            return functools.partial(program.lowered.compile(), *self.arrays)

    def _settings(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for context in self._contexts:
            stack.enter_context(context())
        return stack


def _is_array(leaf: Any) -> bool:
    """Whether it is traced. A 64-bit number is not, even as a 0-d array: JAX would narrow it."""
    if isinstance(leaf, np.ndarray):
        return leaf.ndim > 0 or not needs_x64(leaf.dtype)
    return isinstance(leaf, jax.Array)
