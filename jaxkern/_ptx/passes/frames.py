"""Turns a function that calls itself into a loop, with its frames in local arrays.

    call (out), self, (in);             st.local [frames_x + depth], %x;    (each live register)
                                        st.local [frames_place + depth], 1;
                                        depth += 1; place = 0; bra $dispatch;
                                    $1: ld.local %x, [frames_x + depth];
    ret;                                if (depth == 0) ret;
                                        depth -= 1; place = frames_place[depth]; bra $dispatch;

Each register has an array of its own, so that floats, integers and pointers never share a memory.
A call that is too deep traps, as a stack that overflows does.
"""

from collections.abc import Callable

from jaxkern._ptx import control, ir, opcodes
from jaxkern._ptx.builder import Builder, register

DEEPEST = 128
FRAMES = "frames"  # the stem of the arrays' names
_LARGEST_FRAME = 256  # bytes of the function's own local variables

IsOwnCall = Callable[[ir.Instruction], bool]


def looped(function: ir.Function, is_own: IsOwnCall, guarded_stack: int = 0) -> ir.Function:
    """The function as it is, if it does not call itself or does not fit this form.

    It has room for `DEEPEST` calls, or for as many as `guarded_stack` bytes would hold.
    """
    calls = list(filter(is_own, function.instructions))
    if not calls or not _fits(function, calls):
        return function
    # A call passes its values in the function's own parameters, which have been read by then.
    formals = [x.name for x in (*function.results, *function.parameters)]
    names = {a.name: f for call in calls for a, f in zip(_passed(call), formals, strict=True)}
    looper = _Looper(function, is_own, names, DEEPEST, False)
    result = looper.build()
    if not guarded_stack:
        return result
    # Twice as many, since ptxas may keep less in a frame than is kept here.
    deepest = max(DEEPEST, 2 * guarded_stack // looper.frame_bytes())
    return _Looper(function, is_own, names, deepest, True).build()


def _passed(call: ir.Instruction) -> list[ir.Register | ir.Name]:
    return [x for group in call.operands if isinstance(group, ir.Group) for x in ir.leaves(group)]


def _fits(function: ir.Function, calls: list[ir.Instruction]) -> bool:
    local = {v.name: v.size for v in function.variables if v.space == "local"}
    parameters = {v.name for v in function.parameters}
    passed = {x.name for call in calls for x in _passed(call)}
    is_start = True
    for block in function.blocks:
        for each in block.instructions:
            names = {x.name for operand in each.operands for x in ir.leaves(operand)}
            is_start = is_start and names.isdisjoint(passed) and each not in calls
            if names & parameters and not (is_start and each.opcode == "ld"):
                return False
            if names & local.keys() and each.opcode not in ("mov", "jk"):
                return False
        is_start = False
    is_plain = all(v.space == "param" for v in (*function.results, *function.parameters))
    return is_plain and sum(local.values()) <= _LARGEST_FRAME and not any(c.guard for c in calls)


def _live_after(function: ir.Function, graph: control.Graph) -> list[list[set[ir.Register]]]:
    """The registers that may be read again, after each instruction of each block."""
    starts: list[set[ir.Register]] = [set() for _ in function.blocks]
    found: list[list[set[ir.Register]]] = [[] for _ in function.blocks]
    has_changed = True
    while has_changed:
        has_changed = False
        for index, block in reversed(list(enumerate(function.blocks))):
            live, rows = set().union(*(starts[s] for s in graph.successors[index])), []
            for each in reversed(block.instructions):
                rows.append(live)
                kept = live if each.guard else live.difference(opcodes.writes(each))
                live = kept.union(opcodes.reads(each))
            has_changed |= live != starts[index]
            starts[index], found[index] = live, rows[::-1]
    return found


class _Looper:
    def __init__(
        self,
        function: ir.Function,
        is_own: IsOwnCall,
        names: dict[str, str],
        deepest: int,
        is_guarded: bool,
    ) -> None:
        self.deepest, self.is_guarded = deepest, is_guarded
        self.function, self.is_own, self.names, self.code = function, is_own, names, Builder()
        self.depth, self.place, self.dispatch = register(32), register(32), ir.fresh("$dispatch")
        self.labels: list[str] = []  # of the places from 1 on. The function starts at 0.
        self.arrays: dict[ir.Register, ir.Variable] = {}
        self.strides = {
            v.name: v.size + -v.size % 16 for v in function.variables if v.space == "local"
        }

    def build(self) -> ir.Function:
        function, graph = self.function, control.graph(self.function)
        live = _live_after(function, graph)
        calling = {
            i for i, b in enumerate(function.blocks) if any(map(self.is_own, b.instructions))
        }
        for index, block in enumerate(function.blocks):
            self.code.label(block.label, block.pragmas)
            # A return into the middle of a loop would give it two ways in, so it is a loop no more.
            if index in graph.loops and graph.loops[index].blocks & calling:
                self._go(self._new_place())
                self.code.label(self.labels[-1])
            for each, after in zip(block.instructions, live[index], strict=True):
                self.code.location = each.location
                self._instruction(each, after)
        own = [
            v._replace(type="b8", lanes=1, shape=(self.strides[v.name] * (self.deepest + 1),))
            if v.name in self.strides
            else v
            for v in function.variables
            if v.name not in self.names
        ]
        blocks = self._start() + self.code.blocks()
        return function._replace(variables=(*own, *self.arrays.values()), blocks=blocks)

    def frame_bytes(self) -> int:
        return (
            sum(self.strides.values()) + sum(v.size for v in self.arrays.values()) // self.deepest
        )

    def _start(self) -> tuple[ir.Block, ...]:
        code = Builder()
        code.emit("mov.b32", self.depth, 0)
        code.emit("mov.b32", self.place, 0)
        code.label(self.dispatch)
        for place, label in enumerate(self.labels, 1):
            code.emit("bra", ir.Name(label), guard=code.value(1, "setp.eq.u32", self.place, place))
        return code.blocks()

    def _new_place(self) -> int:
        self.labels.append(ir.fresh("$place"))
        return len(self.labels)

    def _go(self, place: int) -> None:
        self.code.emit("mov.b32", self.place, place)
        self.code.emit("bra", ir.Name(self.dispatch))

    def _instruction(self, each: ir.Instruction, live: set[ir.Register]) -> None:
        code = self.code
        if self.is_own(each):
            # In the order in which they are written, since fresh names differ between processes.
            written = (x for other in self.function.instructions for x in opcodes.writes(other))
            self._call([x for x in dict.fromkeys(written) if x in live])
        elif each.opcode == "ret":
            with code.only_if(each.guard):
                code.emit("ret", guard=code.value(1, "setp.eq.u32", self.depth, 0))
                code.emit("sub.s32", self.depth, self.depth, 1)
                self._restore(self.place)
                code.emit("bra", ir.Name(self.dispatch))
        elif each.opcode == "mov" and (
            stride := self.strides.get(getattr(each.operands[1], "name", ""))
        ):
            with code.only_if(each.guard):
                code.emit("mov.b64", each.operands[0], self._at_depth(each.operands[1], stride))
        else:
            code.add(each.renamed(lambda x: x._replace(name=self.names.get(x.name, x.name))))

    def _call(self, live: list[ir.Register]) -> None:
        code = self.code
        is_full = code.value(1, "setp.ge.u32", self.depth, self.deepest)
        if self.is_guarded:
            code.emit("jk.fault.overflow", self.deepest, guard=is_full)
        code.emit("trap", guard=is_full)
        code.emit("mov.b32", self.place, self._new_place())
        for each in (self.place, *live):
            value = code.value(16, "selp.b16", 1, 0, each) if each.bits == 1 else each
            code.emit(f"st.local.b{value.bits}", self._slot(each), value)
        code.emit("add.s32", self.depth, self.depth, 1)
        self._go(0)
        code.label(self.labels[-1])
        for each in live:
            self._restore(each)

    def _restore(self, each: ir.Register) -> None:
        if each.bits == 1:
            saved = self.code.value(16, "ld.local.b16", self._slot(each))
            self.code.emit("setp.ne.b16", each, saved, 0)
        else:
            self.code.emit(f"ld.local.b{each.bits}", each, self._slot(each))

    def _slot(self, each: ir.Register) -> ir.Address:
        size = max(each.bits // 8, 2)
        if each not in self.arrays:
            shape = (size * self.deepest,)
            self.arrays[each] = ir.Variable(ir.fresh(FRAMES), "local", "b8", 1, shape, size)
        return ir.Address(self._at_depth(ir.Name(self.arrays[each].name), size))

    def _at_depth(self, variable: ir.Operand, stride: int) -> ir.Register:
        code = self.code
        offset = code.value(64, "mul.wide.u32", self.depth, stride)
        return code.value(64, "add.s64", code.value(64, "mov.u64", variable), offset)
