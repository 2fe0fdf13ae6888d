"""Writes the instructions that a rewrite inserts."""

from collections import Counter

from jaxkern._errors import Error


class Unrewritable(Error):
    """The rewrite would change what the kernel means, or cannot be done."""


class Code:
    """Gathers instructions, and declares the registers that they need.

    Registers are untyped, so any instruction of the right width takes them.
    """

    def __init__(self, text: str) -> None:
        self.prefix = "jk_"  # Starts every new name, and no old one.
        while self.prefix in text:
            self.prefix = f"jk{len(text)}{self.prefix[2:]}"
        self._counts: Counter[str] = Counter()
        self._lines: list[str] = []

    def register(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"%{self.prefix}{kind}_{self._counts[kind] - 1}"

    def emit(self, opcode: str, *operands: object) -> None:
        self._lines.append(f"\t{opcode} {', '.join(map(str, operands))};\n")

    def value(self, bits: int, opcode: str, *operands: object) -> str:
        """A new register that holds the instruction's result. A predicate has one bit."""
        result = self.register("pred" if bits == 1 else f"b{bits}")
        self.emit(opcode, result, *operands)
        return result

    def take(self) -> str:
        """The instructions since the last call."""
        lines, self._lines = self._lines, []
        return "".join(lines)

    def declarations(self) -> str:
        return "".join(
            f"\t.reg .{kind} %{self.prefix}{kind}_<{count}>;\n"
            for kind, count in self._counts.items()
        )
