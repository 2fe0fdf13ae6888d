"""No value is narrowed, reordered or reinterpreted on its way to a parameter."""

import collections
import dataclasses
import enum
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk

SEED, TIME = 5 << 32, 1700000001.5

wide = jk.Module(r"""
__global__ void high(unsigned long long t, const float* x, float* y) { *y = *x * (t >> 32); }
__global__ void since(double t, const float* x, float* y) { *y = *x * (t - 1700000000.0); }
__global__ void times(float t, const float* x, float* y) { *y = *x * t; }
template <class T> __device__ T both(T x, double t, long long seed, unsigned mask) {
  return x * float(t - 1700000000.0) + float(seed >> 32) + float(mask >> 28);
}
__constant__ double table[2];
__global__ void from_table(float* y) { *y = table[1] - 1700000000.0; }
""")


def launching(kernel):
    return lambda x, t: kernel(1, 1)(t, x, jk.out(()))


@pytest.mark.parametrize(
    ("kernel", "t", "factor"),
    [
        ("high", np.int64(SEED), 5),
        ("high", np.array(SEED, np.uint64), 5),
        ("high", 2**63, 2.0**31),
        ("high", enum.IntEnum("Seed", {"big": SEED}).big, 5),
        ("since", np.float64(TIME), 1.5),
        ("since", np.array(TIME), 1.5),
        ("since", TIME, 1.5),
    ],
)
def test_an_op_passes_on_a_64_bit_number_whole(kernel, t, factor):
    inner, x = jk.op(launching(wide[kernel])), jnp.float32(2)
    outer = jk.op(lambda tree: inner(tree["x"], tree["t"][0]))
    assert inner(x, t=t) == outer({"x": x, "t": [t]}) == 2 * factor
    assert_array_equal(jax.vmap(inner, (0, None))(jnp.arange(2.0), t), [0, factor])


@pytest.mark.parametrize(
    ("kernel", "t", "factor"), [("high", np.int64(SEED), 5), ("since", np.float64(TIME), 1.5)]
)
def test_the_rules_of_an_op_get_a_64_bit_number_whole(kernel, t, factor):
    launch = launching(wide[kernel])
    op, x = jk.op(launch), jnp.float32(2)
    op.defvjp(lambda x, t: (op(x, t), t), lambda t, g: (launch(g, t), None))
    op.defjvp(lambda xs, dxs: (op(*xs), launch(dxs[0], xs[1])))
    assert jax.grad(op)(x, t) == jax.jit(jax.grad(lambda x: op(x, t)))(x) == factor
    assert jax.jvp(lambda x: op(x, t), [x], [x])[1] == 2 * factor


def test_a_cached_trace_does_not_hide_that_a_double_is_needed():
    op, x = jk.op(launching(wide.since)), jnp.float32(2)
    assert op(x, np.float32(1700000000)) == 0
    assert [op(x, np.float64(TIME + step)) for step in (0, 1)] == [3, 5]


def test_a_jit_inside_an_op_is_reported_when_it_rounds_a_double():
    op = jk.op(lambda x, t: jax.jit(launching(wide.since))(x, t))
    with pytest.warns(UserWarning, match="already rounded"):
        op(jnp.float32(2), np.float64(TIME))


def test_doubles_for_a_float_parameter_share_one_trace():
    traces = []
    op = jk.op(lambda x, t: traces.append(t) or launching(wide.times)(x, t))
    for t in (0.1, 0.2, 0.3):
        assert op(jnp.float32(1), np.float64(t)) == np.float32(t)
    assert len(traces) == 1
    with pytest.raises(jk.ArgumentError, match="does not fit"):
        op(jnp.float32(1), 1e300)


@pytest.mark.parametrize(
    ("kernel", "values"), [("high", np.array([SEED])), ("since", np.array([TIME]))]
)
def test_an_op_warns_when_jax_narrows_an_array_that_matters(kernel, values):
    op = jk.op(lambda ts: launching(wide[kernel])(jnp.float32(1), ts[0]))
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        op(values)


