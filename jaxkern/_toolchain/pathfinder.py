"""Puts off running `cuda.pathfinder` until something uses it.

cuda-python's bindings import one function of it, to find NVRTC. jaxkern loads NVRTC for them, so
they never call it. Yet that import is two thirds of theirs, and a sixth of a first result.
`importlib.util.LazyLoader` would run the package as soon as the function is named.
"""

from __future__ import annotations

import importlib.util
import sys
import threading
from typing import Any

_NAME, _FUNCTION = "cuda.pathfinder", "load_nvidia_dynamic_lib"


def defer() -> None:
    """Imports the real package, whose code runs at a call of that function or at any other name."""
    spec = None if _NAME in sys.modules else importlib.util.find_spec(_NAME)
    if spec is None or (loader := spec.loader) is None:
        return
    module, lock = importlib.util.module_from_spec(spec), threading.RLock()
    is_started = False

    def names() -> dict[str, Any]:
        nonlocal is_started
        with lock:  # Other threads wait here until it has run.
            if not is_started:
                is_started = True
                del vars(module)[_FUNCTION]
                loader.exec_module(module)
                for name, hook in hooks.items():
                    if vars(module).get(name) is hook:
                        del vars(module)[name]
        return vars(module)

    def attribute(name: str) -> Any:
        # Tools that walk over all modules ask each for such names.
        is_probe = name.startswith("__") and name not in ("__all__", "__version__")
        if is_probe or name not in names():
            raise AttributeError(f"module {_NAME!r} has no attribute {name!r}")
        return vars(module)[name]

    def load(*args: Any, **kwargs: Any) -> Any:
        return attribute(_FUNCTION)(*args, **kwargs)

    hooks = {"__getattr__": attribute, "__dir__": lambda: list(names())}
    vars(module).update(hooks, **{_FUNCTION: load})
    if sys.modules.setdefault(_NAME, module) is module:
        sys.modules["cuda"].pathfinder = module  # type: ignore[attr-defined]
