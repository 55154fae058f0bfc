"""Trip data, sampled alternatives and `GeographicChoice`, against enumeration of all venues."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax
from sklearn.metrics.pairwise import haversine_distances

import choicezoo as cz
from choicezoo.data.sampled import stratified_sampling
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table
from tests.support.specialized_cases import TRIP_COLUMNS, get_trip_data, get_trip_tables

pytestmark = pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")

VENUE_COUNT = 150  # in the default tables
EARTH_RADIUS_KM = 6371.0088
MIN_DISTANCE_KM = 0.1
TIE_TOLERANCE_KM = 6371e-12


def compute_distances_and_ranks(trips, venues):
    """Return the distances and the distance ranks, both with shape (trip, venue)."""
    distances = EARTH_RADIUS_KM * haversine_distances(
        np.radians(trips[["from_lat", "from_lon"]]), np.radians(venues[["lat", "lon"]])
    )
    nearer_counts = [np.searchsorted(np.sort(row), row - TIE_TOLERANCE_KM) for row in distances]
    return np.maximum(distances, MIN_DISTANCE_KM), 1 + np.array(nearer_counts)


def get_bucket_indices(values, labels):
    """Return the bucket of each value, from `labels` that end in the buckets' upper edges."""
    return np.searchsorted([float(label.split()[-1]) for label in labels[:-1]], values)


def assert_within_sampling_error(sampled_estimate, full_estimate):
    """Sampling alternatives adds a variance equal to the difference of the squared errors."""
    sampling_sd = np.sqrt(sampled_estimate.se["coef"] ** 2 - full_estimate.se["coef"] ** 2)
    difference = sampled_estimate.params["coef"] - full_estimate.params["coef"]
    assert (abs(difference) < 4 * sampling_sd).all()


@pytest.mark.parametrize("center", [(40.7, -74), (-0.01, 179.99), (89.9, 0)])
def test_from_trips_computes_exact_distances_and_ranks(center, monkeypatch):
    """Rounded coordinates produce ties. Large groups of origins exercise the anchor points."""
    monkeypatch.setattr("choicezoo.data.sampled.trips._TARGET_SORTED_ELEMENTS", 2000)
    rng = np.random.default_rng(0)
    coordinates = (center + rng.standard_t(3, (1100, 2)).clip(-9, 9) * 0.01).round(3)
    coordinates[:, 1] = (coordinates[:, 1] + 180) % 360 - 180
    venues = pd.DataFrame(coordinates[:800], columns=["lat", "lon"]).assign(venue=range(800))
    trips = pd.DataFrame(coordinates[700:], columns=TRIP_COLUMNS["origin"])
    trips["venue"] = rng.integers(800, size=400)

    data = cz.ChoiceData.from_trips(trips, **TRIP_COLUMNS, venues=venues, alternatives=20)

    frame = data.to_frame()
    indices = frame["trip"], frame["venue"].astype(int)
    distances, ranks = compute_distances_and_ranks(trips, venues)
    assert np.allclose(frame["distance"], distances[indices], rtol=1e-7)
    assert np.array_equal(frame["rank"], ranks[indices])
    assert (frame.groupby("trip")["stands_for"].sum() == 800).all()
    assert list(frame["venue"][frame["chosen"] == 1]) == list(trips["venue"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=5), st.integers(2, 120))
def test_make_strata_partitions_choice_sets(set_sizes, stratum_count):
    set_sizes = np.array(set_sizes)

    for edges in (
        stratified_sampling.make_geometric_strata(set_sizes, stratum_count),
        stratified_sampling.make_equal_size_strata(set_sizes, stratum_count),
    ):
        stratum_sizes = np.diff(edges)
        assert (edges[:, 0] == 0).all()
        assert (edges[:, -1] == set_sizes).all()
        assert (stratum_sizes >= 0).all()
        nonempty_counts = (stratum_sizes > 0).sum(axis=1)
        assert np.array_equal(nonempty_counts, np.minimum(set_sizes, stratum_count))


@pytest.mark.parametrize("form", ["lognormal", "bucketed"])
def test_loglik_and_score_match_enumeration(form):
    trips, venues = get_trip_tables()
    distances, ranks = compute_distances_and_ranks(trips, venues)

    estimate = cz.GeographicChoice("stars", distance=form, rank=form).estimate(get_trip_data(15))

    parameters = estimate._point_estimate.conditional_parameters
    venue_effects = parameters.structural_parameters[:VENUE_COUNT]
    coef = estimate.params["coef"].to_numpy()
    utility = venue_effects + coef[-1] * venues["stars"].to_numpy()
    if form == "lognormal":
        log_distances = np.log(distances)
        log_ranks = np.log(ranks)
        terms = [log_distances, log_distances**2, log_ranks, log_ranks**2]
        utility = utility + np.tensordot(coef[:4], terms, 1)
    else:
        axis_values = {"distance": distances, "rank": ranks}
        axis_edges = estimate._problem.design.lookups.axes.edges
        for (name, values), edges in zip(axis_values.items(), axis_edges, strict=True):
            effect = estimate.params[f"{name}_effect"]
            buckets = np.searchsorted(edges, values - 1e-9)
            labeled_buckets = get_bucket_indices(values - 1e-9, effect[f"{name}_bucket"].to_numpy())
            assert (labeled_buckets == buckets).mean() > 0.99
            utility = utility + effect.to_numpy()[buckets]
    full_logp = log_softmax(utility, axis=1)
    expected_score = full_logp[range(len(trips)), trips["venue"] - 1].sum()
    assert estimate.score()["loglik"] == pytest.approx(expected_score)

    frame = estimate.predict()
    indices = frame["trip"], frame["venue"].astype(int) - 1
    corrected_utility = utility[indices] + np.log(frame["stands_for"].to_numpy())
    sampled_logp = log_softmax(corrected_utility.reshape(-1, 15), axis=1).ravel()
    assert np.allclose(np.log(frame["probability"]), full_logp[indices])
    assert estimate.loglik == pytest.approx(sampled_logp[frame["chosen"] == 1].sum())


