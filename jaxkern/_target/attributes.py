"""A kernel's attributes: what it demands of a launch, what the driver reports and what is set."""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxkern._compile.base import Compiled
from jaxkern._errors import ArgumentError, LaunchError
from jaxkern._target.device import Device
from jaxkern._target.driver import LoadedKernel

Settings = tuple[tuple[int, int], ...]
"""Pairs of a `CUfunction_attribute` and its value, in order."""

if TYPE_CHECKING:
    from jaxkern._binary.cubin import CubinKernel
    from jaxkern._ptx.analysis import Bounds


_resources: weakref.WeakKeyDictionary[Compiled, Bounds] = weakref.WeakKeyDictionary()
_registers: weakref.WeakKeyDictionary[Compiled, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Attributes:
    """Every `CUfunction_attribute`, in the driver's order, by CuPy's name where it has one.

    The last two are None if the driver or cuda-bindings is too old to know them.
    """

    max_threads_per_block: int
    shared_size_bytes: int
    const_size_bytes: int
    local_size_bytes: int
    num_regs: int
    ptx_version: int
    binary_version: int
    cache_mode_ca: int
    max_dynamic_shared_size_bytes: int
    preferred_shared_memory_carveout: int
    cluster_size_must_be_set: int
    required_cluster_width: int
    required_cluster_height: int
    required_cluster_depth: int
    non_portable_cluster_size_allowed: int
    cluster_scheduling_policy_preference: int
    device_node_update_supported: int | None
    shared_memory_mode: int | None


NUMBERS = {field.name: number for number, field in enumerate(dataclasses.fields(Attributes))}

_RANGES = {
    "max_dynamic_shared_size_bytes": (0, 2**31 - 1),
    "preferred_shared_memory_carveout": (-1, 100),
    "required_cluster_width": (1, 16),
    "required_cluster_height": (1, 16),
    "required_cluster_depth": (1, 16),
    "non_portable_cluster_size_allowed": (0, 1),
    "cluster_scheduling_policy_preference": (0, 2),
}
CLUSTER_SIZES = ("required_cluster_width", "required_cluster_height", "required_cluster_depth")
CLUSTER_SETTINGS = tuple(name for name in _RANGES if "cluster" in name)


def read(kernel: LoadedKernel) -> Attributes:
    return Attributes(*kernel.attributes(NUMBERS.values()))


def get(settings: Settings, name: str) -> int | None:
    return dict(settings).get(NUMBERS[name])


def without(settings: Settings, names: Iterable[str]) -> Settings:
    numbers = {NUMBERS[name] for name in names}
    return tuple(pair for pair in settings if pair[0] not in numbers)


def updated(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """The settings with more values, each checked against its range."""
    merged = dict(settings) | {
        NUMBERS.get(name, -1): _checked(name, values[name]) for name in values
    }
    if any(name in values for name in CLUSTER_SIZES):  # The driver wants all three or none.
        merged = {NUMBERS[name]: 1 for name in CLUSTER_SIZES} | merged
    return tuple(sorted(merged.items()))


def _checked(name: str, value: Any) -> int:
    if name not in _RANGES:
        problem = "is read-only" if name in NUMBERS else "is no function attribute"
        raise ArgumentError(f"`{name}` {problem}. These can be set: {', '.join(_RANGES)}.")
    try:
        number = int(operator.index(value))
    except TypeError:
        raise ArgumentError(f"`{name}` takes an int, but got {value!r}.") from None
    low, high = _RANGES[name]
    if not low <= number <= high:
        raise LaunchError(f"`{name}` must be {low} to {high}, but got {number}.")
    return number


def resources(compiled: Compiled) -> Bounds:
    if compiled not in _resources:
        from jaxkern._ptx import analysis  # A first launch imports it while NVRTC runs.

        if compiled.ptx is not None:
            _resources[compiled] = analysis.bounds(compiled.ptx, compiled.symbol)
        elif compiled.pointer:
            _resources[compiled] = _from_driver(compiled)
        else:
            _resources[compiled] = _from_cubin(compiled).bounds
    return _resources[compiled]


def registers(compiled: Compiled, target: Device) -> int | None:
    """The registers of a thread, or None where there is no machine code."""
    if compiled not in _registers and compiled.has_machine_code:
        if target.is_local or compiled.pointer:  # The driver answers sooner than pyelftools loads.
            _registers[compiled] = read(LoadedKernel(compiled)).num_regs
        else:
            _registers[compiled] = _from_cubin(compiled).registers
    return _registers.get(compiled)


def _from_cubin(compiled: Compiled) -> CubinKernel:
    from jaxkern._binary import cubin

    assert compiled.cubin is not None
    return cubin.read(compiled.cubin, f"The image of {compiled.name}").kernels[compiled.symbol]


def _from_driver(compiled: Compiled) -> Bounds:
    from jaxkern._ptx.analysis import Bounds

    values = read(LoadedKernel(compiled))
    x, y, z = (getattr(values, size) for size in CLUSTER_SIZES)
    cluster = (x, y, z) if x else None
    return Bounds(values.max_threads_per_block, None, cluster, values.shared_size_bytes, False)
