"""The options and headers that a source gets only when it proves to need them."""

from __future__ import annotations

from typing import NamedTuple


class Aid(NamedTuple):
    """Help that a source gets once the compiler's log shows its `symptom`."""

    symptom: str
    options: tuple[str, ...] = ()
    header: str = ""
    macros: tuple[str, ...] = ()
    needs_pytorch: bool = False


# This option also emits every constant of every header.
UNMARKED_CODE = Aid("-default-device", options=("--device-as-default-execution-space",))
# Until any error, a source without includes or conditions does without textures and the
# runtime's functions, which saves a fifth of its time.
ALL_BUILT_INS = Aid("error")
MORE_MATH = Aid(r'overloaded function "[\w:]+" matches.*\n.*"\w+\((long )?(float|double)')
AIDS = (
    ALL_BUILT_INS,
    UNMARKED_CODE,
    MORE_MATH,
    Aid(
        r'overloaded function "atomicAdd"', header="jaxkern/torch_atomic_add.h", needs_pytorch=True
    ),
    Aid("error: invalid narrowing", options=("--diag-suppress=2361",)),  # nvcc only warns.
    Aid('identifier "half2?" is undefined', header="cuda_fp16.h"),
    Aid(  # PyTorch builds extensions with these, and some rely on it.
        r"(more than one|already been defined).*(\n .*){0,4}(__half|__nv_bfloat16)",
        macros=("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS"),
        needs_pytorch=True,
    ),
)