def test_estimate_recovers_params_with_full_and_sampled_choice_sets():
    _, venues = get_trip_tables()
    true_lognormal_params = [0.3, 1.2, 4, 2.5]
    true_coef = [0.3 / 1.2**2 - 1, -0.5 / 1.2**2, 4 / 2.5**2 - 1, -0.5 / 2.5**2]

    estimate = cz.GeographicChoice().estimate(get_trip_data(VENUE_COUNT))

    assert estimate.data.listed is None
    assert (abs(estimate.params["coef"] - true_coef) < 4 * estimate.se["coef"]).all()

    quality = cz.quality(estimate).join(venues.set_index("venue"))
    true_quality = quality["true_quality"]
    assert abs(estimate.params["quality_sd"] - true_quality.std()) < 4 * estimate.se["quality_sd"]
    z_scores = (quality["quality"] - true_quality + true_quality.mean()) / quality["sd"]
    assert z_scores.std() == pytest.approx(1, abs=4 / np.sqrt(2 * VENUE_COUNT))

    intervals = cz.lognormal(estimate, ci_prob=0.999)
    assert (intervals["lower"] < true_lognormal_params).all()
    assert (intervals["upper"] > true_lognormal_params).all()

    for seed in range(3):
        sampled_estimate = cz.GeographicChoice().estimate(get_trip_data(15, seed))
        assert_within_sampling_error(sampled_estimate, estimate)


def test_estimate_mnl_is_unbiased_for_each_sampling_scheme():
    rng = np.random.default_rng(0)
    items = pd.DataFrame(
        {"item": range(400), "a": rng.normal(size=400), "b": rng.exponential(size=400)}
    )
    # Without the correction, sampling by `sales` would reverse the sign of the coefficient of `a`.
    items["sales"] = np.exp(1.5 * items["a"])
    probabilities = np.exp(log_softmax(items["a"] - 0.5 * items["b"]))
    choices = pd.DataFrame({"item": rng.choice(400, 2000, p=probabilities)})
    uniform_data, importance_data = (
        cz.ChoiceData.from_catalogue(
            choices, item="item", items=items, importance=column, alternatives=8
        )
        for column in (None, "sales")
    )
    full_data = uniform_data.unsampled()
    roles = {"choice": "chosen", "alt": "item", "task": "task"}
    presampled_data = cz.ChoiceData.from_long(
        importance_data.to_frame(), **roles, stands_for="stands_for"
    )
    long_data = cz.ChoiceData.from_long(full_data.to_frame().drop(columns="stands_for"), **roles)
    full_estimate = cz.MNL("a + b").estimate(full_data)

    for data in (uniform_data, importance_data, presampled_data, long_data.sample_alternatives(8)):
        estimate = cz.MNL("a + b").estimate(data)
        assert_within_sampling_error(estimate, full_estimate)

    # `estimate` is now that of `sample_alternatives`, whose data have no catalog.
    assert np.allclose(estimate.score(uniform_data), estimate.score(full_data), rtol=1e-12)
    with pytest.raises(ValueError, match="only in a plain logit"):
        cz.MixedLogit("a + b").estimate(uniform_data)
    with pytest.raises(ValueError, match="unsampled"):
        estimate.scenario()
    for method in (estimate.score, estimate.predict):
        with pytest.raises(ValueError, match="keep only a sample"):
            method()
    with pytest.raises(ValueError, match="samples that depend on the choice"):
        cz.iia.test(uniform_data)


def test_sample_alternatives_keeps_small_choice_sets():
    data = read_data(simulate_table(CASES["mnl"], 20, 5, seed=0, is_ragged=True), False)

    actual = cz.MNL(UTILITY).estimate(data.sample_alternatives(9))

    assert actual.loglik == pytest.approx(cz.MNL(UTILITY).estimate(data).loglik)


