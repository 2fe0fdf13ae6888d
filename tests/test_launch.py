"""What each kind of parameter takes, and what a launch returns."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import cuda_hlo, gpu_launches, normal, run_python

import jaxkern as jk

cu = jk.Module(r"""
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void axpy(float a, const float* x, const float* y, float* z, int n) {
  if (INDEX < n) z[INDEX] = a * x[INDEX] + (y ? y[INDEX] : 0.0f);
}
template <class T> __global__ void copy(const T* x, T* y, int n) {
  if (INDEX < n) y[INDEX] = x[INDEX];
}
template <class T> __global__ void put(T value, T* y) { *y = value; }
__global__ void increment(int* x, int n) { if (INDEX < n) x[INDEX] += 1; }
__global__ void reverse_into(const int* x, int* y, int n) {
  for (int i = 0; i < n; ++i) y[i] += x[n - 1 - i];
}
__global__ void swap_add(int* x, int* y) { *x += 1; *y += 10; }
__global__ void split(int* low, int* x, float* spare, int* high) {
  spare[INDEX] += x[INDEX];
  low[INDEX] = x[INDEX] & 15;
  high[INDEX] = int(spare[INDEX]) >> 4;
}
__global__ void where_am_i(int* y) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (threadIdx.x + threadIdx.y + threadIdx.z + block == 0) {
    y[0] = gridDim.x, y[1] = gridDim.y, y[2] = gridDim.z;
    y[3] = blockDim.x, y[4] = blockDim.y, y[5] = blockDim.z;
  }
}
__global__ void through_shared(const float* x, float* y, int n) {
  extern __shared__ float tile[];
  for (int i = threadIdx.x; i < n; i += blockDim.x) tile[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = tile[n - 1 - i];
}
__global__ void lanes(const float4* x, float* y) { float4 v = x[INDEX]; y[INDEX] = v.x - v.w; }
__global__ void conjugate(const float2* x, float2* y) { y[INDEX] = {x[INDEX].x, -x[INDEX].y}; }
__global__ void bytes(const void* x, char* y) { y[INDEX] = static_cast<const char*>(x)[INDEX]; }
enum class Mode : short { add = 1, negate = 2 };
__global__ void by_mode(Mode mode, int* y) { *y = mode == Mode::negate ? -1 : 1; }
""")

NARROW = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "complex64"]
SMALL_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
WIDE = ["int64", "uint64", "float64", "complex128"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_launch_computes_what_the_kernel_says(wrap):
    x, y = normal(1000).round(), normal(1000, seed=1)
    z = wrap(lambda x, y: cu.axpy(threads=1000)(2.0, x, y, jk.out(x), 1000))(x, y)
    assert_array_equal(z, 2 * x + y)


def test_a_launch_works_where_jit_is_disabled():
    with jax.disable_jit():
        assert cu.put(1, 1)(7, jk.out((), jnp.int32)) == 7


def test_arguments_go_by_their_cpp_names():
    x = normal(5)
    assert_array_equal(cu.axpy(1, 32)(2.0, n=5, z=jk.out(x), y=x, x=x), 3 * x)


def test_none_is_a_null_pointer():
    x = normal(5)
    assert_array_equal(cu.axpy(1, 32)(2.0, x, None, jk.out(x), 5), 2 * x)


@pytest.mark.parametrize("dtype", NARROW + SMALL_FLOATS + WIDE)
def test_every_dtype_goes_in_and_out_and_as_a_scalar(dtype):
    with jax.enable_x64(dtype in WIDE):
        x = np.arange(5).astype(jnp.dtype(dtype))
        y = cu.copy(1, 8)(x, jk.out(x), 5)
        assert y.dtype == x.dtype
        assert_array_equal(y, x)
        for value in (x[3], jnp.asarray(x[3])):
            assert cu.put(1, 1)(value, jk.out((), dtype)) == x[3]


def test_arrays_are_row_major_whatever_their_strides():
    x = normal(6, 4).T
    assert_array_equal(cu.copy(1, 32)(x, jk.out((24,)), 24), x.ravel())
    transposed = jax.jit(lambda x: cu.copy(1, 32)(x.T, jk.out((6, 4)), 24).T)
    assert_array_equal(transposed(x), x)


def test_an_output_takes_its_shape_from_an_array_a_struct_or_sizes():
    x = normal(2, 3)
    for like in (x, jax.ShapeDtypeStruct((2, 3), jnp.float32), (2, 3), [2, np.int64(3)]):
        assert_array_equal(cu.copy(1, 8)(x, jk.out(like), 6), x)
    assert cu.copy(1, 8)(x, jk.out(6), 6).shape == (6,)


def test_outputs_return_in_declaration_order_without_scratch():
    x = np.arange(0, 320, 10, dtype=np.int32)
    low, high = cu.split(1, 32)(
        high=jk.out(x), spare=jk.scratch((32,), fill=16), x=jk.const(x), low=jk.out(x)
    )
    assert_array_equal(low, x & 15)
    assert_array_equal(high, (x + 16) >> 4)


@pytest.mark.parametrize("fill", [7, 7.0, np.int8(7), np.full(3, 7)])
def test_a_fill_stays_where_the_kernel_does_not_write(fill):
    y = cu.increment(1, 32)(jk.out((2, 3), fill=fill), 2)
    assert_array_equal(y, [[8, 8, 7], [7, 7, 7]])


def test_a_fill_may_be_traced():
    y = jax.jit(lambda fill: cu.increment(1, 32)(jk.out(3, fill=fill), 1))(4)
    assert_array_equal(y, [5, 4, 4])


def test_a_fill_is_fresh_on_every_step_of_a_loop():
    def step(total, n):
        return total + cu.increment(1, 32)(jk.out(4, fill=0), n), None

    total, _ = jax.lax.scan(step, jnp.zeros(4, jnp.int32), jnp.arange(4))
    assert_array_equal(total, [3, 2, 1, 0])


def test_inout_leaves_its_argument_as_it_was():
    x = jnp.arange(5)
    both = jax.jit(lambda x: (cu.increment(1, 8)(jk.inout(x), 5), x * 2))(x)
    assert_array_equal(cu.increment(1, 8)(jk.inout(x), 5), np.arange(5) + 1)
    assert_array_equal(both, [np.arange(5) + 1, np.arange(5) * 2])
    assert_array_equal(x, np.arange(5))


def test_inout_of_a_donated_array_runs_in_place():
    x = jnp.arange(1024)
    address = x.unsafe_buffer_pointer()
    step = jax.jit(lambda x: cu.increment(threads=1024)(jk.inout(x), 1024), donate_argnums=0)
    assert " copy(" not in step.lower(x).compile().as_text()
    y = step(x)
    assert y.unsafe_buffer_pointer() == address
    assert_array_equal(y, np.arange(1024) + 1)


@pytest.mark.parametrize("donate", [(), (0,)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.reshape(2, 4)], ids=["same", "view"])
def test_an_array_that_is_both_input_and_inout_is_read_as_it_was(donate, view):
    def twice(x):
        for _ in range(2):
            x = cu.reverse_into(1, 1)(view(x), jk.inout(x), 8) * 1
        return x

    x = np.arange(8, dtype=np.int32) ** 2
    assert_array_equal(jax.jit(twice, donate_argnums=donate)(jnp.array(x)), 2 * (x + x[::-1]))


def test_two_outputs_that_start_from_one_array_stay_apart():
    same = jax.jit(lambda x: cu.swap_add(1, 1)(jk.inout(y := x + 1), jk.inout(y)))
    assert_array_equal(same(jnp.int32(0)), [2, 11])
    filled = jax.jit(lambda: cu.swap_add(1, 1)(jk.out((), fill=0), jk.out((), fill=0)))
    assert_array_equal(filled(), [1, 10])


def test_a_ref_is_updated_through_inout():
    @jax.jit
    def bump(ref):
        ref[...] = cu.increment(1, 8)(jk.inout(ref[...]), 3)

    ref = jax.new_ref(jnp.zeros(3, jnp.int32))
    bump(ref)
    bump(ref)
    assert_array_equal(ref[...], [2, 2, 2])


def test_vector_pointers_take_whole_vectors():
    x = normal(3, 4)
    assert_array_equal(cu.lanes(1, 3)(x, jk.out(3)), x[:, 0] - x[:, 3])
    z = normal(4, 2).view(np.complex64).ravel()
    assert_array_equal(cu.conjugate(1, 4)(z, jk.out(z)), z.conj())


@pytest.mark.parametrize("byte", [np.int8, np.uint8])
def test_void_takes_any_dtype_and_char_either_sign(byte):
    x = normal(2)
    assert_array_equal(cu.bytes(1, 8)(x, jk.out(8, byte)), x.view(byte))


def test_prng_keys_count_as_uint32():
    keys = jax.random.split(jax.random.key(3), 2)
    assert_array_equal(cu.copy(1, 4)(keys, jk.out((2, 2)), 4), jax.random.key_data(keys))
    assert (cu.copy(1, 4)(keys, jk.out(keys), 4) == keys).all()


def test_an_enum_takes_an_int_or_a_python_enum():
    mode = enum.Enum("Mode", ["add", "negate"])
    values = (1, 2, mode.negate, jnp.int32(2))
    assert [cu.by_mode(1, 1)(value, jk.out(())) for value in values] == [1, -1, -1, -1]


def test_static_scalars_keep_all_their_bits_with_x64_off():
    words = jk.Module("""
        __global__ void words(double a, unsigned long long b, int* y) {
          y[0] = __double2loint(a), y[1] = __double2hiint(a), y[2] = b, y[3] = b >> 32;
        }""").words
    expected = np.concatenate([np.array([0.1]).view("i4"), np.array([2**64 - 3], "u8").view("i4")])
    assert_array_equal(words(1, 1)(0.1, 2**64 - 3, jk.out(4)), expected)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (np.int32(-3), "float32", -3),
        (np.int32(300), "uint8", 44),
        (np.int32(2), "bool", True),
        (np.float32(1.00390625), "bfloat16", 1),
        (np.True_, "int32", 1),
        (np.float32(2), "complex64", 2),
    ],
)
def test_a_traced_scalar_converts_as_cpp_would(value, dtype, expected, both_plans):
    assert jax.jit(lambda v: cu.put(1, 1)(v, jk.out((), dtype)))(value) == expected


def test_a_traced_scalar_stays_on_the_device(both_plans):
    put = jax.jit(lambda v: cu.put(1, 1)(v * 2, jk.out((), jnp.float32)))
    values = [jnp.float32(1), jnp.float32(4)]
    with jax.transfer_guard("disallow"):
        results = [put(value) for value in values]
    assert results == [2, 8]
    assert cuda_hlo(put, values[0]).count("custom_call") == 1


def test_a_new_scalar_value_does_not_compile_cuda_again(tmp_path):
    code = """
        import jaxkern as jk, pathlib, sys
        put = jk.Module("__global__ void put(int v, int* y) { *y = v; }").put
        entries = lambda: set(pathlib.Path(sys.argv[1]).rglob("*"))
        assert put(1, 1)(1, jk.out(())) == 1
        first = entries()
        assert first and put(1, 1)(2, jk.out(())) == 2
        # For a GPU, ptxas has now made the one variant that loads the number.
        second = entries()
        assert [path.suffix for path in second - first] in ([], [".cubin"]), second - first
        assert put(1, 1)(3, jk.out(())) == 3 and entries() == second
    """
    run_python(code, tmp_path, env={"JAXKERN_CACHE_DIR": str(tmp_path)})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (dict(grid=(2, 3, 4), block=(5, 6, 7)), [2, 3, 4, 5, 6, 7]),
        (dict(grid=[2, 3], block=np.int64(5)), [2, 3, 1, 5, 1, 1]),
        (dict(threads=257), [2, 1, 1, 256, 1, 1]),
        (dict(threads=(17, 40)), [2, 3, 1, 16, 16, 1]),
        (dict(threads=(9, 8, 5)), [2, 1, 2, 8, 8, 4]),
        (dict(threads=(100, 3), block=32), [4, 3, 1, 32, 1, 1]),
    ],
)
def test_sizes_go_in_x_y_z_order(config, expected):
    assert_array_equal(cu.where_am_i(**config)(jk.out(6)), expected)


def test_all_the_shared_memory_of_the_target_needs_no_opt_in():
    x = normal(jk.device().max_shared // 4)
    assert_array_equal(cu.through_shared(1, 128, x.nbytes)(x, jk.out(x), x.size), x[::-1])


def test_an_empty_grid_returns_fills_and_inout_values():
    assert_array_equal(cu.increment(0, 32)(jk.inout(jnp.arange(3)), 3), [0, 1, 2])
    assert_array_equal(cu.increment(threads=0)(jk.out(2, fill=9), 2), [9, 9])
    empty = jnp.zeros((0, 3))
    assert cu.copy(threads=0)(empty, jk.out(empty), 0).shape == (0, 3)


def test_an_empty_input_still_launches():
    z = cu.axpy(1, 1)(1.0, np.ones(1, "f"), None, jk.out(1), 1)
    y = cu.reverse_into(1, 1)(jnp.zeros(0, jnp.int32), jk.out(2, fill=3), 0)
    assert (z.tolist(), y.tolist()) == ([1], [3, 3])


def test_only_a_launch_without_outputs_is_kept_for_its_effect():
    code = r"""
        import jax, jax.numpy as jnp, jaxkern as jk
        cu = jk.Module(r'__global__ void say(const float* x, int* y) { printf("x=%g\n", *x); }')

        @jax.jit
        def f(x):
            assert cu.say(1, 1)(x, None) is None
            cu.say(1, 1)(x + 1, jk.out(()))
            return x * x

        assert jax.grad(f)(jnp.float32(3)) == 6
        jax.effects_barrier()
    """
    assert run_python(code).stdout.split() == ["x=3"]


def test_a_launch_for_its_effect_runs_once_on_a_mesh():
    code = r"""
        import jax, jax.numpy as jnp, jaxkern as jk
        jax.config.update("jax_num_cpu_devices", 2)
        cu = jk.Module(r'__global__ void say(const int* x, int* y) { printf("x=%d\n", x[3]); }')
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
        x = jax.device_put(jnp.arange(4), jax.NamedSharding(mesh, jax.P("d")))
        jax.jit(lambda x: (cu.say(1, 1)(x, None), cu.say(1, 1)(x + 1, jk.scratch(2)), x))(x)
        jax.effects_barrier()
    """
    assert sorted(run_python(code, env={"JAX_PLATFORMS": "cpu"}).stdout.split()) == ["x=3", "x=4"]


def test_integer_outputs_need_no_derivative():
    def f(x):
        return x * cu.bytes(1, 1)(x, jk.out((), jnp.uint8)).astype(jnp.float32)

    x = np.array(0x3F800005, np.uint32).view(np.float32)
    assert jax.grad(f)(x) == 5


def test_a_bare_launch_has_a_gradient():
    assert jax.grad(lambda x: 3 * cu.copy(1, 1)(x, jk.out(x), 1))(1.0) == 3


@pytest.mark.gpu
def test_launches_are_captured_in_cuda_graphs():
    def body(x, _):
        for _ in range(8):
            x = cu.increment(1, 32)(jk.inout(x), 32)
        return x, None

    run = jax.jit(lambda x: jax.lax.scan(body, x, length=200)[0])
    launches, y = gpu_launches(run, jnp.zeros(32, jnp.int32))
    assert_array_equal(y, np.full(32, 1600))
    assert 8 <= launches <= 160
