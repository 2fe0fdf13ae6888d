"""Structs and vectors by value, and module variables filled through `symbols`."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import normal

import jaxkern as jk

cu = jk.Module(r"""
struct Shape { char tag; long long n; };
struct Affine { double scale; bool negate; float shift[2]; };
struct Params : Shape {
  const float* x;
  Affine affine;
  void* y;
  int* tags;
};
__global__ void apply(Params p) {
  int i = threadIdx.x;
  if (i >= p.n) return;
  float v = p.affine.scale * p.x[i] + (i % 2 ? p.affine.shift[1] : p.affine.shift[0]);
  static_cast<float*>(p.y)[i] = p.affine.negate ? -v : v;
  if (p.tags) p.tags[i] = p.tag;
}
struct Many { const int* xs[3]; int* y; };
__global__ void pick(Many many, int which) { *many.y = *many.xs[which]; }
__global__ void vectors(float2 a, int3 b, uchar4 c, float* y) {
  y[0] = a.x, y[1] = a.y, y[2] = b.x, y[3] = b.z, y[4] = c.y, y[5] = c.w;
}

__constant__ float coef[3] = {1, 0, 0};
__device__ int offset;
namespace ns { __constant__ Affine affine; }
__device__ const float folded[2] = {1, 2};
__global__ void poly(const float* x, float* y) {
  float v = x[threadIdx.x];
  y[threadIdx.x] = coef[0] + v * (coef[1] + v * coef[2]) + offset + ns::affine.shift[1];
}
""")

Affine = collections.namedtuple("Affine", ["scale", "shift"])


@dataclasses.dataclass
class Params:
    y: object
    x: object
    n: int
    affine: object


def whole(*shape):
    return (8 * normal(*shape)).round()


def apply(x):
    return cu.apply(1, 32)(Params(jk.out(x), x, x.size, Affine(2.0, (10, 20))))


def test_a_struct_is_packed_with_its_inherited_and_nested_fields():
    x = whole(6)
    affine = {"scale": 2.0, "negate": True, "shift": np.array([10, 20])}
    y, tags = cu.apply(1, 32)(dict(tags=jk.out(6), y=jk.out(x), x=x, n=6, tag=65, affine=affine))
    assert_array_equal(y, -(2 * x + np.tile([10, 20], 3)))
    assert_array_equal(tags, np.full(6, 65))


def test_omitted_fields_are_zero_in_dataclasses_and_named_tuples():
    x = whole(6)
    assert_array_equal(jax.jit(apply)(x), 2 * x + np.tile([10, 20], 3))


def test_pointer_fields_move_under_vmap(both_plans):
    x = whole(3, 5, 6)
    assert_array_equal(jax.vmap(jax.vmap(apply))(x), 2 * x + np.tile([10, 20], 3))


def test_an_array_of_pointers_indexed_at_run_time_moves_under_vmap(both_plans):
    def pick(a, b, which):
        return cu.pick(1, 1)({"xs": [a, b, None], "y": jk.out(())}, which)

    y = jax.vmap(pick, (0, None, 0))(jnp.arange(4), jnp.int32(9), jnp.array([0, 1, 0, 0]))
    assert_array_equal(y, [0, 9, 2, 3])


def test_a_vector_takes_a_tuple():
    y = cu.vectors(1, 1)(1 + 2j, (3, 0, -4), {"y": 5, "w": 255}, jk.out(6))
    assert_array_equal(y, [1, 2, 3, -4, 5, 255])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"size": 1}, "no field `size`.\n.*tag, n, x, affine, y, tags"),
        ({"affine": {"scale": "2"}}, "`p.affine.scale`, is double"),
        ({"affine": {"shift": (1,)}}, "`p.affine.shift`.*\n.*tuple of 2"),
        ({"x": np.ones(2, np.int32)}, "`p.x`, points to float"),
        ({"tags": np.ones(2, np.int32)}, r"jk.inout\(tags\)"),
        ({"tag": 300}, "`p.tag`.*does not fit"),
        ((1, 2), "dict, a NamedTuple or a dataclass"),
    ],
)
def test_a_bad_field_is_named(params, message):
    with pytest.raises(jk.ArgumentError, match=message):
        cu.apply(1, 1)(params)


@pytest.mark.usefixtures("both_plans")
def test_scalar_fields_may_be_traced_batched_and_differentiated(x64):
    def apply(x, n, scale, shift):
        affine = {"scale": scale, "shift": (1, shift), "negate": n > 4}
        return cu.apply(1, 8)({"x": x, "y": jk.out(x, fill=0), "n": n, "affine": affine})

    def plain(x, n, scale, shift):
        y = jnp.float32(scale * x + jnp.where(jnp.arange(8) % 2, shift, 1))
        return jnp.where(jnp.arange(8) < n, jnp.where(n > 4, -y, y), 0)

    def run(f):
        total = jax.value_and_grad(lambda *args: jnp.sum(f(*args) ** 2), (2, 3))
        return jax.jit(jax.vmap(total))(whole(2, 8), np.array([3, 7]), whole(2), whole(2) + 1)

    jax.tree.map(assert_array_equal, run(apply), run(plain))


def test_the_lanes_of_a_vector_may_be_traced():
    lanes = jax.jit(lambda a, b: cu.vectors(1, 1)((a, 2), (3, 0, b), (0, b, 0, 6), jk.out(6)))
    assert_array_equal(lanes(1.5, 4), [1.5, 2, 3, 4, 4, 6])


def poly(x, **symbols):
    return cu.poly(1, x.size, symbols=symbols)(x, jk.out(x))


def test_symbols_hold_for_one_launch_alone():
    @jax.jit
    def three(x, a, b):
        return poly(x, coef=a), poly(x, coef=b, offset=np.int32(5)), poly(x)

    x, a, b = whole(8), np.float32([1, 2, 3]), np.float32([4, 5, 6])
    expected = [np.polyval(a[::-1], x), np.polyval(b[::-1], x) + 5, np.ones(8)]
    for _ in range(3):
        assert_array_equal(three(x, a, b), expected)


def test_symbols_change_from_step_to_step():
    x, coefs = whole(8), whole(20, 3)
    ys = jax.lax.map(lambda coef: sum(poly(x + i, coef=coef + i) for i in range(6)), coefs)
    assert_array_equal(ys, [sum(np.polyval(c[::-1] + i, x + i) for i in range(6)) for c in coefs])


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
def test_symbols_work_under_vmap(in_axes, both_plans):
    xs, coefs = whole(4, 8), whole(4, 3)
    args = [full if axis == 0 else full[0] for full, axis in zip((xs, coefs), in_axes, strict=True)]
    ys = jax.vmap(lambda x, coef: poly(x, coef=coef), in_axes)(*args)
    pairs = zip(np.broadcast_to(args[0], (4, 8)), np.broadcast_to(args[1], (4, 3)), strict=True)
    assert_array_equal(ys, [np.polyval(coef[::-1], x) for x, coef in pairs])


def test_a_symbol_may_be_a_struct_in_a_namespace():
    words = np.float32([0, 0, 0, 0, 7, 0])
    assert_array_equal(poly(whole(2), **{"ns::affine": words}), [8, 8])


def test_a_symbol_may_be_a_number_or_a_tuple():
    assert_array_equal(poly(whole(2), coef=(2, 0, 0), offset=3), [5, 5])


@pytest.mark.parametrize(
    ("symbols", "message"),
    [
        ({"coef": np.ones(2, "f")}, "`coef`.*12 bytes.*of 8"),
        ({"coef": np.ones(3, "i")}, r"`coef`.*int32\[3\]"),
        ({"offset": 1.5}, "`offset` is int"),
        ({"folded": np.ones(2, "f")}, "`folded`.*const"),
        ({"ns::affine": {"scale": 1}}, "24 bytes as an array"),
        ({"missing": np.ones(2, "f")}, "missing"),
    ],
)
def test_a_bad_symbol_is_named(symbols, message):
    with pytest.raises(jk.ArgumentError, match=message):
        poly(whole(2), **symbols)


def test_a_field_may_be_a_complex_number_from_a_namespace():
    """NVRTC 12.8 describes such a type by its mangled name."""
    module = jk.Module("""#include <cuda/std/complex>
    struct Wave { cuda::std::complex<float> z; };
    __global__ void k(Wave wave, float* y) { *y = wave.z.imag(); }""")
    assert module.k(1, 1)({"z": 3 + 4j}, jk.out(())) == 4
