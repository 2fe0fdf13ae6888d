"""What a user reads when a source does not compile."""

import inspect
import textwrap
from pathlib import Path

import numpy as np
import pytest
from source_support import compute, values, write

import jaxkern as jk


def error_of(kernel):
    with pytest.raises(jk.CompileError) as caught:
        kernel.ptx  # noqa: B018
    return str(caught.value)


def python_place(marker):
    """The first line with `marker` in the calling test, as "file:line"."""
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back)
    return f"{__file__}:{first + next(i for i, text in enumerate(lines) if marker in text)} "


FAR_AWAY = r"""
__global__ void k(float* x) {
  x[0] = far_from_the_call;
}
"""


def test_an_error_shows_the_line_and_where_it_stands_in_python():
    cu = jk.Module(r"""
        #include <stdint.h>
        __global__ void k(float* x) {
          x[0] = 1;
          x[1] = missing + INFINITY;
        }""")
    message = error_of(cu.k)
    assert (
        python_place("= missing") + '(line 5 of the source): error: identifier "missing"' in message
    )
    assert "  x[1] = missing + INFINITY;\n" in message
    assert "__jk" not in message
    assert compute(["2"]) == [2]


def test_the_python_line_is_found_for_a_string_made_elsewhere():
    line = Path(__file__).read_text().split("\n").index("  x[0] = far_from_the_call;") + 1
    assert f"{__file__}:{line} " in error_of(jk.Module(FAR_AWAY).k)


def test_the_python_line_is_found_in_formatted_and_joined_strings():
    size = 4
    body = f"""\
        __global__ void k(float* formatted) {{
          formatted[{size}] = unknown_{size};
        }}"""
    cu = jk.Module("// A prefix.\n\n" + textwrap.dedent(body))
    assert python_place("unknown_{size}") in error_of(cu.k)
    cu = jk.Module(
        "__global__ void k(float* joined) {\n"
        "  joined[0] = 1;\n  joined[1] = 2;\n"
        "  joined[2] = absent;\n"
        "}"
    )
    assert python_place("= absent") in error_of(cu.k)


def test_a_string_that_is_not_in_the_file_names_the_call():
    cu = jk.Module("} ;y = ]0[x { )x *taolf(k diov __labolg__"[::-1])
    assert f"line 1 of the source given at {python_place('labolg').strip()}" in error_of(cu.k)


def test_an_error_in_a_header_names_it_and_what_instantiated_it(tmp_path):
    files = {
        "main.cu": '#include "sub/ü ber.cuh"\n__global__ void k(int* x) {\n  f(x);\n}',
        "sub/ü ber.cuh": "template <class T>\n__device__ void f(T x) { x.size(); }",
    }
    message = error_of(jk.Module.from_file(write(tmp_path, files)).k)
    assert f"{tmp_path}/sub/ü ber.cuh:2: error" in message
    assert "void f(T x) { x.size(); }" in message
    assert f"at {tmp_path}/main.cu:3" in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("__global__ void k(int* x) { x[0] = 1 }", 'expected a ";"'),
        ("__global__ void k(int* x) { if (x) { x[0] = 1; }", 'expected a "}"'),
        ("__global__ void k(int* x { x[0] = 1; }", 'expected a "\\)"'),
        ("struct A { int a; }\n__global__ void k(int* x) {}", "line [12] of the source"),
        ("__device__ void f() {\n__global__ void k(int* x) {}", "line 2 of the source"),
        ("__global__ int k(int* x) { return 1; }", "void"),
        ("__global__ void k(int* x) {}\n/* open", "comment unclosed"),
        ("#if 1\n__global__ void k(int* x) {}", "#endif"),
        ("#error too small\n__global__ void k(int* x) {}", "too small"),
        ('static_assert(1 > 2, "tile");\n__global__ void k() {}\nint main() {}', '"tile"'),
        ('__global__ void k() { printf("a\nb"); }', "make the Python string raw"),
        ("__global__ void k() { printf(\u201ca\u201d); }", "outside ASCII"),
        ('#include "gone.h"\n__global__ void k() {}', '#include "gone.h"(.|\n)*include_dirs'),
        ("#include <gone/x.h>\n__global__ void k() {}", "The header gone/x.h is not in"),
        ("__device__ int f();\n__global__ void k(int* x) { *x = f(); }", "Unresolved extern"),
        ('__global__ void k() { asm("nonsense;"); }', "nonsense"),
        (
            "__global__ void k(int* x) { __shared__ int s[1 << 20]; s[*x] = 1; *x = s[1]; }",
            "shared",
        ),
    ],
)
def test_a_faulty_source_says_what_is_wrong(source, expected):
    with jk.options(arch="sm_90a"), pytest.raises(jk.CompileError, match=expected):
        jk.Module(source).k.ptx  # noqa: B018


def test_bad_template_text_is_reported_as_such():
    cu = jk.Module("template <class T> __global__ void k(T* x) {}")
    message = error_of(cu.k["Nope"])
    assert '"Nope" is undefined' in message
    assert "template arguments" in message
    assert "__nv" not in message


def test_a_faulty_kernel_does_not_spoil_its_neighbour():
    cu = jk.Module("__global__ void bad() { oops; }\n__global__ void good(int* x) { *x = 1; }")
    assert "oops" in error_of(cu.bad)
    assert values(cu.good) == [1]


def test_warnings_are_in_the_log():
    log = jk.Module("__global__ void k(int* x) {\n  int unused;\n}").k.log
    assert 'source.cu:2: warning #177-D: variable "unused"' in log


