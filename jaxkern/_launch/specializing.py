"""Chooses the launches whose integers are folded into their machine code."""

from __future__ import annotations

import functools
import math
import weakref
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxkern._arch import ONE_WAVE
from jaxkern._compile.base import Compiled
from jaxkern._launch.launch import Launch
from jaxkern._types import CType, Kind

# Most launches are turned down at a glance, and must not pay for importing the IR.
if TYPE_CHECKING:
    from jaxkern._ptx.known import Known
    from jaxkern._ptx.passes.specialize import Constants

LEAST_THREADS = 2**14
"""A launch with fewer takes about as long as an empty one, so a run of ptxas would not pay."""

MOST_VARIANTS = 16
"""Of one kernel, in a process. Launches with yet other integers then run it as it was compiled."""

_DIVISIONS = ("div.s", "div.u", "rem.s", "rem.u")

_variants: weakref.WeakKeyDictionary[Compiled, set[Constants]] = weakref.WeakKeyDictionary()


def chosen(launch: Launch, compiled: Compiled, examples: int, is_brief: bool) -> Constants:
    """What to fold. By default that is nothing, unless it rids the kernel of a division.

    A brief kernel is rewritten anyway, and spends a tenth of its time on fetching its parameters.
    """
    ptx = compiled.ptx
    # A cooperative grid must fit the device, which was checked with the registers that it has now.
    if ptx is None or launch.geometry.cooperative or launch.specialize is False:
        return ()
    threads = examples * math.prod(launch.geometry.grid) * launch.geometry.threads
    if not (launch.specialize or is_brief or _may_pay(compiled, threads)):
        return ()
    from jaxkern._ptx.parser import parse
    from jaxkern._ptx.passes.kernel import Unrewritable, isolate
    from jaxkern._ptx.passes.specialize import constants, removes_division

    try:
        entry = isolate(parse(ptx), compiled.symbol).entry(compiled.symbol)
    except Unrewritable:
        return ()
    folded = constants(entry, _integers(launch, compiled))
    if launch.specialize:
        return folded
    # In one wave, a division before a loop costs the whole launch under a microsecond. Folding it
    # makes ptxas order the loop's loads anew, and with so few warps to hide them that can cost 8%.
    if not (is_brief or removes_division(entry, folded, where_it_loops=threads <= ONE_WAVE)):
        return ()
    variants = _variants.setdefault(compiled, set())
    if len(variants) < MOST_VARIANTS:
        variants.add(folded)
    return folded if folded in variants else ()


def _may_pay(compiled: Compiled, threads: int) -> bool:
    """A loaded binary keeps its machine code, since the flags that made it are unknown."""
    divides = any(name in (compiled.ptx or "") for name in _DIVISIONS)
    return threads >= LEAST_THREADS and divides and bool(compiled.sources)


def known(launch: Launch) -> Known:
    """All that is the same for each run and each example."""
    from jaxkern._ptx.known import Known

    binding = launch.binding
    parameters: list[list[int | None]] = [list(data) for data in binding.parameters]
    holes = [(slot.parameter, slot.offset, 8) for slot in binding.slots]
    holes += [(each.slot.parameter, each.slot.offset, 128) for each in binding.descriptors]
    holes += [(x.parameter, x.offset, jnp.dtype(x.dtype).itemsize) for x in binding.scalars]
    for parameter, offset, size in holes:
        parameters[parameter][offset : offset + size] = [None] * size
    assert launch.geometry.block is not None
    return Known(launch.geometry.grid, launch.geometry.block, parameters)


def _integers(launch: Launch, compiled: Compiled) -> Known:
    """`known` without floats, which PTX may load as it does integers."""
    facts = known(launch)
    masks = [_other_bytes(parameter.ctype) for parameter in compiled.signature]
    masks = masks or [-1] * len(facts.parameters)  # A derived kernel holds its integers already.
    parameters = [
        [None if mask >> at & 1 else byte for at, byte in enumerate(data)]
        for data, mask in zip(facts.parameters, masks, strict=True)
    ]
    return facts._replace(parameters=parameters)


@functools.lru_cache(maxsize=256)
def _other_bytes(ctype: CType) -> int:
    """A bit for each byte of the type that may hold anything but an integer."""
    mask = 0
    if ctype.kind is Kind.STRUCT and ctype.fields:
        for field in ctype.fields:
            mask |= _other_bytes(field.ctype) << field.offset
    elif ctype.kind in (Kind.ARRAY, Kind.VECTOR) and ctype.element:
        for index in range(ctype.count):
            mask |= _other_bytes(ctype.element) << index * ctype.element.size
    elif not (ctype.dtype or "").startswith(("int", "uint", "bool")):
        mask = 2**ctype.size - 1
    return mask
