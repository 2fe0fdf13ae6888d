"""What a callback of jk.fft may declare and be given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fft_support import assert_close, light, signal, wide
from support import cuda_hlo

import jaxkern as jk
from jaxkern.fft import Load, Store

cu = jk.Module(r"""
__device__ float frame(size_t i, const short* pcm, const float* window, int hop) {
  return pcm[i / 16 * hop + i % 16] * window[i % 16];
}
__device__ short raw(int i, const short* pcm, const short* extra) {
  return pcm[i] + (extra ? extra[i] : 0);
}
__device__ float ramp(unsigned i) { return i; }
__device__ float scalars(size_t i, double a, long long b, bool c, unsigned char d) {
  return (i == 0) * a + (i == 1) * b + (i == 2) * c + (i == 3) * d;
}
__device__ void peaks(size_t i, const float2& v, float least, int* count, float2* spare,
                      char* loud) {
  spare[i] = v;
  loud[i] = hypotf(spare[i].x, spare[i].y) > least;
  if (loud[i]) atomicAdd(count + i / 9, 1);
}
struct Mix { char mode; float weights[70]; const float* x; float2 shift; };
__device__ float2 mixed(size_t i, const Mix& mix) {
  return make_float2(mix.x[i] * mix.weights[69] + mix.shift.x, mix.mode * mix.shift.y);
}
namespace dsp { template <class T> __device__ T read(size_t i, const T* x) { return x[i]; } }
__device__ float unchecked(size_t i, const float* x) { return x[i + 1]; }
""")

# As CuPy and cuFFT's manual write them.
legacy = jk.Module(r"""
__device__ cufftComplex convert(void* dataIn, size_t offset, void* callerInfo, void* sharedPtr) {
  cufftComplex x;
  x.x = ((char*)dataIn)[offset] / 127.f;
  x.y = callerInfo ? ((float*)callerInfo)[offset] : 0;
  return x;
}
__device__ cufftCallbackLoadC d_loadCallbackPtr = convert;

