"""What only a GPU can really run, against stand-ins: these hold our side of CUDA's rules, and not CUDA's."""

import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from layers import outcome
from torch.utils._python_dispatch import TorchDispatchMode

import gatework as gw
from gatework.gpu import cuda, launch, passes, steps
from gatework.gpu.launch import Kernel


class Capture(TorchDispatchMode):
    """Like a CUDA graph, this runs nothing at first, and then repeats each operation on the very same memory."""

    def __init__(self, work):
        super().__init__()
        self.calls, self.replays, run = [], 0, Kernel.__call__
        with self, mock.patch.object(Kernel, "__call__", lambda *given: self.calls.append(partial(run, *given))):
            work()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.is_view:
            return function(*args, **kwargs)
        assert function._schema.is_mutable, f"{function} allocates, or waits for the device"
        self.calls.append(partial(function, *args, **kwargs))
        return kwargs.get("out", args[0])

    def replay(self):
        self.replays += 1
        for call in self.calls:
            call()


@pytest.fixture
def graphs(monkeypatch):
    captured = []

    def run_and_capture(work):
        work()
        captured.append(Capture(work))
        return captured[-1].replay

    monkeypatch.setattr(steps, "_steppers", {})
    monkeypatch.setattr(steps, "SPANS", (2, 1))
    monkeypatch.setattr(cuda, "graph_key", lambda device: device)
    monkeypatch.setattr(cuda, "run_and_capture", run_and_capture)
    with passes.general_only():
        yield captured


def test_graphs_serve_later_calls_with_other_lengths_and_weights(graphs, agrees):
    cell = gw.cells.minimal_gated_unit  # two stages a step
    for length in (3, 5):
        layer, x = gw.nn.Recurrent(cell, 2, 2).double(), torch.randn(length, 1, 2).double().requires_grad_()
        agrees(partial(outcome, layer, x))
    assert [graph.replays for graph in graphs] == [2, 1, 2, 1]


def test_batches_of_like_size_share_a_graph_even_out_of_inference_mode(graphs, agrees):
    layer = gw.nn.Recurrent(gw.cells.rnn, 2, 2).double()
    for batch, mode in ((10, torch.inference_mode), (9, torch.no_grad)):
        with mode():
            agrees(partial(layer, torch.randn(1, batch, 2).double()))
    assert [graph.replays for graph in graphs] == [1]


def test_past_the_limit_on_graphs_steps_are_launched_directly(graphs, agrees, monkeypatch):
    monkeypatch.setattr(steps, "MOST_STEPPERS", 1)
    agrees(partial(outcome, gw.nn.Recurrent(gw.cells.rnn, 2, 2), torch.randn(2, 1, 2)))
    assert len(graphs) == len(steps._steppers) == 1


def test_a_capture_follows_a_real_run_and_is_the_first_work_on_its_stream(monkeypatch):
    events, main, side = [], mock.Mock(), mock.Mock()

    @contextmanager
    def noting(name, stream):
        events.append((name, stream))
        yield
        events.append("end")

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: main)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority=0: side if priority else main)
    monkeypatch.setattr(torch.cuda, "stream", partial(noting, "on"))
    for name in ("graph", "CUDAGraph"):  # these take only what the real ones do
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.graph.side_effect = lambda graph, stream, **_: noting("capture", stream)
    replay = cuda.run_and_capture(lambda: events.append("launch"))
    assert events == ["launch", ("capture", side), "launch", "end"]
    assert replay is torch.cuda.graph.call_args.args[0].replay


def test_graphs_are_kept_apart_by_device_stream_and_tf32(monkeypatch):
    stream, first = SimpleNamespace(cuda_stream=0), torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    keys = [cuda.graph_key(first), cuda.graph_key(torch.device("cuda:1"))]
    torch.set_float32_matmul_precision("high")
    try:
        keys.append(cuda.graph_key(first))
    finally:
        torch.set_float32_matmul_precision("highest")
    stream.cuda_stream = 1
    assert len({*keys, cuda.graph_key(first)}) == 4
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert cuda.graph_key(first) is None


def test_within_a_callers_capture_the_table_is_written_without_a_copy(monkeypatch):
    monkeypatch.setattr(cuda, "is_capturing", lambda device: True)
    table = torch.zeros(2, dtype=torch.int64)
    Capture(lambda: cuda.write(table, [3, 2**47 + 1])).replay()
    assert table.tolist() == [3, 2**47 + 1]


def test_kernels_are_launched_on_the_tensors_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", guard := mock.MagicMock())
    with cuda.working_on(torch.device("cuda:1")):
        assert guard.mock_calls == [mock.call(torch.device("cuda:1")), mock.call().__enter__()]


@pytest.mark.parametrize(("capability", "reason"), [((7, 5), "compute capability 8.0"), ((9, 0), "no cc.*C compiler")])
def test_an_unfit_gpu_is_explained(capability, reason, monkeypatch):
    import triton

    driver = mock.Mock(**{"active.get_current_target.side_effect": RuntimeError("no cc")})
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert re.search(reason, cuda.obstacle.__wrapped__(torch.device("cuda:0")))


def test_a_launch_compiles_once_whatever_its_offset_and_passes_both_arguments(monkeypatch):
    """Triton's own launch path, down to the driver."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", 90, 32)})
    driver.get_current_device.return_value = 0
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
    driver.utils.load_binary.return_value = 1, 1, 0, 0, 1024
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernel = Kernel("def kernel(table, offset):\n    tl.store(table, offset.to(tl.int64))\n", warps=2, fuses=True)
    table = torch.zeros(4, dtype=torch.int64, device="meta")
    for offset in (0, 1, 16):
        kernel(5, table, offset)
    assert driver.utils.load_binary.call_count == 1
    assert driver.launcher_cls.call_args.args[1].num_warps == 2
    launches = [call.args for call in driver.launcher_cls.return_value.call_args_list]
    assert [(args[:3], args[-2] is table, args[-1]) for args in launches] == [((5, 1, 1), True, n) for n in (0, 1, 16)]
    launch._function(kernel.source, interpreted=False).device_caches.clear()  # unloaded by the stand-in