def test_an_elementwise_function_gets_64_bit_numbers_whole():
    both, x = jk.elementwise(wide.both), jnp.arange(4.0)
    for t, seed in [(TIME, SEED), (np.float64(TIME), np.int64(SEED))]:
        assert_array_equal(both(x, t, seed=seed, mask=0x9E3779B9), 1.5 * x + 5 + 9)
    assert_array_equal(jax.grad(lambda x: both(x, TIME, SEED, 2**31).sum())(x), [1.5] * 4)
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    shards = jax.shard_map(
        lambda x: both(x, TIME, SEED, 2**31), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    assert_array_equal(shards(x), 1.5 * x + 5 + 8)
    with pytest.warns(UserWarning, match=r"`t` is double.*already rounded"):
        jax.jit(lambda t: both(x, t, 0, 0))(TIME)
    with pytest.raises(jk.ArgumentError, match=r"`mask`.*does not fit"):
        both(x, TIME, 0, SEED)


def test_a_symbol_takes_a_64_bit_numpy_array_whole():
    assert wide.from_table(1, 1, symbols={"table": np.array([0, TIME])})(jk.out(())) == 1.5


parts = jk.Module(r"""
struct Bits {
  int a : 4, b : 4;
  bool on : 1;
  unsigned long long big : 40;
  union { unsigned low : 3; unsigned char byte; };
  struct __attribute__((packed)) { char c; int across : 30; int last : 9; } packed;
};
__global__ void bits(Bits p, int* y) {
  y[0] = p.a, y[1] = p.b, y[2] = p.on, y[3] = p.big >> 32, y[4] = p.byte;
  y[5] = p.packed.c, y[6] = p.packed.across, y[7] = p.packed.last;
}
struct Lanes { float2 z; };
__global__ void lanes(int2 p, dim3 d, Lanes s, int* y) {
  y[0] = p.x, y[1] = p.y, y[2] = d.x, y[3] = d.z, y[4] = s.z.x, y[5] = s.z.y;
}
__global__ void unusual(const float& r, __int128 n, int (*f)(int), int* y) {
  y[0] = r, y[1] = n >> 100, y[2] = !f;
}
__device__ float* address;
__global__ void nested(float** p, void* y) { *address = 0; }
""")


def test_bit_fields_get_their_values_and_leave_their_neighbours():
    packed = {"c": 7, "across": -(2**29), "last": 255}
    given = {"a": -8, "b": np.int32(7), "on": True, "big": 255 << 32, "low": 5, "packed": packed}
    assert parts.bits(1, 1)(given, jk.out(8)).tolist() == [-8, 7, 1, 255, 5, 7, -(2**29), 255]
    assert parts.bits(1, 1)({"b": -1}, jk.out(8)).tolist() == [0, -1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": 8}, "`p.a`, is int : 4.*-8 to 7"),
        ({"low": -1}, "0 to 7"),
        ({"on": 2}, "0 to 1"),
        ({"low": 1, "byte": 1}, "share memory"),
    ],
)
def test_a_value_that_a_bit_field_cannot_hold_is_refused(given, message):
    with pytest.raises(jk.ArgumentError, match=message):
        parts.bits(1, 1)(given, jk.out(8))


def named(**values):
    return collections.namedtuple("Named", values)(**values)


def lanes(p):
    return parts.lanes(1, 1)(p, {"x": 3}, {"z": named(imag=5, real=4)}, jk.out(6)).tolist()


def test_a_vector_goes_by_the_names_of_its_lanes():
    record = dataclasses.make_dataclass("Record", ["y", "x"])(x=1, y=2)
    for p in (named(y=2, x=1), named(Y=2, X=1), record, named(width=1, height=2)):
        assert lanes(p) == [1, 2, 3, 1, 4, 5]
    with pytest.warns(UserWarning, match="x, y will take y, z"):
        lanes(named(y=1, z=2))


