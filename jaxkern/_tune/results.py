"""What `jk.tune` returns, and how it reads as a table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_REASON_WIDTH = 160
_MOST_REASONS = 5


@dataclass(frozen=True)
class Result:
    """One configuration: the `seconds` that a call takes, or else the `error` that ruled it out."""

    config: dict[str, Any]
    seconds: float | None
    error: str | None


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `jk.tune` returns. It prints as a table, with the fastest configuration first.

    Attributes:
        results: One for each configuration, in the order of the choices, with its `.config`,
            `.seconds` and `.error`. One of the last two is None.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> tuning = jk.tune(lambda x, n: cu.twice(1, n)(x, jk.out(x)), jnp.ones(1), n=[1, 2048])
        >>> [(result.config, result.error is None) for result in tuning.results]
        [({'n': 1}, True), ({'n': 2048}, False)]
    """

    __module__ = "jaxkern"

    results: list[Result]

    @property
    def best(self) -> dict[str, Any]:
        """The fastest configuration, to pass as `**tuning.best`.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> jk.tune(lambda x, n: cu.twice(1, n)(x, jk.out(x)), jnp.ones(1), n=[1, 2048]).best
            {'n': 1}
        """
        return dict(min(self.results, key=_rank).config)

    def __repr__(self) -> str:
        ranked = sorted(self.results, key=_rank)
        rows = [[*ranked[0].config, "time"]]
        rows += [[*map(_show, r.config.values()), _duration(r.seconds)] for r in ranked]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        remarks = ["", "best", *(_remark(result, _rank(ranked[0])) for result in ranked[1:])]
        return "\n".join(
            "  ".join([*map(str.rjust, row, widths), remark]).rstrip()
            for row, remark in zip(rows, remarks, strict=True)
        )


def explain_failures(name: str, results: Sequence[Result]) -> str:
    """Each distinct reason, with the first configuration that had it."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.error or "", []).append(result)
    lines = [f"No configuration of {name} worked, out of {len(results)}."]
    for reason, (first, *others) in list(groups.items())[:_MOST_REASONS]:
        more = f", and {len(others)} more" if others else ""
        lines += [f"  {spell(first.config)}{more}:", *(f"    {s}" for s in reason.splitlines())]
    if len(groups) > _MOST_REASONS:
        lines.append(f"  ... and {len(groups) - _MOST_REASONS} more reasons.")
    return "\n".join(lines)


def spell(config: Mapping[str, Any]) -> str:
    """A configuration as it would be written in a call."""
    return ", ".join(f"{name}={_show(value)}" for name, value in config.items()) or "no choices"


def _rank(result: Result) -> float:
    return math.inf if result.seconds is None else result.seconds


def _show(value: Any) -> str:
    return " ".join(str(getattr(value, "__name__", None) or repr(value)).split())


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.2f} {unit}"


def _remark(result: Result, best: float) -> str:
    if result.error is None:
        return f"{_rank(result) / best:.2f}x"
    reason = " ".join(result.error.split())
    return reason if len(reason) <= _REASON_WIDTH else reason[: _REASON_WIDTH - 3] + "..."
