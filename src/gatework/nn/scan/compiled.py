"""The CPU kernels on torch tensors, which `call.check` has passed."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from gatework.cpu import extent as extents
from gatework.cpu import memory, threads
from gatework.cpu.extent import Extent
from gatework.cpu.layout import LINE
from gatework.cpu.passes import Passes, Wanted, passes_for, plan_for
from gatework.nn.scan import recompute
from gatework.nn.scan.call import MismatchError, Scan, Tensors, signature

threads.borrow_openmp(torch._C.__file__)

_POOL_FROM = 1 << 17  # bytes; smaller blocks come back from malloc still warm


def forward(scan: Scan, tensors: Tensors, wanted: Wanted | None) -> tuple[list[Tensor], Tensor | None]:
    """The results and, if gradients are `wanted`, the tape."""
    x, directions, widths = tensors.inputs[0], scan.directions, signature(scan.text)
    lead, size = x.shape[:-1], x.element_size()
    passes, extent, count = passes_for(scan.text, size, wanted), _extent(scan, tensors), torch.get_num_threads()
    inputs, states, parameters = _addressable(tensors)
    outputs = [x.new_empty((*lead, directions * width)) for width in widths.outputs]
    finals = [x.new_empty((directions, extent.batch, width)) for width in widths.states]
    tape = None
    if wanted is not None:
        tape = _bytes(tape_size(scan, passes, x, extent.batch))
        ctypes.c_int64.from_address(tape.data_ptr()).value = count  # the tape's order depends on it

    words, each = [], len(widths.parameters)
    for direction in range(directions):
        sequences = _inputs(inputs, direction)
        for output, width in zip(outputs, widths.outputs, strict=True):
            sequences += _strided(output, direction * width)
        weights = [_address(parameter) for parameter in parameters[direction * each : (direction + 1) * each]]
        first, last = _states(passes, states, direction), _states(passes, finals, direction)
        own_tape = _tape_start(tape, direction, directions)
        if own_tape and scan.recompute:
            plain = passes_for(scan.text, size, None)
            recompute.forward(plain, extent, count, direction, own_tape, sequences, first, last, weights)
        else:
            words += [*extent.direction(direction), own_tape, *sequences, *first, *last, *weights]
    if words:
        plan = plan_for(passes, passes.forward, extent.steps, extent.batch, directions, count, extent.lags)
        extent.run(passes.forward.kernel, plan, words)
    return outputs + finals, tape


def backward(
    scan: Scan, tensors: Tensors, wanted: Wanted, tape: Tensor, given: Sequence[Tensor | None]
) -> list[Tensor]:
    """From the results' gradients to those of the wanted inputs, of the states, and of the parameters if wanted."""
    x, directions, widths = tensors.inputs[0], scan.directions, signature(scan.text)
    lead = x.shape[:-1]
    passes, extent = passes_for(scan.text, x.element_size(), wanted), _extent(scan, tensors)
    inputs, states, parameters = _addressable(tensors)
    shapes = [(*lead, directions * width) for width in widths.outputs]
    shapes += [(directions, extent.batch, width) for width in widths.states]
    count = _threads_of(tape, tape_size(scan, passes, x, extent.batch))
    for gradient, shape in zip(given, shapes, strict=True):
        if gradient is not None and not (gradient.shape == shape and gradient.dtype is x.dtype and gradient.is_cpu):
            raise MismatchError(
                f"expected a gradient of {x.dtype} {list(shape)}, got {gradient.dtype} {list(gradient.shape)}"
            )
    at_outputs = [
        x.new_zeros(shape[-1]).expand(shape) if gradient is None else _with_adjacent_units(gradient)
        for gradient, shape in zip(given[: len(widths.outputs)], shapes, strict=False)
    ]
    at_finals = [None if gradient is None else _dense(gradient) for gradient in given[len(widths.outputs) :]]

    for_inputs = [x.new_empty((directions, *lead, widths.inputs[index])) for index in wanted.inputs]
    for_states = [torch.empty_like(state) for state in states]
    for_parameters = [torch.empty_like(parameter) for parameter in parameters] if wanted.parameters else []
    if not passes.backward.layout.gradient_sizes:
        for_parameters = [gradient.zero_() for gradient in for_parameters]

    words, each = [], len(widths.parameters)
    for direction in range(directions):
        own = slice(direction * each, (direction + 1) * each)
        read = _inputs(inputs, direction)
        sequences = list(read)
        for gradient, width in zip(at_outputs, widths.outputs, strict=True):
            sequences += _strided(gradient, direction * width)
        for gradient in for_inputs:
            sequences += _strided(gradient, direction * gradient.stride(0), axis=1)
        weights = [_address(parameter) for parameter in parameters[own]]
        sums = for_parameters[own] if passes.backward.layout.gradient_sizes else []
        first, last = _states(passes, at_finals, direction), _states(passes, for_states, direction)
        own_tape = _tape_start(tape, direction, directions)
        if scan.recompute:
            recompute.backward(passes, extent, count, direction, own_tape, read, sequences, first, last, weights, sums)
        else:
            words += [*extent.direction(direction), own_tape, *sequences, *first, *last, *weights, *map(_address, sums)]
    if words:
        plan = plan_for(passes, passes.backward, extent.steps, extent.batch, directions, count, extent.lags)
        extent.run(passes.backward.kernel, plan, words)
    if wanted.inputs[:1] == (0,):
        for_inputs[0] = for_inputs[0].sum(0) if directions > 1 else for_inputs[0].squeeze(0)
    return for_inputs + for_states + for_parameters


