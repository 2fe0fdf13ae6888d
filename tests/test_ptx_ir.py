"""The IR prints as the program that was parsed, and its facts match their definitions."""

import random

import machine_code
import pytest
from hardware.corpus import CORPUS

import jaxkern as jk
from jaxkern._ptx import control, ir, opcodes, pointers, verify
from jaxkern._ptx.builder import Builder, rebuilt, register
from jaxkern._ptx.flow import Flow
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes.inline import inline
from jaxkern._ptx.printer import to_text

HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"


def module_of(body, before=""):
    registers = ".reg .b32 r<4>; .reg .b64 d<4>; .reg .pred p<2>;"
    return parse(f"{HEADER}{before} .entry k(.param .u64 x) {{ {registers} {body} }}")


@pytest.mark.parametrize(("index", "name"), list(enumerate(CORPUS))[::4])
def test_printed_ptx_assembles_to_the_same_machine_code(index, name):
    """scripts/check_printer.py does this for every kernel and architecture."""
    arch, case = machine_code.ARCHES[index % 3], CORPUS[name]
    with jk.options(arch=arch.replace("sm", "compute")):
        assert machine_code.differences(case.module[case.name].ptx, arch) == []


RARE = r"""
.global .attribute(.managed) .s32 table[][3] = {{1, -2}, {3}};
.global .texref image = { width = 4, filter_mode = nearest };
.const .v2 .f32 pair = {0f3F800000, -0.5};
.global .u8 packed[2] = {0xFF(generic(table)), 0xFF00(generic(table)+4)};
.func (.reg .f32 y) half(.reg .f32 v) { mul.f32 y, v, 0.5; ret; }
.entry k(.param .u64 .ptr .global .align 32 x) .maxntid 128, 2 {
  .reg .b32 r<3>; .reg .b64 d; .reg .pred p; .reg .v4 .f32 v;
  ld.param.u64 d, [x]; ld.global.u32 r0, [table+4]; ld.global.u8 r1, [packed];
  tex.1d.v4.f32.s32 v, [image, {r0}]; ld.const.f32 v.y, [pair+4];
  vadd.s32.u32.s32.sat r1, r0.b0, r1.h1;
  jumps: .branchtargets top, end;
top: .pragma "nounroll";
  { .reg .b32 r0; top: shfl.sync.up.b32 r0|p, r1, 1, 0, -1; add.u32 r1, r1, r0; @!p bra top; }
  { .reg .f32 r0, u; mov.f32 u, v.x; call.uni (r0), half, (u); st.global.f32 [d+-4], r0; }
  brx.idx r1, jumps;
end: st.global.v4.f32 [d], v;
}"""


def test_rare_syntax_and_debug_information_assemble_to_the_same_machine_code():
    assert machine_code.differences(HEADER + RARE, "sm_80") == []
    source = """__device__ __noinline__ float f(float x) { return __shfl_up_sync(~0u, x, 1); }
    __global__ void k(float* y) { printf("%f", f(sinf(*y))); }"""
    for option, arch in (("-G", "sm_80"), ("-G", "sm_100"), ("-lineinfo", "sm_80")):
        with jk.options(arch=arch.replace("sm", "compute")):
            ptx = jk.Module(source, options=[option]).k.ptx
        assert machine_code.differences(ptx, arch) == []
        lines = [
            [each.location for f in parse(text).functions.values() for each in f.instructions]
            for text in (ptx, to_text(parse(ptx)))
        ]
        assert lines[0] == lines[1] and any(lines[0])


def test_an_unknown_instruction_passes_through_and_may_do_anything():
    text = "@!p1 frob.nicate::fast.v2.e9m9 {r0, _}|p0, [d0+8, {r1}], -r2.b1, 0f3F800000;"
    module = module_of(text)
    assert text in to_text(module)
    (instruction,) = module.entry("k").instructions
    assert opcodes.effect(instruction) == opcodes.Effect.ANY
    assert " ".join(each.name for each in opcodes.reads(instruction)) == "r0 p0 d0 r1 r2 p1"


@pytest.mark.parametrize(
    ("text", "written", "read"),
    [
        ("@p0 add.s32 r0, r1, 1;", "r0", "r1 p0"),
        ("st.global.v2.u32 [d0+4], {r0, r1};", "", "d0 r0 r1"),
        ("shfl.sync.up.b32 r0|p0, r1, 1, 0, r2;", "r0 p0", "r1 r2"),
        ("bar.sync r0, r1;", "", "r0 r1"),
        ("bar.warp.sync r0;", "", "r0"),
        ("barrier.cta.red.popc.u32 r0, 0, !p1;", "r0", "p1"),
        ("mbarrier.init.shared.b64 [r0], r1;", "", "r0 r1"),
        ("call (r0), f, (r1);", "r0", "r1"),
        ("call d0, (r1), kind;", "", "d0 r1"),
        ("wgmma.mma_async.sync {r0, r1}, d0, d1;", "r0 r1", "r0 r1 d0 d1"),
    ],
)
def test_the_table_says_what_an_instruction_writes_and_reads(text, written, read):
    (instruction,) = module_of(text).entry("k").instructions
    assert [each.name for each in opcodes.writes(instruction)] == written.split()
    assert [each.name for each in opcodes.reads(instruction)] == read.split()


def test_a_register_has_its_definitions_and_uses():
    entry = module_of("mov.u32 r0, 1; add.u32 r1, r0, r0; @p0 mov.u32 r0, r1;").entry("k")
    first, add, last = entry.instructions
    flow, r0 = Flow(entry), first.operands[0]
    assert (flow.definitions[r0], flow.uses[r0]) == ([first, last], [(add, 1), (add, 2)])


