"""Buffers come back to their pool."""

import numpy as np
import torch

from gatework.cpu import memory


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