def test_references_wide_integers_and_null_function_pointers():
    y = parts.unusual(1, 1)(jnp.float32(3), -(2**102), None, jk.out(3))
    assert y.tolist() == [3, -4, 1]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"r": np.float64(3)}, "declare it by value"),
        ({"r": np.int32([3])}, "astype(jnp.float32)"),
        ({"n": 2**127}, "Python int that fits"),
        ({"f": np.ones(1, "f")}, "template argument"),
        ({"y": jk.out(3, "f")}, "jk.out(like, jnp.int32)"),
        ({"y": jk.out((2**32, 2**32))}, "2**63 bytes"),
        ({"y": jk.scratch((0, 2**64))}, "2**63 bytes"),
    ],
)
def test_the_advice_suits_the_parameter(changes, advice):
    given = {"r": np.ones(1, "f"), "n": 0, "f": None, "y": jk.out(3)}
    with pytest.raises(jk.ArgumentError, match=re.escape(advice)):
        parts.unusual(1, 1)(**given | changes)


def test_no_advice_leads_to_an_array_of_addresses():
    with pytest.raises(jk.ArgumentError, match="cannot hold addresses"):
        parts.nested(1, 1)(np.ones(2, "f"), None)
    with pytest.raises(jk.ArgumentError, match="cannot hold addresses"):
        parts.nested(1, 1, symbols={"address": 0})(None, None)


def test_a_numpy_fill_that_would_become_infinite_is_refused():
    with pytest.raises(jk.ArgumentError, match="does not fit"):
        parts.nested(1, 1)(None, jk.out(2, "float16", fill=np.array([np.inf, -1e6])))


def nested(depth):
    levels = "".join(f"struct S{i + 1} {{ S{i} a; }};" for i in range(depth - 1))
    body = f"*y = p{'.a' * depth};"
    kernel = f"__global__ void k(S{depth - 1} p, int* y) {{ {body} }}"
    value = 7
    for _ in range(depth):
        value = {"a": value}
    return jk.Module(f"struct S0 {{ int a; }}; {levels} {kernel}").k(1, 1)(value, jk.out(()))


def test_a_function_goes_by_template_argument_as_the_error_advises():
    cu = jk.Module("""__device__ int twice(int v) { return 2 * v; }
        template <int (*f)(int)> __global__ void k(int* y) { *y = f(4); }""")
    assert cu.k["twice"](1, 1)(jk.out(())) == 8


def test_structs_nest_64_deep():
    assert nested(64) == 7
    with pytest.raises(jk.CompileError, match=r"S64 nests.*more than 64 deep"):
        nested(65)


torch = jk.Module(r"""
#include <torch/extension.h>
__global__ void copy(const torch::PackedTensorAccessor32<float, 2> x,
                     torch::PackedTensorAccessor64<float, 2> y) {
  for (int i = 0; i < y.size(0); ++i)
    for (int j = 0; j < y.size(1); ++j) y[i][j] = x[i][j];
}""")
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def copied(x, shape, **fields):
    return torch.copy(1, 1)({"data_": jk.const(x), **fields}, {"data_": jk.out(shape)})


def test_an_accessor_takes_what_it_lacks_from_its_array():
    assert_array_equal(copied(GRID, (2, 3)), GRID)
    assert_array_equal(copied(GRID, (2, 2), sizes_=(2, 2)), GRID[:, :2])
    assert_array_equal(copied(GRID.ravel(), (3, 2), sizes_=(3, 2)), GRID.reshape(3, 2))
    assert_array_equal(copied(GRID, (3, 2), sizes_=(3, 2), strides_=(1, 3)), GRID.T)
    with pytest.raises(jk.ArgumentError, match=r"rank 2.*no `sizes_`"):
        copied(GRID.ravel(), (2, 3))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sizes_": (3, 2)}, "reshaped and not transposed"),
        ({"sizes_": (3, 3)}, "reach outside"),
        ({"sizes_": (2, 3), "strides_": (12, 4)}, "reach outside"),
    ],
)
def test_an_accessor_that_disagrees_with_its_array_warns(fields, message):
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(lambda: copied(GRID, (2, 3), **fields))


