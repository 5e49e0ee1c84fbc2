"""Stock cells on torch's own kernels: on devices that have no compiled back end, and under `torch.jit.trace`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from gatework import _backend
from gatework.nn import onnx_export, precision, recording
from gatework.nn.batch import Batch
from gatework.nn.scan import modes, operators

if TYPE_CHECKING:
    from gatework.nn.stock import Stock


def is_suited(layer: "Stock", input: Tensor | PackedSequence, resets: object) -> bool:
    x = input.data if isinstance(input, PackedSequence) else input
    if not isinstance(x, Tensor) or (x.is_cpu and not torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
        return False
    if onnx_export.is_exporting() and x is input:  # only torch's own kernels export a packed sequence
        return False
    if layer.recompute and _backend.choice.name == "triton" and not x.is_cpu:  # cuDNN would keep every step
        return False
    is_plain = (
        not (layer._cell_options or layer.recurrent_dropout or layer.zoneout) and resets is None and x.numel() > 0
    )
    is_watched = bool(recording.active.recorders) or _backend.choice.name == "reference"
    return is_plain and not is_watched and (x.is_cpu or not (torch.compiler.is_compiling() or modes.is_transformed()))


def run(layer: "Stock", input: Tensor | PackedSequence, hx: Any, lengths: Any) -> tuple[Any, Any]:
    batch, count = Batch(input, lengths, batch_first=layer.batch_first), layer.num_layers * (1 + layer.bidirectional)
    states = [batch.state_in(state) for state in layer._states(batch.x, hx, (batch.size,) if batch.is_batched else ())]
    precision.working_type(batch.x, layer.weight_ih_l0)  # type: ignore[arg-type]
    states = states or [batch.x.new_zeros(count, batch.size, width) for width in layer._state_widths]
    if batch.lengths is None:
        y, *finals = _kernel(layer, batch.x, None if batch.packed is None else batch.packed.batch_sizes, states)
    else:
        y, *finals = _with_lengths(layer, batch.x, operators.checked_lengths(batch.lengths, batch.steps), states)
    finals = [batch.state_out(final) for final in finals]
    return batch.output(y), tuple(finals) if layer.mode == "LSTM" else finals[0]


def _kernel(layer: "Stock", x: Tensor, batch_sizes: Tensor | None, states: list[Tensor]) -> Any:
    layer._update_flat_weights()
    _backend.note("cudnn" if x.is_cuda and torch.backends.cudnn.enabled else "torch")
    kernel = getattr(torch, layer.mode.lower())
    hx = [state.contiguous() for state in states] if layer.mode == "LSTM" else states[0].contiguous()
    # cuDNN has a backward pass only in training mode, so evaluation that may need one is training without dropout.
    is_training = layer.training or _may_need_gradient([x, *states, *layer._flat_weights])
    dropout = layer.dropout if layer.training else 0.0
    settings = layer._flat_weights, layer.bias, layer.num_layers, dropout, is_training, layer.bidirectional
    return kernel(x, hx, *settings, False) if batch_sizes is None else kernel(x, batch_sizes, hx, *settings)


def _may_need_gradient(tensors: list[Any]) -> bool:
    """A trace says no, since it must come out the same with gradients on and off."""
    is_traced = modes.is_transformed() or torch.compiler.is_compiling()
    return torch.is_grad_enabled() and not is_traced and any(tensor.requires_grad for tensor in tensors)


def _with_lengths(layer: "Stock", x: Tensor, lengths: Tensor, states: list[Tensor]) -> list[Tensor]:
    """Torch cannot pack an empty sequence, so each is given one step of zeros, whose results are dropped."""
    is_empty = (lengths == 0).to(x.device)[:, None]
    packed = pack_padded_sequence(x.masked_fill(is_empty, 0), lengths.clamp(min=1).cpu(), enforce_sorted=False)
    batch = Batch(packed, None, batch_first=False)
    y, *finals = _kernel(layer, packed.data, packed.batch_sizes, [batch.state_in(state) for state in states])
    y = pad_packed_sequence(PackedSequence(y, *packed[1:]), total_length=x.shape[0])[0].masked_fill(is_empty, 0)
    return [y, *(torch.where(is_empty, old, batch.state_out(new)) for old, new in zip(states, finals, strict=True))]
