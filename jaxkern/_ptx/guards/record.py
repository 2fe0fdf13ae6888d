"""How a thread keeps its first fault, and how the launch's first gets into the fault record.

A test costs no branch. The thread copies its site and its offset into two registers for as long as
it is `clean`, so they stand still from its first fault on. It writes them out when it ends.

The record, which csrc/report.cc reads, is eight 64-bit words that start as zeros. The first holds
two flags: that a thread has faulted, and that one has given up a loop since. Each of the next six
is 16 bits of the fault, below the thread's inverted key. No two threads have one key, so after an
atomic maximum on each word all six are of one thread, and there is no lock to wait for. The last
is left for the index of the example.

Keys have the interpreter's order: by block, barriers passed, warp, loop turns, site and lane.
"""

import enum
import math
from typing import NamedTuple

from jaxkern._ptx import ir
from jaxkern._ptx.analysis import Extent
from jaxkern._ptx.builder import Builder, register
from jaxkern._ptx.passes.kernel import Unrewritable
from jaxkern._ptx.passes.parameters import read_parameter
from jaxkern._ptx.passes.specials import special
from jaxkern._ptx.variables import KEPT_OFFSET

RECORD_BYTES = 64
REGION_BITS = 12
PATIENCE = 1024  # the turns of loops between a thread's looks at the flag

_KEY_BITS = 47  # One less than there is room for, so that an inverted key is never zero.
_RAISED, _SEALED = 0, 4  # the offsets of the flags
_UNDATED = 2
_LAST_TURN = 2**24


class Cause(enum.IntEnum):
    ACCESS = 0
    ASSERTION = 1
    TRAP = 2
    CALL = 3
    FREE = 4
    OVERFLOW = 5


class Suspect(NamedTuple):
    """An instruction that may be at fault, with its distance from its site's address."""

    location: ir.Location | None
    distance: int = 0
    kind: int = 0
    size: int = 1
    alignment: int = 1
    element_size: int = 1


class Checkpoint(NamedTuple):
    """A site: one test, of one instruction or of several that share a pointer."""

    cause: Cause
    is_shared: bool
    suspects: list[Suspect]


class KeyPlaces(NamedTuple):
    """Where the report finds the block and the thread. The lane is in the lowest five bits."""

    block_shift: int
    block_bits: int
    warp_shift: int


