"""Which arrays a pointer, or a `__constant__` or `__device__` variable, takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._errors import ArgumentError
from jaxkern._types import CType, DeviceVariable, Kind

_NO_TABLES = (
    "Tables of pointers are not supported, since a JAX array cannot hold addresses: pass offsets "
    "into one array."
)


class Mismatch(Exception):
    """A value does not fit its type. The text continues a sentence that names the parameter."""


class ArraySpec(NamedTuple):
    """The shape and dtype that a kernel sees."""

    shape: tuple[int, ...]
    dtype: np.dtype


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out slowly on every call."""
    return dtype.name


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def has_records(value: Any) -> bool:
    """Whether it is a NumPy scalar or array of a structured dtype."""
    return isinstance(value, np.void | np.ndarray) and value.dtype.names is not None


def unwrapped(value: Any) -> Any:
    """What `jax.numpy` takes an object with `__jax_array__` for, or anything else as it is."""
    if getattr(type(value), "__jax_array__", None) is None or isinstance(value, jax.Array):
        return value  # Tracers have the method too, and it raises.
    return value.__jax_array__()


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def without_keys(array: Any) -> Any:
    """The data of an array of PRNG keys, or anything else as it is."""
    has_keys = isinstance(array, jax.Array) and is_key(array.dtype)
    return jax.random.key_data(array) if has_keys else array


def describe(value: Any) -> str:
    """A short text for any value, such as `float32[3,4]`."""
    if has_records(value):
        return f"NumPy records of the shape {value.shape}" if value.shape else "a NumPy record"
    if isinstance(value, np.generic):
        return f"the {value.dtype} {value}"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        text = f"{value.dtype}[{','.join(map(str, value.shape))}]"
        foreign = not is_array(value) and not isinstance(value, jax.ShapeDtypeStruct | ArraySpec)
        return f"a {type(value).__module__}.{type(value).__name__} of {text}" if foreign else text
    if value is None:
        return "None"
    if isinstance(value, int | float | complex | str):
        return f"the {type(value).__name__} {value!r:.60}"
    return f"a {type(value).__name__}"


def static_shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The shape as a tuple. Raises if it has a symbolic dimension."""
    if any(type(size) is not int and jax.export.is_symbolic_dim(size) for size in shape):
        raise ArgumentError(
            f"A launch needs concrete sizes, but got the symbolic shape {tuple(shape)}.\n"
            "  Its grid and arguments are fixed when tracing: export once for each shape."
        )
    return tuple(shape)


def storage(shape: Sequence[int], dtype: Any) -> ArraySpec:
    """The shape and dtype given, or those of a PRNG key's words."""
    if not is_key(dtype):
        return ArraySpec(static_shape(shape), np.dtype(dtype))
    words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(static_shape(shape), dtype))
    return ArraySpec(words.shape, words.dtype)


def innermost(ctype: CType) -> CType:
    """The type of the elements of a vector or an array, or the type itself."""
    while ctype.kind in (Kind.VECTOR, Kind.ARRAY) and ctype.element is not None:
        ctype = ctype.element
    return ctype


def check_size(spec: ArraySpec) -> None:
    """Raises `Mismatch` for an array whose sizes or strides XLA and the plan cannot hold."""
    if math.prod(filter(None, spec.shape)) * spec.dtype.itemsize >= 2**63:
        raise Mismatch(f"got {describe(spec)}, which spans 2**63 bytes or more.\nCheck its shape.")


def check_pointee(pointee: CType, value: Any, verb: str = "points to") -> None:
    """Raises `Mismatch` if no array at all can be read as `pointee`s."""
    kind = innermost(pointee).kind
    if kind is Kind.POINTER:
        fix = _NO_TABLES
    elif isinstance(value, list | tuple) and _holds_pointer(pointee):
        fix = f"{_NO_TABLES} A struct that is taken by value may hold pointers."
    elif kind is Kind.TENSOR_MAP:
        fix = "Take the CUtensorMap by value, as a const __grid_constant__."
    else:
        return
    raise Mismatch(f"{_expected(pointee, verb)}, but got {describe(value)}.\n{fix}")


def _holds_pointer(ctype: CType) -> bool:
    ctype = innermost(ctype)
    return ctype.kind is Kind.POINTER or any(_holds_pointer(f.ctype) for f in ctype.fields)


def check_elements(pointee: CType, spec: ArraySpec, cast: str, verb: str = "points to") -> None:
    """Raises `Mismatch` unless an array of `spec` can be read as `pointee`s.

    `cast` says how to get another dtype, whose name goes in its braces.
    """

    def got() -> str:
        return f"{_expected(pointee, verb)}, but got {describe(spec)}"

    element, dtype = innermost(pointee), spec.dtype
    if element.dtype is not None and not _matches(pointee, element, dtype):
        fix = cast.format(element.dtype)
        if needs_x64(jnp.dtype(element.dtype)):
            fix += f" {element.dtype} needs jax_enable_x64."
        raise Mismatch(f"{got()}.\n{fix}")
    if dtype.names is not None:
        raise Mismatch(
            f"{got()}.\nJAX has no arrays of records, so they can only be inputs. Use their bytes: "
            "jk.inout(x.view(np.uint8))."
        )
    if not _is_storable(dtype):
        raise Mismatch(
            f"{got()}.\nIts elements must be whole bytes, native-endian, of a JAX dtype."
        )
    if element.dtype is not None and math.prod(spec.shape) * dtype.itemsize % pointee.size:
        raise Mismatch(
            f"{got()}, which does not fill whole vectors of {pointee.size} bytes.\n"
            f"Pad it to a multiple of {pointee.size // dtype.itemsize} elements."
        )


