"""Fixtures for the tests that render HTML."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if chromium_path is None and not os.environ.get("CI"):
        pytest.skip("install chromium to test the report in a browser")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=flags)
