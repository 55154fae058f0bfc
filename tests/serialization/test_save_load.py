"""`save` and `load` round-trip a result, and `load` rejects corrupt or unsupported files."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal
from hashlib import sha256
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import preliz as pz
import pyarrow as pa
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

import choicezoo as cz
from choicezoo.serialization.codecs import (
    deserialize_table,
    deserialize_value,
    serialize_table,
    serialize_value,
)
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table
from tests.support.paths import SAVED_DIRECTORY


def save_and_load(result, output_directory):
    path = output_directory / "result.nc"
    result.save(path)
    return cz.load(path)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_load_restores_estimate(name, tmp_path):
    case = CASES[name]
    task_count = 40 if case.is_binary else 10
    data = case.read_data(simulate_table(case, 20, task_count, seed=0, is_ragged=True))
    expected = case.create_model().estimate(data, random_seed=0)

    actual = save_and_load(expected, tmp_path)

    assert repr(actual) == repr(expected)
    assert actual.notes == expected.notes
    assert repr(actual.model) == repr(expected.model)
    assert actual.params.identical(expected.params)
    for method in ("summary", "predict", "persons"):
        assert_frame_equal(getattr(actual, method)(), getattr(expected, method)(), check_exact=True)
    assert_frame_equal(actual.trace, expected.trace)
    assert actual.score(persons="new").equals(expected.score(persons="new"))


def test_load_restores_clusters_and_catalog(tmp_path, monkeypatch):
    study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    expected = cz.ClusterLogit("columns('x*')").estimate(study.data)
    # `load` must not rerun k-means, whose result can depend on the scikit-learn version.
    monkeypatch.delattr("choicezoo.design.encoders.clusters.KMeans")

    actual = save_and_load(expected, tmp_path)

    assert_frame_equal(actual.coefficients(), expected.coefficients())
    assert actual.silhouettes().equals(expected.silhouettes())
    assert_frame_equal(actual.predict(), expected.predict(), check_exact=True)
    assert type(save_and_load(cz.Null().estimate(study.data), tmp_path).model) is cz.Null


def test_serialize_table_round_trips_dtypes():
    table = pd.DataFrame(
        {
            "id": ["007", "=1+1", None],
            3: [1, "none", None],
            ("a", 1): [[1, "x"], {"k": (2,)}, Decimal("1.10")],
            "when": pd.to_datetime(["2020-01-01", None, "2021-01-01"], utc=True),
            "day": [dt.date(2020, 1, 2)] * 3,
            "level": pd.Categorical([2, 1, 2], [2, 1, 5], ordered=True),
            "mixed level": pd.Categorical([1, "1", None]),
            "flag": pd.array([True, None, False]),
            "big": np.array([2**63 + 1, 0, 1], np.uint64),
            "real": [np.nan, np.inf, 0.1],
        }
    )

    assert_frame_equal(deserialize_table(serialize_table(table)), table, check_exact=True)


@pytest.mark.parametrize(
    "prior",
    [
        pz.Normal(-1, tau=3),
        pz.Gamma(mu=2, sigma=1),
        pz.StudentT(3, 0, 1),
        pz.Truncated(pz.Normal(0, 1), lower=0),
        pz.Mixture([pz.Normal(0, 1), pz.Normal(2, 0.1)], [0.3, 0.7]),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_serialize_value_round_trips_priors(prior):
    grid = np.linspace(-3, 3, 13)

    restored_prior = deserialize_value(serialize_value({"coef": prior}))["coef"]

    assert np.allclose(restored_prior.pdf(grid), prior.pdf(grid), rtol=1e-12)


@pytest.mark.parametrize("name", sorted(path.stem for path in SAVED_DIRECTORY.glob("*.nc")))
def test_load_reads_released_formats(name):
    """`saved/make.py` stored each file's original predictions in the column `expected`."""
    result = cz.load(SAVED_DIRECTORY / f"{name}.nc")

    table = result.predict()

    assert np.allclose(table["probability"], table["expected"])
    assert len(result.summary()) > 3
    if name.startswith("mixed"):
        assert result.model.priors["coef"]["b"].params_dict == {"mu": -1, "sigma": 0.5}
        assert {"r_hat", "prior"} <= set(result.diagnose().index)


def test_load_reproduces_predictions_in_subprocess(tmp_path):
    fit = cz.load(SAVED_DIRECTORY / "mixed-1.nc")
    fit.save(tmp_path / "fit.nc")
    code = "import choicezoo as cz; cz.load('fit.nc').predict().to_parquet('out.parquet')"

    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

    assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), fit.predict(), check_exact=True)


@pytest.fixture
def result_path(tmp_path):
    """The path of a saved MNL estimate."""
    data = read_data(simulate_table(CASES["mnl"], 20, 5, seed=0), False)
    path = tmp_path / "result.nc"
    cz.MNL(UTILITY).estimate(data).save(path)
    return path


