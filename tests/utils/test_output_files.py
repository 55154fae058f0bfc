"""`save` and `report` write atomically, and overwrite only a file of the type that they write."""

import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.reporting import output_path
from choicezoo.serialization.netcdf import write_netcdf
from tests.support.paths import REPOSITORY_ROOT, SAVED_DIRECTORY

RELEASED_REPORT_HEADER = REPOSITORY_ROOT / "tests" / "utils" / "header-0.2.0.html"

# A file-size limit makes writes fail as on a full disk. The limits fall in the superblock, the
# arrays and the metadata that HDF5 writes on closing.
FULL_DISK_SCRIPT = """
import errno, gc, resource, sys
from pathlib import Path
import pytest
import choicezoo as cz
from choicezoo.reporting import output_path

fit = cz.load(sys.argv[1])
fit.save("fit.nc")
size = Path("fit.nc").stat().st_size
expected = {path: path.read_bytes() for path in Path().iterdir()}
original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
html = "x" * size
for size_limit, write_file in [
    (0, lambda: fit.save("fit.nc")),
    (size // 2, lambda: fit.save("fit.nc")),
    (size - 1, lambda: fit.save("new.nc")),
    (4096, lambda: output_path.write_report(Path("report.html"), html)),
    (4096, lambda: output_path.write_default_report(html)),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limits[1]))
    with pytest.raises(OSError, match="earlier file is unchanged") as exception_info:
        write_file()
    resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    gc.collect()
    assert exception_info.value.errno == errno.EFBIG
    assert {path: path.read_bytes() for path in Path().iterdir()} == expected
fit.save("new.nc")
assert cz.load("new.nc").idata["posterior"].equals(fit.idata["posterior"])
"""


@pytest.fixture(scope="module")
def estimate():
    table = cz.datasets.commutes(persons=20, tasks=4, random_seed=0)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    return cz.MNL("time + cost").estimate(data)


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
def test_save_and_report_preserve_files_on_full_disk(tmp_path):
    shutil.copy(RELEASED_REPORT_HEADER, tmp_path / "report.html")
    command = [sys.executable, "-c", FULL_DISK_SCRIPT, SAVED_DIRECTORY / "mixed-2.nc"]

    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: path.write_text("person,trip\n1,1\n"),
        lambda path: xr.Dataset({"x": ("n", [1])}).to_netcdf(path, engine="h5netcdf"),
        lambda path: shutil.copyfile(RELEASED_REPORT_HEADER, path),
    ],
    ids=["csv", "netcdf", "report"],
)
def test_save_rejects_unrelated_file(estimate, write_file, tmp_path):
    path = tmp_path / "result.nc"
    write_file(path)
    expected = path.read_bytes()

    with pytest.raises(FileExistsError, match=r"result\.nc.*not a result that choicezoo saved"):
        estimate.save(path)
    assert path.read_bytes() == expected

    path.unlink()
    estimate.save(path)
    assert cz.load(path).params.identical(estimate.params)


def test_save_replaces_released_result_and_empty_file(estimate, tmp_path):
    shutil.copyfile(SAVED_DIRECTORY / "mixed-1.nc", tmp_path / "released")
    (tmp_path / "empty").touch()

    for path in list(tmp_path.iterdir()):
        estimate.save(path)
        assert cz.load(path).params.identical(estimate.params)


def test_save_follows_symlink_to_open_result(estimate, tmp_path):
    target = tmp_path / "result.nc"
    link = tmp_path / "latest.nc"
    shutil.copyfile(SAVED_DIRECTORY / "mixed-2.nc", target)
    link.symlink_to(target)

    with xr.open_datatree(target, engine="h5netcdf"):
        estimate.save(link)

    assert link.is_symlink()
    assert cz.load(target).params.identical(estimate.params)


def test_write_netcdf_does_not_copy_arrays(tmp_path):
    draws = np.random.default_rng(0).normal(size=(1000, 4000))
    tree = xr.DataTree(xr.Dataset({"coef": (("draw", "term"), draws)}))
    encoding = {"/": {"coef": {"fletcher32": True}}}
    write_netcdf(tree.isel(draw=[0]), tmp_path / "draws.nc", encoding)  # triggers lazy imports

    tracemalloc.start()
    write_netcdf(tree, tmp_path / "draws.nc", encoding)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < draws.nbytes / 10
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "draws.nc")["coef"], draws)


@pytest.mark.parametrize(
    "html",
    [
        "<!DOCTYPE html><p>Written on 2027-01-08 by choicezoo 0.2.0.</p>",
        "<h1>Thesis</h1>" + RELEASED_REPORT_HEADER.read_text(),
    ],
    ids=["mentions-choicezoo", "embeds-report"],
)
def test_report_rejects_unrelated_page(html, tmp_path):
    path = tmp_path / "index.html"
    path.write_text(html)

    with pytest.raises(FileExistsError, match=r"index\.html.*not a choicezoo report"):
        cz.report({}, path)
    assert path.read_text() == html


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_report_replaces_released_report(newline, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(RELEASED_REPORT_HEADER.read_text(), newline=newline)

    output_path.write_report(output_path.validate_report_path(path), "new")

    assert path.read_text() == "new"
