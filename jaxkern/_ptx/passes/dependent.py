"""Passes for programmatic dependent launch, in which a kernel starts before the last has ended.

`wait_first` makes a kernel safe to start so. Each thread waits before it touches memory or takes a
branch, and no sooner, so that reading parameters and working out addresses overlap the last kernel:

    ld.param.u32 %r1, [n];              ld.param.u32 %r1, [n];
    setp.ge.s32 %p1, %r2, %r1;          setp.ge.s32 %p1, %r2, %r1;
                                        @%p1 griddepcontrol.wait;
    @%p1 bra $end;                      @%p1 bra $end;
                                        griddepcontrol.wait;
    ld.global.nc.f32 %f1, [%rd1];       ld.global.f32 %f1, [%rd1];

A thread that touches nothing waits too, since the next kernel waits only for this one.
A `.nc` load promises that its memory never changes, so ptxas may move it above the wait.

XLA's own kernels wait too, but keep their `.nc` loads unless XLA knows that the kernel before them
lets them start early. It cannot know that of ours. So none may: `never_release` drops each
`griddepcontrol.launch_dependents`, and the next kernel starts when the last block has ended.
"""

from jaxkern._ptx import ir
from jaxkern._ptx.builder import Builder, rebuilt
from jaxkern._ptx.control import graph, targets
from jaxkern._ptx.flow import reachable
from jaxkern._ptx.opcodes import Effect, effect
from jaxkern._ptx.passes.kernel import Unrewritable, isolate

_WAIT = "griddepcontrol.wait"
_BRANCHES = ("bra", "brx")


def can_wait(module: ir.Module, symbol: str) -> bool:
    """Whether a kernel for sm_90 or later may wait, and is no slower for it.

    In a loop it could be: `.nc` lets ptxas start one step's loads before the last one's stores.
    """
    try:
        module = isolate(module, symbol)
    except Unrewritable:
        return False
    functions, _ = reachable(module, module.entry(symbol))
    defined = [function for function in functions if function.blocks]
    instructions = [each for function in defined for each in function.instructions]
    if any(each.opcode == "ldu" for each in instructions):  # It makes the promise that `.nc` does.
        return False
    has_loop = any(graph(function).loops for function in defined)
    return not (has_loop and any(map(_is_non_coherent, instructions)))


def wait_first(module: ir.Module, symbol: str) -> ir.Module:
    def coherent(code: Builder, instruction: ir.Instruction) -> None:
        if _is_non_coherent(instruction):
            modifiers = tuple(name for name in instruction.modifiers if name != "nc")
            instruction = instruction._replace(modifiers=modifiers)
        code.add(instruction)

    module = module.with_functions(_waiting(module.entry(symbol)))
    functions = [function for function in module.functions.values() if function.blocks]
    return module.with_functions(*(rebuilt(function, coherent) for function in functions))


def _waiting(entry: ir.Function) -> ir.Function:
    """Follows the path on which no branch is taken, as far as no other path joins it."""
    joins = {
        name
        for each in entry.instructions
        if each.opcode in _BRANCHES
        for name in targets(entry, each)
    }
    code, has_waited = Builder(), False
    for block in entry.blocks:
        if block.label in joins and not has_waited:
            code.emit(_WAIT)
            has_waited = True
        code.label(block.label, block.pragmas)
        for instruction in block.instructions:
            if not (has_waited or _may_come_first(instruction)):
                guard = instruction.guard if Effect.JUMPS in effect(instruction) else None
                code.emit(_WAIT, guard=guard)
                has_waited = guard is None
            code.add(instruction)
    if not has_waited:
        code.emit(_WAIT)
    return entry._replace(blocks=code.blocks())


def _may_come_first(instruction: ir.Instruction) -> bool:
    is_parameter = instruction.opcode == "ld" and "param" in instruction.modifiers
    return is_parameter or effect(instruction) is Effect.NONE


def never_release(module: ir.Module) -> ir.Module:
    def kept(code: Builder, instruction: ir.Instruction) -> None:
        if instruction.spelling != "griddepcontrol.launch_dependents":
            code.add(instruction)

    functions = [function for function in module.functions.values() if function.blocks]
    return module.with_functions(*(rebuilt(function, kept) for function in functions))


def _is_non_coherent(instruction: ir.Instruction) -> bool:
    return instruction.opcode == "ld" and "nc" in instruction.modifiers
