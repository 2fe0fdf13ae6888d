"""Any text gives a result or one of our errors. JAXKERN_FUZZ_ROUNDS makes the run longer."""

import contextlib
import os
import random
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_compile import NAMED, TEMPLATES
from test_porting import EXTENSION

import jaxkern as jk
from jaxkern._compile.base import ArrayHint
from jaxkern._compile.unit import from_text
from jaxkern._source.files import decode, normalize
from jaxkern._source.prelude import Supplier
from jaxkern._source.tokens import split, tokenize

ROUNDS = int(os.environ.get("JAXKERN_FUZZ_ROUNDS", "300"))
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=ROUNDS // 3)

TOKENS = ["a", "_b1", "$c", "1'000", "1e+5f", "0x1p-3", ".5", '"/*\\""', "'\"'", "'\\''", "::"]
TOKENS += ['R"x(")"\n//)x"', "<<=", ">>", "->", "...", "(", "}", ";", "/", "&&"]
GAPS = [" ", "\n", "\t", " /* \" ' \n */", ' // " \\\n still a comment\n', " \\\n"]
PIECES = re.findall(
    r"\S+",
    """__global__ __device__ void k f T template < > >> ( ) { } [ ] ; , : :: = * ... struct enum
    namespace using operator extern "C" typedef requires -> " ' /* */ // R"( \\ # ## defined ? 1 /
    0 __VA_ARGS__ __VA_OPT__ __has_include "util.h" <vector> public é \0""",
)
PIECES += [f"\n#{word} " for word in re.split(",", "define,define f(,if,ifdef,elif,include,undef")]
PIECES += ["\n", "\n#else\n", "\n#endif\n"]


def process(text):
    """All that happens to a source short of NVRTC."""
    with contextlib.suppress(jk.Error):
        unit = from_text(text, headers={"util.h": EXTENSION["util.h"]})
        scan = unit.source.scan("sm_90a")
        for name in [*unit.names()[:20], "k"]:
            scan.parameter_names(name)
            with contextlib.suppress(jk.ArgumentError):
                if function := unit.function(name):
                    array = ArrayHint("complex64", ())
                    function.deduce([array, {"x": array}, None], {"y": array})
        pruner = scan.pruner("k")
        pruner.drop_rejected([(scan.tree.main, line, '"T"') for line in range(1, 9)])
        edits = pruner.edits()
        Supplier(scan, "k").prelude(pruner, edits, True)
        pruner.report()
        texts = scan.includes.texts(edits)
        assert texts[scan.tree.main.alias].count("\n") == scan.tree.main.text.count("\n")


@SEEDED
@given(st.lists(st.tuples(st.sampled_from(TOKENS), st.sampled_from(GAPS))))
def test_tokens_survive_any_spacing_and_comments(pairs):
    text = "".join(token + gap for token, gap in pairs)
    assert tokenize(text).texts == split(text) == [token for token, _ in pairs]


@SEEDED
@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_tokens_are_pieces_of_the_text_in_order(text):
    end = 0
    for token, start in zip(*tokenize(text), strict=True):
        assert end <= start
        end = start + len(token)
        assert text[start:end] == token


@SEEDED
@given(st.binary())
def test_any_bytes_become_text_that_the_compiler_can_take(data):
    text = normalize(decode(data))
    assert b"\0" not in text.encode()
    process(text)


def test_random_pieces_give_a_result_or_our_error():
    rng = random.Random(0)
    for _ in range(ROUNDS):
        process(rng.choice(["", " ", " "]).join(rng.choices(PIECES, k=rng.randrange(40))))


def test_damaged_sources_give_a_result_or_our_error():
    rng = random.Random(1)
    seeds = [m._jaxkern.unit.source.tree.main.text for m in (NAMED, TEMPLATES)]
    for _ in range(ROUNDS):
        parts = re.findall(r"\w+|\W", rng.choice([*seeds, EXTENSION["scale.cu"]]))
        for _ in range(rng.randrange(1, 6)):
            at = rng.randrange(len(parts))
            parts[at : at + rng.randrange(4)] = rng.choices(PIECES, k=rng.randrange(3))
        process("".join(parts))


@pytest.mark.parametrize(
    "piece",
    [
        *["/*", '"', "'", 'R"(', "\\\n", "(", "{", "a<", "a::", "#if 1\n", "#include <", "#", "1'"],
        *["__global__ void k(){}", "void f(){}", "__device__ int f(int);", "template<", "int a,"],
        *["struct A{};", "operator ", "/**/#/**/", "#define F(x) F(x)\nF(", "__has_include("],
    ],
)
def test_repeating_a_piece_does_not_hang(piece):
    # Work that grows with the square of the count would take minutes.
    start = time.process_time()
    process(piece * (100_000 // len(piece)))
    assert time.process_time() - start < 20
