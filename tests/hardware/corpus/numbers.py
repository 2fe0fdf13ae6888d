"""Kernels of arithmetic: integers, the math library and the narrow floats."""

import math

import jax.numpy as jnp
import numpy as np
from scipy import special

from .base import Out, integers, kernel, normal


@kernel(
    r"""
__global__ void hashes(const unsigned long long* x, unsigned long long* y) {
  unsigned long long v = x[threadIdx.x], *out = y + 6 * threadIdx.x;
  out[0] = (v ^ v >> 31) * 0x9e3779b97f4a7c15ull;
  out[1] = __umul64hi(v, ~v);
  out[2] = v << 13 | v >> 51;
  out[3] = __brevll(v);
  out[4] = __popcll(v) + 100 * __clzll(v >> v % 64) + 10000 * __ffsll(v << v % 8);
  out[5] = (long long)v / (int(v % 2001) * 2 - 2001) + v % (v >> 40 | 1);
}""",
    grid=1,
    block=90,
)
def hashes(rng):
    def row(v):
        signed, divisor, low = v - (v >> 63 << 64), v % 2001 * 2 - 2001, (v << v % 8) % 2**64
        quotient = abs(signed) // abs(divisor) * (1 if signed * divisor > 0 else -1)
        counts = v.bit_count() + 100 * (64 - (v >> v % 64).bit_length())
        values = [(v ^ v >> 31) * 0x9E3779B97F4A7C15, v * (2**64 - 1 - v) >> 64, v << 13 | v >> 51]
        values += [int(f"{v:064b}"[::-1], 2), counts + 10000 * (low & -low).bit_length()]
        return [value % 2**64 for value in (*values, quotient + v % (v >> 40 | 1))]

    x = rng.integers(0, 2**64, 90, np.uint64)
    return [x, Out(np.array([row(int(v)) for v in x], np.uint64))]


@kernel(
    r"""
__global__ void packed_bytes(const uchar4* a, const uchar4* b, uchar4* y, unsigned* sums) {
  int i = threadIdx.x;
  unsigned u = reinterpret_cast<const unsigned*>(a)[i], v = reinterpret_cast<const unsigned*>(b)[i];
  unsigned results[] = {__vaddus4(u, v), __vabsdiffu4(u, v), __vmaxu4(u, v), __vcmpgtu4(u, v),
                        __vavgu4(u, v), __byte_perm(u, v, 0x4703)};
  for (int k = 0; k < 6; ++k) reinterpret_cast<unsigned*>(y)[k * blockDim.x + i] = results[k];
  sums[i] = __dp4a(u, v, __vsadu4(u, v)) + a[i].z;
}""",
    grid=1,
    block=64,
)
def packed_bytes(rng):
    a, b = integers(rng, 2, 64, 4, low=0, high=256)
    mixed = np.hstack([a, b])[:, [3, 0, 7, 4]]
    y = [
        np.minimum(a + b, 255),
        abs(a - b),
        np.maximum(a, b),
        255 * (a > b),
        (a + b + 1) // 2,
        mixed,
    ]
    sums = (a * b + abs(a - b)).sum(1) + a[:, 2]
    return [np.uint8(a), np.uint8(b), Out(np.uint8(y)), Out(np.uint32(sums))]


