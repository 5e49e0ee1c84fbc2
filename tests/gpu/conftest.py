"""These tests run the kernels on a GPU if there is one, and otherwise in Triton's interpreter."""

from contextlib import nullcontext

import pytest
import torch
from layers import assert_same

import gatework as gw
from gatework.gpu import passes


@pytest.fixture(scope="session")
def triton_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(autouse=True)
def _triton(monkeypatch, triton_cache):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(triton_cache))
    torch.manual_seed(0)


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def double(device):
    return {"dtype": torch.float64, "device": device}


@pytest.fixture(params=["persistent", "general"])
def schedule(request, monkeypatch):
    """Run the test under each schedule. The other one fails if it is reached."""
    other = "general" if request.param == "persistent" else "persistent"
    monkeypatch.setattr(passes.Pass, other, property(lambda _: pytest.fail(f"the {other} schedule ran")))
    with passes.general_only() if request.param == "general" else nullcontext():
        yield request.param


@pytest.fixture
def agrees():
    """Hold what `call()` gives on Triton to what it gives on the reference back end, from the same seed."""

    def check(call, tolerance=None):
        results = []
        for name in ("triton", "reference"):
            torch.manual_seed(1)
            with gw.backend(name) as ran:
                results.append(call())
            assert ran == {name}
        assert_same(*results, tolerance)
        return results[0]

    return check
