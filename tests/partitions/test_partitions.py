"""`Partitions.estimate` matches the in-memory estimate on the concatenated table."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import choicezoo as cz
from choicezoo.partitions import parquet_files

pytestmark = pytest.mark.xdist_group("partitions")

ROLES = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
NESTS = {"transit": ["bus", "rail"]}
TABLE = cz.datasets.commutes(persons=240, random_seed=0)


def write_partitions(table, output_directory):
    """Write one Parquet file per 60 persons, and return `output_directory`."""
    for file_index, partition in table.groupby((table["person"] - 1) // 60):
        partition.to_parquet(output_directory / f"part-{file_index}.parquet")
    return output_directory


def make_partitions_and_data(table, output_directory, **roles):
    """Return `table` as `Partitions` and as in-memory `ChoiceData`."""
    roles = ROLES | roles
    partitions = cz.Partitions.from_long(write_partitions(table, output_directory), **roles)
    return partitions, cz.ChoiceData.from_long(table, **roles)


def assert_same_estimate(actual, expected):
    """Compare to 1e-3 standard errors, since the in-memory optimizer converges to about 1e-4."""
    actual_summary = actual.summary()
    expected_summary = expected.summary()
    tolerance = (1e-3 * expected_summary["se"]).fillna(1e-12)

    assert list(actual_summary.index) == list(expected_summary.index)
    assert (abs(actual_summary["estimate"] - expected_summary["estimate"]) < tolerance).all()
    np.testing.assert_allclose(actual_summary["se"], expected_summary["se"], rtol=1e-3)
    assert (actual.loglik, actual.aic, actual.bic) == pytest.approx(
        (expected.loglik, expected.aic, expected.bic), abs=1e-5
    )


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr("choicezoo.partitions.estimate.SAMPLE_ROW_COUNT", 2500)


def test_estimate_solves_mnl_score_equations(tmp_path):
    partitions, _ = make_partitions_and_data(TABLE, tmp_path)

    estimate = partitions.estimate(cz.MNL("time + cost"))

    # The axes are task, alternative and term.
    x = TABLE[["time", "cost"]].to_numpy().reshape(-1, 3, 2)
    chosen = TABLE["chosen"].to_numpy().reshape(-1, 3)
    utility = x @ estimate.params["coef"].to_numpy()
    log_probability = utility - logsumexp(utility, axis=1, keepdims=True)
    probability = np.exp(log_probability)
    deviation = x - (probability[..., None] * x).sum(axis=1, keepdims=True)
    covariance = np.linalg.inv(np.einsum("ta,tai,taj->ij", probability, deviation, deviation))

    assert estimate.loglik == pytest.approx((chosen * log_probability).sum(), abs=1e-7)
    np.testing.assert_allclose(np.einsum("ta,tai->i", chosen, deviation), 0, atol=1e-5)
    np.testing.assert_allclose(estimate.se["coef"], np.sqrt(np.diag(covariance)), rtol=1e-5)
    assert estimate.tasks == len(chosen)
    assert estimate.passes <= 5


@pytest.mark.parametrize(
    "model",
    [
        cz.MNL("alt + time + cost", base="rail", wtp_space="cost"),
        cz.NestedLogit("alt + time + cost", NESTS),
        cz.NestedLogit("alt + time + cost", {"slow": ["bus", "car"]}),
        cz.LatentClass("alt + time + cost", 2),
    ],
    ids=["wtp", "nested", "other nest", "segments"],
)
@pytest.mark.parametrize("se_kind", ["hessian", "robust", "clustered"])
def test_estimate_matches_in_memory_estimate(model, se_kind, tmp_path):
    partitions, data = make_partitions_and_data(
        TABLE.assign(w=1 + TABLE["trip"] % 3), tmp_path, weight="w"
    )

    actual = partitions.estimate(model, se=se_kind)
    expected = model.estimate(data, random_seed=0).with_se(se_kind)

    assert_same_estimate(actual, expected)


def test_estimate_supports_cross_nested_logit(tmp_path):
    nests = {"transit": ["bus", "rail"], "fast": ["car", "rail"]}
    model = cz.CrossNestedLogit("time + cost", nests)
    true_params = {"coef": [-0.08, -0.6], "dissimilarity": [0.3, 0.5], "allocation": [0.4, 0.6]}
    simulated_data = model.simulate(
        cz.ChoiceData.from_long(TABLE, **ROLES), true_params, random_seed=0
    )
    partitions, data = make_partitions_and_data(simulated_data.to_frame(), tmp_path)

    assert_same_estimate(partitions.estimate(model), model.estimate(data))


def make_heterogeneous_table():
    """Return a table in which no partition has all levels or alternatives, or full rank."""
    table = TABLE.copy()
    file_index = (TABLE["person"] - 1) // 60
    table["region"] = np.array(["west", "south", "north", "east"])[file_index]
    table["seats"] = np.where(table.index % 7 < 3, 4, 3 - file_index // 2)
    table["toll"] = np.where(file_index == 2, table.index % 5, 0)
    table["mode"] = table["mode"].where((file_index < 3) | (table["mode"] != "bus"), "airship")
    return table


@pytest.mark.parametrize(
    ("utility", "base"),
    [
        ("alt + time:region + cost + C(seats) + toll", None),
        ("cost + I(alt == 'airship') + np.log(time) + cost:region", "airship"),
        ("time + C(cost > 3, levels=[False, True]) + poly(cost, 2, raw=True)", None),
    ],
)
def test_estimate_fits_encoder_across_partitions(utility, base, tmp_path):
    partitions, data = make_partitions_and_data(make_heterogeneous_table(), tmp_path)
    model = cz.MNL(utility, base=base)

    actual = partitions.estimate(model)
    expected = model.estimate(data)
    assert_same_estimate(actual, expected)

    actual.save(tmp_path / "saved.nc")
    loaded = cz.load(tmp_path / "saved.nc")
    assert repr(loaded) == repr(actual)
    assert loaded.bic == actual.bic
    pd.testing.assert_frame_equal(loaded.summary(), actual.summary())
    pd.testing.assert_frame_equal(loaded.predict(data), expected.predict(data), atol=1e-5)
    pd.testing.assert_series_equal(loaded.score(data), expected.score(data))


def test_estimate_orders_categories_as_read_parquet_does(tmp_path):
    groups = make_heterogeneous_table().groupby("region", sort=False)
    for file_index, (_, partition) in enumerate(groups):
        path = tmp_path / f"{file_index}.parquet"
        partition.astype({"region": "category"}).to_parquet(path, index=False)
    TABLE[:0].to_parquet(tmp_path / "_empty.parquet")
    model = cz.MNL("cost + time + time:region")

    actual = cz.Partitions.from_long(tmp_path, **ROLES).estimate(model)
    expected = model.estimate(cz.ChoiceData.from_long(pd.read_parquet(tmp_path), **ROLES))

    assert_same_estimate(actual, expected)


def test_from_wide_matches_in_memory_estimate_with_outside_option(tmp_path):
    table = TABLE.pivot(index=["person", "trip"], columns="mode", values="time")
    table = table.add_prefix("time.").drop(columns="time.car").reset_index()
    table["choice"] = TABLE.loc[TABLE["chosen"] == 1, "mode"].to_numpy()
    roles = {
        "choice": "choice",
        "attributes": {"time": "time.{alt}"},
        "person": "person",
        "outside": "car",
    }
    model = cz.MNL("alt + time")
    write_partitions(table, tmp_path)

    actual = cz.Partitions.from_wide(tmp_path / "part-*", **roles).estimate(model)
    expected = model.estimate(cz.ChoiceData.from_wide(table, **roles))

    assert_same_estimate(actual, expected)


def test_from_picks_matches_in_memory_estimate_with_catalog(tmp_path):
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"item": range(30), "x": rng.normal(size=30), "kind": [*"abc"] * 10})
    person, item = np.nonzero(rng.logistic(size=(240, 30)) < items["x"].to_numpy() - 1)
    table = pd.DataFrame({"person": person + 1, "item": item})
    roles = {"person": "person", "item": "item", "items": items}
    model = cz.MNL("x + kind")

    actual = cz.Partitions.from_picks(write_partitions(table, tmp_path), **roles).estimate(model)
    expected = model.estimate(cz.ChoiceData.from_picks(table, **roles))

    assert_same_estimate(actual, expected)


def test_from_trips_recovers_coefficients_with_sampled_venues(tmp_path):
    rng = np.random.default_rng(0)
    venues = pd.DataFrame(rng.uniform(0, 0.2, (60, 3)), columns=["lat", "lon", "stars"])
    venues = venues.assign(venue=range(60), stars=venues["stars"] * 10)
    trips = pd.DataFrame(rng.uniform(0, 0.2, (2400, 2)), columns=["y", "x"])
    offsets_degrees = trips.to_numpy()[:, None] - venues[["lat", "lon"]].to_numpy()
    distance_km = np.maximum(111.2 * np.linalg.norm(offsets_degrees, axis=2), 0.1)
    noise = rng.gumbel(size=distance_km.shape)
    utility = -1.5 * np.log(distance_km) + venues["stars"].to_numpy() + noise
    trips = trips.assign(person=np.arange(2400) // 10 + 1, venue=utility.argmax(axis=1))
    roles = {"venue": "venue", "origin": ("y", "x"), "venues": venues, "person": "person"}
    partitions = cz.Partitions.from_trips(
        write_partitions(trips, tmp_path), alternatives=10, **roles
    )

    estimate = partitions.estimate(cz.MNL("np.log(distance) + stars"))
    assert (abs(estimate.params["coef"] - [-1.5, 1]) < 4 * estimate.se["coef"]).all()

    estimate.save(tmp_path / "saved.nc")
    loaded = cz.load(tmp_path / "saved.nc")
    pd.testing.assert_series_equal(
        estimate.score(partitions.read(0)), loaded.score(partitions.read(0))
    )


def test_postestimation_requires_in_memory_data(tmp_path):
    partitions, data = make_partitions_and_data(TABLE, tmp_path)
    model = cz.LatentClass("alt + time + cost", 2)
    actual = partitions.estimate(model)
    expected = model.estimate(data, random_seed=0)

    with pytest.raises(AttributeError, match=r"estimate\.on\(partitions\.read\(0\)\)\.wtp"):
        actual.wtp("cost")
    pd.testing.assert_frame_equal(actual.predict(data), expected.predict(persons="new"), atol=1e-4)

    view = actual.on(data)
    pd.testing.assert_frame_equal(view.predict(), expected.predict(), atol=1e-4)
    pd.testing.assert_frame_equal(view.persons(), expected.persons(), atol=1e-4)
    np.testing.assert_allclose(view.wtp("cost")["median"], expected.wtp("cost")["median"], 1e-3)
    assert actual.on(partitions.read(1)).elasticities("cost").notnull().all()


@pytest.mark.parametrize("row_index", [0, 600], ids=["first task", "later task"])
@pytest.mark.parametrize("max_ids_per_job", [50, 10**6])
def test_estimate_rejects_person_in_two_files(row_index, max_ids_per_job, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "MAX_IDS_PER_JOB", max_ids_per_job)
    duplicate_task = TABLE[row_index : row_index + 3].astype({"person": float})
    duplicate_task.to_parquet(tmp_path / "stray.parquet")
    person = row_index // 30 + 1

    with pytest.raises(ValueError, match=rf"person = {person} is in .*part-0.*stray"):
        make_partitions_and_data(TABLE, tmp_path)[0].estimate(cz.MNL("time"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (cz.MNL("scale(time)"), "Write the constants explicitly"),
        (cz.MNL("poly(center(time), 2, raw=True)"), "Write the constants explicitly"),
        (cz.MNL("C(time > 30)"), "List them with levels="),
        (cz.MNL("time + I(2 * time)"), "linear combination of 'time'"),
        (cz.MNL("time + trip"), "same for every alternative"),
        (cz.MNL("tme"), "Did you mean 'time'"),
        (cz.MNL("alt", base="tram"), "Unknown alternative 'tram'"),
        (cz.NestedLogit("time", {"all": ["bus", "car", "rail"]}), "'all' cannot be identified"),
        (cz.MixedLogit("time"), "needs all the data at once"),
        (cz.LatentClass("time", 2, "trip"), "without random= and membership="),
    ],
)
def test_estimate_rejects_unsupported_or_invalid_model(model, message, tmp_path):
    partitions, _ = make_partitions_and_data(TABLE, tmp_path)

    with pytest.raises(ValueError, match=message):
        partitions.estimate(model)


def test_partitions_errors_name_the_invalid_file(tmp_path):
    partitions, _ = make_partitions_and_data(
        TABLE.assign(time=TABLE["time"].mask(TABLE.index == 4000)), tmp_path
    )
    with pytest.raises(ValueError, match=r"part-2\.parquet: Column 'time' has missing"):
        partitions.estimate(cz.MNL("time"))

    for table, message in [
        (TABLE.astype({"cost": str}), "Column 'cost' holds text, but in .*part-0"),
        (TABLE.drop(columns="cost"), "has 'cost'"),
    ]:
        table.to_parquet(tmp_path / "stray.parquet")
        with pytest.raises(ValueError, match=message):
            cz.Partitions.from_long(tmp_path, **ROLES)

    (tmp_path / "stray.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"Cannot read .*stray\.parquet as Parquet"):
        cz.Partitions.from_long(tmp_path, **ROLES)

    with pytest.raises(FileNotFoundError, match="no Parquet file"):
        cz.Partitions.from_long(tmp_path / "nothing", **ROLES)
    with pytest.raises(ValueError, match="need person="):
        cz.Partitions.from_long(tmp_path, **ROLES | {"person": None})


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_estimate_warns_about_separation_by_rare_term(tmp_path):
    table = TABLE.assign(leak=TABLE["chosen"].where(TABLE["person"] == 200, 0))
    partitions, _ = make_partitions_and_data(table, tmp_path)

    with pytest.warns(cz.SeparationWarning, match="coefficients of 'leak'"):
        partitions.estimate(cz.MNL("time + cost + leak"))
