"""Runs the callbacks as kernels of their own, around `jax.numpy.fft`."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkern._arch import real_arch
from jaxkern._arguments.binding import Buffer, Role, Slot
from jaxkern._launch.launch import Launch
from jaxkern._launch.primitive import launch_p
from jaxkern._target.device import Device
from jaxkern._target.limits import Geometry
from jaxkern._types import Shape
from jaxkern.fft import _source, _splitting
from jaxkern.fft._transform import Callback, Transform

_THREADS = 256


def run(
    transform: Transform, target: Device, batch: Shape, avoids_xla: bool, *operands: jax.Array
) -> Sequence[jax.Array]:
    """The primitive's results, with the callbacks compiled for `target`."""
    spec, load, store = transform.spec, transform.load, transform.store
    count = len(load.binding.operands)
    loaded, stored = operands[:count], operands[count:]
    if load.function is None:
        (x,) = loaded
    else:  # What the examples share is loaded and transformed once.
        sizes = jnp.broadcast_shapes((1,) * len(batch), *(x.shape[: len(batch)] for x in loaded))
        (x,) = launch_p.bind(*loaded, launch=launch(transform, load, target), batch=sizes)
    y = _splitting.with_products(spec, x) if avoids_xla else spec.apply(x)
    if store.function is None:
        return [y]
    return launch_p.bind(*stored, y, launch=launch(transform, store, target), batch=batch)


def launch(transform: Transform, callback: Callback, target: Device) -> Launch:
    """The launch that runs a callback for every element. Its last buffer is on cuFFT's side."""
    assert callback.function is not None and callback.signature is not None
    spec, is_store, binding = transform.spec, callback.signature.is_store, callback.binding
    array, role = (spec.output, Role.INPUT) if is_store else (spec.input, Role.OUTPUT)
    binding = dataclasses.replace(
        binding,
        parameters=(*binding.parameters, bytes(8), struct.pack("<Q", array.size)),
        buffers=(*binding.buffers, Buffer("values", role, array.shape, array.dtype, is_store)),
        slots=(*binding.slots, Slot(len(binding.buffers), len(binding.parameters), 0)),
    )
    if not target.is_interpreter:
        target = dataclasses.replace(target, arch=real_arch(target.arch))
    kernel = _source.unfused_kernel(spec, callback)
    compiled = dataclasses.replace(kernel.compile(target.arch), name=callback.signature.name)
    shape = Geometry((-(-array.size // _THREADS), 1, 1), (_THREADS, 1, 1), 0, None, False)
    return Launch(kernel, compiled, target, shape, (), binding, None, *transform.modes)
