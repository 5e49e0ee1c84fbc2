import pytest
import torch

import gatework as gw
from gatework.cpu import machine_code


@pytest.fixture
def compiles(monkeypatch, tmp_path, fresh_kernels):
    """A list that grows by one for each compilation, into an empty cache."""
    monkeypatch.setenv("GATEWORK_CACHE", str(tmp_path / "cache"))
    calls, real = [], machine_code.object_code
    monkeypatch.setattr(machine_code, "object_code", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def run(steps=3, batch=2):
    y = gw.nn.Recurrent(gw.cell(lambda p, x, h: h + x), 3, 3)(torch.ones(steps, batch, 3))[0]
    assert torch.equal(y[-1], torch.full((batch, 3), float(steps)))


def test_no_length_or_batch_size_recompiles(compiles):
    layer = gw.nn.RNN(3, 4)
    for steps, batch in [(1, 1), (2, 500), (3000, 1), (17, 13)]:
        layer(torch.zeros(steps, batch, 3))[0].sum().backward()
        layer(torch.zeros(steps, batch, 3), lengths=[1] * batch)[0].sum().backward()
    assert len(compiles) == 2  # forward and backward


def test_a_kernel_loads_from_disk_and_a_damaged_one_is_compiled_again(compiles, fresh_kernels, tmp_path):
    run()
    fresh_kernels()
    run()
    assert len(compiles) == 1
    (path,) = (tmp_path / "cache").iterdir()
    whole = path.read_bytes()
    for count, damaged in enumerate([b"", whole[:200], whole[:-9] + b"\xff" * 9], start=2):
        path.write_bytes(damaged)
        fresh_kernels()
        run()
        assert (len(compiles), path.read_bytes()) == (count, whole)


def test_a_cache_that_cannot_be_written_costs_only_a_compilation(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    run()
    assert len(compiles) == 1
