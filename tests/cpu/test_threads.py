"""More threads than cores, and the pool that serves where there is no OpenMP team."""

import os
import signal
import sys
import threading
import time
from array import array
from functools import partial

import pytest
import torch
from layers import assert_same, outcome

import gatework as gw
from gatework.cpu import threads


@pytest.mark.usefixtures("fresh_kernels")
@pytest.mark.parametrize(("asked", "cores"), [(8, 2), (64, 2), (8, 64), (16, 64), (64, 64)])
def test_many_threads_are_right_and_never_outnumber_the_cores(monkeypatch, request, asked, cores):
    counts, launch = [], threads.launch
    monkeypatch.setattr(threads, "cores", cores)
    monkeypatch.setattr(threads, "launch", lambda *arguments: counts.append(arguments[-1]) or launch(*arguments))
    torch.manual_seed(0)
    theirs, x = torch.nn.LSTM(128, 256), torch.randn(16, 37, 128)
    expected = outcome(theirs, x)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(asked)
    assert_same(outcome(gw.nn.accelerate(theirs), x), expected)
    assert min(asked, cores) // 4 < min(counts) <= max(counts) <= min(asked, cores)


@pytest.fixture
def on_pool(monkeypatch):
    """Runs a Python function as a kernel of three threads."""
    monkeypatch.setattr(threads, "_openmp", None)
    monkeypatch.setattr(threads, "_pool", [])
    return lambda kernel: threads.launch(lambda _, thread, count: kernel(thread, count), 0, array("q", [0]), 3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_signals_exception_waits_until_no_thread_writes_to_the_callers_memory(on_pool, request):
    ended, handled = [], threading.Event()

    def handler(*_):
        handled.set()
        raise TimeoutError

    def kernel(thread, _):
        if thread == 0:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGUSR1)
        handled.wait(5)
        time.sleep(0.1)
        ended.append(thread)

    before = signal.signal(signal.SIGUSR1, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with pytest.raises(TimeoutError):
        on_pool(kernel)
    assert sorted(ended) == [0, 1, 2]


def test_a_call_runs_on_its_own_thread_if_no_other_can_be_started(on_pool):
    seats = []
    on_pool(lambda *seat: seats.append(seat))
    threads._pool[2].shutdown()  # as at the end of the main thread
    on_pool(lambda *seat: seats.append(seat))
    assert (sorted(seats[:3]), seats[3:]) == ([(0, 3), (1, 3), (2, 3)], [(0, 1)])