# Of x in (0.05, 0.95).
LIBRARY = {
    "exp(9 * x)": lambda x: np.exp(9 * x),
    "exp2(-x)": lambda x: np.exp2(-x),
    "exp10(x)": lambda x: 10**x,
    "expm1(x)": np.expm1,
    "log(x)": np.log,
    "log2(x)": np.log2,
    "log10(x)": np.log10,
    "log1p(x)": np.log1p,
    "pow(x, 3 * x)": lambda x: x ** (3 * x),
    "cbrt(x)": np.cbrt,
    "rsqrt(x)": lambda x: x**-0.5,
    "hypot(x, 2 * x)": lambda x: 5**0.5 * x,
    "sin(8 * x)": lambda x: np.sin(8 * x),
    "cos(ldexp(x, 60))": lambda x: np.cos(x * 2.0**60),
    "tan(x)": np.tan,
    "sinpi(x)": lambda x: np.sin(np.pi * x),
    "asin(x)": np.arcsin,
    "acos(x)": np.arccos,
    "atan2(x, -x * x)": lambda x: np.arctan2(x, -x * x),
    "sinh(4 * x)": lambda x: np.sinh(4 * x),
    "cosh(x)": np.cosh,
    "tanh(2 * x)": lambda x: np.tanh(2 * x),
    "asinh(x)": np.arcsinh,
    "acosh(2 + x)": lambda x: np.arccosh(2 + x),
    "atanh(x)": np.arctanh,
    "erf(2 * x)": lambda x: special.erf(2 * x),
    "erfc(2 * x)": lambda x: special.erfc(2 * x),
    "erfcx(8 * x)": lambda x: special.erfcx(8 * x),
    "erfinv(x)": special.erfinv,
    "normcdfinv(x)": special.ndtri,
    "lgamma(16 * x)": lambda x: special.gammaln(16 * x),
    "tgamma(4 * x)": lambda x: special.gamma(4 * x),
    "j0(16 * x)": lambda x: special.j0(16 * x),
    "y1(16 * x)": lambda x: special.y1(16 * x),
    "cyl_bessel_i0(4 * x)": lambda x: special.i0(4 * x),
    "fmod(1024 * x, decltype(x)(3))": lambda x: np.fmod(1024 * x, 3),
    "round(16 * x) + floor(32 * x)": lambda x: np.floor(16 * x + 0.5) + np.floor(32 * x),
}
FAST = {
    "__expf(x)": np.exp,
    "__logf(x)": np.log,
    "__sinf(x)": np.sin,
    "__cosf(x)": np.cos,
    "__tanf(x)": np.tan,
    "__powf(x, x)": lambda x: x**x,
    "__fdividef(1 + x, x)": lambda x: (1 + x) / x,
    "__saturatef(3 * x - 1)": lambda x: np.clip(3 * x - 1, 0, 1),
}


def tabulate(name, ctype, dtype, functions, tolerance):
    lines = "\n".join(f"  y[{64 * k} + threadIdx.x] = {text};" for k, text in enumerate(functions))
    source = f"""__global__ void {name}(const {ctype}* xs, {ctype}* y) {{
  {ctype} x = xs[threadIdx.x];\n{lines}\n}}"""

    def example(rng):
        x = rng.uniform(0.05, 0.95, 64).astype(dtype)
        return [x, Out(np.array([f(np.float64(x)) for f in functions.values()], dtype))]

    example.__name__ = name
    kernel(source, grid=1, block=64, tolerance=tolerance, approximate=True)(example)


tabulate("float_library", "float", np.float32, LIBRARY, 3e-6)
tabulate("double_library", "double", np.float64, LIBRARY, 1e-11)
tabulate("fast_intrinsics", "float", np.float32, FAST, 1e-5)


@kernel(
    r"""
__global__ void intervals(const float* a, const float* b, float* low, float* high) {
  int i = threadIdx.x;
  low[i] = __fmul_rd(a[i], b[i]), high[i] = __fmul_ru(a[i], b[i]);
  low[64 + i] = __fadd_rd(a[i], b[i]), high[64 + i] = __fadd_ru(a[i], b[i]);
  low[128 + i] = __fdiv_rd(a[i], b[i]), high[128 + i] = __fdiv_ru(a[i], b[i]);
}""",
    grid=1,
    block=64,
)
def intervals(rng):
    a, b = normal(rng, 2, 64)
    wide = np.float64(a)
    exact = np.array([wide * b, wide + b, wide / b])
    near = np.float32(exact)
    low = np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)
    high = np.where(near < exact, np.nextafter(near, np.float32(np.inf)), near)
    return [a, b, Out(low), Out(high)]


