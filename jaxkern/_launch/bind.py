"""Checks a call's arguments against a signature, and packs them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._errors import ArgumentError
from jaxkern._launch import arrays, poison, scalars, tensor_maps
from jaxkern._launch.arguments import Const, InOut, Out, TensorMap
from jaxkern._launch.arrays import Mismatch, describe, is_array
from jaxkern._launch.binding import Binding, Buffer, Descriptor, Role, Scalar, Slot, Symbol
from jaxkern._launch.fields import as_fields, by_position
from jaxkern._types import CType, Kind, Parameter, Variable

_ANYTHING = CType("void", Kind.VOID)


class _Place(NamedTuple):
    """Where a value goes: a parameter (-1 for a symbol), or a field `offset` bytes into one."""

    parameter: int
    name: str
    offset: int = 0
    nested: bool = False

    def inside(self, suffix: str, offset: int) -> _Place:
        return _Place(self.parameter, self.name + suffix, self.offset + offset, nested=True)

    def __str__(self) -> str:
        if self.parameter < 0:
            return f"symbol `{self.name}`"
        return f"parameter {self.parameter + 1}" + (f", `{self.name}`," if self.name else "")


class Binder:
    """Collects the binding of one call, and the values of its operands.

    `title` heads each error. `device_scalars` says whether the function can read a by-value
    parameter from device memory, which takes PTX to rewrite.
    """

    def __init__(self, title: str, device_scalars: bool = True) -> None:
        self.operands: list[Any] = []  # a fill still has to be broadcast to its buffer
        self._keys: dict[int, Any] = {}  # the PRNG key dtype of each buffer that holds keys
        self._title = title
        self._device_scalars = device_scalars
        self._parameters: list[bytearray] = []
        self._buffers: list[Buffer] = []
        self._slots: list[Slot] = []
        self._scalars: list[Scalar] = []
        self._symbols: list[Symbol] = []
        self._descriptors: list[Descriptor] = []

    def binding(self) -> Binding:
        return Binding(
            tuple(map(bytes, self._parameters)),
            tuple(self._buffers),
            tuple(self._slots),
            tuple(self._scalars),
            tuple(self._symbols),
            tuple(self._descriptors),
        )

    def outputs(self, results: Sequence[jax.Array]) -> Any:
        """What the call returns, given its results: one array, a tuple of several, or None."""
        written = (i for i, buffer in enumerate(self._buffers) if buffer.role is not Role.INPUT)
        outputs = tuple(
            jax.random.wrap_key_data(result, dtype=self._keys[i]) if i in self._keys else result
            for i, result in zip(written, results, strict=True)
            if self._buffers[i].role is Role.OUTPUT
        )
        return outputs[0] if len(outputs) == 1 else outputs or None

    def add_arguments(
        self, signature: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        values = by_position(self._title, signature, args, kwargs)
        for index, (parameter, value) in enumerate(zip(signature, values, strict=True)):
            self._parameters.append(bytearray(parameter.ctype.size))
            self._put(_Place(index, parameter.name), parameter.ctype, value)

    def add_symbol(self, variable: Variable, value: Any) -> None:
        try:
            array = self._symbol_array(variable, value)
            buffer = self._add_array(variable.name, Role.INPUT, _ANYTHING, array)
        except Mismatch as mismatch:
            raise self._error(f"symbol `{variable.name}`", mismatch) from None
        self._symbols.append(Symbol(buffer, variable.symbol))

    def _symbol_array(self, variable: Variable, value: Any) -> Any:
        ctype = variable.ctype
        if ctype.const or arrays.innermost(ctype).const:
            raise Mismatch(
                "is const, so the compiler has folded its value into the code.\n"
                "Remove const or constexpr from its declaration."
            )
        if isinstance(value, np.generic) and arrays.innermost(ctype).dtype is None:
            value = np.asarray(value)
        if not is_array(value):
            return self._packed(variable, value)
        spec = arrays.storage(value.shape, value.dtype)
        if (nbytes := math.prod(spec.shape) * spec.dtype.itemsize) != ctype.size:
            raise Mismatch(
                f"is {ctype.name}, of {ctype.size} bytes, but got {describe(value)}, of "
                f"{nbytes}.\nPass an array of exactly its size and type."
            )
        arrays.check_elements(_short(variable.name), ctype, spec, "is")
        return value

    def _packed(self, variable: Variable, value: Any) -> np.ndarray:
        """The bytes of a variable whose value is a number, or a tuple of them."""
        if arrays.innermost(variable.ctype).dtype is None:
            raise Mismatch(
                f"is {variable.ctype.name}, but got {describe(value)}.\n"
                f"Pass its {variable.ctype.size} bytes as an array."
            )
        packer = Binder(self._title)
        packer._parameters.append(bytearray(variable.ctype.size))
        packer._put(_Place(-1, variable.name, nested=True), variable.ctype, value)
        return np.frombuffer(packer._parameters[0], np.uint8)

    def _error(self, subject: str, mismatch: Mismatch) -> ArgumentError:
        return ArgumentError(f"{self._title}\n" + textwrap.indent(f"{subject} {mismatch}", "  "))

    def _put(self, place: _Place, ctype: CType, value: Any) -> None:
        try:
            self._put_by_kind(place, ctype, value)
        except Mismatch as mismatch:
            raise self._error(str(place), mismatch) from None

    def _put_by_kind(self, place: _Place, ctype: CType, value: Any) -> None:
        if isinstance(value, jax.Ref):
            raise Mismatch(
                "got a jax.Ref.\nPass ref[...] to read it, or write "
                "ref[...] = kernel(...)(jk.inout(ref[...])), which runs in place."
            )
        if isinstance(value, TensorMap) or ctype.kind is Kind.TENSOR_MAP:
            self._put_tensor_map(place, ctype, value)
        elif ctype.kind is Kind.POINTER:
            self._put_pointer(place, ctype.element or _ANYTHING, value)
        elif ctype.kind is Kind.OPAQUE:
            self._put_opaque(place, ctype.size, value)
        elif isinstance(value, Out | InOut | Const):
            raise Mismatch(f"is {ctype.name}, but got a buffer.\nOnly a pointer takes one.")
        elif ctype.kind is Kind.STRUCT:
            self._put_struct(place, ctype, value)
        elif ctype.kind in (Kind.VECTOR, Kind.ARRAY):
            self._put_sequence(place, ctype, value)
        else:
            self._put_scalar(place, ctype, value)

    def _write(self, place: _Place, data: bytes) -> None:
        self._parameters[place.parameter][place.offset : place.offset + len(data)] = data

    def _put_pointer(self, place: _Place, pointee: CType, value: Any) -> None:
        if value is None:
            return
        readonly = pointee.const or arrays.innermost(pointee).const
        if is_array(value) and not readonly:
            name = _short(place.name)
            raise Mismatch(
                f"is not const, so the kernel may write it, but got the bare array "
                f"{describe(value)}.\nPass jk.inout({name}) to get the changed array back, "
                f"jk.out({name}) for a fresh one, or jk.const({name}) if it is only read."
            )
        if isinstance(value, Out | InOut) and readonly:
            raise Mismatch(
                f"points to {pointee.name}, which the kernel cannot write, but got an output.\n"
                "Pass the array itself, or check the order of the arguments."
            )
        buffer = self._add_buffer(place, pointee, value)
        self._slots.append(Slot(buffer, place.parameter, place.offset))

    def _put_tensor_map(self, place: _Place, ctype: CType, value: Any) -> None:
        if not isinstance(value, TensorMap):
            raise Mismatch(
                f"is a CUtensorMap, but got {describe(value)}.\nPass jk.tensor_map(buffer, box)."
            )
        if ctype.kind not in (Kind.TENSOR_MAP, Kind.OPAQUE) or ctype.size != 128:
            raise Mismatch(
                f"is {ctype.name}, but got a tensor map.\n"
                "Declare it as const __grid_constant__ CUtensorMap."
            )
        slot = Slot(self._add_buffer(place, _ANYTHING, value.buffer), place.parameter, place.offset)
        self._descriptors.append(tensor_maps.descriptor(value, self._buffers[slot.buffer], slot))

    def _put_opaque(self, place: _Place, size: int, value: Any) -> None:
        """A parameter of which only the size is known, so the value says what it is."""
        is_scalar = isinstance(value, np.generic) or (is_array(value) and value.ndim == 0)
        if not is_scalar and (value is None or is_array(value) or isinstance(value, _MARKERS)):
            if size != 8:
                raise Mismatch(f"has {size} bytes, so it is no pointer.\nPass a NumPy scalar.")
            self._put_pointer(place, _ANYTHING, Const(value) if is_array(value) else value)
        elif not is_scalar or (isinstance(value, jax.Array) and jax.typeof(value).weak_type):
            raise Mismatch(
                f"has no declared type, and {describe(value)} carries no dtype.\n"
                "Pass a NumPy scalar such as np.int32(n), or give the kernel `declarations`."
            )
        elif value.dtype.itemsize != size:
            raise Mismatch(
                f"has {size} bytes, but got {describe(value)}, of {value.dtype.itemsize}.\n"
                "Pass a scalar of the kernel's type, or jk.const(x) for a pointer to one value."
            )
        elif isinstance(value, jax.Array):
            name = value.dtype.name
            self._put_scalar(place, CType(name, Kind.SCALAR, size, dtype=name), value)
        else:
            self._write(place, value.astype(value.dtype.newbyteorder("=")).tobytes())

    def _put_struct(self, place: _Place, ctype: CType, value: Any) -> None:
        given = as_fields(value)
        if given is None:
            raise Mismatch(
                f"is the struct {ctype.name}, but got {describe(value)}.\n"
                "Pass a dict, a NamedTuple or a dataclass of its fields."
            )
        names = [field.name for field in ctype.fields]
        if unknown := [name for name in given if name not in names]:
            raise Mismatch(
                f"is {ctype.name}, which has no field `{unknown[0]}`.\n"
                f"Its fields are {', '.join(names) or 'none'}."
            )
        fields = sorted((f for f in ctype.fields if f.name in given), key=lambda f: f.offset)
        for field, following in zip(fields, [*fields[1:], None], strict=False):
            if following and following.offset < field.offset + field.ctype.size:
                raise Mismatch(
                    f"got both `{field.name}` and `{following.name}`, which share memory.\n"
                    "Give one member of a union."
                )
            self._put(place.inside(f".{field.name}", field.offset), field.ctype, given[field.name])

    def _put_sequence(self, place: _Place, ctype: CType, value: Any) -> None:
        assert ctype.element is not None
        if isinstance(value, jax.Array):
            value = self._concrete(value, ctype)
        number = scalars.as_number(value)
        if isinstance(number, complex):
            value = (number.real, number.imag)
        elif isinstance(value, Mapping) and ctype.kind is Kind.VECTOR:
            lanes = list("xyzw"[: ctype.count])
            if unknown := [name for name in value if name not in lanes]:
                raise Mismatch(f"is {ctype.name}, which has no field `{unknown[0]}`.")
            value = [value.get(lane, 0) for lane in lanes]
        is_sequence = isinstance(value, tuple | list) or (is_array(value) and value.ndim > 0)
        if not is_sequence or len(value) != ctype.count:
            got = f"{len(value)} values" if is_sequence else describe(value)
            raise Mismatch(f"is {ctype.name}, but got {got}.\nPass a tuple of {ctype.count}.")
        for i, item in enumerate(value):
            self._put(place.inside(f"[{i}]", i * ctype.element.size), ctype.element, item)

    def _put_scalar(self, place: _Place, ctype: CType, value: Any) -> None:
        assert ctype.dtype is not None
        what = f"is {ctype.name}"
        if is_array(value) and value.ndim:
            raise Mismatch(
                f"{what}, but got {describe(value)}.\n"
                "Pass one number, vmap over the array, or declare a pointer."
            )
        if isinstance(value, jax.Array) and not place.nested:
            scalars.check_traced(value, ctype.dtype, what)
            if not self._device_scalars:
                raise Mismatch(
                    f"got {describe(value)}, and reading a scalar on the device takes PTX, which "
                    "this kernel lacks.\nPass a Python or NumPy number (under jit, list it in "
                    "static_argnames), or make the parameter a pointer."
                )
            buffer = self._add_array(_label(place), Role.INPUT, _ANYTHING, value)
            self._scalars.append(Scalar(buffer, place.parameter, ctype.dtype))
            return
        if isinstance(value, jax.Array):
            value = self._concrete(value, ctype)
        self._write(place, scalars.convert(value, ctype.dtype, what).tobytes())

    @staticmethod
    def _concrete(value: jax.Array, ctype: CType) -> np.ndarray:
        if isinstance(value, jax.core.Tracer) or arrays.is_key(value.dtype):
            raise Mismatch(
                f"is {ctype.name}, but got the traced {describe(value)}.\n"
                "Fields and vectors take concrete numbers: list it in static_argnames, or make it "
                "a pointer or a scalar parameter of its own."
            )
        return np.asarray(value)

    def _add_buffer(self, place: _Place, pointee: CType, value: Any) -> int:
        if isinstance(value, Out):
            return self._add_output(_label(place), pointee, value)
        if isinstance(value, InOut):
            return self._add_array(_label(place), Role.OUTPUT, pointee, value.array)
        if isinstance(value, Const):
            return self._add_array(_label(place), Role.INPUT, pointee, value.array)
        if not is_array(value):
            raise Mismatch(
                f"is a pointer, but got {describe(value)}.\nPass a JAX or NumPy array, jk.out(...) "
                "for an output, or None for a null pointer."
            )
        return self._add_array(_label(place), Role.INPUT, pointee, value)

    def _add_array(self, name: str, role: Role, pointee: CType, array: Any) -> int:
        buffer = self._add(name, role, pointee, array.shape, array.dtype, initialised=True)
        self.operands.append(jax.random.key_data(array) if buffer in self._keys else array)
        return buffer

    def _add_output(self, name: str, pointee: CType, out: Out) -> int:
        dtype = out.dtype
        if dtype is None:
            if (default := arrays.innermost(pointee).dtype) is None:
                raise Mismatch(
                    f"points to {pointee.name}, which gives an output no dtype.\n"
                    "Name one: jk.out(shape, dtype)."
                )
            dtype = jnp.dtype(default)
        role = Role.OUTPUT if out.returned else Role.SCRATCH
        filled = out.fill is not None or poison.enabled.value
        buffer = self._add(name, role, pointee, out.shape, dtype, filled)
        if out.fill is not None:
            self.operands.append(scalars.fill(out.fill, self._buffers[buffer]))
        elif filled:
            self.operands.append(poison.value(self._buffers[buffer].dtype))
        return buffer

    def _add(
        self,
        name: str,
        role: Role,
        pointee: CType,
        shape: Sequence[int],
        dtype: Any,
        initialised: bool,
    ) -> int:
        spec = arrays.storage(shape, dtype)
        arrays.check_elements(_short(name), pointee, spec)
        if arrays.is_key(dtype):
            self._keys[len(self._buffers)] = dtype
        self._buffers.append(Buffer(name, role, spec.shape, spec.dtype, initialised))
        return len(self._buffers) - 1


_MARKERS = (Out, InOut, Const)


def _label(place: _Place) -> str:
    return place.name or f"parameter {place.parameter + 1}"


def _short(name: str) -> str:
    """A name for the user's array, in advice."""
    last = name.rpartition(".")[2]
    return last if last.isidentifier() else "x"
