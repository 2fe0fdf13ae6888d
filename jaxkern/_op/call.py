"""One call of an op: its arguments as flat arrays, and the way back to the user's functions."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxkern._arguments import rounding
from jaxkern._arguments.arrays import unwrapped
from jaxkern._errors import ArgumentError
from jaxkern._launch import origins
from jaxkern._launch.origins import Origin
from jaxkern._op.whole import is_whole
from jaxkern._target import options

# Whether the rows have been cut into a chunk for each device, which an op inside must not do again.
_in_chunk = jax.make_user_context(default_value=False)


@dataclasses.dataclass(frozen=True)
class Argument:
    """One argument. An omitted one holds its default, which is not traced, as under `jax.jit`."""

    name: str
    parameter: str  # differs from `name` for the members of *args and **kwargs
    value: Any
    static: bool
    omitted: bool
    keyword: bool


def bind(
    name: str, signature: inspect.Signature, static: Sequence[str], args: Any, kwargs: Any
) -> list[Argument]:
    """The arguments of a call, defaults included, in the order of the signature."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"op {name}{signature}: {error}.") from None
    given = set(bound.arguments)
    bound.apply_defaults()
    found = []
    for key, value in bound.arguments.items():
        kind = signature.parameters[key].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            members = {f"{key}[{index}]": item for index, item in enumerate(value)}
        elif kind is inspect.Parameter.VAR_KEYWORD:
            members = dict(sorted(value.items()))
        else:
            members = {key: value}
        keyword = kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
        for member, item in members.items():
            found.append(Argument(member, key, item, member in static, key not in given, keyword))
    return found


class OpCall:
    """What outlives the trace of a call. It holds no traced value, since rules run later."""

    def __init__(self, name: str, arguments: Sequence[Argument]) -> None:
        self.name = name
        self.arguments = [
            a if a.static or a.omitted else dataclasses.replace(a, value=None) for a in arguments
        ]
        self.dynamic = [a for a in self.arguments if not a.static]
        self.static = {a.name: a.value for a in arguments if a.static}
        self.tree: Any
        paths, self.tree = jax.tree.flatten_with_path(traced(arguments), is_leaf=is_whole)
        self.whole = {i: leaf.number for i, (_, leaf) in enumerate(paths) if is_whole(leaf)}
        self.owners = [path[0].idx for path, _ in paths]  # indices into `dynamic`
        self.leaf_names = [
            self.dynamic[path[0].idx].name + jax.tree_util.keystr(path[1:]) for path, _ in paths
        ]
        self._options, self._rounding = options.capture(), rounding.capture()
        self.is_chunk: bool = _in_chunk.value

    def on_chunk(self) -> OpCall:
        """The same call, on one of the chunks that its rows have been cut into."""
        other = copy.copy(self)
        other.is_chunk = True
        return other

    def restored(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves, with the numbers that were kept out of the trace back in their places."""
        return [self.whole.get(index, leaf) for index, leaf in enumerate(leaves)]

    def unflatten(
        self, leaves: Sequence[Any], default: Callable[[Any], Any] = lambda leaf: leaf
    ) -> tuple[Any, ...]:
        """The arguments that are not static, with `default` mapped over the omitted ones."""
        return tuple(
            jax.tree.map(default, argument.value) if argument.omitted else value
            for argument, value in zip(self.dynamic, self.tree.unflatten(leaves), strict=True)
        )

    def body(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Calls the op's own function."""
        args, kwargs = self._as_declared(values)
        return self._run(function, None, args, kwargs)

    def like_body(
        self, function: Callable[..., Any], rule: str, values: Sequence[Any], *leading: Any
    ) -> Any:
        """Calls a function that takes the op's arguments, the static ones last or in place."""
        pairs = list(zip(self.dynamic, values, strict=True))
        args = [*leading, *(value for argument, value in pairs if not argument.keyword)]
        kwargs = {argument.name: value for argument, value in pairs if argument.keyword}
        kwargs.update(self.static)
        if _mismatch(function, args, kwargs):
            declared, keywords = self._as_declared(values)
            if not _mismatch(function, [*leading, *declared], keywords) and self._in_place(
                function
            ):
                args, kwargs = [*leading, *declared], keywords
        return self._checked(function, rule, args, kwargs)

    def rule(self, function: Callable[..., Any], rule: str, *args: Any) -> Any:
        """Calls a rule with `args`, and the static arguments as keywords."""
        return self._checked(function, rule, args, self.static)

    def _in_place(self, function: Callable[..., Any]) -> bool:
        return self.static.keys() <= inspect.signature(function).parameters.keys()

    def _as_declared(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(values)
        pairs = [(a, a.value if a.static else next(remaining)) for a in self.arguments]
        return [v for a, v in pairs if not a.keyword], {a.name: v for a, v in pairs if a.keyword}

    def _checked(self, function: Callable[..., Any], rule: str, args: Any, kwargs: Any) -> Any:
        if problem := _mismatch(function, args, kwargs):
            keywords = f" and the keywords {', '.join(kwargs)}" if kwargs else ""
            raise ArgumentError(
                f"{Origin(self.name, rule)} is called with {len(args)} positional arguments"
                f"{keywords}, but it takes {inspect.signature(function)}: {problem}.\n"
                "  Rules and the reference get every static argument as a keyword."
            )
        return self._run(function, rule, args, kwargs)

    def _run(self, function: Callable[..., Any], rule: str | None, args: Any, kwargs: Any) -> Any:
        origin = Origin(self.name, rule)
        with self._options(), self._rounding(), _in_chunk(self.is_chunk), origins.inside(origin):
            return function(*args, **kwargs)


def traced(arguments: Sequence[Argument]) -> tuple[Any, ...]:
    """The arguments that are not static, with None for the omitted ones."""
    return tuple(None if a.omitted else a.value for a in arguments if not a.static)


def as_arrays(arguments: Sequence[Argument]) -> list[Argument] | None:
    """The arguments with an array for each object that has `__jax_array__`, if any has."""
    if not any(map(is_array_like, jax.tree.leaves(traced(arguments), is_leaf=is_array_like))):
        return None
    return [
        a if a.static or a.omitted else dataclasses.replace(a, value=_unwrapped(a.value))
        for a in arguments
    ]


def is_array_like(value: Any) -> bool:
    """Whether it is no array, but `jax.numpy` takes it for one."""
    has_method = getattr(type(value), "__jax_array__", None) is not None
    return has_method and not isinstance(value, jax.Array | jax.Ref)


def _unwrapped(tree: Any) -> Any:
    return jax.tree.map(unwrapped, tree, is_leaf=is_array_like)


def _mismatch(function: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None
