"""Other ways to run `x + 1` from JAX. Each route builds its kernel and returns a function of x."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

SIZE, BLOCK = 1024, 256
Route = Callable[[], Callable[[jax.Array], jax.Array]]

ADD_ONE = """
__global__ void add_one(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + 1;
}
"""


def like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def handwritten(name: str, kernel: str, inputs: list[str], launch: str) -> None:
    """Builds and registers an FFI handler with graph capture, which runs `launch` to write `y`."""
    parameters = "".join(f"Buffer<F32> {x}, " for x in inputs)
    source = f"""
        #include <xla/ffi/api/ffi.h>
        using namespace xla::ffi;
        {kernel}
        static Error Run(cudaStream_t stream, {parameters}ResultBuffer<F32> y) {{
          {launch};
          return Error::Success();
        }}
        XLA_FFI_DEFINE_HANDLER_SYMBOL(Entry, Run,
            Ffi::Bind().Ctx<PlatformStream<cudaStream_t>>(){".Arg<Buffer<F32>>()" * len(inputs)}
                .Ret<Buffer<F32>>(),
            {{Traits::kCmdBufferCompatible}});
    """
    arch = "sm_" + jax.devices()[0].compute_capability.replace(".", "")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{name}.so")
        library.with_suffix(".cu").write_text(source)
        flags = [f"-arch={arch}", "-std=c++17", "-O3", "-w", "--shared", "-Xcompiler=-fPIC"]
        files = [f"-I{jax.ffi.include_dir()}", f"-o={library}", library.with_suffix(".cu")]
        subprocess.run(["nvcc", *flags, *files], check=True)
        handler = jax.ffi.pycapsule(ctypes.CDLL(str(library)).Entry)
    jax.ffi.register_ffi_target(name, handler, platform="CUDA")


def jaxkern(addend: int = 1) -> Callable[[jax.Array], jax.Array]:
    import jaxkern as jk

    cu = jk.Module(ADD_ONE.replace("+ 1", f"+ {addend}"))
    return lambda x: cu.add_one(threads=x.size)(x, jk.out(x), x.size)


@functools.cache
def jax_ffi() -> Callable[[jax.Array], jax.Array]:
    launch = (
        "int n = x.element_count();"
        "add_one<<<(n + 255) / 256, 256, 0, stream>>>(x.typed_data(), y->typed_data(), n)"
    )
    handwritten("add_one", ADD_ONE, ["x"], launch)
    return lambda x: jax.ffi.ffi_call("add_one", like(x))(x)


def pallas_triton(addend: int = 1) -> Callable[[jax.Array], jax.Array]:
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    def kernel(source: Any, target: Any) -> None:
        target[...] = source[...] + addend

    tile = pallas.BlockSpec((BLOCK,), lambda i: (i,))
    settings = {"in_specs": [tile], "out_specs": tile, "compiler_params": triton.CompilerParams()}
    return lambda x: pallas.pallas_call(kernel, like(x), grid=(x.size // BLOCK,), **settings)(x)


def jax_tvm_ffi() -> Callable[[jax.Array], jax.Array]:
    import jax_tvm_ffi
    import tvm_ffi.cpp

    if "CUDA_HOME" not in os.environ:  # It would guess the toolkit from nvcc's path.
        steps = subprocess.run(["nvcc", "--dryrun", "-c", "k.cu"], capture_output=True, text=True)
        os.environ["CUDA_HOME"] = re.findall(r"\bTOP=(.*)", steps.stderr)[0]
    wrapper = """
        void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
          void* stream = TVMFFIEnvGetStream(kDLCUDA, x.device().device_id);
          add_one<<<(x.numel() + 255) / 256, 256, 0, cudaStream_t(stream)>>>(
              (const float*)x.data_ptr(), (float*)y.data_ptr(), x.numel());
        }
    """
    with tempfile.TemporaryDirectory() as folder:
        module = tvm_ffi.cpp.load_inline(
            "add_one", cuda_sources=ADD_ONE + wrapper, functions=["run"], build_directory=folder
        )
    jax_tvm_ffi.register_ffi_target(
        "tvm_add_one", module.run, platform="gpu", allow_cuda_graph=True
    )
    return lambda x: jax.ffi.ffi_call("tvm_add_one", like(x))(x)


def cupy_callback() -> Callable[[jax.Array], jax.Array]:
    import cupy
    from jax.experimental.buffer_callback import buffer_callback

    kernel = cupy.RawKernel(f'extern "C" {ADD_ONE}', "add_one")

    def callback(context: Any, y: Any, x: Any) -> None:
        addresses = [cupy.uint64(b.__cuda_array_interface__["data"][0]) for b in (x, y)]
        with cupy.cuda.ExternalStream(context.stream):
            kernel((SIZE // BLOCK,), (BLOCK,), (*addresses, cupy.int32(SIZE)))

    return lambda x: buffer_callback(callback, like(x))(x)


def installed() -> dict[str, Route]:
    """The peers that can run here, by name."""
    has_nvcc = shutil.which("nvcc") is not None
    peers = [
        ("jax.ffi by hand", jax_ffi, has_nvcc),
        ("Pallas on Triton", pallas_triton, importlib.util.find_spec("jaxlib.triton")),
        ("jax-tvm-ffi", jax_tvm_ffi, has_nvcc and importlib.util.find_spec("jax_tvm_ffi")),
        ("CuPy in a callback", cupy_callback, importlib.util.find_spec("cupy")),
    ]
    return {name: route for name, route, available in peers if available}
