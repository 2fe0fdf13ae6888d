"""What a compiled kernel demands of its launch."""

from __future__ import annotations

import weakref

from jaxkern._compile.base import Compiled
from jaxkern._launch.attributes import NUMBERS
from jaxkern._launch.device import Device
from jaxkern._launch.driver import LoadedKernel
from jaxkern._ptx import analysis

Resources = analysis.Bounds

_resources: weakref.WeakKeyDictionary[Compiled, Resources] = weakref.WeakKeyDictionary()
_registers: weakref.WeakKeyDictionary[Compiled, int] = weakref.WeakKeyDictionary()


def resources(compiled: Compiled) -> Resources:
    if compiled not in _resources:
        assert compiled.ptx is not None
        _resources[compiled] = analysis.bounds(compiled.ptx, compiled.symbol)
    return _resources[compiled]


def registers(compiled: Compiled, target: Device) -> int | None:
    """The registers of a thread, where they are known."""
    if target.is_local and compiled not in _registers:
        _registers[compiled] = LoadedKernel(compiled).attribute(NUMBERS["num_regs"])
    return _registers.get(compiled)
