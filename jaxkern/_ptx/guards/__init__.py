"""Guards each access of a kernel, so that a fault is recorded and the access does not happen.

    ld.global.f32 %v, [%p];             sub.s64 %offset, %p, %x;             // %p came from x
                                        setp.le.u64 %fine, %offset, 3996;    // and is aligned
                                        @%clean mov %site, 7;  @%clean mov %where, %offset;
                                        and.pred %clean, %clean, %fine;
                                        mov.b32 %v, 0;
                                        @%fine ld.global.f32 %v, [%p];

The kernel gets one more parameter, the address of the fault record. It is guarded as one example,
before a batch is folded in, so each example has its own bounds and its own record.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxkern._ptx import control, ir
from jaxkern._ptx.analysis import Extent
from jaxkern._ptx.builder import rebuilt
from jaxkern._ptx.flow import reachable
from jaxkern._ptx.guards import library, touches
from jaxkern._ptx.guards.provenance import LOOSE, Provenance
from jaxkern._ptx.guards.record import REGION_BITS, Checkpoint, KeyPlaces, Recorder
from jaxkern._ptx.guards.regions import Passed, Region, Regions
from jaxkern._ptx.guards.weave import Weaver
from jaxkern._ptx.lines import SourceLines
from jaxkern._ptx.passes.inline import inline
from jaxkern._ptx.passes.kernel import Unrewritable, isolate, with_parameters
from jaxkern._ptx.verify import verified

_KEPT_TEXTS = (".pragma", ".debug_str")


class Setting(NamedTuple):
    """What the guards know of the launch."""

    passed: Sequence[Passed]
    grid: Extent
    block: Extent
    shared: int
    is_together: bool  # whether it is cooperative, or has clusters
    stack: int  # the bytes that a thread may use for recursion


class Guarded(NamedTuple):
    """The module, and what the numbers in its fault record stand for."""

    module: ir.Module
    regions: list[Region]
    sites: list[Checkpoint]
    places: KeyPlaces


def guard(module: ir.Module, symbol: str, sources: Mapping[str, str], setting: Setting) -> Guarded:
    """Raises `Unrewritable`, with the reason, for a kernel that cannot be checked."""
    module = isolate(_without_debugging(module), symbol)
    own = {name for name in (*module.functions, *module.aliases) if not library.is_trusted(name)}
    module = inline(module, symbol, own, guarded_stack=setting.stack)
    entry = _with_own_lines(module.entry(symbol), SourceLines(module, sources))
    for instruction in entry.instructions:
        touches.check_known(instruction)
    entry, (pointer,) = with_parameters(module, library.spelled_out(module, entry), 1)
    module = module.with_functions(entry)
    regions = Regions(module, entry, setting.passed, setting.shared)
    provenance = Provenance(module, entry, regions)
    has_loops = bool(control.graph(entry).back_edges)
    recorder = Recorder(pointer, setting.grid, setting.block, has_loops, setting.is_together)
    entry = entry._replace(blocks=Weaver(entry, provenance, recorder).woven())
    if len(regions.all) > LOOSE or len(recorder.sites) >> 32 - REGION_BITS:
        raise Unrewritable(f"it has more than {LOOSE} arrays and variables, or a million accesses")
    module = verified(_without_unused(module.with_functions(entry), entry))
    return Guarded(module, regions.all, recorder.sites, recorder.places())


def _with_own_lines(entry: ir.Function, lines: SourceLines) -> ir.Function:
    """Each instruction keeps only its line of the user's source. ptxas would refuse the chains of
    callers that inlining makes, since they name no functions."""
    own = functools.cache(lines.innermost)
    return rebuilt(entry, lambda code, each: code.add(each._replace(location=own(each.location))))


def _without_debugging(module: ir.Module) -> ir.Module:
    """The information of `-G` names labels and functions that inlining takes away."""
    if "debug" not in module.target:
        return module
    items = [x for x in module.items if not isinstance(x, ir.Verbatim) or x.name in _KEPT_TEXTS]
    target = tuple(name for name in module.target if name != "debug")
    return ir.Module(module.version, target, module.address_size, tuple(items))


def _without_unused(module: ir.Module, entry: ir.Function) -> ir.Module:
    """Drops the functions that were inlined. Variables stay, since a launch may fill them."""
    holder = entry._replace(variables=(*entry.variables, *module.variables.values()))
    kept = {function.name for function in reachable(module.with_functions(holder), holder)[0]}

    def is_kept(item: ir.Item) -> bool:
        if isinstance(item, ir.Alias):
            return item.function in kept
        return not isinstance(item, ir.Function) or item.name in kept

    return module.with_items(filter(is_kept, module.items))
