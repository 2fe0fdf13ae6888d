"""Lowers a launch to one custom call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jaxkern._call import meshes, registry
from jaxkern._call.custom_call import custom_call
from jaxkern._call.layout import layout
from jaxkern._errors import Error
from jaxkern._launch import graphs, plan, program
from jaxkern._launch.launch import Launch
from jaxkern._types import Shape


def check_platform(platform: str | None, launch: Launch) -> str:
    if platform is None:
        raise Error(
            f"{launch.compiled.name} runs on CUDA GPUs and on the CPU only.\n"
            "  For other platforms, wrap the launch in @jk.op(reference=...)."
        )
    return platform


def lower(
    platform: str | None, ctx: Any, operands: Sequence[Any], launch: Launch, batch: Shape
) -> Sequence[Any]:
    platform = check_platform(platform, launch)
    compiled = program.compiled_for(platform, launch)
    if compiled.pointer and ctx.module_context.lowering_parameters.for_export:
        raise Error(
            f"{compiled.name} is a function pointer of this process, so it cannot be exported.\n"
            "  Load its cubin or PTX with jk.load, or its source with jk.Module."
        )
    if compiled.pointer:  # An executable may outlive the kernel, which holds the function's owner.
        ctx.module_context.add_keepalive(launch.function)
    shapes = [aval.shape for aval in ctx.avals_in]
    is_for_effect = launch.binding.returns_nothing  # It runs on one device, with whole operands.
    devices = 1 if is_for_effect else meshes.automatic_devices(ctx)
    node = None
    if platform == "cpu" and not launch.rehearsed:
        places = layout(launch.binding, shapes, batch, None, devices)
        code = program.for_cpu(launch, compiled)
    else:
        alignments = functools.partial(program.alignments, launch, compiled)
        places = layout(launch.binding, shapes, batch, alignments, devices)
        node = graphs.node(ctx, launch, compiled, places) if platform == "cuda" else None
        code = program.for_gpu(launch, compiled, places, bool(node and node.waits))
    key, image = registry.publish(ctx, code.image, by_key=bool(compiled.pointer))
    peers = meshes.cpu_peers(ctx) if platform == "cpu" and not is_for_effect else (1, False)
    attributes: dict[str, Any] = {
        "kernel": compiled.name,
        "plan": plan.encode(launch, code, places, key, peers),
        "image": image,
    }
    if node:
        attributes["record"] = code.waits
    fillers = node.fillers if node else 0
    return custom_call(ctx, operands, registry.LAUNCH, attributes, launch.binding, places, fillers)