def test_blocks_lead_where_their_jumps_do():
    body = """t: .branchtargets a, c;
    @p0 ret; a: @p1 bra c; b: add.u32 r0, r0, 1; again: brx.idx r0, t; trap; c: bra b;"""
    assert control.graph(module_of(body).entry("k")).successors == [
        [1], [5, 2], [3], [1, 5], [], [2]
    ]  # fmt: skip


def reached(successors, start, without=None):
    seen, pending = set(), [start]
    while pending:
        if (node := pending.pop()) not in seen and node != without:
            seen.add(node)
            pending += successors[node]
    return seen


def test_dominators_and_loops_of_random_graphs_match_their_definitions():
    loops = 0
    for rng in map(random.Random, range(300)):
        size = rng.randrange(1, 10)
        edges = [rng.choices(range(size), k=rng.choice([0, 1, 2, 2])) for _ in range(size)]
        graph, live = control.Graph(edges), reached(edges, 0)
        for a in live:
            dominated = live - reached(edges, 0, without=a)
            assert {b for b in live if graph.dominates(a, b)} == dominated
            inside = [[n for n in row if n in dominated] for row in edges]
            cycle = {b for b in dominated if any(a in reached(inside, n) for n in inside[b])}
            assert cycle == (graph.loops[a].blocks if a in graph.loops else set())
            loops += bool(cycle)
        ends = {node for node in live if not edges[node]}
        for a, nearest in graph.post_dominator.items():
            later = {b for b in live - {a} if not ends & reached(edges, a, without=b)}
            assert (nearest in later) if later else nearest is None
    assert loops > 100


def test_a_loop_knows_the_loop_around_it_and_a_second_entry_is_noticed():
    nest = control.Graph([[1], [2], [2, 3], [1, 4], []])
    assert nest.loops == {1: (1, {1, 2, 3}, None), 2: (2, {2}, 1)} and nest.is_reducible
    assert not control.Graph([[1, 2], [2], [1]]).is_reducible


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (lambda code: code.emit("bra", ir.Name("away")), "`away` is no block"),
        (lambda code: code.label("top"), "`top` is declared twice"),
        (lambda code: code.value(64, "mov.b64", ir.Name("lost")), "`lost` is not declared"),
        (lambda code: code.value(32, "mov.b32", register(32)), "is read and never written"),
        (lambda code: code.emit("mov.b64", ir.Register("r0", "b64"), 0), "both b64 and b32"),
        (lambda code: code.emit("exit", guard=ir.Register("r0", "b32")), "is no predicate"),
    ],
)
def test_the_verifier_names_what_a_pass_got_wrong(build, fault):
    module, code = module_of("top: mov.u32 r0, 1;"), Builder()
    assert verify.faults(module) == []
    build(code)
    with pytest.raises(AssertionError, match=fault):
        verify.verified(module.with_functions(rebuilt(module.entry("k"), Builder.add, code)))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ld.param.u64 d1, [x]; mad.wide.u32 d0, r0, 4, d1;", ["buffer"]),
        ("mov.u64 d1, a; ld.param.u64 d2, [x]; selp.b64 d0, d1, d2, p0;", ["a", "buffer"]),
        ("mov.u64 d1, a; mov.u64 d2, b; sub.s64 d3, d2, d1; add.s64 d0, d1, d3;", ["b"]),
        ("mov.u64 d1, a; add.s64 d2, d1, 15; and.b64 d0, d2, -16;", ["a"]),
        ("mov.u64 d1, a; st.u64 [b], d1; ld.u64 d0, [b+8];", ["a"]),
        ("ld.param.u64 d1, [x]; ld.u64 d2, [d1]; add.s64 d0, d1, d2;", ["buffer"]),
        ("ld.param.u64 d1, [x]; ld.u64 d2, [d1]; add.s64 d0, d2, 8;", [pointers.UNKNOWN]),
        ("frobnicate d0, a;", [pointers.UNKNOWN]),
        ("mov.u64 d0, 64;", []),
    ],
)
def test_a_pointer_belongs_to_the_memories_that_it_may_come_from(code, expected):
    entry = module_of(f".local .b8 a[64], b[64]; mov.u32 r0, 1; {code} st.u32 [d0], 0;").entry("k")
    found = pointers.Pointers(entry, {"x": [pointers.Pointee(0, "buffer")]}, {"a", "b"})
    assert found.memories([*entry.instructions][-1].operands[0]) == expected


def test_an_inlined_kernel_has_no_calls_and_gives_the_same_result():
    kernel = jk.Module(r"""
    struct Mixed { char tag; float v[3]; double d; };
    __device__ __noinline__ Mixed make(signed char c, float x) { return {c, {x, -x, 3}, 2. * x}; }
    __device__ __noinline__ float pick(Mixed m, int i) {
      __shared__ int calls;
      if (i == 0) calls = 0;
      if (++calls > 2) return m.tag + m.d;
      return m.v[i];
    }
    extern "C" __global__ void k(float* y) {
      for (int i = 0; i < 3; ++i) y[i] = pick(make(-i, i + 4), i);
    }""").k
    text = to_text(verify.verified(inline(parse(kernel.ptx), "k")))
    assert "call" not in {each.opcode for each in parse(text).entry("k").instructions}
    loaded = jk.load(text.encode(), declarations='extern "C" __global__ void k(float* y);')
    assert loaded.k(1, 1)(jk.out(3)).tolist() == [4, -5, 10]
