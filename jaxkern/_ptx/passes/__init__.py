"""Passes, each of which takes a module and gives a new one, and the order in which they run."""

from __future__ import annotations

from collections.abc import Sequence

from jaxkern._collector import uncollected
from jaxkern._ptx.ir import Module
from jaxkern._ptx.passes.batch import Batch, fold_batch
from jaxkern._ptx.passes.dependent import wait_first
from jaxkern._ptx.passes.kernel import fit_registers, isolate
from jaxkern._ptx.passes.pack import pack_blocks
from jaxkern._ptx.passes.scalars import TracedScalar, load_scalars
from jaxkern._ptx.passes.specialize import Constants, fold_constants
from jaxkern._ptx.verify import verified


@uncollected()
def rewrite(
    module: Module,
    symbol: str,
    scalars: Sequence[TracedScalar] = (),
    batch: Batch | None = None,
    max_threads: int | None = None,
    constants: Constants = (),
    waits: bool = False,
) -> Module:
    """The kernel with a pointer for each scalar, and then the batch's parameters, after its own."""
    module = isolate(module, symbol)
    if constants:  # First, while the kernel still reads the sizes of one example.
        module = verified(fold_constants(module, symbol, constants))
    if scalars:
        module = verified(load_scalars(module, symbol, scalars))
    if batch:
        module = verified(fold_batch(module, symbol, batch))
    if batch and batch.footprint:
        module = verified(pack_blocks(module, symbol, batch.footprint, batch.pack))
    elif max_threads:
        module = fit_registers(module, symbol, max_threads)
    # Last, since the others put loads first.
    return verified(wait_first(module, symbol)) if waits else module
