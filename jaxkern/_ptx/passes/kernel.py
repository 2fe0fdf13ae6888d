"""Passes over a kernel's head: its neighbours in the module, its parameters and its registers."""

from jaxkern._errors import Error
from jaxkern._ptx.analysis import Extent, layout_size
from jaxkern._ptx.flow import mentions, references
from jaxkern._ptx.ir import Directive, Function, Module, Variable, Verbatim, fresh

_REGISTERS = 65536  # For one block.
_MAX_REGISTERS = 255  # For one thread.


class Unrewritable(Error):
    """A pass would change what the kernel means, or cannot be done."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


def isolate(module: Module, symbol: str) -> Module:
    """Drops the other kernels, unless debug information or an address refers to them.

    Call it before a pass that changes the parameters: it refuses a kernel that others launch.
    """
    module.entry(symbol)
    used: set[str] = set()
    for function in module.functions.values():
        used |= mentions(module, function)
    for variable in module.variables.values():
        used |= references(variable)
    if symbol in used:
        raise Unrewritable("the kernel's address is taken on the device")
    if any(isinstance(item, Verbatim) and item.name == ".debug_info" for item in module.items):
        return module
    used.add(symbol)
    return module.with_items(
        item
        for item in module.items
        if not (isinstance(item, Function) and item.is_entry) or item.name in used
    )


def with_parameters(module: Module, entry: Function, count: int) -> tuple[Function, list[Variable]]:
    """The entry with so many more parameters of 8 bytes after its own, and those."""
    if module.address_size != 64:
        raise Unrewritable("the PTX does not have 64-bit addresses")
    added = [Variable(fresh("param"), "param", "u64", align=8) for _ in range(count)]
    size = layout_size([*entry.parameters, *added])
    limit = 32764 if module.version >= (8, 1) else 4096
    if size > limit:
        raise Unrewritable(f"the parameters would take {size} bytes, and the limit is {limit}")
    return entry._replace(parameters=(*entry.parameters, *added)), added


def fit_registers(module: Module, symbol: str, threads: int) -> Module:
    """Keeps ptxas from using so many registers that a block of `threads` no longer fits."""
    entry = module.entry(symbol)
    if entry.directive("maxntid") or entry.directive("reqntid"):
        return module  # Those already make ptxas leave room for the block.
    # Four warps at a time take their registers, eight a thread at a time.
    threads += -threads % 128
    cap = _REGISTERS // threads // 8 * 8
    own = entry.directive("maxnreg")
    if own and any(isinstance(count, int) and cap < count for count in own.values):
        limit = Directive("maxnreg", (cap,))
    elif not own and cap < _MAX_REGISTERS:
        # Not `.maxnreg`, which ptxas takes as leave to use that many, at the cost of occupancy.
        limit = Directive("maxntid", (threads, 1, 1))
    else:
        return module
    others = (each for each in entry.directives if each is not own)
    return module.with_functions(entry._replace(directives=(*others, limit)))


def fit_blocks(module: Module, symbol: str, block: Extent, count: int) -> Module:
    """Keeps ptxas to so few registers that a multiprocessor holds `count` such blocks at once."""
    entry = module.entry(symbol)
    limits = ("maxnreg", "maxntid", "minnctapersm", "maxnctapersm")
    kept = [each for each in entry.directives if each.name not in limits]
    if not entry.directive("reqntid"):
        kept.append(Directive("maxntid", block))
    directives = (*kept, Directive("minnctapersm", (count,)))
    return module.with_functions(entry._replace(directives=directives))
