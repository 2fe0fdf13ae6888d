"""Kernels that branch and call."""

import math

import numpy as np

from .base import Out, integers, kernel


@kernel(
    r"""
__global__ void collatz(const unsigned* x, int* steps) {
  int count = 0;
  for (unsigned long long v = x[threadIdx.x]; v != 1; ++count) {
    if (count == 150) break;
    if (v % 2 == 0) { v /= 2; continue; }
    v = 3 * v + 1;
  }
  steps[threadIdx.x] = count;
}""",
    grid=1,
    block=100,
)
def collatz(rng):
    def steps(v, count=0):
        return count if v == 1 or count == 150 else steps(3 * v + 1 if v % 2 else v // 2, count + 1)

    x = integers(rng, 100, low=1, high=10**6, dtype=np.uint32)
    return [x, Out(np.int32([steps(int(v)) for v in x]))]


@kernel(
    r"""
__device__ int choose(int n, int k) {
  return k == 0 || k == n ? 1 : choose(n - 1, k - 1) + choose(n - 1, k);
}
__device__ __noinline__ bool is_odd(int n);
__device__ __noinline__ bool is_even(int n) { return n == 0 || is_odd(n - 1); }
__device__ __noinline__ bool is_odd(int n) { return n != 0 && is_even(n - 1); }
__global__ void recursion(const int* k, int* y, bool* even) {
  y[threadIdx.x] = choose(8, k[threadIdx.x]);
  even[threadIdx.x] = is_even(k[threadIdx.x]);
}""",
    grid=1,
    block=40,
)
def recursion(rng):
    k = integers(rng, 40, low=0, high=9)
    return [k, Out(np.int32([math.comb(8, v) for v in k])), Out(k % 2 == 0)]


@kernel(
    r"""
__device__ int twice(int v) { return 2 * v; }
__device__ int square(int v) { return v * v; }
__device__ int place(int v) { return v + 10 * blockIdx.x + 100 * blockIdx.y + 1000 * gridDim.y; }
__device__ int (*table[3])(int) = {twice, square, place};
__global__ void function_pointers(const int* x, int* y) {
  int i = blockIdx.x * 33 + threadIdx.x;
  y[i] = table[unsigned(x[i]) % 3](x[i]);
}""",
    grid=2,
    block=33,
)
def function_pointers(rng):
    x = integers(rng, 66, low=0)
    return [x, Out(np.int32(np.choose(x % 3, [2 * x, x * x, x + np.arange(66) // 33 * 10 + 1000])))]


@kernel(
    r"""
struct Shape { __device__ virtual int area() const = 0; };
struct Square : Shape {
  int side;
  __device__ Square(int side) : side(side) {}
  __device__ int area() const override { return side * side; }
};
struct Strip : Shape {
  int length, breadth;
  __device__ Strip(int length) : length(length), breadth(3) {}
  __device__ int area() const override { return length * breadth; }
};
__device__ __noinline__ int measure(const Shape& shape) { return shape.area(); }
__global__ void virtual_calls(const int* x, int* y) {
  Square square(x[threadIdx.x]);
  Strip strip(x[threadIdx.x]);
  y[threadIdx.x] = measure(x[threadIdx.x] > 0 ? (const Shape&)square : strip);
}""",
    grid=1,
    block=64,
)
def virtual_calls(rng):
    x = integers(rng, 64)
    return [x, Out(np.where(x > 0, x * x, 3 * x))]


@kernel(
    r"""
__global__ void switch_table(const unsigned char* program, unsigned* state) {
  unsigned v = state[threadIdx.x];
  for (int step = 0; step < 12; ++step) {
    unsigned code = program[threadIdx.x * 12 + step];
    switch (code) {
      case 0: v += 7; break;
      case 1: v *= 3; break;
      case 2: v ^= v >> 3; break;
      case 3: v = ~v; break;
      case 4: v /= 5;
      case 5: v <<= 1; break;
      case 6: v %= 1001; break;
      case 7: v -= step; break;
      default: v |= 16;
    }
    asm("{ targets: .branchtargets zero, one, done;\n brx.idx %1, targets;\n"
        "zero: add.u32 %0, %0, 100; bra done;\n one: add.u32 %0, %0, 200;\n done: }"
        : "+r"(v) : "r"(code % 3));
  }
  state[threadIdx.x] = v;
}""",
    grid=1,
    block=48,
)
def switch_table(rng):
    program, start = integers(rng, 48, 12, low=0, high=9, dtype=np.uint8), integers(rng, 48)
    v = start = np.uint32(start)
    for step, code in enumerate(program.T):
        choices = [v + 7, v * 3, v ^ v >> 3, ~v, v // 5 << 1, v << 1, v % 1001, v - step, v | 16]
        v = np.choose(code, choices) + np.uint32([100, 200, 0])[code % 3]
    return [program, Out(v, start)]


@kernel(
    r"""
struct Record { char tag; double weight; short parts[3]; };
__device__ __noinline__ Record merge(Record a, Record b, signed char step) {
  for (int k = 0; k < 3; ++k) a.parts[k] += b.parts[(k + step + 6) % 3];
  return {char(a.tag ^ b.tag), a.weight * b.weight, {a.parts[0], a.parts[1], a.parts[2]}};
}
__global__ void structs_by_value(const short* x, double* y) {
  const short* v = x + 3 * threadIdx.x;
  Record a{5, 0.5, {v[0], v[1], v[2]}}, b{char(v[0] & 63), double(v[1]), {1, 20, 300}};
  Record c = merge(a, b, v[2] < 0 ? -1 : 0);
  y[threadIdx.x] = c.tag + c.weight + c.parts[0] + 2 * c.parts[1] + 3 * c.parts[2];
}""",
    grid=1,
    block=35,
)
def structs_by_value(rng):
    x = integers(rng, 35, 3, dtype=np.int16)
    parts = x + np.where(x[:, 2:] < 0, [300, 1, 20], [1, 20, 300])
    return [x, Out((5 ^ x[:, 0] & 63) + 0.5 * x[:, 1] + parts @ [1, 2, 3])]


@kernel(
    r"""
__constant__ int fixed[4] = {1, 2, 3, 4};
__device__ __noinline__ int total(const int* p) {
  int space = __isShared(p) ? 2 : __isLocal(p) ? 3 : __isConstant(p) ? 4 : __isGlobal(p);
  return p[0] + p[1] + p[2] + p[3] + 10000 * space;
}
__global__ void generic_addresses(const int* x, int* y) {
  __shared__ int near[32][4];
  int own[4], i = threadIdx.x;
  for (int k = 0; k < 4; ++k) near[i][k] = 2 * x[4 * i + k], own[k] = 3 * x[4 * i + k];
  const int* places[] = {x + 4 * i, near[i], own, fixed};
  y[i] = total(places[x[4 * i] & 3]);
}""",
    grid=1,
    block=32,
)
def generic_addresses(rng):
    x = integers(rng, 32, 4)
    space = (x[:, 0] & 3) + 1
    return [x, Out(np.int32(np.where(space == 4, 10, space * x.sum(1)) + 10000 * space))]


@kernel(
    r"""
#include <cassert>
#include <cstdio>
__global__ void guarded(const int* x, int* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) asm("exit;");
  assert(x[i] >= -1000);
  if (x[i] >= 1000) printf("%s %d is %f\n", "element", i, double(x[i]));
  y[i] = abs(x[i]);
}""",
    threads=300,
)
def guarded(rng):
    x = integers(rng, 300)
    return [x, Out(abs(x)), 300]
