"""Writing the text of a Triton kernel. Nothing that a cell or a model file names gets into it: only numbers do."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def padded(width: int) -> int:
    """Triton's tensors have sides that are powers of two. The lanes past a value's width hold anything."""
    return 1 << (width - 1).bit_length()


def literal(operand: "Value | float") -> str:
    if isinstance(operand, Value):
        return operand.name
    return repr(operand) if math.isfinite(operand) else f"float('{operand}')"


def _operator(symbol: str, *, reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    def emit(self: "Value", other: "Value | float") -> "Value":
        left, right = (other, self) if reflected else (self, other)
        return self.code.let(f"{literal(left)} {symbol} {literal(right)}")

    return emit


class Value:
    """A variable of the kernel. Each operation on it adds a line."""

    def __init__(self, code: "Code", name: str) -> None:
        self.code, self.name = code, name

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __truediv__, __rtruediv__ = _operator("*"), _operator("/"), _operator("/", reflected=True)
    __floordiv__, __mod__, __rshift__ = _operator("//"), _operator("%"), _operator(">>")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lt__, __le__, equals, differs = _operator("<"), _operator("<="), _operator("=="), _operator("!=")

    def __neg__(self) -> "Value":
        return self.code.let(f"-{self}")

    def __str__(self) -> str:
        return self.name

    def call(self, function: str, *arguments: object) -> "Value":
        return self.code.let(f"tl.{function}({', '.join(map(str, [self, *arguments]))})")

    def to(self, dtype: str) -> "Value":
        return self.code.let(f"{self}.to({dtype})")

    def choose(self, if_true: "Value | float", if_false: "Value | float") -> "Value":
        return self.call("where", literal(if_true), literal(if_false))


class Code:
    """The body of `kernel(table, offset)`."""

    def __init__(self, itemsize: int) -> None:
        self.itemsize, self.dtype = itemsize, f"tl.float{8 * itemsize}"
        self.widest = 1
        self._head: dict[str, str] = {}
        self._lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> Value:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return Value(self, name)

    def fixed(self, name: str, expression: str) -> Value:
        """A value that is set once, at the top, and so can be used in any block."""
        self._head.setdefault(name, expression)
        return Value(self, name)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def units(self, width: int) -> Value:
        self.widest = max(self.widest, padded(width))
        return self.fixed(f"units_{padded(width)}", f"tl.arange(0, {padded(width)})")

    def inside(self, width: int) -> Value:
        return self.fixed(f"inside_{width}", f"{self.units(width)} < {width}")

    def filled(self, value: float, width: int) -> Value:
        return self.let(f"tl.full([{padded(width)}], {literal(value)}, {self.dtype})")

    def __str__(self) -> str:
        head = [f"    {name} = {expression}" for name, expression in self._head.items()]
        return "\n".join(["def kernel(table, offset):", *head, *self._lines, ""])
