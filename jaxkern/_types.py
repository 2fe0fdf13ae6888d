"""The plain types of a signature, as the compiler reports them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field


class Kind(enum.Enum):
    """What a C++ type is, as far as passing a value to it goes."""

    VOID = "void"
    SCALAR = "scalar"  # bool, integer, float or complex: `dtype` says which
    CHAR = "char"  # plain char, which matches either sign
    ENUM = "enum"  # `dtype` is the underlying type
    VECTOR = "vector"  # float4, __half2, dim3: `count` lanes of `element`
    ARRAY = "array"  # `count` of `element`
    POINTER = "pointer"  # to `element`
    STRUCT = "struct"  # `fields`, which are known only where it is passed by value
    TENSOR_MAP = "tensor map"
    OPAQUE = "opaque"  # only `size` is known: a binary without declarations, a function pointer


@dataclass(frozen=True)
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

    @property
    def by_value(self) -> CType:
        """What a reference to const refers to, which is as good; or else the type itself."""
        referent = self.element if self.kind is Kind.OPAQUE else None
        return referent if referent and referent.const else self


@dataclass(frozen=True)
class Field:
    """A data member of a struct, its own or inherited, at its offset in bytes."""

    name: str
    offset: int
    ctype: CType


@dataclass(frozen=True)
class Parameter:
    """A parameter of a function. `name` is empty if the source gives it none."""

    name: str
    ctype: CType = field(repr=False)

    @property
    def type(self) -> str:
        """The type as C++ text."""
        return self.ctype.name

    def __repr__(self) -> str:
        return f"{self.type} {self.name}".rstrip()


@dataclass(frozen=True)
class Variable:
    """A `__constant__` or `__device__` variable, and its `symbol` in the image."""

    name: str
    symbol: str
    ctype: CType