def test_simulate_chooses_among_all_venues():
    trips, venues = get_trip_tables()
    repeat_count = 4000  # of the first trip
    origins = pd.concat([trips.iloc[[0] * repeat_count], trips[:50]]).drop(columns="venue")
    template = cz.ChoiceData.from_trips(
        origins, **TRIP_COLUMNS, venues=venues, alternatives=5, observed=False
    )
    quality = venues.set_index("venue")["true_quality"]
    params = {"coef": [-1, -0.3], "quality_sd": 0.7, "quality": quality}

    data = cz.GeographicChoice(rank=None).simulate(template, params, random_seed=0)

    [distances], _ = compute_distances_and_ranks(origins[:1], venues)
    utility = quality.to_numpy() - np.log(distances) - 0.3 * np.log(distances) ** 2
    venue_counts = repeat_count * np.exp(log_softmax(utility))
    # The chi-squared test needs the venues with an expected count under 5 merged into one bin.
    venue_bins = np.where(venue_counts < 5, venue_counts.argmin(), np.arange(VENUE_COUNT))
    used_bins = np.unique(venue_bins)
    chosen_bins = venue_bins[data.chosen_labels[:repeat_count] - 1]
    actual_counts = np.bincount(chosen_bins, minlength=VENUE_COUNT)[used_bins]
    expected_counts = np.bincount(venue_bins, venue_counts)[used_bins]
    assert stats.chisquare(actual_counts, expected_counts).pvalue > 1e-4
    assert data.listed == 5


def test_from_trips_reads_files_with_text_ids(tmp_path):
    trips, venues = (
        table.assign(venue=table["venue"].map("v {:03}".format)) for table in get_trip_tables()
    )
    trips.to_csv(tmp_path / "trips.csv", sep=";", decimal=",", index=False)
    venues.to_excel(tmp_path / "venues.xlsx", index=False)
    model = cz.GeographicChoice(quality=False)

    data = cz.ChoiceData.from_trips(
        tmp_path / "trips.csv", **TRIP_COLUMNS, venues=tmp_path / "venues.xlsx", alternatives=15
    )

    assert model.estimate(data).loglik == pytest.approx(model.estimate(get_trip_data(15)).loglik)


@pytest.mark.parametrize(
    ("corrupt_tables", "message"),
    [
        (
            lambda trips, venues: (trips.assign(venue=trips["venue"].replace(3, 999)), venues),
            "lacks: 999",
        ),
        (lambda trips, venues: (trips, pd.concat([venues, venues[:1]])), "repeats 1"),
        (
            lambda trips, venues: (
                trips.assign(from_lat=trips["from_lat"].mask(trips.index == 4)),
                venues,
            ),
            "'from_lat'.*rows 5",
        ),
        (
            lambda trips, venues: (trips, venues.assign(lat=venues["lat"] + 120)),
            "'lat' must hold a latitude",
        ),
        (
            lambda trips, venues: (
                trips.assign(from_lon=trips["from_lon"] + 40),
                venues.assign(lat=venues["lat"] + 40),
            ),
            "swapped",
        ),
        (lambda trips, venues: (trips.assign(distance=1), venues), "name 'distance'"),
    ],
)
def test_from_trips_rejects_invalid_tables(corrupt_tables, message):
    trips, venues = corrupt_tables(*get_trip_tables())

    with pytest.raises(ValueError, match=message):
        cz.ChoiceData.from_trips(trips, **TRIP_COLUMNS, venues=venues)


def test_geographic_choice_rejects_oversized_enumeration_and_other_data(monkeypatch):
    estimate = cz.GeographicChoice(quality=False).estimate(get_trip_data(15))
    long_data = read_data(simulate_table(CASES["mnl"], 5, 5, seed=0), False)
    monkeypatch.setattr("choicezoo.data.choice_data.MAX_ENUMERATED_ROWS", 100_000)

    with pytest.raises(ValueError, match=r"375,000 alternatives.*split\(test=0.1\)"):
        estimate.score()
    with pytest.raises(ValueError, match="from_trips"):
        cz.GeographicChoice().estimate(long_data)


def test_estimate_quality_sd_is_unbiased_with_few_visits():
    """At two visits per venue, a normal approximation is nearly 3 standard errors too low."""
    trips, venues = get_trip_tables(1600, 800)
    template = cz.ChoiceData.from_trips(trips, **TRIP_COLUMNS, venues=venues, alternatives=20)
    model = cz.GeographicChoice(rank=None)
    true_params = {"coef": [-1, -0.3], "quality_sd": 1.5}

    z_scores = []
    for seed in range(8):
        estimate = model.estimate(model.simulate(template, true_params, random_seed=seed))
        error = estimate.params["quality_sd"] - true_params["quality_sd"]
        z_scores.append(error / estimate.se["quality_sd"])

    assert abs(np.mean(z_scores)) < 4 / np.sqrt(len(z_scores))


def test_methods_raise_for_omitted_qualities_and_changed_floor():
    trips, venues = get_trip_tables()
    estimate = cz.GeographicChoice("stars").estimate(get_trip_data(15))

    for method in (estimate.importance, lambda: estimate.summary("robust"), estimate.scenario):
        with pytest.raises(ValueError, match="qualities"):
            method()
    with pytest.raises(ValueError, match=r"floor=0\.1"):
        estimate.score(cz.ChoiceData.from_trips(trips, **TRIP_COLUMNS, venues=venues, floor=1))
