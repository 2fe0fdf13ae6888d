"""Chooses how a launch enters XLA's CUDA graphs, where this process has the record stage."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax

from jaxkern._arch import HOPPER, ONE_WAVE, capability_of
from jaxkern._call import meshes, recording, registry
from jaxkern._call.layout import Layout
from jaxkern._compile.base import Compiled
from jaxkern._launch import repeats
from jaxkern._launch.launch import Launch

MOST_PTX = 2**16
"""Bytes. Making a kernel wait takes a run of ptxas, which must stay short."""

LEAST_COMMANDS = 5
"""XLA makes no graph of fewer, and then queues each from the host at every step of a loop."""


class GraphNode(NamedTuple):
    """A launch that the handler may record."""

    waits: bool = False  # whether to rewrite the kernel so that it can start early
    fillers: int = 0  # calls that do nothing, and make the body of a `scan` worth a graph to XLA


def node(ctx: Any, launch: Launch, compiled: Compiled, layout: Layout) -> GraphNode | None:
    """None leaves the launch to XLA's capture, as every release of jaxlib can run it."""
    registry.register()
    is_stored = ctx.module_context.lowering_parameters.for_export
    if not recording.is_on() or is_stored or compiled.ptx is None or layout.open:
        return None
    # A captured launch ends before the next node starts. Machine code that we keep as it is might
    # release that node early: see `_ptx/passes/dependent.py`.
    if not compiled.sources and "launch_dependents" in compiled.ptx:
        return None
    shape, tally = launch.geometry, repeats.tally(launch)
    # Beside more threads, what it costs to start a kernel does not show.
    if layout.examples * math.prod(shape.grid) * shape.threads > ONE_WAVE:
        return GraphNode()
    is_repeated = tally.loop is not None or tally.count >= LEAST_COMMANDS  # Else ptxas costs more.
    keeps_code = launch.specialize is False or not compiled.sources  # as a loaded binary does
    can_wait = capability_of(compiled.arch) >= HOPPER and len(compiled.ptx) <= MOST_PTX
    is_short = tally.loop is jax.lax.scan and not meshes.may_be_partitioned(ctx)
    fillers = max(LEAST_COMMANDS - 1 - tally.count, 0) if is_short else 0  # One counts the steps.
    return GraphNode(is_repeated and can_wait and not keeps_code, fillers)