def tape_size(scan: Scan, passes: Passes, x: Tensor, batch: int) -> int:
    """In bytes: a line for the number of threads, then each direction's part."""
    rows = x.shape[0] if x.dim() == 2 else x.shape[0] * x.shape[1]
    if scan.recompute:
        steps = x.shape[0] if scan.batch_sizes is None else scan.batch_sizes.shape[0]
        return LINE + scan.directions * recompute.checkpoints_size(passes, steps, batch)
    return LINE + scan.directions * rows * passes.forward.layout.tape_stride * passes.itemsize


def _threads_of(tape: Tensor, size: int) -> int:
    if tape.is_cpu and tape.dtype is torch.uint8 and tape.shape == (size,) and tape.is_contiguous():
        count = ctypes.c_int64.from_address(_address(tape)).value
        if 0 < count < 1 << 16:
            return count
    raise MismatchError(
        "what the forward pass saved has been changed, perhaps by a saved-tensor hook. Keep it as it is"
    )


def _tape_start(tape: Tensor | None, direction: int, directions: int) -> int:
    return 0 if tape is None else tape.data_ptr() + LINE + direction * (tape.shape[0] - LINE) // directions


def _bytes(size: int) -> Tensor:
    return (
        torch.from_numpy(memory.borrow(size))
        if size >= _POOL_FROM
        else torch.empty(size, dtype=torch.uint8, device="cpu")
    )


def _extent(scan: Scan, tensors: Tensors) -> Extent:
    shape = tensors.inputs[0].shape
    if scan.grid:
        return extents.grid(tuple(scan.grid), shape[1], scan.directions)
    if scan.lengths is not None:
        return extents.padded(shape[0], shape[1], scan.lengths.numpy(force=True))
    if scan.batch_sizes is None:
        return Extent(1, shape[0]) if len(shape) == 2 else Extent(shape[0], shape[1])
    extent = extents.packed(shape[0], scan.batch_sizes.numpy(force=True))
    if tensors.states and tensors.states[0].shape[1] != extent.batch:
        raise MismatchError(f"the packed batch has {extent.batch} sequences, but hx has {tensors.states[0].shape[1]}")
    return extent


def _addressable(tensors: Tensors) -> Tensors:
    inputs, states, parameters = tensors
    return Tensors(list(map(_with_adjacent_units, inputs)), list(map(_dense, states)), list(map(_dense, parameters)))


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def _with_adjacent_units(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    if strides[-1] == 1 and not tensor.is_neg() and not tensor._is_zerotensor():
        return tensor
    # What is broadcast stays so: the gradient of `y.sum()` costs one row.
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides[:-1])]
    return tensor.new_empty(distinct.shape).copy_(distinct).expand(tensor.shape)


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise MismatchError(f"a tensor of shape {list(tensor.shape)} has no memory behind it")
    return address


def _strided(tensor: Tensor, offset: int = 0, axis: int = 0) -> list[int]:
    """The address and the strides of time and batch, which are one axis if the sequence is packed."""
    strides = tensor.stride()
    return [_address(tensor) + (offset and offset * tensor.element_size()), strides[axis], strides[-2]]


def _inputs(inputs: Sequence[Tensor], direction: int) -> list[int]:
    words = _strided(inputs[0])
    for extra in inputs[1:]:
        words += _strided(extra, direction * extra.stride(0), axis=1)
    return words


def _states(passes: Passes, states: Sequence[Tensor | None], direction: int) -> list[int]:
    if not states:
        return [0] * len(passes.graph.states)
    return [0 if s is None else _address(s) + (direction and s.nbytes // len(s) * direction) for s in states]
