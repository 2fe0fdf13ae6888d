"""Whether a kernel's calls may go to any depth."""

import graphlib

from jaxkern._ptx import ir
from jaxkern._ptx.flow import mentions, reachable, references
from jaxkern._ptx.parser import outline, parse


def may_recurse(ptx: str, symbol: str) -> bool:
    """A call through a pointer may reach any function of its arity whose address is taken."""
    defined = [f.name for f in outline(ptx).functions.values() if f.blocks and not f.is_entry]
    if all(name.startswith("__internal_") for name in defined):
        return False  # As in most kernels, all was inlined but the math library's slow paths.
    module = parse(ptx)
    functions, variables = reachable(module, module.entry(symbol))
    taken = set().union(*map(references, variables))
    for function in functions:
        others = tuple(each for each in function.instructions if each.opcode != "call")
        taken |= mentions(module, function._replace(blocks=(ir.Block("", others),)))
    targets = [function for function in functions if function.name in taken]
    graph = {function.name: _callees(module, function, targets) for function in functions}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return True
    return False


def _callees(module: ir.Module, function: ir.Function, targets: list[ir.Function]) -> set[str]:
    found = set()
    for call in (each for each in function.instructions if each.opcode == "call"):
        callee, *rest = call.operands[1 if isinstance(call.operands[0], ir.Group) else 0 :]
        if isinstance(callee, ir.Name):
            found.add(module.aliases.get(callee.name, callee.name))
        else:
            count = len(rest[0].items) if rest and isinstance(rest[0], ir.Group) else 0
            found |= {target.name for target in targets if len(target.parameters) == count}
    return found
