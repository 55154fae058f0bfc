"""Fixtures for the tests of the PyMC model."""

import pytensor
import pytest


@pytest.fixture
def python_backend():
    """Run PyTensor graphs in Python, which skips their compilation."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield
