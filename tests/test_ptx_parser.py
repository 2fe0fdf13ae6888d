"""The PTX parser reads all of the language, and any other text gives a clear error."""

import contextlib
import random
import re
import struct

import pytest

import jaxkern as jk
from jaxkern._ptx import analysis, verify
from jaxkern._ptx.ir import (
    Address,
    Element,
    Float,
    Group,
    Location,
    Modified,
    Name,
    Pair,
    Reference,
    Register,
    Targets,
    Vector,
)
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes import rewrite
from jaxkern._ptx.passes.batch import Batch
from jaxkern._ptx.passes.scalars import TracedScalar
from jaxkern._ptx.printer import to_text

HEADER = ".version 8.7\n.target sm_90a, debug\n.address_size 64\n"
SAMPLE = (
    HEADER
    + r"""
.extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);
.func (.reg .f32 y) half(.reg .f32 x) .noreturn;
.global .attribute(.managed) .align 8 .s32 table[][3] = {{1, -2}, {0x10, 010, 0b11}};
.const .v2 .f32 pair = {0f3F800000, -0.5};
.visible .global .u64 pointers[3] = {generic(table)+4, half};
.global .u8 packed[2] = {0xFF(generic(table)), 0xFF00(0x1234)};
.extern .shared .align 16 .b8 dynamic[];
.func (.reg .f32 y) half(.reg .f32 x) { mul.f32 y, x, 0.5; ret; }
.alias other, half;
.visible .entry k(.param .u64 .ptr .global .align 32 p, /* a comment; { */
                  .param .align 8 .b8 s[24], .param .f32 a)
.maxntid 128, 2 .pragma "nounroll"; .minnctapersm 2
{
  .reg .pred %p<2>; .reg.b32 %r<11>, t; .reg .b64 %rd<4>; .reg .f32 %f<2>;
  .shared .align 4 .b8 tile[64];
  .loc 1 7 3
  .loc 1 20 5, function_name $L__info_string0, inlined_at 1 7 3
  .loc 2 99 1, function_name $L__info_string0+4, inlined_at 1 20 5
  ld.param.u64 %rd1, [p]; // mov.u32 %r1, 0;
  ld.param.v2.u64 {%rd2, %rd3}, [s+8];
  ld.param.f32 %f1, [a];
  mov.u32 %r2, %ctaid.y;
top: @!%p1 ld.global.L2::128B .u32 %r1, [%rd1+-4];
  { .reg .b32 t; top: shfl.sync.up.b32 t|%p1, %r10, 1, 0, -1; @%p1 bra top; }
  jumps: .branchtargets top, end;
  kind: .callprototype (.param .b32 _) _ (.param .align 8 .b8 _[16]);
  call.uni (%f0),
    half, (%f1);
end:
}
.file 1 "/a b/caf\303\251 // \"x\".cu", 0, 0
.file 2 "header.h"
.section .debug_str { $L__info_string0: .b8 107,0 }
"""
)


def body(text):
    return f"{HEADER}.entry k() {{ {text} }}"


def double(number):
    return Float(int.from_bytes(struct.pack("<d", number), "little"), 64)


def test_module_level_declarations_are_read():
    module = parse(SAMPLE)
    assert (module.version, module.target, module.address_size) == ((8, 7), ("sm_90a", "debug"), 64)
    assert module.files == {1: '/a b/café // "x".cu', 2: "header.h"}
    assert module.aliases == {"other": "half"}
    assert module.items[-1].name == ".debug_str"
    assert {name: (v.size, v.initializer) for name, v in module.variables.items()} == {
        "table": (24, (1, -2, 16, 8, 3)),
        "pair": (8, (Float(0x3F800000, 32), double(-0.5))),
        "pointers": (24, (Reference("table", 4, True), Reference("half"))),
        "packed": (2, (Reference("table", 0, True, 0), 0x12)),
        "dynamic": (0, ()),
    }
    assert [len([*f.instructions]) for f in module.functions.values()] == [0, 2, 8]


def test_an_entry_has_its_parameters_directives_and_instructions():
    entry = parse(SAMPLE).functions["k"]
    assert [(p.size, p.align, p.pointee_align) for p in entry.parameters] == [
        (8, 8, 32),
        (24, 8, 1),
        (4, 4, 1),
    ]
    assert entry.directives == (
        ("maxntid", (128, 2)),
        ("pragma", ("nounroll",)),
        ("minnctapersm", (2,)),
    )
    *_, load, _, _, call = entry.instructions
    assert load[:4] == (
        "ld",
        ("global", "L2::128B", "u32"),
        (Register("%r1", "b32"), Address(Register("%rd1", "b64"), -4)),
        Modified(Register("%p1", "pred"), "!"),
    )
    kernel = Location(1, 20, 5, Location(1, 7, 3), "$L__info_string0")
    assert load.location == Location(2, 99, 1, kernel, "$L__info_string0+4")
    assert call.operands[2] == Group((Register("%f1", "f32"),))


def test_labels_and_jumps_divide_blocks_and_inner_names_are_renamed():
    entry = parse(SAMPLE).functions["k"]
    assert [len(block.instructions) for block in entry.blocks] == [4, 1, 2, 1, 0]
    _, outer, inner, _, end = entry.blocks
    assert (outer.label, end.label) == ("top", "end") and inner.label != "top"
    shuffle, branch = inner.instructions
    assert branch.operands == (Name(inner.label),)
    assert shuffle.operands[0].first.name != "t"
    assert shuffle.operands[1] == Register("%r10", "b32")
    jumps, kind = entry.tables
    assert jumps == Targets("jumps", "branchtargets", ("top", "end"))
    assert [parameter.size for parameter in kind.parameters] == [16]


def test_a_family_declares_only_its_own_members():
    (add,) = parse(body(".reg .b32 r<11>; add.u32 r10, r11, r;")).functions["k"].instructions
    assert add.operands == (Register("r10", "b32"), Name("r11"), Name("r"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%tid .x", Name("%tid.x")),
        ("table + 4 * 2", Name("table", 8)),
        ("-%r1.b0", Modified(Name("%r1.b0"), "-")),
        ("[ a - 16 + 4 ]", Address(Name("a"), -12)),
        ("[240]", Address(None, 240)),
        ("[map, {x, 0}]", Address(Name("map"), 0, (Vector((Name("x"), 0)),))),
        ("table[i+1]", Element(Name("table"), Address(Name("i"), 1))),
        ("{a, _}|p", Pair(Vector((Name("a"), Name("_"))), Name("p"))),
        ("0xFFFFFFFFFFFFFFFFU", 2**64 - 1),
        ("(WARP_SZ - 1) | 1 << 8", 287),
        ("-7 / 2", -3),
        ("1 < 2 ? (.s64) ~0 : 5", -1),
        ("-0f3F800000", Float(0xBF800000, 32)),
        ("0d7FF0000000000001", Float(0x7FF0000000000001, 64)),
        ("1.5e-1 * 2", double(0.3)),
    ],
)
def test_operands_are_structured(text, expected):
    (instruction,) = parse(body(f"mov.b64 d, {text};")).functions["k"].instructions
    assert instruction.operands[1] == expected
    assert type(instruction.operands[1]) is type(expected)
    (again,) = parse(to_text(parse(body(f"mov.b64 d, {text};")))).functions["k"].instructions
    assert again == instruction


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__global__ void k() {}", r"line 1 of the PTX: expected `\.version`, but found `__global"),
        (body("\n\nadd.u32 a, b c;"), r"line 6 .*expected `,` or `;`, but found `c`\.\n  add\.u32"),
        (body("ret"), "an instruction that ends in `;`"),
        (body("ret;")[:-1], "found the end of the text"),
        (body("mov.u32 a, 1 / 0;"), "has no value"),
        (body("mov.u32 a, 99999999999999999999;"), "at most 64 bits"),
        (body(".reg .u31 a;"), r"expected a type, but found `\.u31`"),
        (body("{" * 100), "nested more than 64 deep"),
        (HEADER + ".global .u8 a[2] = {1, 2, 3};", "more initial values than elements"),
        (body("") + ".entry k() {}", "`k` is defined twice"),
    ],
)
def test_errors_say_where_and_what(text, message):
    with pytest.raises(jk.CompileError, match=message):
        parse(text)


def printed(text):
    return re.sub(r"\s", "", to_text(parse(text)))


def test_spacing_and_comments_change_nothing():
    code = SAMPLE[: SAMPLE.index(".file")]
    bare = re.sub(r"//.*|/\*.*\*/", "", code)
    gaps = [" ", "\t", "\r\n", "  /* ; } */ ", " // ; { é\n"]
    for rng in map(random.Random, range(40)):

        def gap(match, rng=rng):
            return rng.choice(gaps) + match[0].strip() + rng.choice(gaps)

        assert printed(re.sub(r"\s+|[,;{}()\[\]|]", gap, bare)) == printed(code)


def test_each_name_in_a_declaration_has_its_own_shape_and_value():
    text = ".global .s32 a = -7; .const .u8 b[3], c; .global .u32 d = 7, e, f = 010, g = 1+2;"
    found = [(v.name, v.shape, v.initializer) for v in parse(HEADER + text).items]
    assert found == [
        ("a", (), (-7,)), ("b", (3,), ()), ("c", (), ()),
        ("d", (), (7,)), ("e", (), ()), ("f", (), (8,)), ("g", (), (3,)),
    ]  # fmt: skip


def test_damaged_ptx_gives_a_result_or_one_of_our_errors(monkeypatch):
    monkeypatch.setattr(verify, "is_on", False)  # It would blame the passes for the damage.
    tokens = re.findall(r"[.%$]?\w+|\s+|.", SAMPLE)
    noise = [*tokens, *"\0\"'\\#@é٣\ud800", "/*", "1e999", "9" * 5000, "0f", "-1", "0", "<<", ".5"]
    parsed = 0
    for rng in map(random.Random, range(2500)):
        damaged = list(tokens)
        for _ in range(rng.choice([1, 1, 2, 6])):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.choice([0, 1, 1, 5])] = rng.choices(noise, k=rng.randrange(3))
        text = "".join(damaged)
        with contextlib.suppress(jk.Error):
            verify.faults(parse(text))
            sizes = dict(analysis.entries(text))
            parsed += 1
            analysis.bounds(text, "k")
            if sizes["k"] == (8, 24, 4):
                analysis.alignments(text, "k", ((0, 0), (1, 8)))
                scalars = (TracedScalar(2, "int32", "float32"),)
                to_text(rewrite(parse(text), "k", scalars, Batch(1, 2, ((0, 0), (1, 8))), 1024))
    assert 200 < parsed < 2000


@pytest.mark.parametrize(
    "unit",
    ["/*", '"', '"\\', " ", "1", "1.", "a", "a.", "a .", "a:", "@", "(", "{", "-", "1+", "a,", ";"],
)
def test_long_repetitions_end_promptly(unit):
    """In quadratic time these would take minutes."""
    run = unit * (20_000 if unit[-1] in "+,;:" else 200_000)
    for text in (HEADER + run, body(run), body(f"mov {run};"), f"{HEADER}.const .b8 a[] = {{{run}"):
        try:
            assert parse(text).version == (8, 7)
        except jk.CompileError as error:
            assert len(str(error)) < 400
