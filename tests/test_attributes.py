"""Function attributes, occupancy, and the limits that depend on a kernel's machine code."""

import dataclasses

import jax
import numpy as np
import pytest
from support import normal

import jaxkern as jk

cu = jk.Module(r"""
__constant__ float offsets[10];
__global__ void __launch_bounds__(512) staged(const float* x, float* y) {
  __shared__ float fixed[256];
  extern __shared__ float dynamic[];
  unsigned bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  float& last = dynamic[bytes / 4 - 1 - threadIdx.x];
  fixed[threadIdx.x] = last = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = fixed[blockDim.x - 1 - threadIdx.x] + last + offsets[threadIdx.x % 10];
}
__global__ void hungry(const volatile float* x, float* y) {
  float held[100], sum = 0;
  #pragma unroll
  for (int i = 0; i < 100; ++i) held[i] = x[i];
  #pragma unroll
  for (int i = 0; i < 100; ++i) sum = sum * x[0] + held[99 - i];
  y[threadIdx.x] = sum;
}
""")


def staged(kernel, x, shared):
    return kernel(1, x.size, shared)(x, jk.out(x))


def ask_driver(name, *args):
    """Calls the driver in JAX's context, apart from jaxkern."""
    from cuda.bindings import driver

    driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    status, *results = getattr(driver, name)(*args)
    driver.cuCtxPopCurrent()
    assert status == driver.CUresult.CUDA_SUCCESS
    return results[0] if results else None


@pytest.mark.gpu
def test_attributes_are_the_drivers():
    from cuda.bindings.driver import CUfunction_attribute

    attributes = cu.staged.attributes
    assert (attributes.max_threads_per_block, attributes.shared_size_bytes) == (512, 1024)
    assert attributes.const_size_bytes == 40
    assert attributes.binary_version == jk.device().capability
    for name, value in list(dataclasses.asdict(attributes).items())[:16]:
        number = getattr(CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name.upper()}")
        assert value == ask_driver("cuFuncGetAttribute", number, cu.staged.ptr)
    with pytest.raises(AttributeError):
        attributes.num_regs = 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "values",
    [
        {"max_dynamic_shared_size_bytes": 60_000},
        {"preferred_shared_memory_carveout": 50},
        {"required_cluster_width": 2, "required_cluster_height": 2, "required_cluster_depth": 1},
        {"non_portable_cluster_size_allowed": 1},
        {"cluster_scheduling_policy_preference": 2},
    ],
)
def test_with_attributes_sets_them_on_a_new_kernel_only(values):
    if "cluster" in str(values) and jk.device().capability < 90:
        pytest.skip("needs sm_90 or later")
    before = cu.staged.attributes
    after = cu.staged.with_attributes(**values).attributes
    assert {name: getattr(after, name) for name in values} == values
    assert cu.staged.attributes == before != after


def test_variants_of_a_kernel_in_one_program_keep_their_own_limits():
    most = jk.device().max_shared - 1024
    large = cu.staged.with_attributes(max_dynamic_shared_size_bytes=most)
    small = cu.staged.with_attributes(max_dynamic_shared_size_bytes=128)
    launches = [(large, most), (small, 128), (cu.staged, 50_000), (large, most)]
    xs = normal(4, 32)
    program = jax.jit(lambda xs: [staged(k, x, n) for (k, n), x in zip(launches, xs, strict=True)])
    for _ in range(2):
        np.testing.assert_array_equal(program(xs), xs + xs[:, ::-1])


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "shared"), [(32, 0), (256, 20_000), ((16, 16, 2), 40_000)])
def test_occupancy_agrees_with_the_driver(block, shared):
    query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
    expected = ask_driver(query, cu.staged.ptr, int(np.prod(block)), shared)
    assert cu.staged.occupancy(block, shared) == expected > 0


@pytest.mark.gpu
def test_occupancy_opts_in_to_large_shared_memory_as_a_launch_does():
    assert cu.staged.occupancy(32, jk.device().max_shared - 1024) == 1


@pytest.mark.gpu
def test_the_register_limit_is_the_drivers():
    attributes, x = cu.hungry.attributes, np.ones(100, np.float32)
    most = attributes.max_threads_per_block
    np.testing.assert_array_equal(cu.hungry(1, most)(x, jk.out(most)), 100)
    with pytest.raises(jk.LaunchError, match=f"{attributes.num_regs} registers.*allow {most} thr"):
        cu.hungry(1, most + 1)(x, jk.out(most + 1))


@pytest.mark.gpu
def test_ptr_is_launched_through_cuda_bindings():
    x, y = jax.block_until_ready(jax.device_put([normal(32), normal(32, seed=1)]))
    addresses = np.array([x.unsafe_buffer_pointer(), y.unsafe_buffer_pointer()], np.uint64)
    parameters = np.array([addresses.ctypes.data, addresses.ctypes.data + 8], np.uint64)
    ask_driver(
        "cuLaunchKernel", cu.staged.ptr, 1, 1, 1, 32, 1, 1, 128, 0, parameters.ctypes.data, 0
    )
    ask_driver("cuCtxSynchronize")
    np.testing.assert_array_equal(y, normal(32) + normal(32)[::-1])


def test_the_register_limit_is_known_for_a_named_architecture():
    x = np.ones(100, np.float32)
    message = r"1024 threads of 1\d\d registers each.*allow (384|512) threads"
    with jk.options(arch="sm_86"), pytest.raises(jk.LaunchError, match=message):
        jax.eval_shape(lambda: cu.hungry(1, 1024)(x, jk.out(1024)))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_regs": 32}, "`num_regs` is read-only. These can be set: max_dynamic"),
        ({"carveout": 32}, "`carveout` is no function attribute"),
        ({"preferred_shared_memory_carveout": 101}, "must be -1 to 100, but got 101"),
        ({"preferred_shared_memory_carveout": 0.5}, "takes an int, but got 0.5"),
        ({"max_dynamic_shared_size_bytes": -1}, "must be 0 to"),
        ({"max_dynamic_shared_size_bytes": 300_000}, r"is 300000, but \w+ allows \d+ bytes"),
        ({"required_cluster_width": 17}, "must be 1 to 16, but got 17"),
    ],
)
def test_a_bad_setting_is_refused_at_once(values, message):
    with pytest.raises(jk.Error, match=message):
        cu.staged.with_attributes(**values)


def test_a_launch_must_fit_the_limit_that_was_set_and_that_of_the_target():
    x, most = normal(32), jk.device().max_shared
    with pytest.raises(jk.LaunchError, match=r"shared=256 bytes is more than .* of 128"):
        staged(cu.staged.with_attributes(max_dynamic_shared_size_bytes=128), x, 256)
    with pytest.raises(jk.LaunchError, match=f"{most} dynamic and 1024 static.*allows {most}"):
        staged(cu.staged.with_attributes(max_dynamic_shared_size_bytes=most), x, 256)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "ask", [lambda k: k.attributes, lambda k: k.ptr, lambda k: k.occupancy(32)]
)
def test_what_only_the_driver_knows_says_that_it_needs_a_gpu(ask):
    with pytest.raises(jk.ToolchainError, match="needs a GPU"):
        ask(cu.staged)
