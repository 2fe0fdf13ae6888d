"""Launches rewritten PTX by hand. On the CPU backend vmap loops, so only this runs it there."""

import dataclasses

import jaxkern as jk
from jaxkern._compile.base import Function
from jaxkern._compile.ptxas import assemble
from jaxkern._launch.call import Dispatcher
from jaxkern._ptx import passes
from jaxkern._ptx.parser import parse
from jaxkern._ptx.printer import to_text
from jaxkern._types import CType, Kind, Parameter

_POINTER = CType("const void*", Kind.POINTER, 8, 8, element=CType("void", Kind.VOID, const=True))
_INTEGER = CType("long long", Kind.SCALAR, 8, 8, dtype="int64")


class _Edited(Function):
    def __init__(self, function, edit, added):
        self.name, self.function, self.edit, self.added = function.name, function, edit, added

    def instantiate(self, arguments):
        raise NotImplementedError

    def compile(self, arch, variables=()):
        old = self.function.compile(arch, variables)
        ptx = self.edit(old.ptx, old.symbol)
        cubin = old.cubin and assemble(ptx, arch, old.ptxas_options)
        added = tuple(Parameter(f"added{i}", ctype) for i, ctype in enumerate(self.added))
        return dataclasses.replace(old, ptx=ptx, cubin=cubin, signature=old.signature + added)


def rewrite(ptx, *args, **kwargs):
    return to_text(passes.rewrite(parse(ptx), *args, **kwargs))


def folded(kernel, batch, scalars=()):
    """The kernel as `rewrite` leaves it, which takes the new parameters after its own."""

    def edit(ptx, symbol):
        return rewrite(ptx, symbol, scalars, batch, 1024)

    added = [_POINTER] * len(scalars) + [_INTEGER] * batch.levels * (1 + len(batch.pointers))
    return jk.Kernel(_Edited(kernel._function, edit, added), Dispatcher())
