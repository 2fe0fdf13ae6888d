"""Builds the Tile kernels of the tests and benchmarks, for a GPU machine without the toolchain.

python -m scripts.prebuild_tile FOLDER [ARCH]     # with the extra `tile`; needs no GPU
export JAXKERN_TILE_FOLDER=FOLDER                 # on the GPU machine, after copying it
python -m pytest tests/test_tile_gpu.py && python -m benchmarks tile
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from examples import tile_matmul

SOURCE = r"""
#include <cuda_tile.h>
namespace ct = cuda::tiles;
using namespace ct::literals;

extern "C" __tile_global__ void add(const float* a, const float* b, float* c, int n) {
  auto in_tiles = ct::shape<256>{};
  ct::partition_view left{ct::tensor_span{a, ct::extents{n}}, in_tiles};
  ct::partition_view right{ct::tensor_span{b, ct::extents{n}}, in_tiles};
  ct::partition_view out{ct::tensor_span{c, ct::extents{n}}, in_tiles};
  auto i = ct::bid().x;
  out.store_masked(left.load_masked(i) + right.load_masked(i), i);
}

template <class T, int WIDTH>
__tile_global__ void softmax(const T* x, T* y, int rows, int columns) {
  ct::partition_view in{ct::tensor_span{x, ct::extents{rows, columns}}, ct::shape<1, WIDTH>{}};
  ct::partition_view out{ct::tensor_span{y, ct::extents{rows, columns}}, ct::shape<1, WIDTH>{}};
  auto row = in.load_masked(ct::view_padding_negative_inf_t{}, ct::bid().x, 0);
  auto powers = ct::exp(row - ct::reduce_max(row, 1_ic));
  out.store_masked(powers / ct::sum(powers, 1_ic), ct::bid().x, 0);
}
"""
cu = jk.Module(SOURCE)

TESTED = [{"tile": (128, 128, 64), "ctas": ctas, "occupancy": 1} for ctas in (1, 2)]
TUNED = [
    dict(zip(tile_matmul.CHOICES, values, strict=True))
    for values in itertools.product(*tile_matmul.CHOICES.values())
    if tile_matmul.fits(*values)
]


def add(a: jax.Array, b: jax.Array, module: jk.Module = cu) -> jax.Array:
    return module.add(-(-a.size // 256))(a, b, jk.out(a), a.size)


def softmax(x: jax.Array, module: jk.Module = cu) -> jax.Array:
    return module.softmax[x.dtype, 1024](len(x))(x, jk.out(x), *x.shape)


def matmul_and_gradients(a: jax.Array, b: jax.Array, g: jax.Array, **config: Any) -> Any:
    value, back = jax.vjp(lambda a, b: tile_matmul.matmul(a, b, **config), a, b)
    return value, *back(g)


EXPORTED = {
    add: [jax.ShapeDtypeStruct((1000,), jnp.float32)] * 2,
    softmax: [jax.ShapeDtypeStruct((37, 781), jnp.float32)],
    matmul_and_gradients: [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(300, 203), (203, 139), (300, 139)]
    ],
}


def build(folder: Path, configs: Iterable[dict[str, Any]]) -> None:
    """Writes a cubin for each kernel and each of the matmul's `configs`, and the exports."""
    kernels = {"add": cu.add, "softmax": cu.softmax[jnp.float32, 1024]}
    for config in configs:
        arguments = _template_arguments(**config)
        kernels[_matmul_name(arguments)] = tile_matmul.cu.matmul[jnp.bfloat16, *arguments]
    folder.mkdir(parents=True, exist_ok=True)
    for name, kernel in kernels.items():
        (folder / f"{name}.cubin").write_bytes(kernel.cubin)
    for function, shapes in EXPORTED.items():
        export = jax.export.export(
            jax.jit(function), platforms=["cuda"], disabled_checks=jk.export_checks()
        )
        (folder / f"{function.__name__}.export").write_bytes(export(*shapes).serialize())


def load_matmul(folder: Path, **config: Any) -> jk.Module:
    path = folder / f"{_matmul_name(_template_arguments(**config))}.cubin"
    return jk.load(path, declarations=tile_matmul.SOURCE)


def _template_arguments(tile: Sequence[int], ctas: int, occupancy: int) -> list[int]:
    return [*tile, ctas, occupancy]


def _matmul_name(arguments: Sequence[int]) -> str:
    return "-".join(["matmul", *map(str, arguments)])


def has_toolchain() -> bool:
    try:
        return bool(cu.add.signature)
    except jk.ToolchainError:
        return False


def obtain(empty: Path, configs: Iterable[dict[str, Any]]) -> Path | None:
    """The folder: built in `empty` if this machine can, else the one that was brought, if any."""
    if has_toolchain():
        build(empty, configs)
        return empty
    brought = os.environ.get("JAXKERN_TILE_FOLDER")
    return Path(brought) if brought else None


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with jk.options(arch=(*sys.argv, "sm_90a")[2]):
        build(Path(sys.argv[1]), TESTED + TUNED)
