"""From a kernel's text to Triton: compiled for tensors on a GPU, and interpreted for tensors on the CPU."""

import hashlib
import linecache
import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# `tl.sum` and its like are made either for the interpreter or for the compiler as Triton is imported. These serve both.
_COMBINERS = """
def plus(a, b):
    return a + b


def larger(a, b):
    return tl.where((b < a) | (a != a), a, b)


"""

_triton = threading.RLock()  # the interpreter patches triton.language while it runs


class Kernel(NamedTuple):
    source: str
    warps: int
    fuses: bool  # whether a multiplication and an addition may become one operation, with one rounding

    def __call__(self, programs: int, table: Tensor, offset: int = 0) -> None:
        with _triton:
            if table.is_cpu:
                with np.errstate(all="ignore"):
                    _function(self.source, interpreted=True)[(programs,)](table, offset)
            else:
                _function(self.source, interpreted=False)[(programs,)](table, offset, **self._options())

    def compile(self, capability: int) -> Any:
        """Triton's compiled kernel for a compute capability such as 90. This needs no GPU."""
        import triton
        from triton.backends.compiler import GPUTarget

        with _triton:
            function = _function(self.source, interpreted=False)
            source = triton.compiler.ASTSource(function, {"table": "*i64", "offset": "i32"})
            return triton.compile(source, GPUTarget("cuda", capability, 32), self._options())

    def _options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": 1, "enable_fp_fusion": self.fuses}


@cache  # dropping a compiled kernel unloads it, and a CUDA graph may still launch it
def _function(source: str, *, interpreted: bool) -> Any:
    import triton.language as tl
    from triton.runtime.jit import JITFunction

    text = _COMBINERS + source
    name = f"<gatework kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads a function's source
    names: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(text, name, "exec"), names)
    if interpreted:
        from triton.runtime.interpreter import InterpretedFunction

        # The interpreter knows this combiner and sums with NumPy. Any other it calls once an element.
        names |= {"plus": tl.standard._sum_combine, "larger": InterpretedFunction(names["larger"])}
        return InterpretedFunction(names["kernel"])
    names |= {"plus": JITFunction(names["plus"]), "larger": JITFunction(names["larger"])}
    return JITFunction(names["kernel"], do_not_specialize=["offset"], do_not_specialize_on_alignment=["table"])
