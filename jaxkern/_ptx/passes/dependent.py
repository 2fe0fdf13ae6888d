"""Passes for programmatic dependent launch, in which a kernel starts before the last has ended.

`wait_first` makes a kernel safe to start so:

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
from jaxkern._ptx.control import graph
from jaxkern._ptx.flow import reachable
from jaxkern._ptx.passes.kernel import Unrewritable, isolate


def can_wait(module: ir.Module, symbol: str) -> bool:
    """Whether a kernel for sm_90 or later may wait, and is no slower for it.

    In a loop it could be: `.nc` lets ptxas start one step's loads before the last one's stores.
    """
    try:
        module = isolate(module, symbol)
    except Unrewritable:
        return False
    instructions = [each for function in _used(module, symbol) for each in function.instructions]
    if any(each.opcode == "ldu" for each in instructions):  # It makes the promise that `.nc` does.
        return False
    return not (any(map(_is_non_coherent, instructions)) and has_loop(module, symbol))


def has_loop(module: ir.Module, symbol: str) -> bool:
    return any(graph(function).loops for function in _used(module, symbol))


def _used(module: ir.Module, symbol: str) -> list[ir.Function]:
    functions, _ = reachable(module, module.entry(symbol))
    return [function for function in functions if function.blocks]


def wait_first(module: ir.Module, symbol: str) -> ir.Module:
    def coherent(code: Builder, instruction: ir.Instruction) -> None:
        if _is_non_coherent(instruction):
            modifiers = tuple(name for name in instruction.modifiers if name != "nc")
            instruction = instruction._replace(modifiers=modifiers)
        code.add(instruction)

    prologue = Builder()
    prologue.emit("griddepcontrol.wait")
    functions = [function for function in module.functions.values() if function.blocks]
    return module.with_functions(
        *(rebuilt(each, coherent, prologue if each.name == symbol else None) for each in functions)
    )


def never_release(module: ir.Module) -> ir.Module:
    def kept(code: Builder, instruction: ir.Instruction) -> None:
        if instruction.spelling != "griddepcontrol.launch_dependents":
            code.add(instruction)

    functions = [function for function in module.functions.values() if function.blocks]
    return module.with_functions(*(rebuilt(function, kept) for function in functions))


def _is_non_coherent(instruction: ir.Instruction) -> bool:
    return instruction.opcode == "ld" and "nc" in instruction.modifiers
