"""All that decides a time or a verdict, for the names under which the disk remembers them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxkern._arguments.arrays import without_keys
from jaxkern._call import registry
from jaxkern._target import driver
from jaxkern._toolchain import fingerprints

_VARIABLES = ("XLA_FLAGS", "NVIDIA_TF32_OVERRIDE", "CUDA_LAUNCH_BLOCKING")
_COMPILER_SETTINGS = "optimization|fitting|effort|pgle$|remat_pass|shardy"
# Custom calls whose code comes with the versions in `machine`. Any other may change unseen.
_KNOWN_CALLS = r"""(?x)
    jaxkern_ | cu(solver|blas|sparse|dnn|hybrid)?_ | lapack_ | mosaic_gpu | __gpu\$ | __cudnn\$
    | (mhlo|stablehlo|chlo|xla)\. | SPMD | annotate_device_placement
    | (Sharding|LayoutConstraint|AllocateBuffer|CreateBuffer|Pin|Unpin|ApproxTopK)$"""


def machine(devices: Sequence[Any]) -> tuple[object, ...]:
    """All outside the program and its data: the hardware, the software and its settings."""
    kinds = [(d.platform, d.device_kind, getattr(d, "core_count", 0)) for d in devices]
    if devices[0].platform == "gpu":
        host: object = (devices[0].client.platform_version, driver.call("cuDriverGetVersion"))
    else:
        host = (os.uname().machine, len(os.sched_getaffinity(0)))
    settings = [
        item for item in jax.config.values.items() if re.search(_COMPILER_SETTINGS, item[0])
    ]
    own = (
        fingerprints.of_package("_tune", "_op"),
        fingerprints.of_binary(registry.native().__file__),
    )
    variables = [os.environ.get(name, "") for name in _VARIABLES]
    return kinds, host, jax.__version__, jaxlib.__version__, sorted(settings), variables, own


def is_self_contained(text: str) -> bool:
    """Whether a lowered program holds all that it runs, as one with a Python callback does not."""
    targets = re.findall(r'custom_call @"?([^"(]+)', text)
    return all(re.match(_KNOWN_CALLS, target) for target in targets)


def constants(jaxpr: Any) -> Iterator[Any]:
    """The arrays that a function closes over, which JAX may leave out of the program's text."""
    yield from getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if np.ndim(getattr(atom, "val", 0)))
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else (value,):
                if hasattr(inner, "eqns"):
                    yield from constants(inner)


def digest(arrays: Iterable[Any]) -> str:
    """A hash of the arrays' types and values."""
    result = hashlib.sha256()
    for each in arrays:
        array = np.asarray(without_keys(each[...] if isinstance(each, jax.Ref) else each))
        result.update(f"{array.dtype}{array.shape}".encode())
        result.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return result.hexdigest()
