"""Makes a kernel read scalar parameters from device memory, converting them as C++ would.

    .entry k(.param .f32 a)             .entry k(.param .f32 a, .param .u64 p)
                                          ld.param.u64 %p, [p];
                                          ld.global.nc.s32 %n, [%p];
      ld.param.f32 %f, [a];               cvt.rn.f32.s32 %f, %n;

The conversions assemble for every architecture, so narrow floats are rounded with integers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxkern._ptx.builder import Builder, literal
from jaxkern._ptx.ir import Address, Module, Register
from jaxkern._ptx.passes.kernel import Unrewritable, with_parameters
from jaxkern._ptx.passes.parameters import Patch, patched, read_parameter

_INTEGERS = {
    "bool": "u8",
    **{f"int{bits}": f"s{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
_FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_SIGN = 0x80000000


class _Fp8(NamedTuple):
    mantissa: int
    bias: int
    largest: float


_FP8 = {"float8_e4m3fn": _Fp8(3, 7, 448.0), "float8_e5m2": _Fp8(2, 15, 57344.0)}


class _Number(NamedTuple):
    """An exact value, in the narrowest of six types that holds it."""

    register: Register
    type: str  # s32, u32, f32, s64, u64 or f64

    @property
    def bits(self) -> int:
        return int(self.type[1:])


class TracedScalar(NamedTuple):
    """A number in a parameter that is loaded from device memory. The types are names of dtypes."""

    parameter: int
    source: str
    target: str
    offset: int = 0
    start: int = 0  # the bytes from the pointer to the value


def load_scalars(module: Module, symbol: str, scalars: Sequence[TracedScalar]) -> Module:
    """The kernel with one more parameter for each scalar: a pointer to its value."""
    entry, pointers = with_parameters(module, module.entry(symbol), len(scalars))
    code, patches = Builder(), []
    for scalar, pointer in zip(scalars, pointers, strict=True):
        parameter = entry.parameters[scalar.parameter]
        address = code.value(64, "cvta.to.global.u64", read_parameter(code, pointer, 0, 8))
        parts = _load_converted(code, Address(address, scalar.start), scalar.source, scalar.target)
        if scalar.offset + sum(size for size, _ in parts) > parameter.size:
            raise Unrewritable(
                f"`{parameter.name}` has {parameter.size} bytes, too few for {scalar.target}"
            )
        for index, (size, part) in enumerate(parts):
            patches.append(Patch(parameter, scalar.offset + index * size, size, part))
    return module.with_functions(patched(module, entry, code, patches))


def _load_converted(
    code: Builder, address: Address, source: str, target: str
) -> list[tuple[int, Register]]:
    """The bytes and the 64-bit register of each part of the result: two if it is complex."""
    if source in _COMPLEX and target not in _COMPLEX:
        raise Unrewritable(f"C++ does not convert {source} to {target}")
    source_part, target_part = _COMPLEX.get(source, source), _COMPLEX.get(target, target)
    parts = [_load_part(code, address, source_part, target_part)]
    if source in _COMPLEX:
        imaginary = address._replace(offset=address.offset + _size(source_part))
        parts.append(_load_part(code, imaginary, source_part, target_part))
    elif target in _COMPLEX:
        parts.append(code.value(64, "mov.b64", 0))
    return [(_size(target_part), part) for part in parts]


def _size(dtype: str) -> int:
    if dtype in _INTEGERS:
        return int(_INTEGERS[dtype][1:]) // 8
    if dtype not in _FLOATS and not dtype.startswith("float8_"):
        raise Unrewritable(f"a scalar of {dtype} cannot be read on the device")
    return _FLOATS.get(dtype, 1)


def _load_part(code: Builder, address: Address, source: str, target: str) -> Register:
    kind = _INTEGERS.get(source, f"u{8 * _size(source)}")
    if source == target or (source in _INTEGERS and target in _INTEGERS and target != "bool"):
        return code.value(64, f"ld.global.nc.{kind}", address)
    bits = max(32, 8 * _size(source))
    raw = code.value(bits, f"ld.global.nc.{kind}", address)
    if source in _INTEGERS:
        number = _Number(raw, f"{kind[0]}{bits}")
    else:
        number = _Number(_widen(code, raw, source), f"f{bits}")
    if target == "float64":
        return _rounded(code, number, "f64")
    return code.value(64, "cvt.u64.u32", _narrow(code, number, source, target))


def _widen(code: Builder, raw: Register, source: str) -> Register:
    """A float of any format as one of at least 32 bits."""
    if source in ("float32", "float64"):
        return raw
    if source == "bfloat16":
        return code.value(32, "shl.b32", raw, 16)
    if source == "float16":
        return code.value(32, "cvt.f32.f16", code.value(16, "cvt.u16.u32", raw))
    if source == "float8_e5m2":
        return _widen(code, code.value(32, "shl.b32", raw, 8), "float16")
    if source != "float8_e4m3fn":
        raise Unrewritable(f"{source} is not converted on the device: cast it first")
    # With its exponent in the low four bits of a float16's, it reads 256 times too small.
    magnitude = code.value(32, "and.b32", raw, 0x7F)
    sign = code.value(32, "shl.b32", code.value(32, "and.b32", raw, 0x80), 8)
    half = _widen(code, code.value(32, "mad.lo.u32", magnitude, 128, sign), "float16")
    value = code.value(32, "mul.rn.f32", half, literal(256.0))
    is_nan = code.value(1, "setp.eq.u32", magnitude, 0x7F)
    return code.value(32, "selp.b32", 0x7FFFFFFF, value, is_nan)


def _narrow(code: Builder, number: _Number, source: str, target: str) -> Register:
    """The bits of the number as a `target`, in 32."""
    if target == "bool":
        test, zero = ("neu", literal(0, number.bits)) if number.type[0] == "f" else ("ne", 0)
        is_true = code.value(1, f"setp.{test}.{number.type}", number.register, zero)
        return code.value(32, "selp.b32", 1, 0, is_true)
    if target == "float32":
        return _rounded(code, number, "f32")
    if target == "float16":
        return code.value(32, "cvt.u32.u16", _rounded(code, number, "f16"))
    if target != "bfloat16" and target not in _FP8:
        raise Unrewritable(f"{source} is not converted to {target} on the device: cast it first")
    single = _rounded_to_odd(code, number)
    if target == "bfloat16":
        result, nan = _shift_to_even(code, single, 16), 0x7FFF
    else:
        result, nan = _to_fp8(code, single, _FP8[target]), 0x7F
    return code.value(32, "selp.b32", nan, result, code.value(1, "setp.nan.f32", single, single))


def _rounded(code: Builder, number: _Number, kind: str, mode: str = "rn") -> Register:
    if number.type == kind:
        return number.register
    rounding = "" if (number.type, kind) == ("f32", "f64") else f".{mode}"
    return code.value(int(kind[1:]), f"cvt{rounding}.{kind}.{number.type}", number.register)


def _rounded_to_odd(code: Builder, number: _Number) -> Register:
    """A float32 that rounds to a narrower format as the number itself does."""
    if number.type == "f32":
        return number.register
    down, up = (_rounded(code, number, "f32", mode) for mode in ("rm", "rp"))
    is_odd = code.value(1, "setp.ne.u32", code.value(32, "and.b32", down, 1), 0)
    return code.value(32, "selp.b32", down, up, is_odd)


def _shift_to_even(code: Builder, bits: Register, shift: int) -> Register:
    """`bits >> shift`, rounded to nearest with ties to even."""
    bias = code.value(
        32, "add.u32", code.value(32, "bfe.u32", bits, shift, 1), 2 ** (shift - 1) - 1
    )
    return code.value(32, "shr.u32", code.value(32, "add.u32", bits, bias), shift)


def _to_fp8(code: Builder, single: Register, fp8: _Fp8) -> Register:
    """Saturates, as the constructors of CUDA's fp8 types do."""
    magnitude = code.value(32, "and.b32", single, _SIGN - 1)
    magnitude = code.value(32, "min.f32", magnitude, literal(fp8.largest))
    normal = _shift_to_even(code, magnitude, 23 - fp8.mantissa)
    normal = code.value(32, "sub.u32", normal, 127 - fp8.bias << fp8.mantissa)
    steps = code.value(32, "mul.rn.f32", magnitude, literal(2.0 ** (fp8.bias - 1 + fp8.mantissa)))
    is_tiny = code.value(1, "setp.lt.f32", magnitude, literal(2.0 ** (1 - fp8.bias)))
    result = code.value(32, "selp.b32", code.value(32, "cvt.rni.u32.f32", steps), normal, is_tiny)
    return code.value(32, "mad.lo.u32", code.value(32, "shr.u32", single, 31), 0x80, result)
