"""The choice of a back end for each scan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatework import _backend
from gatework.nn import onnx_export
from gatework.nn.scan import gradient, modes, operators, reference
from gatework.nn.scan.call import Scan, Tensors, check


def run(scan: Scan, tensors: Tensors) -> Sequence[Tensor]:
    """The outputs, each [*lead, directions * width], followed by the final states. Tensors are float32 or float64."""
    plain = _backend.choice.name == "reference"
    if torch.compiler.is_compiling():
        return torch.ops.gatework.scan(*scan, *tensors, plain)  # type: ignore[no-any-return]
    return _route(scan, tensors, plain)


def _route(scan: Scan, tensors: Tensors, plain: bool) -> Sequence[Tensor]:
    x, is_exporting = tensors.inputs[0], onnx_export.is_exporting()
    if x.is_cpu and not (plain or is_exporting or modes.is_transformed()):
        return gradient.run(scan, tensors)
    check(scan, tensors)
    if is_exporting:
        return onnx_export.run(scan, tensors)
    if scan.lengths is not None:
        scan = scan._replace(lengths=operators.checked_lengths(scan.lengths, x.shape[0]))
    return reference.run(scan, tensors)


def _scan(*arguments: Any) -> list[Tensor]:
    scan, tensors, (plain,) = operators.unpack(arguments)
    return list(_route(scan, tensors, plain))


# The compiler and the exporter see one opaque operator. It is a composite, so the route is chosen when it runs, or is
# traced further: an exported program is as right under jvp, or with a gradient that it was not exported with, as a layer.
torch.library.define(
    "gatework::scan", f"({operators.SCAN}, {operators.TENSORS}, bool reference) -> Tensor[]", lib=operators.library
)
for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
    torch.library.impl("gatework::scan", _key, _scan, lib=operators.library)
