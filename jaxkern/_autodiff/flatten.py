"""Lays a tree out as basic blocks: the inverse of `structure`."""

from __future__ import annotations

import collections
from collections.abc import Callable

from jaxkern._autodiff import library, meetings, rules, tree
from jaxkern._autodiff.tree import If, Loop, Node
from jaxkern._ptx import ir
from jaxkern._ptx.builder import Builder, register
from jaxkern._ptx.ir import Instruction, Register

_POINTER = ir.Variable("pointer", "param", "b64", align=8)
_RESULT = ir.Variable("result", "param", "b32", align=4)
_PRINTF = ir.Function(
    "vprintf", False, "extern", (_RESULT,), (_POINTER, _POINTER._replace(name="rest"))
)


class _SoleBarrier:
    """One instruction that stands for every barrier: a thread jumps to it, and back.

    PTX lets the lanes of a warp meet at different `barrier` instructions, as those that work and
    those that idle would. On sm_90 such kernels hung, faulted or gave wrong numbers. So did one
    with a single `barrier`, whose lanes stay apart, where `bar` brings them together first.
    """

    def __init__(self, code: Builder) -> None:
        self.code, self.label = code, ir.fresh("$barrier")
        self.origin, self.answer = register(32), register(1)
        self.returns: list[str] = []

    def visit(self, barrier: Instruction) -> None:
        code, is_poll = self.code, barrier.spelling == meetings.POLL
        if is_poll:
            code.emit("mov.pred", self.answer, barrier.operands[-1])
        code.emit("mov.b32", self.origin, len(self.returns))
        code.emit("bra", ir.Name(self.label))
        self.returns.append(ir.fresh("$passed"))
        code.label(self.returns[-1])
        if is_poll:
            code.emit("mov.pred", barrier.operands[0], self.answer)

    def emit(self) -> None:
        code, is_origin = self.code, register(1)
        code.label(self.label)
        code.emit("bar.red.or.pred", self.answer, 0, self.answer)
        for index, label in enumerate(self.returns[:-1]):
            code.emit("setp.eq.u32", is_origin, self.origin, index)
            code.emit("bra", ir.Name(label), guard=is_origin)
        code.emit("bra", ir.Name(self.returns[-1]))


