"""Pickles an op as a function is pickled: by name where that finds it, and else by value.

`pickle` names any function that its module holds, and so never looks at an op's rules, which may be
lambdas. cloudpickle sends one from a script or a notebook by value. `__reduce__` is not told which
of them asks, so an op that has a name goes as two functions that are named after it, and the
pickler decides for those. There are two since a rule may refer to its op, which must then exist
before the rule is loaded.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

_originals: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def reduce(op: Any, state: dict[str, Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for an op that is made of `state`."""
    if not _is_named(op):
        return restore, (type(op), None), state
    return restore, (type(op), op._pickled_op), op._pickled_state


def stand_ins(op: Any, state: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """The two functions, by the attributes of `op` under which they are to be found."""
    functions: dict[str, Any] = {"_pickled_op": lambda: None, "_pickled_state": lambda: state}
    for name, function in functions.items():
        function.__module__, function.__qualname__ = op.__module__, f"{op.__qualname__}.{name}"
    _originals[functions["_pickled_op"]] = weakref.ref(op)
    return functions


def restore(kind: type, stand_in: Any) -> Any:
    """The op that `stand_in` was found on, or a blank one if it came by value."""
    original = None if stand_in is None else _originals.get(stand_in)
    return object.__new__(kind) if original is None else original()


def _is_named(op: Any) -> bool:
    path = getattr(op, "__qualname__", "").split(".")
    module = sys.modules.get(op.__module__)
    return functools.reduce(lambda at, name: getattr(at, name, None), path, module) is op
