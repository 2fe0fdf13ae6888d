"""The plain types of a signature, as the compiler reports them."""

from __future__ import annotations

import enum
import functools
import hashlib
from dataclasses import dataclass, field, fields

Shape = tuple[int, ...]

MOST_NESTING = 64
"""How deep structs, unions, base classes and arrays of them may lie in a parameter."""


class Kind(enum.Enum):
    """What a C++ type is, as far as passing a value to it goes."""

    VOID = "void"
    SCALAR = "scalar"  # bool, integer, float or complex: `dtype` says which
    CHAR = "char"  # plain char, which matches either sign
    ENUM = "enum"  # `dtype` is the underlying type
    VECTOR = "vector"  # float4, __half2, dim3: `count` lanes of `element`
    ARRAY = "array"  # `count` of `element`
    POINTER = "pointer"  # to `element`
    REFERENCE = "reference"  # to `element`
    STRUCT = "struct"  # `fields`, which are known no further than behind one pointer
    TENSOR_MAP = "tensor map"
    OPAQUE = "opaque"  # only `size` is known, as in a binary without declarations
    FOREIGN = "foreign"  # known, but no Python value stands for it: a function pointer, __int128


@dataclass(frozen=True, eq=False, repr=False)
class CType:
    """A C++ type. `dtype` is a NumPy name such as "bfloat16"; a vector has that of its lanes."""

    name: str
    kind: Kind
    size: int = 0
    align: int = 1
    const: bool = False
    dtype: str | None = None
    element: CType | None = None
    count: int = 1
    fields: tuple[Field, ...] = ()
    uniform: CType | None = None  # the one type of all the numbers in a struct, if it has one
    # The bytes of a struct parameter's `T{}`, in hex. "" is all zeros, and None is unknown.
    initial: str | None = ""
    view: ArrayView | None = None  # of a struct that an array can fill

    @functools.cached_property
    def _digest(self) -> str:
        """Nested unions share their members' types, so spelling them out takes exponential time."""
        parts = [getattr(self, each.name) for each in fields(self)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"<{self.name} {self._digest}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CType) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @property
    def by_value(self) -> CType:
        """What a reference to const refers to, which is as good; or else the type itself."""
        referent = self.element if self.kind is Kind.REFERENCE else None
        return referent if referent and referent.const else self


@dataclass(frozen=True)
class Field:
    """A data member of a struct, its own or inherited, at its offset in bytes."""

    name: str
    offset: int
    ctype: CType
    width: int = 0  # of a bit-field, which starts `shift` bits into the byte at `offset`
    shift: int = 0

    @property
    def bits(self) -> range:
        """Those of the struct that it occupies."""
        start = 8 * self.offset + self.shift
        return range(start, start + (self.width or 8 * self.ctype.size))


@dataclass(frozen=True)
class ArrayView:
    """Where an accessor, a TensorInfo, a span or an mdspan keeps what it knows of its array."""

    family: str
    data: Field
    extents: tuple[int | None, ...] = ()  # for each axis, a fixed size, or None if `sizes` holds it
    sizes: Field | None = None
    strides: Field | None = None
    rank: Field | None = None  # holds the count of axes, where the type does not fix that
    column_major: bool = False
    obstacle: str = ""  # why no array can fill it after all


@dataclass(frozen=True)
class Parameter:
    """A parameter of a function. `name` is empty if the source gives it none."""

    name: str
    ctype: CType = field(repr=False)
    # Its default argument, if a call leaves that out: bytes in hex, or a number to be rounded.
    default: str | float | None = None

    @property
    def type(self) -> str:
        """The type as C++ text."""
        return self.ctype.name

    def __repr__(self) -> str:
        return f"{self.type} {self.name}".rstrip()


@dataclass(frozen=True)
class DeviceVariable:
    """A `__constant__` or `__device__` variable, and its `symbol` in the image."""

    name: str
    symbol: str
    ctype: CType