@pytest.mark.parametrize("fraction", [0, 0.1, 0.99])
def test_load_rejects_truncated_file(result_path, fraction):
    byte_count = int(fraction * result_path.stat().st_size)
    result_path.write_bytes(result_path.read_bytes()[:byte_count])

    with pytest.raises(ValueError, match=r"result\.nc: it is truncated"):
        cz.load(result_path)


def test_load_rejects_modified_array(result_path):
    coef = cz.load(result_path).params["coef"].to_numpy()
    result_path.write_bytes(result_path.read_bytes().replace(coef.tobytes(), (coef + 1).tobytes()))

    with pytest.raises(ValueError, match="damaged"):
        cz.load(result_path)


def test_load_rejects_modified_manifest(result_path):
    result_path.write_bytes(result_path.read_bytes().replace(b"a + b + c", b"a + c + b"))

    with pytest.raises(ValueError, match="manifest has changed"):
        cz.load(result_path)


def test_save_preserves_file_permissions(result_path):
    result_path.chmod(0o600)

    cz.load(result_path).save(result_path)

    assert result_path.stat().st_mode & 0o777 == 0o600


def test_load_restores_extension_dtypes_and_dirichlet_prior(tmp_path):
    table = simulate_table(CASES["latent"], 30, 8, seed=0)
    table = table.assign(
        band=pd.cut(table["b"], [-9, 0, 9]),
        month=pd.Categorical([pd.Period("2020-01")] * len(table)),
        lists=pd.array([[1, 2]] * len(table), pd.ArrowDtype(pa.list_(pa.int64()))),
        flag=pd.arrays.SparseArray(table["a"] > 0),
        c=table["c"].astype("float64[pyarrow]"),
    )
    model = cz.LatentClass("a + band + c", 2, priors={"share": pz.Dirichlet([9, 9])})
    expected = model.estimate(read_data(table, False), random_seed=0)

    actual = save_and_load(expected, tmp_path)

    assert actual.predict()["probability"].equals(expected.predict()["probability"])
    assert list(actual.model.priors["share"].alpha) == [9, 9]


def test_load_rejects_unrelated_file_and_newer_format(result_path, tmp_path):
    unrelated_path = tmp_path / "other.nc"
    xr.Dataset({"x": ("n", [1])}).to_netcdf(unrelated_path)
    with pytest.raises(ValueError, match="not written by choicezoo"):
        cz.load(unrelated_path)

    unrelated_path.write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not a file that choicezoo saved"):
        cz.load(unrelated_path)

    with h5py.File(result_path, "r+") as file:
        file.attrs["choicezoo_format"] = 99
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        cz.load(result_path)


@pytest.mark.parametrize(
    "modify_manifest",
    [
        lambda manifest: manifest["arguments"].update(
            utility="a + I(open('touched', 'w').write('x'))"
        ),
        lambda manifest: manifest["arguments"].update(
            utility="a + {__import__('os').mkdir('touched')}"
        ),
        lambda manifest: manifest["arguments"].update(utility="{open('touched', 'w').close()} ~ a"),
        lambda manifest: manifest["arguments"].update(
            utility="{open('touched', 'w').close()} `~` a"
        ),
        lambda manifest: manifest["arguments"].update(
            utility="I(`a'` + '` if 0 else open(\"touched\", \"w\") if 1 else `' + `'b`)"
        ),
        lambda manifest: manifest.update(model="load"),
        lambda manifest: manifest["moments"].fill(1),
    ],
)
def test_load_does_not_execute_code_in_manifest(
    result_path, modify_manifest, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with h5py.File(result_path, "r+") as file:
        attributes = file["choicezoo"].attrs
        manifest = deserialize_value(attributes["manifest"])
        modify_manifest(manifest)
        manifest_json = serialize_value(manifest)
        attributes["manifest"] = manifest_json
        attributes["sha256"] = sha256(manifest_json.encode()).hexdigest()

    with pytest.raises(ValueError, match=r"Cannot load.*(utility|no model|the terms that were)"):
        cz.load(result_path)
    assert not Path("touched").exists()


def test_deserialize_value_rejects_non_distribution():
    with pytest.raises(ValueError, match="not a PreliZ distribution"):
        deserialize_value(serialize_value(pz.Normal(0, 1)).replace("Normal", "maxent"))


def test_save_preserves_existing_file_on_failure(result_path, monkeypatch):
    def write_partial_file(tree, file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    original_bytes = result_path.read_bytes()
    estimate = cz.load(result_path)
    monkeypatch.setattr(xr.DataTree, "to_netcdf", write_partial_file)

    with pytest.raises(OSError, match="No space"):
        estimate.save(result_path)

    assert [path.read_bytes() for path in result_path.parent.iterdir()] == [original_bytes]