@kernel(
    r"""
__global__ void compensated_sum(const double* x, double* y, int n) {
  double sum = 0, lost = 0;
  for (int k = 0; k < n; ++k) {
    double v = x[threadIdx.x * n + k], next = sum + v;
    lost += fabs(sum) >= fabs(v) ? sum - next + v : v - next + sum;
    sum = next;
  }
  y[threadIdx.x] = sqrt(fabs(sum + lost)) / 3;
}""",
    grid=1,
    block=20,
    tolerance=1e-15,
)
def compensated_sum(rng):
    x = normal(rng, 20, 50, dtype=np.float64) * 10.0 ** integers(rng, 20, 50, low=-8, high=8)
    return [x, Out(np.sqrt(np.abs([math.fsum(row) for row in x])) / 3), 50]


@kernel(
    r"""
#include <cuda_fp16.h>
__global__ void half_pairs(const __half2* a, const __half2* b, __half2* y, __half* sum) {
  int i = threadIdx.x;
  y[i] = __hadd2_rn(__hmul2_rn(a[i], b[i]), __lowhigh2highlow(a[i]));
  y[48 + i] = __hmax2(__habs2(a[i]), __hneg2(b[i]));
  y[96 + i] = __hfma2_relu(a[i], b[i], __hgt2(a[i], b[i]));
  y[144 + i] = __float22half2_rn({__low2float(a[i]) / 3, __high2float(a[i]) / 3});
  atomicAdd(sum + i % 3, hrint(__low2half(a[i])));
}""",
    grid=1,
    block=48,
)
def half_pairs(rng):
    a, b = normal(rng, 2, 48, 2, dtype=np.float16)
    fused = np.maximum(np.float64(a) * b + (a > b), 0)
    y = [a * b + a[:, ::-1], np.maximum(abs(a), -b), fused, np.float32(a) / 3]
    total = np.rint(a[:, 0]).reshape(-1, 3).sum(0) + np.float16(100)
    return [a, b, Out(np.array(y, np.float16)), Out(total, np.full(3, 100, np.float16))]


@kernel(
    r"""
#include <cuda_bf16.h>
__global__ void bfloat_swish(const __nv_bfloat16* x, __nv_bfloat16* y, __nv_bfloat16* root) {
  __nv_bfloat16 v = x[threadIdx.x];
  y[threadIdx.x] = v / (__nv_bfloat16(1) + hexp(-v));
  root[threadIdx.x] = hsqrt(__habs(v)) * __int2bfloat16_rn(threadIdx.x);
}""",
    grid=1,
    block=99,
    tolerance=2e-2,
    approximate=True,
)
def bfloat_swish(rng):
    x = normal(rng, 99, dtype=jnp.bfloat16)
    v = np.float64(x)
    answers = v / (1 + np.exp(-v)), np.sqrt(abs(v)) * np.arange(99)
    return [x, *(Out(answer.astype(jnp.bfloat16)) for answer in answers)]


@kernel(
    r"""
#include <cuda_fp8.h>
__global__ void quantise(const float* x, __nv_fp8_e4m3* fine, __nv_fp8_e5m2* coarse, float* back) {
  int i = threadIdx.x;
  fine[i] = __nv_fp8_e4m3(x[i]);
  coarse[i] = __nv_fp8_e5m2(x[i]);
  back[i] = float(fine[i]) - float(coarse[i]);
}""",
    grid=1,
    block=201,
)
def quantise(rng):
    x = normal(rng, 201) * np.float32(2) ** integers(rng, 201, low=-18, high=18, dtype=np.float32)
    fine = np.clip(x, -448, 448).astype(jnp.float8_e4m3fn)
    coarse = np.clip(x, -57344, 57344).astype(jnp.float8_e5m2)
    return [x, Out(fine), Out(coarse), Out(np.float32(fine) - np.float32(coarse))]
