"""Files as people save them, their includes, and the limits on both."""

import pytest
from source_support import compute, values, write

import jaxkern as jk

TEXT = """// {comment}
#define VALUE \\
  7
__global__ void k(int* out) {{  /* {comment} */
  *out = 1;  // {comment}
  *out = VALUE + __LINE__;
}}
"""


def saved(encoding="utf-8", newline="\n", comment="plain", end="\n"):
    return (TEXT.format(comment=comment)[:-1] + end).replace("\n", newline).encode(encoding)


@pytest.mark.parametrize(
    "data",
    [
        saved("utf-8-sig", comment="naïve 注释"),
        saved(newline="\r\n"),
        saved(newline="\r"),
        saved("utf-16", "\r\n", "注释"),
        saved("utf-16-le"),
        saved("utf-16-be"),
        saved("utf-32"),
        saved("latin-1", comment="café ±1°"),
        saved("gbk", comment="中文注释"),
        saved("shift_jis", "\r\n", "対応表"),  # Its last byte is a backslash's.
        saved("big5", comment="成功"),  # So is this one's.
        saved("euc-kr", comment="주석"),
        saved(end=""),
        saved(end="  // no newline"),
        saved(end="\n\x1a"),
    ],
    ids=range(15),
)
def test_a_file_gives_the_same_kernel_however_it_was_saved(data, tmp_path):
    folder = tmp_path / 'mes "noyaux" à moi'
    folder.mkdir()
    (folder / "é 1.cu").write_bytes(data)
    (folder / "main.cu").write_text('#include "é 1.cu"')
    (tmp_path / "clean.cu").write_bytes(saved())
    kernel = jk.Module.from_file(folder / "é 1.cu").k
    with jk.options(arch="sm_90a"):
        assert kernel.cubin == jk.Module.from_file(tmp_path / "clean.cu").k.cubin
    assert values(jk.Module.from_file(str(folder / "main.cu")).k) == [13]


def test_a_character_that_ends_in_a_backslashs_byte_hides_no_line(tmp_path):
    comments = [("shift_jis", text) for text in ("表", "機能", "ソ")]
    comments += [("big5", text) for text in ("功", "許", "成功")] + [("gbk", "錦")]
    for index, (encoding, comment) in enumerate(comments):
        assert comment.encode(encoding).endswith(b"\\")
        (tmp_path / f"{index}.h").write_text(f"// {comment}\n+ 1\n", encoding)
    (tmp_path / "meant.h").write_text("// 表\\\n+ 100\n", "utf-8")
    terms = "".join(f'#include "{path.name}"\n' for path in tmp_path.iterdir())
    cu = jk.Module(f"constexpr int n = 0\n{terms};", include_dirs=[tmp_path])
    assert cu.evaluate("n") == len(comments)


def test_a_string_may_have_a_mark_and_windows_line_ends():
    assert values(jk.Module(saved("utf-8-sig", "\r\n").decode()).k) == [13]


def test_a_nul_from_a_python_string_that_is_not_raw_keeps_its_value():
    assert compute(["'\0'", 'sizeof("a\0" "1")']) == [0, 4]


def test_includes_are_found_as_nvcc_finds_them(tmp_path):
    files = {
        "src/main.cu": """
            #include "a/first.h"
            #include "../common/second.h"
            #include <third.h>
            #define HEADER(name) <a/name.h>
            #include HEADER(computed)
            #include "a\\first.h"
            #if __has_include("a/value.h") && !__has_include("none.h") && __has_include(<vector>)
            __global__ void k(int* out) { *out = first + second + third + computed + given; }
            #endif""",
        "src/a/first.h": '#pragma once\n#include "value.h"\nconstexpr int first = A;',
        "src/a/value.h": "#define A 1",
        "src/a/computed.h": '#include "sub/given.h"\nconstexpr int computed = 1000;',
        "common/second.h": '#include "value.h"\nconstexpr int second = B;',
        "common/value.h": "#define B 10",
        "lib/third.h": '#ifndef T\n#define T\n#include "third.h"\nenum { third = 100 };\n#endif',
    }
    headers = {"sub/given.h": '#include "inner.h"', "sub/inner.h": "constexpr int given = 10000;"}
    cu = jk.Module.from_file(
        write(tmp_path, files), include_dirs=[tmp_path / "lib"], headers=headers
    )
    assert values(cu.k) == [11111]


