"""`jk.op` and the `Op` that it makes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
from jax.extend.core import find_top_trace, valid_jaxtype

from jaxkern._arguments.arrays import unwrapped
from jaxkern._call.staging import UNTRANSFORMED, is_staged
from jaxkern._errors import ArgumentError, Error
from jaxkern._op import pickling
from jaxkern._op.call import is_array_like
from jaxkern._op.definition import Definition, hold_tracers
from jaxkern._op.rules import Rules, UserFunction
from jaxkern._op.whole import SAFE, Carrier, watching_floats
from jaxkern._target.options import options

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=UserFunction)


class Op(Generic[P, R]):
    """A function of launches that behaves as a jitted function and takes derivative rules.

    `jk.op` makes one. `Op[P, R]` is the type of an op with the parameters `P` and the result `R`.
    A derivative comes from the op's rule for that mode, else from its reference. With neither
    rules nor a reference, it is derived from the kernels. An op pickles as a function does.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
        >>> print(jax.grad(twice)(3.0))
        2.0
    """

    __module__ = "jaxkern"

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name
        self._define(definition)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the function, whose arguments are traced as by `jax.jit`.

        Args:
            *args, **kwargs: The function's own. Those that are not static hold arrays and numbers.

        Raises:
            ArgumentError: If a static argument has no hash, or another is no array or number.
            Error: Whatever its launches raise.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> print(twice(3.0))
            6.0
        """
        try:
            # The plain eager call comes first, since each lookup adds about 1% to its time.
            for value in args:
                if type(value) not in SAFE:
                    break
            else:
                if not kwargs and type(find_top_trace(())) is UNTRANSFORMED:
                    try:
                        return self._quick(*args)
                    except OverflowError:  # A Python int does not fit.
                        pass
            return self._carrier()(args, kwargs)
        except FloatingPointError as error:
            if "de-optimized" in str(error):  # jax.debug_nans did not look inside a rule's jaxpr.
                self._definition.trace(args, kwargs)
            raise
        except (TypeError, ValueError) as error:
            if isinstance(error, Error):
                raise
            if not _has_foreign_arrays(self._definition, args, kwargs):
                _explain(self._definition, args, kwargs)
                raise
        static = self._definition.static_places()
        return self._carrier()(
            tuple(x if i in static else _with_arrays(x) for i, x in enumerate(args)),
            {name: x if name in static else _with_arrays(x) for name, x in kwargs.items()},
        )

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Op[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jaxkern op {self.__name__}{self._definition.signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self, self._definition.fields())

    def __setstate__(self, state: dict[str, Any] | Callable[[], dict[str, Any]]) -> None:
        if not hasattr(self, "_definition"):  # Otherwise it was found by its name.
            Op.__init__(self, Definition.from_fields(state() if callable(state) else state))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def defvjp(self, fwd: UserFunction, bwd: UserFunction, symbolic_zeros: bool = False) -> None:
        """Sets the rule for reverse mode, as `jax.custom_vjp.defvjp` does.

        Args:
            fwd: `fwd(*args, **static)` returns the value and the residuals.
            bwd: `bwd(residuals, cotangent, **static)` returns a tuple with a cotangent, or None,
                for each argument in `args`.
            symbolic_zeros: Whether the rules are told of zeros, as in `jax.custom_vjp`.

        Raises:
            ArgumentError: If a rule is not a function.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> twice.defvjp(lambda x: (twice(x), None), lambda _, g: (jnp.clip(2 * g, -1, 1),))
            >>> print(jax.grad(twice)(3.0))
            1.0
        """
        self._require_callables("defvjp", fwd, bwd)
        self._add(fwd=fwd, bwd=bwd, vjp_zeros=symbolic_zeros)

    def defjvp(self, rule: F, symbolic_zeros: bool = False) -> F:
        """Sets the rule for forward mode, as `jax.custom_jvp.defjvp` does, and returns it.

        Args:
            rule: `rule(primals, tangents, **static)` returns the value and its tangent.
            symbolic_zeros: Whether the rule is told of zeros, as in `jax.custom_jvp`.

        Raises:
            ArgumentError: If the rule is not a function.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> @twice.defjvp
            ... def rule(primals, tangents):
            ...     return twice(*primals), twice(*tangents)
            >>> print(*jax.jvp(twice, (3.0,), (1.0,)))
            6.0 2.0
        """
        self._require_callables("defjvp", rule)
        self._add(jvp=rule, jvp_zeros=symbolic_zeros)
        return rule

    def deftranspose(self, rule: F, argnum: int = 0) -> F:
        """Declares the op linear in one argument, whatever the others are, and returns `rule`.

        Args:
            rule: `rule(cotangent, *args, **static)` sees `args[argnum]` as a `ShapeDtypeStruct`,
                and returns its cotangent.
            argnum: The argument's position. Static arguments are not counted.

        Raises:
            ArgumentError: If the rule is not a function, or there is no such argument.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> @twice.deftranspose
            ... def rule(cotangent, x):
            ...     return twice(cotangent)
            >>> print(*jax.linear_transpose(twice, 3.0)(1.0))
            2.0
        """
        self._require_callables("deftranspose", rule)
        definition = self._definition
        parameters = definition.signature.parameters.values()
        dynamic = [p for p in parameters if p.name not in definition.static_argnames]
        bounded = not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in dynamic)
        if not isinstance(argnum, int) or argnum < 0 or (bounded and argnum >= len(dynamic)):
            raise ArgumentError(
                f"{self.__name__}.deftranspose got argnum={argnum!r}. It must be an index into "
                f"the arguments that are not static: {', '.join(p.name for p in dynamic)}."
            )
        self._add(transposes={**definition.rules.transposes, argnum: rule})
        return rule

    def check(
        self, /, *args: Any, rtol: float | None = None, atol: float | None = None, **static: Any
    ) -> None:
        """Tests that values, `vmap` and the derivatives are right on `args`.

        They are compared with the reference if there is one, else with finite differences.

        Args:
            *args: Concrete arguments of the op.
            rtol: The relative tolerance. By default it follows from the dtype: 7e-5 for float32
                against a reference.
            atol: The absolute tolerance. By default it is `rtol` times a typical expected value.
            **static: The op's keyword arguments, and `derived`. Derived derivatives are checked
                where the op uses them. `derived=True` also compares its rules and its reference
                with them, and `derived=False` checks none. If the op itself has a parameter
                called `derived`, that gets the keyword.

        Raises:
            AssertionError: With the rule, the argument and the index that disagree.
            ArgumentError: If an argument is traced, or a tolerance is negative.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)), reference=lambda x: 3 * x)
            >>> twice.check(jnp.ones(1))
            Traceback (most recent call last):
            AssertionError: ...
        """
        from jaxkern._op.check import check
        from jaxkern._op.compare import Tolerance

        is_own = "derived" in self._definition.signature.parameters
        derived = None if is_own else static.pop("derived", None)
        if not isinstance(derived, bool | None):
            raise ArgumentError(f"derived must be True, False or None, got {derived!r}.")
        check(self._definition, args, static, Tolerance(rtol, atol), derived)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The op lowered to StableHLO, as for a jitted function.

        Args:
            *args, **kwargs: The op's arguments. A `ShapeDtypeStruct` may stand for an array.

        Raises:
            Error: Whatever its launches raise.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> "jaxkern_launch" in twice.lower(3.0).as_text()
            True
        """
        return self._jitted.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The op traced to a jaxpr, as for a jitted function.

        Args:
            *args, **kwargs: The op's arguments. A `ShapeDtypeStruct` may stand for an array.

        Raises:
            Error: Whatever its launches raise.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> twice.trace(jnp.ones(1)).out_info.shape
            (1,)
        """
        return self._jitted.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the op's results. Its kernels compile, but do not run.

        Args:
            *args, **kwargs: The op's arguments. A `ShapeDtypeStruct` may stand for an array.

        Raises:
            Error: Whatever its launches raise.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> twice = jk.op(lambda x: cu.twice(1, 1)(x, jk.out(x)))
            >>> twice.eval_shape(jax.ShapeDtypeStruct((1,), jnp.float32)).dtype
            dtype('float32')
        """
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Discards the op's cached traces. Its compiled kernels stay.

        Example:
            >>> negate = jk.op(lambda x: print("tracing") or -x)
            >>> y = negate(1.0), negate(2.0)
            tracing
            >>> negate.clear_cache()
            >>> y = negate(3.0)
            tracing
        """
        self._define(self._definition)

    def _carrier(self) -> Carrier:
        trace = find_top_trace(())
        return (
            self._staged if type(trace) is not UNTRANSFORMED and is_staged(trace) else self._eager
        )

    def _add(self, **rules: Any) -> None:
        old = self._definition
        self._define(dataclasses.replace(old, rules=dataclasses.replace(old.rules, **rules)))

    def _define(self, definition: Definition) -> None:
        def traced_in(*contexts: Callable[[], Any]) -> Callable[..., Any]:
            """Each context has a function of its own, since entering one would slow every call."""

            @functools.wraps(definition.function, updated=())
            def traced(*args: Any, **kwargs: Any) -> Any:
                with contextlib.ExitStack() as stack:
                    for context in contexts:
                        stack.enter_context(context())
                    return definition.trace(args, kwargs)

            traced.__name__ = definition.name
            return traced

        def carrier(*contexts: Callable[[], Any]) -> Carrier:
            pair = traced_in(*contexts), traced_in(*contexts, watching_floats)
            plain, watched = pair if is_local else map(jit, pair)
            return Carrier(definition.name, plain, definition.static_places(), watched)

        jit = functools.partial(jax.jit, static_argnames=definition.static_argnames)
        self._definition = definition
        # Rules are traced late, when a jitted function can no longer take in outer traced values.
        is_local = definition.rules and hold_tracers(definition.functions())
        self._staged = carrier()
        # An eager call is compiled for itself alone, so folding its integers would seldom pay.
        self._eager = carrier(functools.partial(options, specialize=False))
        self._quick = self._eager.function
        self._jitted: Any = jit(traced_in()) if is_local else self._staged.function
        if hasattr(self, "__qualname__"):
            vars(self).update(pickling.stand_ins(self, definition.fields()))

    def _require_callables(self, method: str, *rules: Any) -> None:
        for rule in rules:
            if not callable(rule):
                raise ArgumentError(f"{self.__name__}.{method} takes functions, but got {rule!r}.")


