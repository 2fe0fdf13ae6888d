"""What a compiled kernel demands of its launch: from its PTX, its cubin or the driver."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from jaxkern._compile.base import Compiled
from jaxkern._ptx import analysis
from jaxkern._target import attributes
from jaxkern._target.device import Device
from jaxkern._target.driver import LoadedKernel

if TYPE_CHECKING:
    from jaxkern._binary.cubin import CubinKernel


_resources: weakref.WeakKeyDictionary[Compiled, analysis.Bounds] = weakref.WeakKeyDictionary()
_registers: weakref.WeakKeyDictionary[Compiled, int] = weakref.WeakKeyDictionary()


def resources(compiled: Compiled) -> analysis.Bounds:
    if compiled not in _resources:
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
            _registers[compiled] = attributes.read(LoadedKernel(compiled)).num_regs
        else:
            _registers[compiled] = _from_cubin(compiled).registers
    return _registers.get(compiled)


def _from_cubin(compiled: Compiled) -> CubinKernel:
    from jaxkern._binary import cubin

    assert compiled.cubin is not None
    return cubin.read(compiled.cubin, f"The image of {compiled.name}").kernels[compiled.symbol]


def _from_driver(compiled: Compiled) -> analysis.Bounds:
    values = attributes.read(LoadedKernel(compiled))
    x, y, z = (getattr(values, size) for size in attributes.CLUSTER_SIZES)
    cluster = (x, y, z) if x else None
    return analysis.Bounds(
        values.max_threads_per_block, None, cluster, values.shared_size_bytes, False
    )
