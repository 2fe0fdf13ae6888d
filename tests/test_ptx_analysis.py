"""What is read from a kernel's PTX errs only on the safe side."""

import pytest

import jaxkern as jk
from jaxkern._ptx import analysis

ARCHES = ["compute_80", "compute_120"]  # Two compilers, which spell PTX differently.


def compiled(kernel, arch):
    with jk.options(arch=arch):
        return kernel.ptx, kernel.symbol


POINTERS = jk.Module(r"""
struct Fields { int n; const char* bytes; const double* doubles; };
__device__ __noinline__ float first(const float* p) { return p[threadIdx.x]; }
__global__ void widths(const char* a, const short* b, const float* c, const float* d, float* e,
                       const float* unused, Fields f, int* counter) {
  int i = threadIdx.x;
  float2 u = reinterpret_cast<const float2*>(c + 2 * blockIdx.x)[i];
  for (const float* p = d; p != d + f.n; p += 7) u.x += *p;
  float product = f.bytes[i] * f.doubles[i];
  reinterpret_cast<float4*>(e)[i] = {u.x, u.y, float(a[i] + b[i]), product};
  if (counter) atomicAdd(counter, 1);
}
__global__ void hidden(const float* called, const float* stored, const float* tested,
                       const float* line, const float* rounded, const float* low,
                       const float** out, float* y) {
  *out = stored;
  *y = first(called) + (size_t(tested) % 8 == 0) + (size_t(line + threadIdx.x) % 128 == 0) +
       *reinterpret_cast<const float*>(size_t(rounded) + 63 & ~size_t(63)) + char(size_t(low));
}
__global__ void assembly(const float* copied, const float* either, const float* other, float* y) {
  __shared__ float2 stage;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
               :: "r"(unsigned(__cvta_generic_to_shared(&stage))), "l"(copied));
  asm("{ .reg .b64 p; mov.b64 p, %1; { .reg .b64 p; mov.b64 p, %2; st.f32 [p], 0.0; }"
      "ld.v4.f32 {%0, _, _, _}, [p]; }" : "=f"(y[1]) : "l"(threadIdx.x ? either : other), "l"(y));
}""")


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("name", "pointers", "expected"),
    [
        ("widths", [0, 1, 2, 3, 4, 5, (6, 8), (6, 16), 7], (1, 2, 8, 4, 16, 1, 1, 8, 4)),
        ("hidden", range(8), (16, 16, 16, 128, 64, 16, 8, 4)),
        ("assembly", range(4), (8, 16, 16, 4)),
    ],
)
def test_a_pointer_needs_the_alignment_of_its_widest_use(arch, name, pointers, expected):
    pointers = tuple(each if isinstance(each, tuple) else (each, 0) for each in pointers)
    assert analysis.alignments(*compiled(POINTERS[name], arch), pointers) == expected


VARIABLES = jk.Module(r"""
#include <cstdio>
__device__ int count, table[8] = {1, 2, 3};
__device__ int* pointer = table + 1;
__constant__ int* const both[2] = {&count, table};
__device__ int** deep[2] = {&pointer, nullptr};
__device__ const char* names[2] = {"one", "two"};
__device__ __noinline__ void bump() { ++count; }
__device__ __noinline__ void clear(int* p) { asm volatile("st.u32 [%0], 0;" :: "l"(p)); }
__device__ __noinline__ void rest() {}
__device__ void (*actions[2])() = {bump, rest};
__global__ void reads(int* y) { y[table[*y]] = count + table[threadIdx.x]; }
__global__ void peeks(int* y) { *y = *both[*y]; }
__global__ void descends(int* y) { **deep[*y] = 1; }
__global__ void prints(int* y) { printf("%s %d\n", names[*y], table[*y]); }
__global__ void computes(double* y) { *y = sin(*y); }
__global__ void stores(int* y) { table[*y] = 1; }
__global__ void adds(int* y) { *y = atomicAdd(&count, 1); }
__global__ void calls(int* y) { bump(); }
__global__ void passes(int* y) { clear(table + *y); }
__global__ void leaks(int** y) { *y = &count; }
__global__ void follows(int* y) { pointer[*y] = 1; }
__global__ void picks(int* y) { *both[*y] = 1; }
__global__ void dispatches(int* y) { actions[*y](); }
__global__ void remembers(int* y) { static int calls; *y = ++calls; }
""")


@pytest.mark.parametrize("arch", ARCHES)
def test_every_route_to_writing_a_variable_is_found(arch):
    readers = ["reads", "peeks", "prints", "computes"]
    writers = [
        "stores",
        "adds",
        "calls",
        "passes",
        "leaks",
        "follows",
        "descends",
        "picks",
        "dispatches",
        "remembers",
    ]
    found = [
        n for n in readers + writers if analysis.writes_variables(*compiled(VARIABLES[n], arch))
    ]
    assert found == writers


BOUNDS = jk.Module(r"""
__shared__ double common[5];
__device__ __noinline__ double helper(int i) {
  __shared__ int own[30];
  return own[i]++ + common[i];
}
__global__ void free_of_demands(int* y) { *y = 1; }
__global__ void __launch_bounds__(192, 2) shares(double* y) {
  __shared__ double tile[100];
  tile[threadIdx.x] = common[threadIdx.x] = *y;
  __syncthreads();
  *y = tile[blockIdx.x] + helper(blockIdx.x);
}
__global__ void __cluster_dims__(2, 3) clustered() {}
""")


@pytest.mark.parametrize("arch", ["compute_90", "compute_120"])
def test_bounds_are_those_of_the_named_kernel(arch):
    names = ["free_of_demands", "shares", "clustered"]
    assert [analysis.bounds(*compiled(BOUNDS[name], arch)) for name in names] == [
        (None, None, None, 0, False, False),
        (192, None, None, 960, False, False),
        (None, None, (2, 3, 1), 0, False, False),
    ]


def test_only_synchronising_the_grid_needs_a_cooperative_launch():
    module = jk.Module(r"""
    #include <cooperative_groups.h>
    using cooperative_groups::this_grid;
    __global__ void syncs() { this_grid().sync(); }
    __global__ void counts(int* y) { atomicAdd(y, this_grid().size() + this_grid().is_valid()); }
    """)
    kernels = module.syncs, module.counts
    assert [analysis.bounds(k.ptx, k.symbol).uses_grid_sync for k in kernels] == [True, False]


PTX = """.version 8.0 .target sm_80 .address_size 64
.extern .func f(.param .b32 x);
.entry none { ret; }
.entry some(.param .u64 .ptr .align 64 p, .param .align 2 .b8 s[6]) .reqntid 32, 4 { ret; }"""


def test_entries_of_a_ptx_file_have_their_sizes_and_demands():
    assert analysis.entries(PTX) == (("none", ()), ("some", (8, 6)))
    assert analysis.bounds(PTX, "some").required_block == (32, 4, 1)
    assert analysis.alignments(PTX, "some", ((0, 0),)) == (64,)
    with pytest.raises(jk.CompileError, match="defines no kernel `f`"):
        analysis.bounds(PTX, "f")
