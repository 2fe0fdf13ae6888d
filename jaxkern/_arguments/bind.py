"""Checks a call's arguments against a signature, and packs them."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkern._arguments import arrays, rounding, scalars
from jaxkern._arguments.arrays import ArraySpec, Mismatch, describe, is_array
from jaxkern._arguments.binding import Binding, Buffer, Descriptor, Role, Scalar, Slot, Symbol
from jaxkern._arguments.fields import DEFAULT, by_position, for_type
from jaxkern._arguments.markers import Const, InOut, Out, TensorMap
from jaxkern._errors import ArgumentError
from jaxkern._types import ArrayView, CType, DeviceVariable, Field, Kind, Parameter

_ANYTHING = CType("void", Kind.VOID)


class _Place(NamedTuple):
    """Where a value goes: a parameter (-1 for a symbol), or a field `offset` bytes into one."""

    parameter: int
    name: str
    offset: int = 0
    nested: bool = False
    has_defaults: bool = True  # whether the parameter's bytes started as C++ would have them

    def inside(self, suffix: str, offset: int) -> _Place:
        return self._replace(name=self.name + suffix, offset=self.offset + offset, nested=True)

    def __str__(self) -> str:
        if self.parameter < 0:
            return f"symbol `{self.name}`"
        return f"parameter {self.parameter + 1}" + (f", `{self.name}`," if self.name else "")


class Binder:
    """Collects the binding of one call, and the values of its operands.

    `title` heads each error. `device_scalars` says whether the function can read a by-value
    parameter from device memory, which takes PTX to rewrite. `device_fields` says that of the
    fields of a struct too.
    """

    def __init__(
        self, title: str, device_scalars: bool = True, device_fields: bool = False
    ) -> None:
        self.operands: list[Any] = []  # a fill still has to be broadcast to its buffer
        self._keys: dict[int, Any] = {}  # the PRNG key dtype of each buffer that holds keys
        self._axes: dict[int, tuple[int, ...]] = {}  # of each buffer that is stored transposed
        self._wide: dict[int, _Place] = {}  # of each scratch buffer that JAX would narrow
        self._title = title
        self._device_scalars, self._device_fields = device_scalars, device_fields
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
            self._output(i, result)
            for i, result in zip(written, results, strict=True)
            if self._buffers[i].role is Role.OUTPUT
        )
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _output(self, buffer: int, result: jax.Array) -> jax.Array:
        if buffer in self._axes:
            from jaxkern._arguments import views

            result = views.restored(result, self._axes[buffer])
        if buffer in self._keys:
            return jax.random.wrap_key_data(result, dtype=self._keys[buffer])
        return result

    def add_arguments(
        self, signature: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        values = by_position(self._title, signature, args, kwargs)
        for index, (parameter, value) in enumerate(zip(signature, values, strict=True)):
            ctype = parameter.ctype
            if value is DEFAULT and isinstance(value := parameter.default, str):
                self._parameters.append(bytearray.fromhex(value))
                continue
            self._parameters.append(bytearray.fromhex(ctype.initial or "00" * ctype.size))
            self._put(
                _Place(index, parameter.name, has_defaults=ctype.initial is not None), ctype, value
            )

        for buffer, place in self._wide.items():
            self._store_as_words(buffer, place)

    def _store_as_words(self, index: int, place: _Place) -> None:
        """No JAX code reads scratch, so XLA may hold one of 64-bit numbers as any other bytes."""
        buffer = self._buffers[index]
        shape = (*buffer.shape, buffer.dtype.itemsize // 4)
        self._buffers[index] = dataclasses.replace(buffer, shape=shape, dtype=np.dtype(np.uint32))
        if buffer.initialised:
            operand = sum(earlier.initialised for earlier in self._buffers[:index])
            try:
                self.operands[operand] = scalars.as_words(self.operands[operand], buffer.dtype)
            except Mismatch as mismatch:
                raise self._error(place, mismatch) from None

    def add_symbol(self, variable: DeviceVariable, value: Any) -> None:
        place, value = _Place(-1, variable.name, nested=True), for_type(variable.ctype, value)
        try:
            array = arrays.for_variable(variable, value, functools.partial(self._warn, place))
            if array is None:
                packer = Binder(self._title)
                packer._parameters.append(bytearray(variable.ctype.size))
                packer._put(place, variable.ctype, value)
                array = np.frombuffer(packer._parameters[0], np.uint8)
            buffer = self._add_array(place, Role.INPUT, _ANYTHING, array)
        except Mismatch as mismatch:
            raise self._error(place, mismatch) from None
        self._symbols.append(Symbol(buffer, variable.symbol))

    def _message(self, place: _Place, problem: object) -> str:
        return f"{self._title}\n" + textwrap.indent(f"{place} {problem}", "  ")

    def _error(self, place: _Place, mismatch: Mismatch) -> ArgumentError:
        return ArgumentError(self._message(place, mismatch))

    def _warn(self, place: _Place, problem: str) -> None:
        warnings.warn(self._message(place, problem), stacklevel=1)

    def _put(self, place: _Place, ctype: CType, value: Any) -> None:
        try:
            self._put_by_kind(place, ctype, for_type(ctype, value))
        except Mismatch as mismatch:
            raise self._error(place, mismatch) from None

    def _put_by_kind(self, place: _Place, ctype: CType, value: Any) -> None:
        if isinstance(value, jax.Ref):
            raise Mismatch(
                "got a jax.Ref.\nPass ref[...] to read it, or write "
                "ref[...] = kernel(...)(jk.inout(ref[...])), which runs in place."
            )
        if isinstance(value, TensorMap) or ctype.kind is Kind.TENSOR_MAP:
            self._put_tensor_map(place, ctype, value)
        elif ctype.kind is Kind.REFERENCE and not _is_buffer(value):
            raise Mismatch(
                f"is {ctype.name}, which refers to device memory, but got {describe(value)}.\n"
                "Pass what a pointer takes, or declare it by value."
            )
        elif ctype.kind in (Kind.POINTER, Kind.REFERENCE):
            self._put_pointer(place, ctype.element or _ANYTHING, value)
        elif ctype.kind is Kind.OPAQUE:
            self._put_opaque(place, ctype, value)
        elif ctype.kind is Kind.FOREIGN:
            self._write(place, scalars.foreign(value, ctype))
        elif ctype.view and (value is None or _is_buffer(value)):
            self._put_view(place, ctype, ctype.view, value)
        elif isinstance(value, _MARKERS):
            fix = "Only a pointer, an accessor, a TensorInfo, a span or an mdspan takes one."
            if any(field.ctype.kind is Kind.POINTER for field in ctype.fields):
                fix = f"Pass a dict of its fields: {', '.join(f.name for f in ctype.fields)}."
            raise Mismatch(f"is {ctype.name}, but got a buffer.\n{fix}{_texture_advice(ctype)}")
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
            self._write(place, bytes(8))  # over a field's default
            return
        if place.parameter < 0:
            raise Mismatch("is a pointer, and a symbol cannot hold an address.\nPass None.")
        arrays.check_pointee(pointee, value)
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

    def _put_view(self, place: _Place, ctype: CType, view: ArrayView, value: Any) -> None:
        from jaxkern._arguments import views

        views.check_fillable(ctype, view)
        self._write(place, bytes(ctype.size))  # over the defaults of its members
        pointer = place._replace(offset=place.offset + view.data.offset)
        self._put_pointer(pointer, view.data.ctype.element or _ANYTHING, value)
        if value is None:
            return
        index, buffer = len(self._buffers) - 1, self._buffers[-1]
        members, axes = views.numbers(ctype, view, ArraySpec(buffer.shape, buffer.dtype))
        self._put_members(place, members)
        if axes:
            self._axes[index] = axes
            if buffer.initialised:
                self.operands[-1] = views.stored(self.operands[-1], buffer.shape, axes)

    def _put_tensor_map(self, place: _Place, ctype: CType, value: Any) -> None:
        from jaxkern._arguments import tensor_maps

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

    def _put_opaque(self, place: _Place, ctype: CType, value: Any) -> None:
        """A parameter of which only the size is known, so the value says what it is."""
        size, fix = ctype.size, _undeclared_advice(ctype)
        is_scalar = isinstance(value, np.generic) or (is_array(value) and value.ndim == 0)
        if not is_scalar and (value is None or _is_buffer(value)):
            if size != 8:
                raise Mismatch(f"has {size} bytes, so it is no pointer.\n{fix}")
            self._put_pointer(place, _ANYTHING, Const(value) if is_array(value) else value)
        elif not is_scalar or (isinstance(value, jax.Array) and jax.typeof(value).weak_type):
            raise Mismatch(f"has no declared type, and {describe(value)} carries no dtype.\n{fix}")
        elif value.dtype.itemsize != size:
            raise Mismatch(
                f"has {size} bytes, but got {describe(value)}, of {value.dtype.itemsize}.\n{fix}"
            )
        elif isinstance(value, jax.Array):
            name = value.dtype.name
            self._put_scalar(place, CType(name, Kind.SCALAR, size, dtype=name), value)
        else:
            self._write(place, scalars.native_bytes(value))

    def _put_struct(self, place: _Place, ctype: CType, value: Any) -> None:
        from jaxkern._arguments import aggregates  # Most launches need not import it.

        members = aggregates.members(ctype, value, functools.partial(self._warn, place))
        if ctype.view and (array := aggregates.lone_array(ctype.view, members)) is not None:
            self._put_view(place, ctype, ctype.view, array)
            return
        if place.parameter < 0 and (omitted := aggregates.omitted(ctype, members)):
            raise Mismatch(
                f"leaves out {', '.join(omitted)}.\nGive every field of a symbol, or pass its "
                f"{len(self._parameters[0])} bytes as an array."
            )
        if not place.has_defaults and (omitted := aggregates.omitted(ctype, members)):
            self._warn(
                place,
                f"leaves out {', '.join(omitted)}, which will be zero: its constructor or default "
                "initialisers cannot be evaluated when compiling.\nGive every field.",
            )
        self._put_members(place, members)

    def _put_members(self, place: _Place, members: Sequence[tuple[Field, Any]]) -> None:
        for field, item in members:
            inner = place.inside(f".{field.name}", field.offset)
            if field.width:
                self._put_bits(inner, field, item)
            else:
                self._put(inner, field.ctype, item)

    def _put_bits(self, place: _Place, field: Field, value: Any) -> None:
        ctype, what = field.ctype, f"is {field.ctype.name} : {field.width}"
        try:
            value = scalars.concrete(arrays.unwrapped(value), ctype)
            number = int(scalars.convert(value, ctype.dtype or "int64", what, field.width))
        except Mismatch as mismatch:
            raise self._error(place, mismatch) from None
        size, mask = (field.shift + field.width + 7) // 8, (1 << field.width) - 1
        old = self._parameters[place.parameter][place.offset : place.offset + size]
        neighbours = int.from_bytes(old, "little") & ~(mask << field.shift)
        self._write(place, (neighbours | (number & mask) << field.shift).to_bytes(size, "little"))

    def _put_sequence(self, place: _Place, ctype: CType, value: Any) -> None:
        from jaxkern._arguments import aggregates

        assert ctype.element is not None
        items = aggregates.elements(ctype, value, functools.partial(self._warn, place))
        for i, item in enumerate(items):
            self._put(place.inside(f"[{i}]", i * ctype.element.size), ctype.element, item)

    def _put_scalar(self, place: _Place, ctype: CType, value: Any) -> None:
        assert ctype.dtype is not None
        what = f"is {ctype.name}"
        if is_array(value) and value.ndim:
            mapped = "" if place.nested else " vmap over the array,"
            raise Mismatch(
                f"{what}, but got {describe(value)}.\n"
                f"Pass one number,{mapped} or declare a pointer.{_texture_advice(ctype)}"
            )
        is_traced_field = self._device_fields and isinstance(value, jax.core.Tracer)
        if isinstance(value, jax.Array) and (is_traced_field or not place.nested):
            may_be_rounded = rounding.is_suspect(value, ctype.dtype)
            scalars.check_traced(value, ctype.dtype, what)
            if may_be_rounded:
                self._warn(place, f"{what}, and {rounding.WARNING}")
            if not self._device_scalars:
                raise Mismatch(
                    f"got {describe(value)}, and reading a scalar on the device takes PTX, which "
                    "this kernel lacks.\nPass a Python or NumPy number (under jit, list it in "
                    "static_argnames), or make the parameter a pointer."
                )
            buffer = self._add_array(place, Role.INPUT, _ANYTHING, value)
            self._scalars.append(Scalar(buffer, place.parameter, ctype.dtype, place.offset))
            return
        number = scalars.convert(scalars.concrete(value, ctype), ctype.dtype, what)
        self._write(place, number.tobytes())

    def _add_buffer(self, place: _Place, pointee: CType, value: Any) -> int:
        if isinstance(value, Out):
            return self._add_output(place, pointee, value)
        if isinstance(value, InOut):
            return self._add_array(place, Role.OUTPUT, pointee, value.array)
        if isinstance(value, Const):
            return self._add_array(place, Role.INPUT, pointee, value.array)
        if not is_array(value):
            raise Mismatch(
                f"is a pointer, but got {describe(value)}.\nPass a JAX or NumPy array, jk.out(...) "
                "for an output, or None for a null pointer."
            )
        return self._add_array(place, Role.INPUT, pointee, value)

    def _add_array(self, place: _Place, role: Role, pointee: CType, array: Any) -> int:
        if arrays.has_records(array) and role is Role.INPUT:
            from jaxkern._arguments import records

            array, pointee = records.as_bytes(pointee, array), _ANYTHING
        name = _short(place.name)
        source = f"jax.random.key_data({name})" if arrays.is_key(array.dtype) else name
        cast = f"Cast it with {source}.astype(jnp.{{}}), or make the kernel a template."
        buffer = self._add(place, role, pointee, array.shape, array.dtype, True, cast)
        self.operands.append(jax.random.key_data(array) if buffer in self._keys else array)
        return buffer

    def _add_output(self, place: _Place, pointee: CType, out: Out) -> int:
        dtype = arrays.output_dtype(pointee, out.shape) if out.dtype is None else out.dtype
        role = Role.OUTPUT if out.returned else Role.SCRATCH
        filled = out.fill is not None or scalars.poisoning.value
        cast = f"Name the dtype: jk.{'out' if out.returned else 'scratch'}(like, jnp.{{}})."
        buffer = self._add(place, role, pointee, out.shape, dtype, filled, cast)
        if out.fill is not None:
            self.operands.append(scalars.fill(out.fill, self._buffers[buffer]))
        elif filled:
            self.operands.append(scalars.poison_value(self._buffers[buffer].dtype))
        return buffer

    def _add(
        self,
        place: _Place,
        role: Role,
        pointee: CType,
        shape: Sequence[int],
        dtype: Any,
        initialised: bool,
        cast: str,
    ) -> int:
        spec = arrays.storage(shape, dtype)
        arrays.check_elements(pointee, spec, cast)
        if role is not Role.SCRATCH:
            arrays.check_holds_no_view(pointee, spec)
            arrays.check_x64(spec)
        elif arrays.needs_x64(spec.dtype):
            self._wide[len(self._buffers)] = place
        arrays.check_size(spec)
        if problem := arrays.misreading(pointee, spec):
            self._warn(place, problem)
        if arrays.is_key(dtype):
            self._keys[len(self._buffers)] = dtype
        self._buffers.append(Buffer(_label(place), role, spec.shape, spec.dtype, initialised))
        return len(self._buffers) - 1


_MARKERS = (Out, InOut, Const)


def _is_buffer(value: Any) -> bool:
    return is_array(value) or isinstance(value, _MARKERS)


def _texture_advice(ctype: CType) -> str:
    """To the compiler, the handle of a texture or a surface is just this integer."""
    if ctype.name.removeprefix("const ") != "unsigned long long":
        return ""
    return (
        "\nIf it is a texture or surface object, jaxkern does not support those. Pass the array "
        "as a `const T* __restrict__`, and clamp and interpolate in the kernel."
    )


def _undeclared_advice(ctype: CType) -> str:
    if ctype.size not in (1, 2, 4, 8):
        return "Give the kernel `declarations`."
    example = ctype.dtype or f"int{8 * ctype.size}"
    pointer = " jk.const(x) for a pointer to one value," if ctype.size == 8 else ""
    return (
        f"Pass a NumPy scalar such as np.{example}(n),{pointer} or give the kernel `declarations`."
    )


def _label(place: _Place) -> str:
    return place.name or f"parameter {place.parameter + 1}"


def _short(name: str) -> str:
    """A name for the user's array, in advice."""
    last = name.rpartition(".")[2]
    return last if last.isidentifier() else "x"
