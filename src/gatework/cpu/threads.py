"""Starting a kernel on several threads: on an OpenMP team that is already there, or else on a pool of our own."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

if sys.platform == "win32":
    _yield = ctypes.WinDLL("kernel32").SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
RELAX: int = ctypes.cast(_yield, ctypes.c_void_p).value or 0


class _OpenMP(NamedTuple):
    parallel: Callable[[int, int, int, int], None]
    queries: "array[int]"  # the addresses of omp_get_thread_num and omp_get_num_threads


_openmp: _OpenMP | None = None
_pool: list[ThreadPoolExecutor] = []  # of one thread each, so that no thread's work can queue behind another's
_pool_lock = threading.Lock()
_forked = False

# A forward pass and its backward pass must be planned for the same number, so this does not follow later changes.
cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def borrow_openmp(library: str) -> None:
    """Use the GNU OpenMP that `library` has loaded, if it has. Its threads are awake already, and would compete."""
    global _openmp, cores
    with suppress(OSError, AttributeError):
        loaded = ctypes.CDLL(library)
        parallel = loaded.GOMP_parallel
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
        queries = (loaded.omp_get_thread_num, loaded.omp_get_num_threads)
        cores = loaded.omp_get_num_procs()  # under OMP_PROC_BIND, this thread's own affinity is one core
        if not _forked:
            _openmp = _OpenMP(
                parallel, array("q", [ctypes.cast(query, ctypes.c_void_p).value or 0 for query in queries])
            )


def _after_fork() -> None:
    """Neither OpenMP's threads nor the pool's exist in the child, and OpenMP would wait for its own for ever."""
    global _openmp, _pool, _pool_lock, _forked
    _openmp, _pool, _pool_lock, _forked = None, [], threading.Lock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def launch(run: Callable[[int, int, int], None], run_openmp: int, words: "array[int]", threads: int) -> None:
    if _openmp is not None:
        words = _openmp.queries + words
        _openmp.parallel(run_openmp, words.buffer_info()[0], threads, 0)
    elif _pool_lock.acquire(blocking=False):
        try:
            _launch_on_pool(run, words.buffer_info()[0], threads)
        finally:
            _pool_lock.release()
    else:  # another call has the cores
        run(words.buffer_info()[0], 0, 1)


def _launch_on_pool(run: Callable[[int, int, int], None], address: int, threads: int) -> None:
    """A kernel's threads wait for each other and write to the caller's memory, so all run to the end or none does."""
    start = threading.Barrier(threads)

    def work(thread: int) -> None:
        start.wait()
        run(address, thread, threads)

    _pool.extend(ThreadPoolExecutor(1, "gatework") for _ in range(len(_pool), threads))
    try:
        helpers = [_pool[thread].submit(work, thread) for thread in range(threads)]
    except RuntimeError:  # the system has no more threads to give, or the main thread has ended
        start.abort()
        run(address, 0, 1)
        return
    except BaseException:
        start.abort()
        raise
    interruption = None
    for helper in helpers:
        while not helper.done():
            try:
                helper.result()
            except BaseException as error:  # from Ctrl-C, or from any signal's handler
                interruption = error
    if interruption:
        raise interruption
