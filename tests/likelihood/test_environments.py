"""Behavior with `floatX="float32"`, with other CPU features, and without a writable cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytensor
import pytest

import choicezoo as cz
from tests.support.model_cases import CASES, read_data, simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")


def run_python(code, **options):
    """Run `code` in a new interpreter, and return its standard output."""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("name", "method"),
    [("nested", "laplace"), pytest.param("mixed", "nuts", marks=pytest.mark.slow)],
)
def test_fit_with_float32_matches_float64(name, method):
    data = read_data(simulate_table(CASES[name], 30, 40, seed=0), False)
    options = {"method": method, "chains": 2, "random_seed": 0, "progressbar": False}
    expected = CASES[name].create_model().fit(data, **options).summary()

    with pytensor.config.change_flags(floatX="float32"):
        actual = CASES[name].create_model().fit(data, **options).summary()

    for statistic in ("mean", "sd"):
        tolerance = 6 * expected[f"mcse_{statistic}"]  # about 4 standard errors of a difference
        assert (abs(actual[statistic] - expected[statistic]) < tolerance).all()


@pytest.mark.parametrize("has_avx512", [True, False])
def test_simd_width_does_not_depend_on_cpu(has_avx512):
    code = f"""
import numba
from llvmlite import binding
features = binding.get_host_cpu_features()
features["avx512f"] = {has_avx512}
binding.get_host_cpu_features = lambda: features
from choicezoo.likelihood.numba.simd import SIMD_WIDTH
print(SIMD_WIDTH)
"""
    assert run_python(code) == "4"


@pytest.mark.parametrize("first_import", ["choicezoo", "numba"])
def test_import_succeeds_without_writable_cache_directory(first_import, tmp_path):
    """A regular file at each cache directory's path prevents its creation."""
    shutil.copytree(
        Path(cz.__file__).parent,
        tmp_path / "choicezoo",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for directory, _, _ in list(tmp_path.walk()):
        (directory / "__pycache__").touch()

    unset_names = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "PYTENSOR_FLAGS", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in unset_names}
    environment["HOME"] = str(tmp_path / "__pycache__")
    code = f"import {first_import}, choicezoo as cz; cz.ChoiceData; print(cz.MNL('x').utility)"

    assert run_python(code, cwd=tmp_path, env=environment) == "x"
