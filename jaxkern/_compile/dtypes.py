"""Which C++ types are which NumPy dtypes."""

from __future__ import annotations

import re

from jaxkern._errors import ArgumentError
from jaxkern._types import CType, Kind

_SPELLINGS = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0",
    "complex64": "cuda::std::complex<float>",
    "complex128": "cuda::std::complex<double>",
}
_PYTORCH_SPELLINGS = {
    "float16": "at::Half",
    "bfloat16": "at::BFloat16",
    "float8_e4m3fn": "c10::Float8_e4m3fn",
    "float8_e5m2": "c10::Float8_e5m2",
    "complex64": "c10::complex<float>",
    "complex128": "c10::complex<double>",
}
_DTYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()} | {
    "unsigned": "uint32",
    "__nv_bool": "bool",
    "long": "int64",
    "unsigned long": "uint64",
    "char8_t": "uint8",
    "char16_t": "uint16",
    "char32_t": "uint32",
    "wchar_t": "int32",
    "__half_raw": "float16",
    "_Float16": "float16",
    "float16": "float16",
    "c10::Half": "float16",
    "cutlass::half_t": "float16",
    "__nv_bfloat16_raw": "bfloat16",
    "__bf16": "bfloat16",
    "c10::BFloat16": "bfloat16",
    "c10::Float8_e4m3fn": "float8_e4m3fn",
    "c10::Float8_e5m2": "float8_e5m2",
    "cutlass::bfloat16_t": "bfloat16",
    "cutlass::float_e4m3_t": "float8_e4m3fn",
    "cutlass::float_e5m2_t": "float8_e5m2",
}
_COMPLEX = r"(?:cuda::std|std|thrust|c10|cutlass)(?:::\w+)*::complex<(float|double)>"
_LANES = {
    "char": "signed char",
    "uchar": "unsigned char",
    "ushort": "unsigned short",
    "uint": "unsigned int",
    "ulong": "unsigned long",
    "longlong": "long long",
    "ulonglong": "unsigned long long",
}
_VECTOR = r"(u?(?:char|short|int|long|longlong)|float|double)([1-4])(?:_(?:16|32)a)?"
_OTHER_VECTORS = {
    "dim3": ("unsigned int", 3),
    "__half2": ("__half", 2),
    "__nv_bfloat162": ("__nv_bfloat16", 2),
} | {
    f"__nv_fp8x{count}_{kind}": (f"__nv_fp8_{kind}", count)
    for count in (2, 4)
    for kind in ("e4m3", "e5m2", "e8m0")
}


def spell(dtype: str, *, pytorch: bool = False) -> str:
    """The C++ type of a NumPy dtype's name, as CUDA or else as PyTorch has it."""
    if dtype not in _SPELLINGS:
        raise ArgumentError(
            f"The dtype {dtype} has no C++ type. Cast or bitcast to one of {', '.join(_SPELLINGS)}."
        )
    return _PYTORCH_SPELLINGS.get(dtype, _SPELLINGS[dtype]) if pytorch else _SPELLINGS[dtype]


def classify(name: str, size: int, align: int, otherwise: Kind) -> CType:
    """The type of this full name, which is of the kind `otherwise` if it is no known one."""
    known = _by_name(name, size, align, otherwise)
    bits = re.search(r"\d+", known.dtype or "")
    is_namesake = size and bits and 8 * size != int(bits[0]) * known.count  # as `struct float16`
    return CType(name, otherwise, size, align) if is_namesake else known


def _by_name(name: str, size: int, align: int, otherwise: Kind) -> CType:
    if name in _DTYPES:
        return CType(name, Kind.SCALAR, size, align, dtype=_DTYPES[name])
    if match := re.fullmatch(r"\*\*128-BIT (UN)?SIGNED INTEGER\*\*", name):  # NVRTC's spelling
        return CType("unsigned __int128" if match[1] else "__int128", otherwise, size, align)
    if name == "void":
        return CType(name, Kind.VOID)
    if name == "char":
        return CType(name, Kind.CHAR, 1, dtype="int8")
    if name in ("CUtensorMap", "CUtensorMap_st"):
        return CType("CUtensorMap", Kind.TENSOR_MAP, size, align)
    if match := re.fullmatch(_COMPLEX, name):
        name = re.sub(r"^cuda::std::\w+::", "cuda::std::", name)
        dtype = "complex64" if match[1] == "float" else "complex128"
        return CType(name, Kind.SCALAR, size, align, dtype=dtype)
    lane, count = _OTHER_VECTORS.get(name, ("", 0))
    if match := re.fullmatch(_VECTOR, name):
        lane, count = _LANES.get(match[1], match[1]), int(match[2])
    if count:
        element = _by_name(lane, size // count, size // count, otherwise)
        return CType(name, Kind.VECTOR, size, align, False, element.dtype, element, count)
    return CType(name, otherwise, size, align)