extern "C" __device__ void multiply(void* dataOut, unsigned long long offset, cufftComplex element,
                                    void* callerInfo, void*) {
  ((cufftComplex*)dataOut)[offset] = cuCmulf(element, ((cufftComplex*)callerInfo)[offset % 8]);
}
""")

PCM = (signal(64, dtype=np.float32) * 3000).astype(np.int16)


def test_a_load_frames_and_windows_int16():
    window = np.hanning(16).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(PCM, 16)[::4]
    got = jk.fft.rfft(Load(cu.frame, PCM, hop=4, window=window, shape=frames.shape))
    assert_close(got, np.fft.rfft(frames * wide(window)))


def test_a_load_may_return_integers_and_take_a_null_pointer():
    assert_close(jk.fft.rfft(Load(cu.raw, PCM, None)), np.fft.rfft(wide(PCM)))


def test_a_load_needs_no_array():
    assert_close(jk.fft.fft(Load(cu.ramp, shape=(2, 8))), np.fft.fft(np.arange(16.0).reshape(2, 8)))


def test_static_and_traced_scalars_convert_as_for_a_launch():
    def f(*values):
        return jk.fft.rfft(Load(cu.scalars, *values, shape=4))

    assert_close(f(1.5, -7, True, 200), np.fft.rfft([1.5, -7, 1, 200]))
    traced = jax.jit(f)(jnp.bfloat16(2.5), jnp.int32(-9), jnp.int32(256), jnp.int32(259))
    assert_close(traced, np.fft.rfft([2.5, -9, 1, 3]))


def test_a_store_returns_outputs_of_any_shape_and_dtype():
    x = signal(3, 16, dtype=np.float32)
    outputs = jk.out(3, fill=0), jk.scratch((3, 9), jnp.complex64), jk.out((3, 9))
    count, loud = jk.fft.rfft(x, store=Store(cu.peaks, 3.5, *outputs))
    expected = np.abs(np.fft.rfft(wide(x))) > 3.5
    assert (count.dtype, loud.dtype) == (jnp.int32, jnp.int8)
    np.testing.assert_array_equal(loud, expected)
    np.testing.assert_array_equal(count, expected.sum(1))


@pytest.mark.parametrize("shape", [(2, 8), (2, 2**16)])
def test_an_inout_keeps_its_values_until_the_store_runs(shape):
    x, y = signal(*shape), jnp.asarray(signal(*shape, seed=1))
    assert_close(jk.fft.fft(x, store=Store(light.add, jk.inout(y))), np.fft.fft(wide(x)) + wide(y))
    np.testing.assert_array_equal(y, signal(*shape, seed=1))


def test_a_large_struct_holds_numbers_and_a_batched_array():
    def f(x):
        mix = {"mode": 3, "weights": tuple(range(70)), "x": x, "shift": (1, 2)}
        return jk.fft.fft(Load(cu.mixed, mix))

    x = signal(2, 3, 8, dtype=np.float32)
    assert_close(jax.vmap(f)(x), np.fft.fft(wide(x) * 69 + 1 + 6j))


def test_template_types_are_deduced_from_the_arrays():
    for x in (PCM, signal(2, 8, dtype=np.float32).astype(jnp.bfloat16)):
        assert_close(jk.fft.fft(Load(cu["dsp::read"], x)), np.fft.fft(wide(x)))


@pytest.mark.gpu
def test_values_may_be_of_a_complex_class():
    module = jk.Module(r"""
    #include <cuda/std/complex>
    using C = cuda::std::complex<float>;
    __device__ C load(size_t i, const C* x) { return conj(x[i]); }
    __device__ void store(size_t i, C v, C a, C* y) { y[i] = a * v; }""")
    x = signal(2, 8)
    got = jk.fft.fft(Load(module.load, x), store=Store(module.store, jnp.array(2j), jk.out(x)))
    assert_close(got, 2j * np.fft.fft(wide(x).conj()))


def test_callbacks_written_for_cufft_work_unchanged():
    x, h = (PCM // 100).astype(np.int8).reshape(8, 8), signal(8)
    got = jk.fft.fft(Load(legacy.convert, x), store=Store(legacy.multiply, h))
    assert_close(got, np.fft.fft(x / 127) * h)


def test_callbacks_written_for_cufft_see_one_example_under_vmap():
    def f(x, info, h):
        store = Store(legacy.multiply, jk.out(16), callerInfo=h)
        return jk.fft.fft(Load(legacy.convert, x, info, shape=(2, 8)), store=store)

    x, h = (PCM // 100).astype(np.int8).reshape(4, 16), signal(4, 8)
    info = signal(16, dtype=np.float32)
    expected = np.fft.fft((x / 127 + 1j * info).reshape(4, 2, 8)) * h[:, None]
    assert_close(jax.vmap(f, (0, None, 0))(x, info, h), expected.reshape(4, 16))


def test_callbacks_may_have_the_names_that_cufft_looks_for():
    module = jk.Module(r"""
    #include <cufftXt.h>
    typedef unsigned long long Offset;
    __device__ cufftReal cufftJITCallbackLoadReal(void* x, Offset i, void*, void*) {
      return -((cufftReal*)x)[i];
    }
    __device__ void cufftJITCallbackStoreComplex(void* y, Offset i, cufftComplex v, void*, void*) {
      ((cufftComplex*)y)[i] = cuConjf(v);
    }""")

    def f(x):
        store = Store(module.cufftJITCallbackStoreComplex)
        return jk.fft.rfft(Load(module.cufftJITCallbackLoadReal, x), store=store)

    x = signal(2, 8, dtype=np.float32)
    assert "jaxkern_fft" in cuda_hlo(f, x)
    assert_close(f(x), -np.fft.rfft(wide(x)).conj())


def test_two_modules_keep_their_own_helpers_of_equal_name():
    both = jk.Module(r"""
    #include <cuComplex.h>
    __device__ float table[1] = {GAIN};
    inline __device__ __noinline__ float gain() { return GAIN; }
    __device__ int min(int a, int b, int c) { return min(a, min(b, c)); }
    __device__ float load(size_t i, const float* x) { return gain() * table[0] * x[i]; }
    __device__ void store(size_t i, cuComplex v, float* y) {
      y[i] = min(gain() * table[0], 99.f) * cuCabsf(v);
    }""")
    x = signal(2, 8, dtype=np.float32)
    load, store = both.define(GAIN=2).load, both.define(GAIN=1.5).store
    got = jk.fft.rfft(Load(load, x), store=Store(store, jk.out((2, 5))))
    assert_close(got, 9 * np.abs(np.fft.rfft(wide(x))))


@pytest.mark.parametrize("shape", [(2, 8), (2, 4, 8)], ids=["one kernel", "several"])
def test_a_load_and_a_store_share_c_names_and_global_helpers(shape):
    module = jk.Module(r"""
    #include <cuda_fp16.h>
    __device__ float rounded(float x) { return __half2float(__float2half(x)); }
    extern "C" {
    __constant__ float two = 2;
    __device__ float doubled(float x) { return two * x; }
    __device__ float load(size_t i, const float* x) { return doubled(::rounded(x[i])); }
    }
    __global__ void beside(float* y) { *y = 1; }  // On a GPU, failing to link would warn.
    extern "C" __device__ void store(size_t i, float2 v, float* y) { y[i] = doubled(v.y); }""")

    def f(x):
        store = Store(module.store, jk.out(shape))
        return jk.fft.fftn(Load(module.load, x), shape[1:], store=store)

    x = signal(*shape, dtype=np.float32)
    assert "jaxkern_fft" in cuda_hlo(f, x)
    expected = np.fft.fftn(wide(x.astype(np.float16)), axes=range(1, len(shape)))
    assert_close(f(x), 4 * expected.imag)


def test_the_users_macros_do_not_disturb_the_generated_code():
    names = dict.fromkeys(["T", "N", "i", "v", "value", "size", "type", "data", "block"], 1)
    module = jk.Module("__device__ float one(size_t) { return N; }", defines=names)
    assert_close(jk.fft.rfft(Load(module.one, shape=4), 6), np.fft.rfft(np.ones(4), 6))


def test_truncation_reaches_indices_past_32_bits():
    module = jk.Module("__device__ float load(size_t i) { return (i >> 32) + i % 4; }")
    got = jk.fft.rfft(Load(module.load, shape=(3, 2**33)), 4)
    assert_close(got, np.fft.rfft(np.arange(3.0)[:, None] * 2 + np.arange(4)))


@pytest.mark.gpu
def test_transforms_of_more_than_2_to_the_32_elements_need_no_memory():
    module = jk.Module(r"""
    __device__ float load(size_t i) { return i >> 30; }
    __device__ void store(size_t i, float2 v, float* y) {
      if (i % (1 << 30) == 0) y[i >> 30] = v.x;
    }
    """)
    got = jk.fft.fft(Load(module.load, shape=(5 << 20, 1024)), store=Store(module.store, jk.out(5)))
    assert_close(got, np.arange(5.0) * 1024)


@pytest.mark.cpu
def test_the_cpu_catches_a_callback_that_reads_out_of_bounds():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)unchecked.*`x`"):
        jk.fft.rfft(Load(cu.unchecked, jnp.ones(8))).block_until_ready()
