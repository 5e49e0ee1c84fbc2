import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets and trained models that GATEWORK_TEST_DATA names. None ships with the project."""
    folder = os.environ.get("GATEWORK_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GATEWORK_TEST_DATA names no folder")
    return Path(folder)
