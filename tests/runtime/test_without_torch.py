import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from saved_models import assert_close, module, sample, stepwise

import gatework as gw

# A process in which nothing is installed but the packages in its arguments.
PROGRAM = """
import sys

class OnlyThese:
    def find_spec(name, path, target=None):
        top = name.partition(".")[0]
        if top not in {*sys.stdlib_module_names, *sys.argv[1:]} and not top.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"No module named {top!r}", name=top)

sys.meta_path.insert(0, OnlyThese)

import numpy as np
import gatework as gw

network, x = gw.load("model.safetensors"), np.load("x.npy")
stream = network.stream()
np.savez("y.npz", steps=[stream.step(row) for row in x], whole=network.run(x))
gw.save(network, "again.safetensors")
"""


def documented_packages():
    page = (Path(__file__).parents[2] / "docs" / "runtime.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"^pip install --no-deps (.*)$", page, re.MULTILINE)
    return ["gatework" if word == "." else word for word in line.split()]


def test_the_documented_install_runs_a_users_cell_and_compiles_only_once(tmp_path):
    assert documented_packages() == ["gatework", "numpy", "llvmlite", "safetensors"]
    x = sample("classifier", 5)
    gw.save(module("classifier"), tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", x)
    caches = []
    for _ in range(2):
        environment = os.environ | {"GATEWORK_CACHE": str(tmp_path / "cache")}
        subprocess.run(
            [sys.executable, "-c", PROGRAM, *documented_packages()], cwd=tmp_path, env=environment, check=True
        )
        with np.load(tmp_path / "y.npz") as y:
            assert_close(y["steps"], stepwise("classifier", x))
            assert_close(y["whole"], stepwise("classifier", x)[-1])
        caches.append({(path.name, path.stat().st_ino) for path in (tmp_path / "cache").iterdir()})
    assert caches[0] == caches[1] != set()
