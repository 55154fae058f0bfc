"""Fixtures shared by all test packages."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference_data():
    """The directory in `CHOICEZOO_REFERENCE_DATA`. Skips the test if the variable is not set."""
    directory = os.environ.get("CHOICEZOO_REFERENCE_DATA")
    if not directory:
        pytest.skip("set CHOICEZOO_REFERENCE_DATA to the directory of public reference data")
    return Path(directory)