def test_a_kernel_may_live_in_a_header():
    headers = {"k.cuh": "namespace lib { template <int N> __global__ void k(int* x) { *x = N; } }"}
    assert values(jk.Module('#include "k.cuh"', headers=headers).k[5]) == [5]


def test_a_header_may_share_its_name_with_one_of_cudas(tmp_path):
    source = '#include "mma.h"\n#include <mma.h>\n__global__ void k(int* x) { *x = OWN; }'
    files = {"k.cu": source + "\nusing namespace nvcuda::wmma;", "mma.h": "#define OWN 1"}
    assert values(jk.Module.from_file(write(tmp_path, files)).k) == [1]


def test_the_hosts_own_headers_are_not_taken_from_include_dirs(tmp_path):
    write(tmp_path, dict.fromkeys(["features.h", "math.h", "torch/all.h", "Python.h"], "#error"))
    before = "#include <math.h>\n#include <torch/all.h>\n#include <Python.h>"
    assert compute(["1"], before, include_dirs=[tmp_path]) == [1]


def test_the_working_directory_is_not_searched(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"here.h": "#define HERE 1"}).parent)
    with pytest.raises(jk.CompileError, match=r"The header here\.h is not in"):
        compute(["HERE"], '#include "here.h"')
    assert compute(["HERE"], '#include "here.h"', include_dirs=["."]) == [1]


def test_another_toolkits_headers_are_not_mixed_in(tmp_path):
    write(tmp_path, {"cuda_runtime.h": "#error", "cuda_fp16.h": "#error"})
    assert compute(["sizeof(half)"], "#include <cuda_fp16.h>", include_dirs=[tmp_path]) == [2]


def chain(depth):
    headers = {f"{i}.h": f'#include "{i + 1}.h"' for i in range(1, depth)}
    return headers | {f"{depth}.h": "#define END 1"}


def test_includes_may_nest_to_the_limit():
    assert compute(["END"], '#include "1.h"', headers=chain(200)) == [1]


DOUBLING = "#define A0 x\n" + "".join(f"#define A{i + 1} A{i} A{i}\n" for i in range(40))


@pytest.mark.parametrize(
    ("before", "headers", "message"),
    [
        ('#include "1.h"', chain(201), r"deeper than the limit of 200 at 201\.h"),
        ('#include "a.h"', {"a.h": '#include "a.h"'}, "limit of 200.*#pragma once"),
        ('#include "1.h"', {k: f"{v}\n{v}" for k, v in chain(60).items()}, "past the limit"),
        (DOUBLING + "A40", None, "Expanding `A.*` takes the source past the limit"),
        ("#define F(x) x\n" + "F(" * 300 + ")" * 300, None, "Macro calls nest deeper"),
        ("namespace a {" * 300 + "}" * 300, None, "Scopes nest deeper"),
    ],
    ids=range(6),
)
def test_a_source_past_a_limit_is_refused(before, headers, message):
    with pytest.raises(jk.CompileError, match=message):
        compute(["1"], before, headers=headers)


def test_a_source_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.cu").open("wb") as stream:
        stream.truncate(1 << 40)
    with pytest.raises(jk.CompileError, match=r"huge\.cu.*over the limit of 64 MiB"):
        dir(jk.Module.from_file(tmp_path / "huge.cu"))
    with pytest.raises(jk.CompileError, match="over the limit of 64 MiB"):
        dir(jk.Module(" " * (65 << 20)))
