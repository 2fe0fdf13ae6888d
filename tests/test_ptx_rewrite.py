"""A rewritten kernel computes what the original does, however its PTX reads its parameters."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gpu_launches, normal

import jaxkern as jk
from jaxkern._binary import cubin
from jaxkern._ptx import analysis, passes
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes.batch import Batch
from jaxkern._ptx.passes.kernel import Unrewritable
from jaxkern._ptx.passes.scalars import TracedScalar
from jaxkern._ptx.printer import to_text
from jaxkern._toolchain.ptxas import assemble

# Each kernel stores y[i] = a * x[i] for i below 8, and has the parameters (fields, a).
SOURCE = r"""
struct __align__(16) Pair { const float* x; float* y; };
struct __attribute__((packed)) Packed { char tag; const float* x; short gap; float* y; };
struct Indexed { const float* x; int order[8]; float* y; };
__device__ __noinline__ void scale(const Pair* p, const float* a) {
  asm volatile("" : "+l"(p), "+l"(a));
  p->y[threadIdx.x] = *a * p->x[threadIdx.x];
}
#define I threadIdx.x
extern "C" {
__global__ void vector(Pair p, float a) {
  asm("ld.param.v2.u64 {%0, %1}, [vector_param_0];" : "=l"(p.x), "=l"(p.y));
  p.y[I] = a * p.x[I];
}
__global__ void packed(Packed p, float a) { p.y[I] = a * p.x[I] * (p.gap - p.tag); }
__global__ void pieces(Pair p, float a) {
  asm(R"({
    .reg .b16 u, v; .reg .b32 low, t; .reg .s64 wide; .reg .pred no;
    mov.u32 t, %%tid.y; setp.eq.u32 no, t, 1;
    @!no ld.param.u32 low,[ pieces_param_0 ];
    @no ld.param.u32 low, [pieces_param_0+8];
    ld.param.s32 wide, [pieces_param_0 + 2*2]; cvt.u32.u64 t, wide; mov.b64 %0, {low, t};
    ld.param.v2.u8 {u, v}, [pieces_param_1]; mad.lo.u16 u, v, 256, u;
    // The sign of `a` comes from the top bit of a widening load.
    ld.param.s16 wide, [pieces_param_1+2]; cvt.u16.u64 v, wide; mov.b32 low, {u, v};
    shr.u64 wide, wide, 63; cvt.u32.u64 t, wide; bfi.b32 %1, t, low, 31, 1;
  })" : "=l"(p.x), "=f"(a));
  p.y[I] = a * p.x[I];
}
__global__ void indexed(const __grid_constant__ Indexed p, float a) {
  int i = p.order[I];
  const float* x = reinterpret_cast<const float* const*>(&p)[threadIdx.y];
  p.y[i] = a * x[i];
}
__global__ void addressed(const __grid_constant__ Pair p, const __grid_constant__ float a) {
  scale(&p, &a);
}
__global__ void copied(Pair p, float a) { scale(&p, &a); }
}"""
cu = jk.Module(SOURCE)
# The offsets of x and y, and the other fields.
FIELDS = {
    "vector": (0, 8, {}),
    "packed": (1, 11, {"tag": 5, "gap": 6}),
    "pieces": (0, 8, {}),
    "indexed": (0, 40, {"order": (3, 1, 7, 0, 2, 6, 5, 4)}),
    "addressed": (0, 8, {}),
    "copied": (0, 8, {}),
}
A = (TracedScalar(1, "float32", "float32"),)


def rewrite(ptx, *args, **kwargs):
    return to_text(passes.rewrite(parse(ptx), *args, **kwargs))


def batch_of(name, levels=1):
    return Batch(1, levels, ((0, FIELDS[name][0]), (0, FIELDS[name][1]), (2, 0)))


@pytest.mark.parametrize("name", FIELDS)
def test_every_way_of_reading_a_parameter_sees_the_example(name):
    x, a = normal(5, 8), normal(5)
    fields = {"x": x, "y": jk.out(x), **FIELDS[name][2]}
    function = jax.vmap(lambda x, a: cu[name](1, 8)({**fields, "x": x, "y": jk.out(x)}, a))
    launches, by_vmap = gpu_launches(function, x, a)
    assert launches == 1
    np.testing.assert_array_equal(by_vmap, a[:, None] * x)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_100", "sm_120"])
def test_rewrites_assemble_for_every_architecture(arch):
    for name in FIELDS:
        with jk.options(arch=arch):
            ptx = rewrite(cu[name].ptx, name, A, batch_of(name, 3), 1024)
        assert analysis.entries(ptx) == ((name, (*analysis.entries(ptx)[0][1][:2], *[8] * 15)),)
        assert assemble(ptx, arch, ()).startswith(b"\x7fELF")


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 3), (1, 2, 1), (3, 2, 4)])
def test_the_batch_is_hidden_from_functions_and_inline_assembly(grid):
    module = jk.Module(r"""
    __device__ __noinline__ uint3 size() { return gridDim; }
    __global__ void where(const int*, uint3* y) {
      uint3 at, n = size();
      asm("mov.u32 %0,%%ctaid.x;mov.u32 %1 , %%ctaid .y ; { .reg .u16 z; mov.u16 z, %%ctaid.z;"
          "cvt.u32.u16 %2, z; }" : "=r"(at.x), "=r"(at.y), "=r"(at.z));
      y += 2 * ((at.z * n.y + at.y) * n.x + at.x);
      y[0] = at, y[1] = n;
    }""")
    expected = [[index[::-1], grid] for index in np.ndindex(*grid[::-1])]
    where = jax.vmap(lambda x: module.where(grid, 1)(x, jk.out(np.shape(expected))))
    for examples in 4, 5000:  # The larger batch is packed.
        launches, y = gpu_launches(where, jnp.arange(examples))
        assert launches == 1
        assert (np.asarray(y) == np.array(expected)).all()


def ptx_of(body, parameters=".param .u64 p", directives="", before="", version="8.7"):
    return f""".version {version}\n.target sm_100a\n.address_size 64\n{before}
    .entry k({parameters}) {directives} {{ .reg .b32 r<4>; .reg .b64 d<4>; {body} }}"""


@pytest.mark.parametrize(
    ("ptx", "reason"),
    [
        (ptx_of("mov.v4.u32 {r0, r1, r2, r3}, %ctaid;"), "reads `%ctaid` as a vector"),
        (ptx_of("clusterlaunchcontrol.try_cancel.async.b128 [r0], [r1];"), "other blocks"),
        (ptx_of("st.global.u32 [count], 1;", before=".global .u32 count;"), "write a variable"),
        (ptx_of("mov.b64 d0, p; st.u64 [d1], d0;"), "the address of `p` goes to `st`"),
        (ptx_of("cvta.param.u64 d0, p;", ".param .align 64 .b8 p[192]"), "takes the address"),
        (ptx_of("cvta.param.u64 d0, p; cvta.to.param.u64 d1, d0;"), "stay in parameter memory"),
        (ptx_of("mov.b64 d0, k;"), "address is taken on the device"),
        (ptx_of("", directives=".reqnctapercluster 1, 2"), "clusters span the batch dimension"),
        (ptx_of("", ".param .align 8 .b8 p[32752]"), "32768 bytes, and the limit is 32764"),
        (ptx_of("", ".param .align 8 .b8 p[4088]", version="8.0"), "the limit is 4096"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_rewrite_that_would_change_the_meaning_is_refused(ptx, reason):
    with pytest.raises(Unrewritable, match=reason):
        rewrite(ptx, "k", batch=Batch(1, 1, ((0, 0),)))


@pytest.mark.parametrize(
    ("directives", "threads", "least", "most"),
    [
        ("", 256, 169, 255),
        ("", 288, 129, 168),
        ("", 1024, 41, 64),
        (".maxnreg 200", 640, 65, 96),
        (".maxnreg 40", 1024, 1, 40),
        (".maxntid 1024", 512, 41, 64),
    ],
)
def test_registers_are_capped_so_that_the_block_still_fits(directives, threads, least, most):
    loads = [f"ld.volatile.u32 v{i}, [d0+{4 * i}];" for i in range(190)]
    stores = [f"st.volatile.u32 [d0], v{i};" for i in range(190)]
    body = " ".join([".reg .b32 v<190>; ld.param.u64 d0, [p];", *loads, *stores])
    ptx = rewrite(ptx_of(body, directives=directives), "k", max_threads=threads)
    assert least <= cubin.read(assemble(ptx, "sm_100a"), "k").kernels["k"].registers <= most


@pytest.mark.parametrize("name", ["add", "u32", "r1", "param_jk0"])
def test_a_kernel_may_share_its_name_with_an_opcode_or_a_register(name):
    ptx = ptx_of("ld.param.u64 d0, [p]; add.u32 r0, r1, 1;").replace(".entry k", f".entry {name}")
    assert analysis.entries(rewrite(ptx, name, batch=Batch(0, 1, ((0, 0),)))) == ((name, (8,) * 3),)


def test_cluster_indices_are_hidden_too():
    body = "mov.u32 r0, %clusterid.z; mov.u32 r1, %nclusterid.b; mov.u32 r2, %cluster_ctaid.z;"
    ptx = rewrite(ptx_of(body, ""), "k", batch=Batch(2, 1, ()))
    assert "mov.u32 r0, 0; mov.u32 r1, 1; mov.u32 r2, %cluster_ctaid.z;" in " ".join(ptx.split())


def test_debug_information_still_assembles():
    with jk.options(arch="sm_90a"):
        ptx = jk.Module(SOURCE, options=["-G"]).copied.ptx
    assert ".debug_info" in ptx
    assemble(rewrite(ptx, "copied", A, batch_of("copied")), "sm_90a", ())


INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]


@functools.cache
def copier(targets):
    parameters = [f"{jk.ctype(t)} a{i}, {jk.ctype(t)}* y{i}" for i, t in enumerate(targets)]
    stores = [f"*y{i} = a{i};" for i in range(len(targets))]
    headers = ["cuda_fp8.h", "cuda/std/complex"]
    includes = "".join(f"#include <{header}>\n" for header in headers)
    return jk.Module(
        f"{includes}__global__ void k({', '.join(parameters)}) {{ {' '.join(stores)} }}"
    ).k


def interesting(source):
    """Extremes, and values on and beside the ties of each narrower format."""
    if source in COMPLEX:
        parts = interesting(f"float{int(source[7:]) // 2}")
        return np.stack([parts, np.roll(parts, 5)], 1).view(source)[:, 0]
    dtype = jnp.dtype(source)
    if dtype.itemsize == 1:
        return np.arange(2 if source == "bool" else 256, dtype=np.uint8).view(dtype)
    ties = [2**62 + odd * 2 ** (62 - bits) for bits in (3, 4, 8, 11, 24, 53) for odd in (1, 3)]
    if source in INTEGERS:
        values = [
            (tie >> shift) + step
            for tie in ties
            for shift in (0, 32, 48, 55)
            for step in (-1, 0, 1)
        ]
        return np.array([0, -1, -(2**63), 2**63 - 1, *values, *(-v for v in values[::5])]).astype(
            dtype
        )
    scales = [2.0**power for power in (-62, -54, -47, -69, -71, -78, -86, -190, 65)]
    values = [tie * scale for tie in ties for scale in scales]
    values += [0, 2**-10, 2**-17, 2**-25, 464, 61440, 65520, 3.4e38, 1e300, np.inf, np.nan]
    with np.errstate(all="ignore"):
        bits = (
            np.array([*values, *np.negative(values[-20:])]).astype(dtype).view(f"u{dtype.itemsize}")
        )
    return np.concatenate([bits, bits + 1, bits - 1]).view(dtype)


def nearest(value, target):
    """An int or float rounded once, ties to even. Only fp8 saturates."""
    if value == 0 or value != value:
        return float(value)
    info, sign = jnp.finfo(target), -1 if value < 0 else 1
    result = float("inf")
    if abs(value) != result:
        exact = abs(Fraction(value))
        power = exact.numerator.bit_length() - exact.denominator.bit_length()
        step = Fraction(2) ** (max(power, int(info.minexp)) - int(info.nmant))
        result = round(exact / step) * step
    if result > float(info.max):
        result = info.max if target.startswith("float8") else np.inf
    return sign * float(result)


def converted(values, target):
    if target in COMPLEX:
        part = f"float{int(target[7:]) // 2}"
        imaginary = values.imag if values.dtype.name in COMPLEX else np.zeros(len(values))
        real = values.real if values.dtype.name in COMPLEX else values
        return np.stack([converted(real, part), converted(imaginary, part)], 1).view(target)[:, 0]
    if target in INTEGERS or target == values.dtype.name:
        return values.astype(target)
    numbers = values.tolist() if values.dtype.name in INTEGERS else map(float, values)
    return np.array([nearest(number, target) for number in numbers]).astype(jnp.dtype(target))


@pytest.mark.parametrize("source", INTEGERS + FLOATS + COMPLEX)
def test_traced_scalars_are_converted_as_in_cpp(source, x64, both_plans):
    targets = INTEGERS * (source in INTEGERS) + FLOATS * (source not in COMPLEX) + COMPLEX
    launch = copier(tuple(targets))(1, 1)
    values = interesting(source)
    results = jax.vmap(lambda a: launch(*(x for t in targets for x in (a, jk.out((), t)))))(values)
    for target, result in zip(targets, results, strict=True):
        with np.errstate(invalid="ignore"):
            wide = np.asarray(result), converted(values, target)
            if target not in INTEGERS:
                wide = [x.astype(np.complex128).view(np.float64) for x in wide]
                signs = [np.signbit(x) & ~np.isnan(x) for x in wide]
                np.testing.assert_array_equal(*signs, err_msg=target)
        np.testing.assert_array_equal(*wide, err_msg=target)


@pytest.mark.parametrize("source", ["bool", "int16", "uint64", *FLOATS])
def test_conversions_assemble_for_the_oldest_architecture(source):
    targets = ["bool", *FLOATS, "complex64"]
    sizes = [jnp.dtype(target).itemsize for target in targets]
    parameters = ", ".join(f".param .align {n} .b8 p{i}[{n}]" for i, n in enumerate(sizes))
    scalars = tuple(TracedScalar(i, source, target) for i, target in enumerate(targets))
    ptx = rewrite(ptx_of("ret;", parameters).replace("sm_100a", "sm_75"), "k", scalars)
    assert assemble(ptx, "sm_75", ()).startswith(b"\x7fELF")