def test_a_source_for_a_newer_gpu_says_what_to_do_without_one():
    cu = jk.Module("__global__ void __cluster_dims__(2, 1, 1) k(int* x) {}")
    with jk.options(arch="compute_80"):
        message = error_of(cu.k)
    assert 'jk.options(arch="sm_90a")' in message
    assert "`reference`" in message
    assert "use_reference" in message


def test_an_unknown_target_lists_the_known_ones():
    with jk.options(arch="sm_99"):
        assert "sm_80, " in error_of(jk.Module("__global__ void k() {}").k)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jk.Module(b"x"), "must be a str of CUDA C.., got bytes"),
        (lambda: jk.Module(Path("k.cu")), "Module.from_file for a path"),
        (lambda: jk.Module("kernels/k.cu"), "is a file's name"),
        (lambda: jk.Module.from_file(3), "must be a str or a Path"),
        (lambda: jk.Module("", defines=["A"]), "defines must be a dict"),
        (lambda: jk.Module("", defines={"A B": 1}), "'A B', which is not a macro's name"),
        (lambda: jk.Module("").define(A=[1]), "The macro A must be a number"),
        (lambda: jk.Module("").define(A=dict), "The macro A must be a number"),
        (lambda: jk.Module("", options=[3]), "options must be a list of strings"),
        (lambda: jk.Module("", include_dirs=5), "include_dirs must be a list of strings"),
        (lambda: jk.Module("", headers={"a.h": Path("a.h")}), "name to its text"),
        (lambda: jk.Module("").evaluate(" "), "evaluate takes C.. text"),
    ],
)
def test_a_bad_argument_of_a_module_is_named(make, message):
    with pytest.raises(jk.ArgumentError, match=message):
        make()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(jk.CompileError, match=r"gone\.cu does not exist"):
        jk.Module.from_file(tmp_path / "gone.cu")
    with pytest.raises(FileNotFoundError, match="is a folder"):
        jk.Module.from_file(tmp_path)


each_backend = pytest.mark.parametrize("arch", ["compute_80", "sm_90a"])


@each_backend
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__global__ void k(float* y);", "kernel `k` is declared but not defined"),
        (
            "__device__ float f(float); __device__ __noinline__ float g(float x) { return f(x); }"
            "__global__ void k(float* y) { *y = g(*y); }",
            "calls `f`, which has no definition",
        ),
        (
            "namespace n { extern __constant__ float gain; }"
            "__global__ void k(float* y) { *y = n::gain; }",
            "variable `n::gain` is declared extern but not defined",
        ),
    ],
)
def test_what_another_file_would_define_is_named(arch, source, message):
    with jk.options(arch=arch):
        assert message in error_of(jk.Module(source, options=["-rdc=true"]).k)


@each_backend
def test_a_table_of_unknown_size_is_undefined_without_rdc_too(arch):
    cu = jk.Module("extern __device__ int table[]; __global__ void k(int* y) { *y = table[1]; }")
    with jk.options(arch=arch):
        assert "`table` is declared extern but not defined" in error_of(cu.k)


def test_an_extern_variable_may_be_unused_defined_later_or_given():
    source = """
        extern __constant__ int given, unused; extern __device__ int later;
        extern __shared__ int staged[];
        __device__ int other() { return unused; }
        __global__ void k(int* y) { staged[0] = given + later; *y = staged[0]; }
        __device__ int later = 2;"""
    kernel = jk.Module(source, options=["-rdc=true"]).k
    assert kernel(1, 1, 4, symbols={"given": 5})(jk.out(())) == 7


@each_backend
def test_loaded_ptx_is_refused_for_the_kernel_that_uses_an_undefined_variable(arch):
    module = jk.load("""
        .version 8.0
        .target sm_80
        .address_size 64
        .extern .global .align 4 .u32 far;
        .entry good() { ret; }
        .entry bad(.param .u64 .ptr .global .align 4 p) { .reg .b32 r;
          ld.global.u32 r, [far];
        }""")
    with jk.options(arch=arch):
        assert module.good.symbol == "good"
        assert "`far` is declared extern but not defined" in error_of(module.bad)


def test_compiled_code_that_is_given_as_source_is_sent_to_load(tmp_path):
    kernel = jk.Module("__global__ void k() {}").k
    for data in kernel.ptx.encode(), kernel.cubin, b"\x50\xed\x55\xba" + bytes(12):
        (tmp_path / "k.cu").write_bytes(data)
        with pytest.raises(jk.CompileError, match=r"(?s)not CUDA C\+\+.*jk\.load"):
            jk.Module.from_file(tmp_path / "k.cu")["k"]
    with pytest.raises(jk.CompileError, match=r"(?s)is PTX.*jk\.load"):
        jk.Module(kernel.ptx)["k"]


def test_a_missing_header_gets_advice_that_can_work(tmp_path):
    def advice(header, **settings):
        source = f"#define H {header}\n#include H\n__global__ void k() {{}}"
        return error_of(jk.Module(source, **settings).k)

    write(tmp_path, {"cuda_runtime.h": "", "cuda_new.h": ""})
    assert "holds a CUDA toolkit" in advice("<cuda_new.h>", include_dirs=[tmp_path])
    assert "Correct its path" in advice(f'"{tmp_path}/absent.h"')
    assert "line 2 of the source" in advice('"absent.h"')


def test_a_table_of_pointers_is_refused_with_the_way_out():
    cu = jk.Module("""struct Row { const float* x; };
    __global__ void plain(const float** rows, float* y) {}
    __global__ void wrapped(const Row* rows, float* y) { *y = *rows->x; }""")
    x = np.ones(2, np.float32)
    for kernel, rows in (cu.plain, [x, x]), (cu.wrapped, [dict(x=x)]):
        with pytest.raises(jk.ArgumentError, match=r"Tables of pointers.*pass offsets"):
            kernel(1, 1)(rows, jk.out(1))