def check_holds_no_view(pointee: CType, spec: ArraySpec) -> None:
    """Raises `Mismatch` if an array's numbers would be read as a view's address and sizes."""
    if (view := innermost(pointee).view) and spec.dtype != np.uint8:
        raise Mismatch(
            f"{_expected(pointee, 'refers to')}, but got {describe(spec)}.\n"
            f"A JAX array cannot hold addresses: take the {view.family} by value."
        )


def check_x64(spec: ArraySpec) -> None:
    """Raises `Mismatch` if JAX would narrow the array."""
    if needs_x64(spec.dtype):
        raise Mismatch(
            f"got {describe(spec)}, and 64-bit arrays need jax_enable_x64.\n"
            'Call jax.config.update("jax_enable_x64", True), or use a 32-bit type.'
        )


def output_dtype(pointee: CType, shape: Sequence[int]) -> np.dtype:
    """That of an output that names none: the one type of the numbers in a `pointee`."""
    element = innermost(pointee)
    if (name := (element.uniform or element).dtype) is None:
        raise Mismatch(
            f"points to {pointee.name}, which gives an output no dtype.\n"
            "Name one: jk.out(shape, dtype)."
        )
    spec = ArraySpec(tuple(shape), jnp.dtype(name))
    if problem := misreading(pointee, spec):
        raise Mismatch(problem)
    return spec.dtype


def misreading(pointee: CType, spec: ArraySpec, verb: str = "points to") -> str | None:
    """A warning, if `pointee` is a struct of one type of number and the array holds another."""
    struct = innermost(pointee)
    if struct.uniform is None or spec.dtype == np.uint8:  # Bytes can hold anything.
        return None
    got = f"{_expected(pointee, verb)}, which holds only {struct.uniform.name}, but got"
    if not _matches(struct, struct.uniform, spec.dtype):
        return (
            f"{got} {describe(spec)}, whose bits will be read as that.\n"
            f"Use {struct.uniform.dtype}, or uint8 if the bits are meant."
        )
    if math.prod(spec.shape) * spec.dtype.itemsize % struct.size:
        return (
            f"{got} {describe(spec)}, which does not fill whole structs of {struct.size} bytes.\n"
            f"Give each {struct.size // spec.dtype.itemsize} elements, its padding included."
        )
    return None


def _expected(pointee: CType, verb: str) -> str:
    return f"{verb} {pointee.name.removeprefix('const ')}"


def _matches(pointee: CType, element: CType, dtype: np.dtype) -> bool:
    wanted = jnp.dtype(element.dtype)
    if dtype == wanted:
        return True
    if element.kind in (Kind.CHAR, Kind.ENUM):
        return dtype.kind in "iu" and dtype.itemsize == element.size
    pairs = element is not pointee and pointee.size % dtype.itemsize == 0
    return pairs and dtype.kind == "c" and np.finfo(dtype).dtype == wanted


@functools.cache
def _is_storable(dtype: np.dtype) -> bool:
    if not dtype.isnative or dtype.name in ("float128", "complex256") or dtype.kind in "mM":
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).bits >= 8
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.finfo(dtype).bits >= 8
    return dtype == np.bool_


def needs_x64(dtype: np.dtype) -> bool:
    """Whether JAX would narrow it."""
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def for_variable(variable: DeviceVariable, value: Any, warn: Callable[[str], None]) -> Any:
    """The array to copy to a module's variable, or None for values that must be packed."""
    ctype, element = variable.ctype, innermost(variable.ctype)
    if ctype.const or element.const:
        raise Mismatch(
            "is const, so the compiler has folded its value into the code.\n"
            "Remove const or constexpr from its declaration."
        )
    check_pointee(ctype, value, "is")
    if isinstance(value, np.generic) and element.dtype is None:
        value = np.asarray(value)
    if has_records(value) or not is_array(value):
        if element.dtype is not None or element.fields:
            return None
        raise Mismatch(
            f"is {ctype.name}, but got {describe(value)}.\nPass its {ctype.size} bytes as an array."
        )
    spec = storage(value.shape, value.dtype)
    if (nbytes := math.prod(spec.shape) * spec.dtype.itemsize) != ctype.size:
        raise Mismatch(
            f"is {ctype.name}, of {ctype.size} bytes, but got {describe(value)}, of "
            f"{nbytes}.\nPass an array of exactly its size and type."
        )
    check_elements(ctype, spec, "Pass an array of {}.", "is")
    if problem := misreading(ctype, spec, "is"):
        warn(problem)
    if isinstance(value, np.ndarray) and needs_x64(spec.dtype):
        return np.frombuffer(value.tobytes(), np.uint8)  # JAX would narrow it, but not its bytes.
    return value
