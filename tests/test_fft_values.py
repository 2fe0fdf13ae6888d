"""jk.fft gives NumPy's values, over kinds, precisions, lengths and norms."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fft_support import assert_close, light, signal, wide

import jaxkern as jk
from jaxkern.fft import Load, Store

typed = jk.Module(r"""
template <class T> __device__ T twice(size_t i, const T* x) {
  T v = x[i];
  if constexpr (__is_class(T)) v.x *= 2, v.y *= 2; else v *= 2;
  return v;
}
template <class T> __device__ void backwards(size_t i, T v, T* y, size_t n) { y[n - 1 - i] = v; }
""")
CTYPES = {"float32": "float", "float64": "double", "complex64": "float2", "complex128": "double2"}
KINDS = ["fft", "ifft", "rfft", "irfft"]


def source(name, shape, bits=32):
    return signal(*shape, dtype=f"float{bits}" if name[0] == "r" else f"complex{2 * bits}")


def check(name, x, *args, load=True, store=True, **kwargs):
    """Compares with NumPy. Both callbacks change the result, so that neither can be skipped."""
    expected = getattr(np.fft, name)(wide(x) * (1 + load), *args, **kwargs)
    dtype = np.finfo(x.dtype).dtype
    dtype = np.promote_types(dtype, np.complex64) if expected.dtype.kind == "c" else dtype
    a = given = jnp.asarray(x)
    if load:
        a = Load(typed.twice[CTYPES[x.dtype.name]], a)
    if store:
        y = jk.out(expected.shape, dtype)
        kwargs["store"] = Store(typed.backwards[CTYPES[dtype.name]], y, expected.size)
        expected = np.flip(expected)
    got = getattr(jk.fft, name)(a, *args, **kwargs)
    assert got.dtype == dtype
    assert_close(got, expected)
    np.testing.assert_array_equal(given, x)  # Inputs are never overwritten.


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_matches_numpy_in_both_precisions(name, bits, x64):
    check(name, source(name, (2, 3, 33 if name == "irfft" else 64), bits))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("ends", ["load", "store", "neither"])
def test_either_callback_may_be_left_out(name, ends):
    check(name, source(name, (3, 21)), load=ends == "load", store=ends == "store")


@pytest.mark.parametrize("name", ["ifft", "rfft", "irfft"])
@pytest.mark.parametrize("n", [1, 2, 45, 127, 1009])
def test_tiny_odd_and_prime_lengths(name, n):
    check(name, source(name, (2, n // 2 + 1 if name == "irfft" else n)), n)


@pytest.mark.parametrize("name", ["fft", "rfft", "irfft"])
def test_lengths_that_take_several_passes(name):
    n = 2**17
    check(name, source(name, (2, n // 2 + 1 if name == "irfft" else n)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "rank"),
    [
        ("fftn", (129, 2**16), 1),
        ("rfftn", (257, 2**16), 1),
        ("rfftn", (16_001, 1009), 1),
        ("ifftn", (129, 256, 256), 2),
        ("irfftn", (129, 256, 257), 2),
        ("rfftn", (3, 128, 256, 192), 3),
    ],
)
def test_indices_stay_global_where_cufft_splits_a_batch(name, shape, rank):
    check(name, source(name, shape), None, tuple(range(-rank, 0)))


@pytest.mark.parametrize(("name", "n"), [("fft", 4099), ("rfft", 8198), ("irfft", 4192)])
def test_lengths_that_cufft_may_refuse_give_the_same_values(name, n):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs its callbacks unfused")
        check(name, source(name, (2, n // 2 + 1 if name == "irfft" else n)), n)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("shape", "axes"), [((3, 6, 10), (1, 2)), ((4, 6, 5), None)])
def test_two_and_three_axes(name, shape, axes):
    check(name + "n", source(name, shape), None, axes)


def test_axes_of_length_one_and_axes_in_any_order():
    check("fftn", signal(2, 6, 1), (1, 8), (2, 1))
    check("irfftn", signal(2, 1, 5), (1, 9), (-2, -1))
    check("irfftn", signal(3, 4, 1), (3, 4, 1), (0, 1, 2))
    check("rfftn", signal(3, 1, 1, dtype=np.float32))


@pytest.mark.parametrize("name", ["fft", "irfft"])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_stores_see_normalised_values(name, norm):
    check(name, source(name, (3, 21)), norm=norm, load=False)


@pytest.mark.parametrize("load", [True, False])
@pytest.mark.parametrize(("name", "n"), [("fft", 32), ("rfft", 7), ("irfft", 8), ("irfft", 35)])
def test_n_pads_and_truncates(name, n, load):
    check(name, source(name, (3, 12)), n, load=load, store=not load)


@pytest.mark.parametrize(("name", "load"), [("rfftn", True), ("irfftn", True), ("ifftn", False)])
def test_s_pads_one_axis_and_truncates_another(name, load):
    check(name, source(name, (2, 5, 7, 6)), (8, 4, 14), (1, 2, 3), "ortho", load=load)


@pytest.mark.parametrize("n", [16, 2048, 2**16])
def test_irfft_ignores_the_imaginary_parts_that_numpy_ignores(n):
    x = signal(2, n // 2 + 1)
    x[:, [0, -1]] += 50j
    check("irfft", x, store=False)
    check("irfft", x, load=False, store=False)


def test_a_real_load_feeds_a_complex_transform():
    x = signal(3, 20, dtype=np.float32)
    assert_close(jk.fft.fft(Load(light.real, x)), np.fft.fft(wide(x)))


@pytest.mark.parametrize("dtype", [np.int16, np.float16, np.bool_])
def test_other_dtypes_are_promoted(dtype):
    x = (signal(3, 20, dtype=np.float32) * 9).astype(np.int16).astype(dtype)
    got = jk.fft.fft(x, store=Store(light.keep, jk.out(x.shape, jnp.complex64)))
    assert_close(got, np.fft.fft(wide(x)))


@pytest.mark.parametrize("name", KINDS)
def test_without_callbacks_any_axes_work(name):
    x = source(name, (4, 3, 2, 5, 6))
    check(name, x, 7, 0, "forward", load=False, store=False)
    check(name + "n", x, None, (3, 0), load=False, store=False)
    check(name + "n", x, load=False, store=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "n", "norm"),
    [
        ("ifft", None, None),
        ("ifft", None, "forward"),
        ("rfft", 1500, "ortho"),
        ("irfft", 2048, None),
    ],
)
def test_large_transforms_without_callbacks_are_fused_too(name, n, norm):
    x = source(name, (2048, 1024))
    check(name, x, n, norm=norm, load=False, store=False)
    assert (
        "jaxkern_fft"
        in jax.jit(lambda x: getattr(jk.fft, name)(x, n, norm=norm)).lower(x).as_text()
    )


def test_large_transforms_without_callbacks_take_any_length_silently():
    check("irfft", signal(256, 4100), 8198, load=False, store=False)


def test_an_empty_batch_gives_empty_results_and_fills():
    x = jnp.zeros((0, 8), jnp.float32)
    assert jk.fft.rfft(Load(light.real, x)).shape == (0, 5)
    filled = jk.fft.rfft(x, store=Store(light.power, jk.out(2, fill=3)))
    np.testing.assert_array_equal(filled, [3, 3])
    each = jax.vmap(lambda row: jk.fft.rfft(row, store=Store(light.power, jk.out(5))))
    assert each(x).shape == (0, 5)


def test_an_empty_signal_padded_to_a_length_gives_zeros():
    got = jk.fft.rfft(Load(light.real, jnp.zeros((2, 0))), 8)
    np.testing.assert_array_equal(got, np.zeros((2, 5)))