callbacks = jk.Module(r"""
__device__ cufftReal taper(void* data, size_t at, void* info, void*) {
  return ((float*)data)[at] * static_cast<const float*>(info)[at];
}
typedef cufftComplex Value;
__device__ Value same(void* data, size_t at, void*, void*) { return ((Value*)data)[at]; }
__device__ void keep(void* out, size_t at, cufftComplex v, void*, void*) {
  ((cufftComplex*)out)[at] = v;
}""")
ROWS, WEIGHTS = np.ones((2, 4), np.float32), np.arange(12, dtype=np.float32)


@pytest.mark.parametrize("n", [3, 6])
def test_resizing_a_cufft_load_warns_and_both_ways_out_work(n):
    with pytest.warns(UserWarning, match=rf"resized \(2, {n}\)"):
        jax.eval_shape(lambda: jk.fft.rfft(jk.fft.Load(callbacks.taper, ROWS, WEIGHTS), n))
    resized = np.pad(ROWS, ((0, 0), (0, 2)))[:, :n]
    theirs = jk.fft.rfft(jk.fft.Load(callbacks.taper, resized, WEIGHTS), n)
    assert_allclose(theirs, np.fft.rfft(resized * WEIGHTS[: 2 * n].reshape(2, n)), atol=1e-5)
    ours = jk.fft.rfft(jk.fft.Load(callbacks.taper, ROWS, WEIGHTS, shape=(2, 4)), n)
    assert_allclose(ours, np.fft.rfft(WEIGHTS[:8].reshape(2, 4), n), atol=1e-5)


@pytest.mark.parametrize(
    ("load", "store", "message"),
    [
        (("same", ROWS.astype("D")), (), "precision of complex64.*complex128"),
        (("taper", ROWS.astype("i"), WEIGHTS), (), r"`data` to float\*, but got int32"),
        (("taper", ROWS.astype("F"), WEIGHTS), (), r"`data` to float\*, but got complex64"),
        (("taper", ROWS, WEIGHTS.astype("d")), (), r"`info` to float\*, but got float64"),
        (("taper", ROWS, WEIGHTS), ("keep", jk.out((2, 4), "D")), r"`out` to float2\*"),
    ],
)
def test_a_cufft_callback_warns_of_data_that_it_would_misread(x64, load, store, message):
    store = jk.fft.Store(callbacks[store[0]], *store[1:]) if store else None
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(lambda: jk.fft.fft(jk.fft.Load(callbacks[load[0]], *load[1:]), store=store))


def test_a_transform_too_long_for_any_array_is_refused():
    with pytest.raises(jk.ArgumentError, match="no array can hold"):
        jk.fft.rfft(jk.fft.Load(callbacks.taper, ROWS, WEIGHTS), 2**63)


@pytest.mark.parametrize(
    ("kernel", "t", "factor"),
    [("high", np.array(SEED, np.uint64), 5), ("high", SEED, 5), ("since", TIME, 1.5)],
)
def test_check_and_tune_get_a_64_bit_number_whole(kernel, t, factor):
    launch, x = launching(wide[kernel]), jnp.float32(2)
    op = jk.op(launch, reference=lambda x, t: x * factor)
    op.defvjp(lambda x, t: (op(x, t), None), lambda _, g: (g * factor, None))
    op.check(x, t)
    assert jk.tune(launch, x, np.asarray(t), expected=x * factor).best == {}


def test_a_batch_too_large_for_any_array_is_refused():
    def launch(x):
        return wide.times(1, 1)(1.0, x, jk.out(2**40))

    with pytest.raises(jk.ArgumentError, match=r"`y`.*2\*\*63 bytes or more under vmap"):
        jax.jit(jax.vmap(launch)).lower(jax.ShapeDtypeStruct((2**30,), jnp.float32))