class Flattener:
    """`functions` are those of the library that the blocks call, each with its type."""

    def __init__(self, body: list[Node], message: Callable[[int], str]) -> None:
        self.message, self.code = message, Builder()
        self.functions: dict[tuple[str, str], None] = {}
        self.variables: list[ir.Variable] = []
        self.declarations: list[ir.Function] = []
        self.registers: dict[object, Register] = {}  # for constants, and memories of one word
        self.escaping = _escaping(body)
        idles = any(map(meetings.is_idling, tree.instructions(body)))
        self.barrier = _SoleBarrier(self.code) if idles else None
        self._nodes(body, is_last=True)
        self.code.emit("ret")
        if self.barrier:
            self.barrier.emit()

    def blocks(self) -> tuple[ir.Block, ...]:
        start = Builder()
        for key, own in self.registers.items():
            if isinstance(key, Register):
                _move(start, own, tree.value_of(key) or 0)
        return start.blocks() + self.code.blocks()

    def _real(self, leaf: Register | ir.Name) -> Register | ir.Name:
        if leaf.name[0] != "#":
            return leaf
        assert isinstance(leaf, Register)
        if leaf not in self.registers:
            self.registers[leaf] = register(leaf.bits)
        return self.registers[leaf]

    def _nodes(self, nodes: list[Node], is_last: bool) -> None:
        for node in nodes:
            if isinstance(node, If):
                self._branch(node, is_last and node is nodes[-1])
            elif isinstance(node, Loop):
                self._loop(node)
            else:
                self._instruction(node.renamed(self._real))

    def _branch(self, node: If, is_last: bool) -> None:
        condition = self._real(node.condition)
        if is_last:  # A thread that has exited holds up no barrier and no shuffle.
            self.code.emit("ret", guard=ir.negated(condition))
            self._nodes(node.body, is_last=True)
            return
        # Without a value on the other path, ptxas would keep these alive from the kernel's start.
        for each in self.escaping[node]:
            _move(self.code, each, 0)
        with self.code.only_if(condition):
            self._nodes(node.body, is_last=False)

    def _loop(self, node: Loop) -> None:
        """A carried register must keep its last value, so the next one waits in another."""
        code, head = self.code, ir.fresh("$loop")
        waiting = [(each, register(each.register.bits)) for each in node.carried]
        for each, value in waiting:
            _move(code, value, self._real(each.first))
        code.label(head)
        for each, value in waiting:
            _move(code, each.register, value)
        self._nodes(node.body, is_last=False)
        for each, value in waiting:
            _move(code, value, self._real(each.next))
        code.emit("bra", ir.Name(head), guard=self._real(node.again))

    def _instruction(self, each: Instruction) -> None:
        self.code.location = each.location
        if each.modifiers[:1] == ("reg",):
            value, address = each.operands if each.opcode == "ld" else each.operands[::-1]
            assert isinstance(address, ir.Address)
            word = self.registers.setdefault(address.base, register(32))
            self.code.emit("mov.b32", *((value, word) if each.opcode == "ld" else (word, value)))
        elif self.barrier and each.spelling in (meetings.POLL, "barrier.sync"):
            self.barrier.visit(each)
        elif each.spelling == "jk.report":
            self._print(self.message(tree.value_of(each.operands[0]) or 0))
        elif each.opcode == "jk":
            function, kind = each.modifiers
            assert function in rules.FUNCTIONS or function == library.SINE_AND_COSINE
            self.functions[function, kind] = None
            result, *arguments = each.operands
            name = ir.Name(library.symbol(function, kind))
            self.code.emit("call", ir.Group((result,)), name, ir.Group(tuple(arguments)))
        else:
            self.code.add(each)

    def _print(self, text: str) -> None:
        data, code = (*text.replace("%", "%%").encode(), 0), self.code
        string = ir.Variable(ir.fresh("$str"), "global", "b8", 1, (len(data),), initializer=data)
        passed = [v._replace(name=ir.fresh(v.name)) for v in (*_PRINTF.parameters, _RESULT)]
        address = code.value(64, "cvta.global.u64", code.value(64, "mov.u64", ir.Name(string.name)))
        names = [ir.Name(variable.name) for variable in passed]
        code.emit("st.param.b64", ir.Address(names[0]), address)
        code.emit("st.param.b64", ir.Address(names[1]), 0)
        code.emit("call", ir.Group((names[2],)), ir.Name(_PRINTF.name), ir.Group(tuple(names[:2])))
        self.variables += [string, *passed]
        self.declarations = [_PRINTF]


def _move(code: Builder, to: Register, value: ir.Operand) -> None:
    if to.bits == 128 and isinstance(value, int):
        value = ir.Vector(
            tuple(code.value(64, "mov.b64", part) for part in divmod(value, 2**64)[::-1])
        )
    code.emit("cvt.u8.u8" if to.bits == 8 else f"mov.{to.type}", to, value)


def _escaping(body: list[Node]) -> dict[If, dict[Register, None]]:
    """For each branch, the registers that it writes and that are read after it.

    Of branches inside one another with no loop between them, the outermost stands for all.
    """
    homes: dict[Register, tuple[Node, ...]] = {}
    found: dict[If, dict[Register, None]] = collections.defaultdict(dict)

    def use(value: Register, around: tuple[Node, ...]) -> None:
        home = homes.get(value, ())
        if not home or (len(home) <= len(around) and around[len(home) - 1] is home[-1]):
            return
        shared = sum(a is b for a, b in zip(home, around, strict=False))
        for depth, node in enumerate(home[shared:], shared):
            if isinstance(node, If) and (depth == shared or isinstance(home[depth - 1], Loop)):
                found[node][value] = None

    def visit(nodes: list[Node], around: tuple[Node, ...]) -> None:
        for node in nodes:
            inner = around if isinstance(node, Instruction) else (*around, node)
            homes.update(dict.fromkeys(tree.written(node), inner))
            if not isinstance(node, Instruction):
                visit(node.body, inner)
            for value in tree.read(node):
                use(value, inner if isinstance(node, Loop) else around)

    visit(body, ())
    return found
