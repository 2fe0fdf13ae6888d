"""Structs from NumPy records and traced arrays, outputs of structs, and 64-bit scratch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

cu = jk.Module(r"""
struct Inner { short id; float m[2][2]; };
struct P { char a; double b; Inner inner; float2 v; };
__device__ void show(const P& p, float* y) {
  y[0] = p.a, y[1] = p.b, y[2] = p.inner.id, y[3] = p.inner.m[1][0], y[4] = p.v.y;
}
__constant__ P constant;
__global__ void by_value(P p, float* y) { show(p, y); }
__global__ void by_pointer(const P* p, float* y) { show(p[1], y); }
__global__ void by_symbol(float* y) { show(constant, y); }

struct Size { int height, width; };
__global__ void size(Size s, int* y) { y[0] = s.height, y[1] = s.width; }
struct Linked { const float* x; int n; };
__constant__ Linked linked;
__global__ void follow(float* y) { *y = linked.n; }

struct Line { float3 slope; float shift[2]; };
__global__ void line(Line l, float* y) { *y = l.slope.z * l.shift[1] + l.slope.x; }

struct Point { float x, y, z; };
__global__ void spread(const float* x, Point* p) { p[threadIdx.x] = {x[threadIdx.x], 1, 2}; }

template <class T>
__global__ void via(T* t, float* y) { t[0] += 1; y[0] = t[0] - t[1], y[1] = t[1]; }
__global__ void square(const float* x, double* t, float* y) { t[1] = *x; *y = t[1] * t[1] + t[0]; }
""")
# Its order, its packing and one byte order differ from the struct's.
RECORD = np.dtype(
    [("v", "f4", 2), ("b", ">f8"), ("inner", [("m", "f4", (2, 2)), ("id", "i2")]), ("a", "i1")]
)
RECORDS = np.zeros(2, RECORD)
RECORDS[1] = ((0, 5), 2.5, ([[0, 0], [4, 0]], 3), -1)
SHOWN = [-1, 2.5, 3, 4, 5]


def test_a_record_fills_a_struct_by_the_names_of_its_fields():
    for record in RECORDS[1], np.array(RECORDS[1]), RECORDS[1:]:
        assert cu.by_value(1, 1)(record, jk.out(5)).tolist() == SHOWN
    assert cu.by_value(1, 1)(RECORDS[0], jk.out(5)).tolist() == [0] * 5
    assert cu.by_pointer(1, 1)(RECORDS, jk.out(5)).tolist() == SHOWN
    assert cu.by_symbol(1, 1, symbols={"constant": RECORDS[1]})(jk.out(5)).tolist() == SHOWN


def test_a_record_without_names_goes_by_position():
    assert cu.size(1, 1)(np.array((3, 4), "i4,i4"), jk.out(2)).tolist() == [3, 4]


def retyped(name, dtype):
    return np.zeros(2, [(n, dtype if n == name else RECORD[n]) for n in RECORD.names])


def size(record, dtype):
    return cu.size(1, 1)(np.array(record, dtype), jk.out(2))


def follow(value):
    return cu.follow(1, 1, symbols={"linked": value})(jk.out(()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: size((3, 4), [("w", "i4"), ("h", "i4")]), "has no field `w`"),
        (lambda: size((3, 2**40), "i8,i8"), "`s.width`.*does not fit"),
        (lambda: size((3, 4.5), "i4,f4"), "Pass an integer"),
        (lambda: cu.by_value(1, 1)(RECORDS, jk.out(5)), r"NumPy records of the shape \(2,\)"),
        (lambda: cu.by_pointer(1, 1)(retyped("b", "f4"), jk.out(5)), "`b` is float32, for double"),
        (lambda: cu.by_pointer(1, 1)(RECORDS[["a", "b"]], jk.out(5)), "with the fields a, b, for"),
        (lambda: cu.spread(1, 1)(jnp.ones(1), jk.inout(RECORDS)), "can only be inputs"),
        (lambda: follow({"x": jnp.ones(1), "n": 1}), "a symbol cannot hold an address"),
        (lambda: follow({"n": 1}), "leaves out `x`"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(call, message):
    with pytest.raises(jk.ArgumentError, match=message):
        call()


def test_a_traced_array_fills_a_vector_or_an_array_field(both_plans):
    def line(slope, shift):
        return cu.line(1, 1)({"slope": slope, "shift": shift}, jk.out(()))

    slopes, shift = jnp.arange(6.0).reshape(2, 3), jnp.array([7.0, 10.0])
    assert jax.vmap(line, (0, None))(slopes, shift).tolist() == [20, 53]
    assert jax.grad(line)(slopes[0], shift).tolist() == [1, 0, 10]


def test_an_output_of_a_struct_of_floats_is_float32():
    points = cu.spread(1, 2)(jnp.array([5.0, 6.0]), jk.out((2, 3)))
    assert points.dtype == jnp.float32 and points.tolist() == [[5, 1, 2], [6, 1, 2]]
    with pytest.raises(jk.ArgumentError, match="does not fill whole structs of 12 bytes"):
        cu.spread(1, 2)(jnp.ones(2), jk.out(2))


@pytest.mark.parametrize(
    ("dtype", "fill", "second"),
    [
        (np.int64, -(2**40), -(2**40)),
        (np.int64, np.int64([2**40, 2**40]), 2**40),
        (np.int64, jnp.int32(-5), -5),
        (np.int64, jnp.uint32(2**31), 2**31),
        (np.float64, 2.0**40, 2**40),
    ],
)
def test_scratch_has_64_bits_without_x64(dtype, fill, second):
    assert cu.via(1, 1)(jk.scratch(2, dtype, fill=fill), jk.out(2)).tolist() == [1, second]


def test_64_bit_scratch_is_batched_and_derived(both_plans):
    def square(x, fill=0.5):
        return cu.square(1, 1)(x, jk.scratch(3, fill=fill), jk.out(()))

    values, slopes = jax.vmap(jax.value_and_grad(square))(jnp.array([2.0, 3.0]))
    assert (values.tolist(), slopes.tolist()) == ([4.5, 9.5], [4, 6])
    with pytest.raises(jk.ArgumentError, match="only with jax_enable_x64"):
        square(jnp.ones(()), fill=jnp.float32(1))
