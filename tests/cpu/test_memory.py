"""Kernels stay inside the caller's arrays, and buffers come back to their pool."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch
from layers import assert_same, outcome

import gatework as gw
from gatework.cpu import memory
from gatework.nn.scan import compiled


def guarded(tensor, at_end):
    """A copy that touches a page on which any access ends the process."""
    size, page = tensor.numel() * tensor.element_size(), mmap.PAGESIZE
    inner = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size if at_end else 0)
    array = pages[start : start + size].view(tensor.detach().numpy().dtype).reshape(tensor.shape)
    return torch.from_numpy(array).copy_(tensor.detach())


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [True, False])
def test_no_kernel_reads_or_writes_past_an_odd_width(monkeypatch, at_end):
    torch.manual_seed(0)

    def workspace(size):
        buffer = guarded(torch.full((size,), 255, dtype=torch.uint8), at_end)  # NaNs, which must not be read either
        return buffer.data_ptr(), buffer

    def backward(scan, tensors, wanted, tape, given, real=compiled.backward):
        return real(scan, tensors, wanted, guarded(tape, at_end), [guarded(each, at_end) for each in given])

    monkeypatch.setattr(memory, "workspace", workspace)
    monkeypatch.setattr(compiled, "backward", backward)
    monkeypatch.setattr(compiled, "_allocate", lambda call, x: [guarded(x.new_empty(s), at_end) for s in call.shapes])
    layers = gw.nn.LSTM(35, 37, proj_size=21), gw.nn.LSTM(3, 19, layer_norm=True, dtype=torch.float64)
    for layer in layers:
        for parameter in layer.parameters():
            parameter.data = guarded(parameter, at_end)
        for steps, batch in ((1, 1), (1, 3), (9, 1), (20, 13)):
            shapes = [(steps, batch, layer.input_size), *((1, batch, width) for width in layer._state_widths)]
            x, *hx = (guarded(torch.randn(s, dtype=parameter.dtype), at_end).requires_grad_() for s in shapes)
            with gw.backend("reference"):
                expected = outcome(layer, x, hx)
            assert_same(outcome(layer, x, hx), expected)


def test_a_buffer_is_reused_only_once_nothing_refers_to_it(monkeypatch):
    monkeypatch.setattr(memory, "_idle", {})
    first = memory.borrow(1 << 20)
    address, view = first.ctypes.data, torch.from_numpy(first)[5:]
    del first
    second = memory.borrow(1 << 20)
    assert second.ctypes.data != address
    del view
    assert memory.borrow(1 << 20).ctypes.data == address


def test_the_pool_stays_small_when_sizes_keep_changing(monkeypatch):
    monkeypatch.setattr(memory, "_idle", {})
    for size in np.random.default_rng(0).integers(1 << 17, 1 << 24, 1000):
        memory.borrow(int(size))
    assert sum(buffer.size for buffer in memory._idle.values()) < 3 << 24
