import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    """Kernels go to a folder of this run's own, which its workers share, unless GATEWORK_CACHE names one."""
    if "GATEWORK_CACHE" not in os.environ:
        os.environ["GATEWORK_CACHE"] = folder = tempfile.mkdtemp(prefix="gatework-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets and trained models that GATEWORK_TEST_DATA names. None ships with the project."""
    folder = os.environ.get("GATEWORK_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GATEWORK_TEST_DATA names no folder")
    return Path(folder)


@pytest.fixture
def keyboard():
    """Ctrl-C as at a terminal, even if the tests were started in the background, where it is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