class Recorder:
    """`is_together` says that blocks wait for each other, so a fault may spread among them."""

    def __init__(
        self, pointer: ir.Variable, grid: Extent, block: Extent, has_loops: bool, is_together: bool
    ) -> None:
        self.sites: list[Checkpoint] = []
        self.clean = register(1)
        self._pointer, self._grid, self._block = pointer, grid, block
        self._has_loops, self._is_together = has_loops, is_together
        self._code, self._where = register(32), ir.Register(ir.fresh(KEPT_OFFSET), "b64")
        self._when = register(32)  # the barriers above 16 bits of turns, until the first fault
        self._turns = register(32)  # since the last look at the flag; negative once it is raised
        self._late = register(32)  # whether another had given up before the fault
        self._is_pending = self._has_barriers = False

    def start(self, code: Builder) -> None:
        code.emit("setp.eq.u32", self.clean, code.value(32, "mov.b32", 0), 0)
        for each in (self._code, self._where, self._when, self._turns):
            code.emit(f"mov.b{each.bits}", each, 0)
        code.emit("mov.b32", self._late, _UNDATED if self._has_loops else 0)

    def note(
        self,
        code: Builder,
        site: Checkpoint,
        is_fine: ir.Guard | None,
        region: ir.Operand,
        where: ir.Operand,
    ) -> None:
        """Keeps a fault unless `is_fine`. `where` is an offset in `region`, or else an address."""
        number = len(self.sites) << REGION_BITS
        self.sites.append(site)
        code.emit("add.s32", self._code, region, number, guard=self.clean)
        code.emit("mov.b64", self._where, where, guard=self.clean)
        if is_fine is None:
            code.emit("xor.pred", self.clean, self.clean, self.clean)
        else:
            code.emit("and.pred", self.clean, self.clean, is_fine)
        self._is_pending = True

    def tell(self, code: Builder) -> None:
        """Raises the flag after a fault, since another thread may spin on what this one skipped.

        It must come in the block of the fault. In a later one, ptxas may put a wait for the warp's
        other lanes ahead of it.
        """
        if self._is_pending and self._has_loops:
            flag = ir.Address(self._record(code), _RAISED)
            code.emit("st.volatile.global.u32", flag, 2**31, guard=ir.negated(self.clean))
        self._is_pending = False

    def date(self, code: Builder) -> None:
        """Finds whether a new fault came after a thread gave up. It is for where a thread may stay
        long, and no oftener: a GPU waits for a load that is not made, and so for those under way.
        """
        if self._has_loops:
            is_new = code.value(1, "setp.eq.and.u32", self._late, _UNDATED, ir.negated(self.clean))
            seal = ir.Address(self._record(code), _SEALED)
            code.emit("ld.volatile.global.u32", self._late, seal, guard=is_new)

    def pass_barrier(self, code: Builder) -> None:
        self._has_barriers = True
        full = code.value(32, "or.b32", self._when, 0xFFFF)
        code.emit("add.s32", self._when, full, 1, guard=self.clean)

    def turn(self, code: Builder) -> ir.Register:
        """Counts a turn of a loop, and gives whether to give it up."""
        self.date(code)
        code.emit("add.s32", self._when, self._when, 1, guard=self.clean)
        code.emit("add.s32", self._turns, self._turns, 1)
        is_due = code.value(1, "setp.ge.s32", self._turns, PATIENCE)
        flag = ir.Address(self._record(code), _RAISED)
        code.emit("ld.volatile.global.u32", self._turns, flag, guard=is_due)
        return code.value(1, "setp.lt.s32", self._turns, 0)

    def is_hopeless(self, code: Builder, is_raised: ir.Register) -> ir.Register:
        """Whether the thread has gone on for seconds since it saw the flag."""
        return code.value(1, "setp.ge.and.s32", self._turns, _LAST_TURN - 2**31, is_raised)

    def seal(self, code: Builder) -> None:
        """A thread that gives up leaves work undone, so the faults that follow rank last."""
        code.emit("st.volatile.global.u32", ir.Address(self._record(code), _SEALED), 1)
        code.emit("membar.gl")

    def publish(self, code: Builder) -> None:
        """For a thread that has faulted. All sites must have been noted."""
        self.date(code)
        key = code.value(64, "not.b64", self._key(code))
        key, record = code.value(64, "shl.b64", key, 16), self._record(code)
        # When every thread faults, this spares most of them the atomics.
        best = code.value(64, "ld.volatile.global.u64", ir.Address(record, 8))
        is_better = code.value(1, "setp.gt.u64", code.value(64, "or.b64", key, 0xFFFF), best)
        values = code.value(64, "cvt.u64.u32", self._code), self._where
        pieces = [(values[0], 0), (values[0], 16), *((values[1], at) for at in range(0, 64, 16))]
        with code.only_if(is_better):
            for index, (value, at) in enumerate(pieces, 1):
                word = code.value(64, "or.b64", key, code.value(64, "bfe.u64", value, at, 16))
                code.emit("red.global.max.u64", ir.Address(record, 8 * index), word)

    def places(self) -> KeyPlaces:
        shifts, at = {}, 0
        widths = self._widths()
        for name, bits in reversed(widths.items()):
            shifts[name], at = at, at + bits
        return KeyPlaces(shifts["block"], widths["block"], shifts["warp"])

    def _widths(self) -> dict[str, int]:
        """The fields of a key, from the top. Those that only order faults take what is left."""
        widths = {
            "late": 1,
            "block": (math.prod(self._grid) - 1).bit_length(),
            "warp": 5,
            "lane": 5,
        }
        if sum(widths.values()) > _KEY_BITS:
            raise Unrewritable("its grid has more than 2**36 blocks")
        wanted = {
            "phase": 10 * self._has_barriers,
            "site": len(self.sites).bit_length(),
            "turn": 16,
        }
        for name, bits in wanted.items():
            widths[name] = min(bits, _KEY_BITS - sum(widths.values()))
        outer = ("phase", "block") if self._is_together else ("block", "phase")
        return {name: widths[name] for name in ("late", *outer, "warp", "turn", "site", "lane")}

    def _key(self, code: Builder) -> ir.Operand:
        thread = code.value(32, "cvt.u32.u64", _linear(code, "%tid", self._block))
        narrow = {
            "late": self._late,
            "phase": code.value(32, "shr.u32", self._when, 16),
            "warp": code.value(32, "shr.u32", thread, 5),
            "turn": code.value(32, "and.b32", self._when, 0xFFFF),
            "site": code.value(32, "shr.u32", self._code, REGION_BITS),
            "lane": code.value(32, "and.b32", thread, 31),
        }
        key = code.value(64, "mov.b64", 0)
        for name, bits in self._widths().items():
            if name == "block":
                field = _linear(code, "%ctaid", self._grid)
            else:
                capped = code.value(32, "min.u32", narrow[name], 2**bits - 1)
                field = code.value(64, "cvt.u64.u32", capped)
            key = code.value(64, "or.b64", code.value(64, "shl.b64", key, bits), field)
        return key

    def _record(self, code: Builder) -> ir.Register:
        return code.value(64, "cvta.to.global.u64", read_parameter(code, self._pointer, 0, 8))


def _linear(code: Builder, name: str, sizes: Extent) -> ir.Register:
    index = code.value(64, "mov.b64", 0)
    for axis, letter in enumerate("xyz"):
        if sizes[axis] > 1:
            own = code.value(64, "cvt.u64.u32", special(code, f"{name}.{letter}"))
            index = code.value(64, "mad.lo.s64", own, math.prod(sizes[:axis]), index)
    return index
