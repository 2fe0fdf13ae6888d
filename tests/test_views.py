"""An array fits an accessor, a TensorInfo, a span or an mdspan: view(i, j) is array[i, j]."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk

torch = jk.Module(r"""
#include <torch/extension.h>
#include <ATen/cuda/detail/TensorInfo.cuh>
using namespace at::cuda::detail;
template <class T, size_t N> using View = torch::PackedTensorAccessor32<T, N>;

template <class T> __global__ void accessors(const View<T, 2> x, View<T, 2> y) {
  for (int j = threadIdx.x; j < x.size(1); j += blockDim.x)
    y[blockIdx.x][j] += x[blockIdx.x][j] * x[blockIdx.x][j];
}
template <class T, class Index>
__global__ void infos(const TensorInfo<const T, Index> x, TensorInfo<T, Index> y) {
  Index n = blockIdx.x * x.sizes[x.dims - 1] + threadIdx.x;
  T value = x.data[IndexToOffset<const T, Index, -1>::get(n, x)];
  y.data[IndexToOffset<T, Index, -1>::get(n, y)] += value * value;
}
template <class T> struct Product { View<const T, 2> factors[2]; View<T, 2> y; };
template <class T> __global__ void fields(Product<T> p) {
  int i = blockIdx.x, j = threadIdx.x;
  p.y[i][j] += p.factors[0][i][j] * p.factors[1][i][j];
}
template <class T, size_t N> __global__ void strides(View<const T, N> x, int* y) {
  for (int i = 0; i < N; ++i) y[i] = x.stride(i);
}
__global__ void vectors(View<const float4, 1> x, float* y) {
  *y = x.size(0) ? x[x.size(0) - 1].y : -1;
}
__global__ void reference(const View<const float, 1>& x, float* y) { *y = x[0]; }
""")
standard = jk.Module(r"""
#include <cuda/std/mdspan>
#include <cuda/std/span>
using namespace cuda::std;
using Columns = layout_left;
using Rows2 = extents<short, 2, dynamic_extent>;
struct Target { mdspan<float, Rows2, Columns> y; };

template <class T, class Extents>
__global__ void spans(mdspan<const T, Extents> a, mdspan<const T, Rows2, Columns> b,
                      mdspan<const T, dextents<int, 2>, layout_stride> c, span<const T> flat,
                      span<const T, 6> fixed, Target to) {
  int i = blockIdx.x, j = threadIdx.x, n = i * a.extent(1) + j;
  to.y(i, j) += a(i, j) * b(i, j) + c(i, j) * flat[flat.size() - 6 + n] - fixed[n] * fixed[n];
}""")
X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)

ADD_SQUARES = {
    "accessor": lambda x, y: torch.accessors(2, 2)(jk.const(x), y),
    "TensorInfo": lambda x, y: torch.infos(2, 3)(x, y),
    "in a struct": lambda x, y: torch.fields(2, 3)({"factors": (x, x), "y": y}),
    "span and mdspan": lambda x, y: standard.spans(2, 3)(x, x, x, x, x, {"y": y}),
}
each_view = pytest.mark.parametrize("add_squares", ADD_SQUARES.values(), ids=ADD_SQUARES)


@each_view
def test_a_view_takes_an_input_and_each_kind_of_output(add_squares):
    for x in X, jnp.asarray(X), jnp.asarray(-2 * X), np.asfortranarray(X):
        assert_array_equal(add_squares(x, jk.inout(x)), x + x * x)
    for fill in 7, X[0], jnp.asarray(X[:, :1]):
        assert_array_equal(add_squares(X, jk.out(X, fill=fill)), fill + X * X)


@each_view
def test_a_view_sees_one_example_under_vmap(add_squares, both_plans):
    batch = jnp.stack([X, -2 * X, X + 1], axis=1)
    got = jax.vmap(lambda x: add_squares(x, jk.inout(X)), in_axes=1, out_axes=1)(batch)
    assert_array_equal(got, X[:, None] + batch * batch)


@each_view
def test_gradients_pass_through_a_view(add_squares):
    gradients = jax.grad(lambda x, y: (X * add_squares(x, jk.inout(y))).sum(), (0, 1))(X + 1, X)
    assert_array_equal(gradients, (2 * (X + 1) * X, X))


def test_the_rank_is_deduced():
    assert torch.strides(1, 1)(jnp.ones((2, 3, 4), jnp.int8), jk.out(3)).tolist() == [12, 4, 1]


@pytest.mark.parametrize(
    ("x", "expected"),
    [(np.arange(8, dtype=np.float32), 5), (np.float32(np.arange(12).reshape(3, 4)), 9), (None, -1)],
)
def test_a_view_counts_whole_vectors(x, expected):
    assert torch.vectors(1, 1)(x, jk.out(())) == expected


def test_a_dict_of_only_the_pointer_takes_its_sizes_from_the_array():
    assert_array_equal(torch.infos(2, 3)({"data": X}, {"data": jk.inout(X)}), X + X * X)


def test_traced_sizes_keep_the_arrays_strides():
    def corner(columns):
        x = {"data_": jk.const(X), "sizes_": (2, columns)}
        return torch.accessors(2, 2)(x, jk.out(X, fill=0))

    assert_array_equal(jax.jit(corner)(2), X * X * [1, 1, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch.accessors(2, 2)(X, jk.out(X)), "`x`, is not const"),
        (
            lambda: torch.accessors(2, 2)(jk.const(X[0]), jk.out(X)),
            r"float32\[3\].\s+It has rank 2",
        ),
        (lambda: torch.accessors(2, 2)(jk.const(X), jk.out((2**16, 2**15))), "count only to"),
        (lambda: torch.accessors(2, 2)(jk.const(X), jk.out(X, np.int32)), "int32 according to `y`"),
        (lambda: torch.infos(1, 1)(X.reshape(6, *[1] * 25), jk.out(X)), "more than 25 axes"),
        (lambda: torch.vectors(1, 1)(np.zeros((2, 8), "f4"), jk.out(())), "It has rank 1"),
        (lambda: torch.vectors(1, 1)(np.zeros(4, "i4"), jk.out(())), "float4, but got int32"),
        (lambda: torch.reference(1, 1)(X, jk.out(())), "take the accessor by value"),
        (lambda: spans(b=X.T), r"fixes the sizes \(2, any\)"),
        (lambda: spans(fixed=X[0]), r"fixes the sizes \(6\)"),
        (lambda: spans(to={"y": jk.out((2, 2**14))}), "short count only to 32767"),
        (lambda: spans(flat=jk.out(X)), "cannot write"),
    ],
)
def test_an_array_that_does_not_fit_a_view_is_refused(call, message):
    with pytest.raises(jk.ArgumentError, match=message):
        jax.eval_shape(call)


def spans(**changed):
    arguments = {"a": X, "b": X, "c": X, "flat": X, "fixed": X, "to": {"y": jk.out(X)}}
    return standard.spans(2, 3)(**arguments | changed)


def test_strides_follow_sizes_that_change_between_calls():
    def squares(*sizes):
        return torch.accessors(2, 1)({"data_": jk.const(X), "sizes_": sizes}, jk.out(X, fill=0))

    for sizes in (2, 1), (2, 2), (1, 3), (2, 3):  # Corners, which keep the array's strides.
        assert squares(*sizes)[1, 0] == 16
    with pytest.warns(UserWarning, match="reshaped and not transposed"):
        assert squares(3, 2)[1, 0] == 9
