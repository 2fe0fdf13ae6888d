"""The test of one access: that it lies in its region, is aligned, and may write there."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxkern._ptx import ir
from jaxkern._ptx.builder import Builder
from jaxkern._ptx.guards.provenance import FOREIGN, LOOSE, Provenance
from jaxkern._ptx.guards.regions import Region
from jaxkern._ptx.guards.touches import ATOMIC, READ, Touch

_NARROW = ("shared", "local", "const")  # The hardware reads 32 bits of such an address.
_NEAR = 2**20  # A loose pointer that is further from every region is called wild.
_NULL_PAGES = 2**16


class Verdict(NamedTuple):
    is_fine: ir.Register
    region: ir.Operand  # its number, or LOOSE
    where: ir.Operand  # in 64 bits: the offset in that region, or else the address


def is_plainly_fine(provenance: Provenance, touch: Touch) -> bool:
    """Whether the address is fixed, and right."""
    anchor, regions = provenance.anchors.of(touch.address), provenance.regions
    if anchor is None or touch.further:
        return False
    place, offset = anchor
    number = regions.by_name.get(place) if isinstance(place, str) else regions.by_slot.get(place)
    if number is None:
        return False
    region = regions.all[number]
    assert region.variable is not None
    is_aligned = region.slot is not None or region.variable.align % touch.alignment == 0
    is_inside = 0 <= offset <= region.size - touch.size and offset % touch.alignment == 0
    return is_aligned and is_inside and _permits(region, touch)


def _permits(region: Region, touch: Touch) -> bool:
    if touch.kind == ATOMIC and region.space == "local":
        return False
    return region.is_writable or touch.kind == READ


class RangeTest:
    """`touches` share their base and alignment, and the first one's address is the one reported."""

    def __init__(self, code: Builder, provenance: Provenance, touches: Sequence[Touch]) -> None:
        self.code, self.provenance, self.touch = code, provenance, touches[0]
        self.regions = provenance.regions.all
        base, offset = self.touch.address[:2]
        self.origins, self.tag = provenance.of(base), provenance.tag(base)
        self.is_remote = base in provenance.remote
        self.space = self.touch.space
        if isinstance(base, ir.Name) and isinstance(self.tag, int) and self.tag != LOOSE:
            self.space = self.regions[self.tag].space  # That is what a `mov` of the name gives.
        self.bits = 32 if self.space in _NARROW else 64
        self.before = offset - min(each.address.offset for each in touches)
        self.after = max(each.address.offset + each.size for each in touches) - offset
        self.at = self._address(base, offset)

    def verdict(self) -> Verdict:
        code = self.code
        exact = [n for n in sorted(self.origins) if n >= 0]
        reached = [n for n in exact if self.regions[n].is_reached_by(self.space)]
        if reached == [self.tag]:
            found = self._in_region(reached[0])
        else:
            found = Verdict(self._truth(False), code.value(32, "mov.b32", LOOSE), self._raw())
            for number in reached:
                is_it = code.value(1, "setp.eq.u32", self.tag, number)
                self._take(found, self._in_region(number), is_it)
            if len(exact) < len(self.origins) or not exact:
                is_loose = code.value(1, "setp.eq.u32", self.tag, LOOSE) if exact else None
                with code.only_if(is_loose):
                    self._anywhere(found)
        is_fine = found.is_fine
        if (mask := self.touch.alignment - 1) > 0:
            low = code.value(32, "and.b32", self._narrow(self.at), mask)
            is_fine = code.value(1, "setp.eq.and.u32", low, 0, is_fine)
        if self.touch.is_idle:
            is_fine = code.value(1, "or.pred", is_fine, self.touch.is_idle)
        return found._replace(is_fine=is_fine)

    def _address(self, base: ir.Operand | None, offset: int) -> ir.Register:
        code = self.code
        if not isinstance(base, ir.Register):
            base = code.value(64, "mov.u64", base or 0)
        if base.bits < self.bits:
            base = code.value(64, "cvt.u64.u32", base)
        at = self._sized(base)
        if self.touch.further:
            at = code.value(self.bits, f"add.s{self.bits}", at, self._sized(self.touch.further))
        return code.value(self.bits, f"add.s{self.bits}", at, offset) if offset else at

    def _narrow(self, value: ir.Register) -> ir.Register:
        return value if value.bits == 32 else self.code.value(32, "cvt.u32.u64", value)

    def _sized(self, value: ir.Register) -> ir.Register:
        return self._narrow(value) if self.bits == 32 else value

    def _raw(self) -> ir.Register:
        return self.code.value(64, "mov.b64" if self.bits == 64 else "cvt.u64.u32", self.at)

    def _truth(self, value: bool) -> ir.Register:
        return self.code.value(1, "setp.ne.u32", self.code.value(32, "mov.b32", int(value)), 0)

    def _take(self, found: Verdict, new: Verdict, guard: ir.Guard) -> None:
        for kind, target, value in zip(("pred", "b32", "b64"), found, new, strict=True):
            self.code.emit(f"mov.{kind}", target, value, guard=guard)

    def _offset(self, region: Region) -> ir.Register:
        code, bits = self.code, self.bits
        ends = [self.at, self._sized(region.address(code, self.space))]
        if self.is_remote and region.space == "shared":  # Every block has the same layout.
            ends = [code.value(bits, f"mapa{self._cluster_form()}", end, 0) for end in ends]
        return code.value(bits, f"sub.s{bits}", *ends)

    def _cluster_form(self) -> str:
        return ".u64" if self.bits == 64 else ".shared::cluster.u32"

    def _wide(self, offset: ir.Register) -> ir.Register:
        return offset if offset.bits == 64 else self.code.value(64, "cvt.s64.s32", offset)

    def _in_region(self, number: int) -> Verdict:
        code, region = self.code, self.regions[number]
        offset = self._offset(region)
        found = Verdict(self._fits(region, offset), number, self._where(region, offset))
        if self.is_remote and region.space == "shared":
            rank = code.value(32, f"getctarank{self._cluster_form()}", self.at)
            blocks = code.value(32, "mov.u32", ir.Name("%cluster_nctarank"))
            is_absent = code.value(1, "setp.ge.and.u32", rank, blocks, found.is_fine)
            found = found._replace(region=code.value(32, "mov.b32", number))
            self._take(found, Verdict(self._truth(False), LOOSE, self._raw()), is_absent)
        return found

    def _fits(self, region: Region, offset: ir.Register) -> ir.Register:
        code, bits, touch = self.code, self.bits, self.touch
        if not _permits(region, touch):
            return self._truth(False)
        if region.present_size or touch.present_size:
            wide, size = self._wide(offset), code.value(64, "mov.b64", _size(region))
            last = code.value(64, "sub.s64", size, touch.present_size or self.after)
            is_after_start = code.value(1, "setp.ge.s64", wide, self.before)
            return code.value(1, "setp.le.and.s64", wide, last, is_after_start)
        room = region.size - self.after - self.before
        if room < 0:
            return self._truth(False)
        if self.before:
            offset = code.value(bits, f"sub.s{bits}", offset, self.before)
        return code.value(1, f"setp.le.u{bits}", offset, room)

    def _where(self, region: Region, offset: ir.Register) -> ir.Register:
        if region.space not in ("local", "heap"):
            return self._wide(offset)
        size = self._narrow(self.code.value(64, "mov.b64", _size(region)))
        return self.code.value(64, "mov.b64", ir.Vector((self._narrow(offset), size)))

    def _anywhere(self, found: Verdict) -> None:
        """A loose pointer is fine in any region. If it is in none, the nearest is named."""
        code = self.code
        if self.provenance.is_open or FOREIGN in self.origins:
            least = _NULL_PAGES if self.bits == 64 else 0
            code.emit("setp.ge.u64", found.is_fine, found.where, least)
            return
        offsets = {
            number: self._offset(self.regions[number])
            for number in self.provenance.regions.candidates(self.space)
        }
        for number, offset in offsets.items():
            fits = self._fits(self.regions[number], offset)
            code.emit("or.pred", found.is_fine, found.is_fine, fits)
        low = code.value(32, "and.b32", self._narrow(self.at), self.touch.alignment - 1)
        with code.only_if(code.value(1, "setp.ne.or.u32", low, 0, ir.negated(found.is_fine))):
            least_gap = code.value(64, "mov.b64", _NEAR)
            for number, offset in offsets.items():
                region, wide = self.regions[number], self._wide(offset)
                past = code.value(64, "add.s64", wide, 1 - region.size)
                gap = code.value(64, "max.s64", past, code.value(64, "neg.s64", wide))
                is_nearer = code.value(1, "setp.lt.s64", gap, least_gap)
                code.emit("min.s64", least_gap, least_gap, gap)
                code.emit("mov.b32", found.region, number, guard=is_nearer)
                code.emit("mov.b64", found.where, self._where(region, offset), guard=is_nearer)


def _size(region: Region) -> ir.Operand:
    return region.present_size or region.size