@overload
def op(
    function: Callable[P, R],
    /,
    *,
    static_argnames: str | Iterable[str] = (),
    batch_argnames: str | Iterable[str] = (),
    reference: UserFunction | None = None,
) -> Op[P, R]: ...
@overload
def op(
    *,
    static_argnames: str | Iterable[str] = (),
    batch_argnames: str | Iterable[str] = (),
    reference: UserFunction | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(
    function: UserFunction | None = None,
    /,
    *,
    static_argnames: str | Iterable[str] = (),
    batch_argnames: str | Iterable[str] = (),
    reference: UserFunction | None = None,
) -> Op | Callable[[UserFunction], Op]:
    """Makes a function of one or more launches a JAX operation, which takes derivative rules.

    A bare launch already works under `jit`, `vmap` and `grad`. An op adds rules, a reference and
    `check`.

    Args:
        function: Its arguments are traced as by `jax.jit`. Without it, the result is a decorator.
        static_argnames: Arguments that are not traced, as in `jax.jit`. Rules and the reference
            get them as keywords.
        batch_argnames: Arguments along whose axis 0, and that of all outputs, rows are
            independent. On a mesh each device then computes its own rows, and a gradient takes
            the examples of a `vmap` as more rows.
        reference: The same function in plain JAX. It supplies the derivatives that have no rule,
            and replaces the op on other platforms and under `jk.options(use_reference=True)`.

    Raises:
        ArgumentError: If a name is no parameter of the function, or is in both lists, or if the
            function or the reference is not callable.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> @jk.op(reference=lambda x: 2 * x)
        ... def twice(x):
        ...     return cu.twice(1, 1)(x, jk.out(x))
        >>> print(*jax.value_and_grad(twice)(3.0))
        6.0 2.0
    """
    if function is None:
        return functools.partial(
            op, static_argnames=static_argnames, batch_argnames=batch_argnames, reference=reference
        )
    if not callable(function):
        raise ArgumentError(f"jk.op takes a function and keyword options, but got {function!r}.")
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if reference is not None and not callable(reference):
        raise ArgumentError(f"The reference of op `{name}` must be a function, got {reference!r}.")
    signature = inspect.signature(function)
    static = _names("static_argnames", static_argnames, name, signature)
    batch = _names("batch_argnames", batch_argnames, name, signature)
    if both := sorted(set(static) & set(batch)):
        raise ArgumentError(
            f"op `{name}` has `{both[0]}` in both static_argnames and batch_argnames. Keep one."
        )
    return Op(Definition(function, name, signature, static, batch, Rules(reference)))


def _names(option: str, given: Any, op: str, signature: inspect.Signature) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    parameters = signature.parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in names:
        if not isinstance(name, str) or not (name in parameters or takes_any):
            raise ArgumentError(
                f"{option} of op `{op}` has {name!r}, which is not the name of a parameter: "
                f"{', '.join(parameters)}."
            )
    return names


def _has_foreign_arrays(definition: Definition, args: Any, kwargs: Any) -> bool:
    """Whether there is an object that `jax.numpy` takes and, as it is no pytree, `jax.jit` not."""
    given = [a.value for a in definition.bind(args, kwargs) if not (a.static or a.omitted)]
    return any(map(is_array_like, jax.tree.leaves(given)))


def _with_arrays(tree: Any) -> Any:
    return jax.tree.map(unwrapped, tree)


def _explain(definition: Definition, args: Any, kwargs: Any) -> None:
    """Raises a better error than `jax.jit` did, if the fault is in the arguments."""
    for argument in definition.bind(args, kwargs):
        where = f"op `{definition.name}`: argument `{argument.name}`"
        if argument.omitted:
            continue
        if argument.static:
            try:
                hash(argument.value)
            except TypeError:
                raise ArgumentError(
                    f"{where} is static, but got a {type(argument.value).__name__}, which is not "
                    "hashable.\n  Pass a number, a string or a tuple, or take it out of "
                    "static_argnames."
                ) from None
            continue
        for leaf in jax.tree.leaves(argument.value):
            if not isinstance(leaf, int) and not valid_jaxtype(leaf):
                raise ArgumentError(
                    f"{where} holds {leaf!r}, which is not an array or a number.\n"
                    f"  Name it in jk.op(static_argnames=...)."
                ) from None
