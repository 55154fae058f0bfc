"""Point estimates with survey and frequency weights, against a NumPy sandwich estimator."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import choicezoo as cz

UTILITY = "time + cost"
PERSON_COUNT = 120
TASKS_PER_PERSON = 5
TASK_COUNT = PERSON_COUNT * TASKS_PER_PERSON
TABLE = cz.datasets.commutes(persons=PERSON_COUNT, tasks=TASKS_PER_PERSON, random_seed=0)
TABLE["task"] = np.arange(len(TABLE)) // 3
SURVEY_WEIGHT = np.random.default_rng(0).lognormal(7, 0.7, PERSON_COUNT).repeat(TASKS_PER_PERSON)
FILE_INDEX = np.arange(TASK_COUNT) // 200  # the file to which `write_partitions` assigns each task


def read_weighted_data(task_weight, table=TABLE, person="person", **options):
    return cz.ChoiceData.from_long(
        table.assign(weight=np.repeat(task_weight, 3)),
        choice="chosen",
        alt="mode",
        task="task",
        person=person,
        weight="weight",
        **options,
    )


def read_trips(trips, venues, **options):
    return cz.ChoiceData.from_trips(
        trips, venue="venue", origin=("from_lat", "from_lon"), venues=venues, **options
    )


def write_partitions(task_weight, directory, table=TABLE, **options):
    table = table.assign(weight=np.repeat(task_weight, 3))
    for file_index, partition in table.groupby((table["person"] - 1) // 40):
        partition.to_parquet(directory / f"{file_index}.parquet")
    roles = {"choice": "chosen", "alt": "mode", "task": "task", "person": "person"}
    return cz.Partitions.from_long(directory, **roles, weight="weight", **options)


def compute_sandwich_terms(coef, weight, is_clustered):
    """Return the log-likelihood, the information matrix and the scores' outer product."""
    x = TABLE[["time", "cost"]].to_numpy().reshape(-1, 3, 2)
    is_chosen = TABLE["chosen"].to_numpy().reshape(-1, 3) == 1
    probability = softmax(x @ coef, axis=1)
    deviation = x - np.einsum("tj,tjk->tk", probability, x)[:, None]
    information = np.einsum("t,tj,tja,tjb->ab", weight, probability, deviation, deviation)
    scores = weight[:, None] * deviation[is_chosen]
    if is_clustered:
        scores = scores.reshape(PERSON_COUNT, -1, 2).sum(axis=1)
        scores *= np.sqrt(PERSON_COUNT / (PERSON_COUNT - 1))
    return weight @ np.log(probability[is_chosen]), information, scores.T @ scores


def compute_sandwich_se(coef, weight, is_clustered):
    _, information, score_product = compute_sandwich_terms(coef, weight, is_clustered)
    inverse_information = np.linalg.inv(information)
    return np.diag(inverse_information @ score_product @ inverse_information) ** 0.5


@pytest.mark.parametrize("total_weight", [1, 600, 3e7])
@pytest.mark.parametrize(("person", "se_kind"), [("person", "clustered"), (None, "robust")])
def test_estimate_defaults_to_sandwich_se_with_survey_weights(total_weight, person, se_kind):
    weight = SURVEY_WEIGHT * total_weight / SURVEY_WEIGHT.sum()
    is_clustered = se_kind == "clustered"

    estimate = cz.MNL(UTILITY).estimate(read_weighted_data(weight, person=person))

    coef = estimate.params["coef"].to_numpy()
    expected_se = compute_sandwich_se(coef, weight, is_clustered)
    assert estimate.se_kind == se_kind
    assert f"{se_kind} errors" in str(estimate)
    np.testing.assert_allclose(estimate.se["coef"], expected_se, rtol=1e-4)

    loglik, information, score_product = compute_sandwich_terms(coef, weight, is_clustered)
    assert estimate.loglik == pytest.approx(loglik)
    assert estimate.score()["loglik"] == pytest.approx(loglik)

    deviance = -2 * loglik / weight.mean()
    penalty = np.trace(np.linalg.inv(information) @ score_product) / weight.mean()
    assert estimate.aic == pytest.approx(deviance + 2 * penalty, abs=1e-3)
    assert estimate.bic == pytest.approx(deviance + np.log(len(weight)) * penalty, abs=1e-2)


def test_estimate_ignores_zero_weight_tasks_in_panel_detection():
    weight = np.where(np.arange(TASK_COUNT) % TASKS_PER_PERSON, 0, SURVEY_WEIGHT)

    estimate = cz.MNL(UTILITY).estimate(read_weighted_data(weight))

    coef = estimate.params["coef"].to_numpy()
    expected_se = compute_sandwich_se(coef, weight, is_clustered=False)
    assert estimate.se_kind == "robust"
    np.testing.assert_allclose(estimate.se["coef"], expected_se, rtol=1e-4)


def test_wtp_uses_sandwich_covariance_after_load_and_rescaling(tmp_path):
    estimate = cz.MNL(UTILITY).estimate(read_weighted_data(SURVEY_WEIGHT))

    estimate.save(tmp_path / "survey.nc")
    loaded = cz.load(tmp_path / "survey.nc")
    rescaled = cz.MNL(UTILITY).estimate(read_weighted_data(SURVEY_WEIGHT / SURVEY_WEIGHT.sum()))

    expected = estimate.with_se("clustered").wtp("cost")
    for result in (estimate, loaded, rescaled):
        pd.testing.assert_frame_equal(result.wtp("cost"), expected, rtol=1e-3)
    assert (loaded.loglik, loaded.aic) == pytest.approx((estimate.loglik, estimate.aic))


def test_aic_does_not_favor_noise_terms():
    """A noise term adds 2 to the penalty and lowers the mean deviance by 1, in design effects."""
    rng = np.random.default_rng(0)
    noise_terms = [f"noise{index}" for index in range(8)]

    aic_differences = []
    for _ in range(8):
        table = TABLE.assign(**{term: rng.normal(size=len(TABLE)) for term in noise_terms})
        data = read_weighted_data(rng.lognormal(7, 1.0, TASK_COUNT), table, person=None)
        noise_estimate = cz.MNL(" + ".join([UTILITY, *noise_terms])).estimate(data)
        aic_differences.append(noise_estimate.aic - cz.MNL(UTILITY).estimate(data).aic)

    assert np.mean(aic_differences) > len(noise_terms) / 2


@pytest.mark.parametrize("se_kind", ["hessian", "robust", "clustered"])
@pytest.mark.parametrize(
    "model", [cz.MNL(UTILITY), cz.NestedLogit(UTILITY, {"road": ["bus", "car"]})]
)
def test_estimate_with_frequency_weights_matches_expanded_table(model, se_kind):
    frequency = np.random.default_rng(0).integers(0, 6, TASK_COUNT)
    task_indices = np.repeat(np.arange(TASK_COUNT), frequency)
    row_indices = (3 * task_indices[:, None] + np.arange(3)).ravel()
    expanded_table = TABLE.iloc[row_indices].assign(task=np.arange(len(row_indices)) // 3)

    actual = model.estimate(read_weighted_data(frequency))
    expected = model.estimate(read_weighted_data(np.ones(frequency.sum()), expanded_table))

    assert actual.se_kind == "hessian"
    pd.testing.assert_frame_equal(actual.summary(se_kind), expected.summary(se_kind), rtol=1e-3)
    assert (actual.aic, actual.bic) == pytest.approx((expected.aic, expected.bic))


def test_load_preserves_robust_se_of_format_2(tmp_path, monkeypatch):
    """Format 2 multiplied each score by its frequency weight."""
    frequency = 1 + np.arange(TASK_COUNT) % 4
    estimate = cz.MNL(UTILITY).estimate(read_weighted_data(frequency)).with_se("robust")
    record, tree = estimate._get_state()
    format_2_record = record | {"notes": ()}  # later formats store diagnostics instead
    with monkeypatch.context() as patch:
        patch.setattr(cz.Estimate, "_get_state", lambda self: (format_2_record, tree))
        patch.setattr("choicezoo.serialization.result_file.FORMAT_VERSION", 2)
        estimate.save(tmp_path / "old.nc")

    cz.load(tmp_path / "old.nc").save(tmp_path / "resaved.nc")

    coef = estimate.params["coef"].to_numpy()
    expected_se = compute_sandwich_se(coef, frequency, is_clustered=False)
    for file_name in ("old.nc", "resaved.nc"):
        np.testing.assert_allclose(cz.load(tmp_path / file_name).se["coef"], expected_se, rtol=1e-4)


def test_estimate_sandwich_se_is_large_under_separation():
    table = TABLE.assign(flag=TABLE["chosen"] * (TABLE["task"] < 10))
    data = read_weighted_data(SURVEY_WEIGHT, table)

    with pytest.warns((cz.SeparationWarning, cz.ConvergenceWarning)):
        estimate = cz.MNL(UTILITY + " + flag").estimate(data)

    unseparated_weight = np.where(np.arange(TASK_COUNT) >= 10, SURVEY_WEIGHT, 0)
    expected = cz.MNL(UTILITY).estimate(read_weighted_data(unseparated_weight))
    assert estimate.se["coef"][2] > 50
    np.testing.assert_allclose(estimate.se["coef"][:2], expected.se["coef"], rtol=1e-2)


def test_estimate_geographic_se_matches_effective_sample(tmp_path):
    """Relative weights of 1 and nearly 0 select a subsample, whose unweighted fit is expected."""
    trips, venues = cz.datasets.dinners(trips=2400, venues=30, random_seed=0)
    is_selected = np.arange(len(trips)) % 3 == 0
    trips = trips.assign(weight=np.where(is_selected, 1000.5, 1e-3))
    model = cz.GeographicChoice(rank=None)

    expected = model.estimate(read_trips(trips[is_selected], venues, alternatives=30))
    actual = model.estimate(read_trips(trips, venues, weight="weight", alternatives=30))

    assert actual.se_kind == "robust"
    np.testing.assert_allclose(
        actual.params["quality_sd"], expected.params["quality_sd"], rtol=1e-2
    )
    np.testing.assert_allclose(actual.se["quality"], expected.se["quality"], rtol=1e-2)
    # With 800 trips, sandwich and Hessian standard errors differ by about 5%.
    np.testing.assert_allclose(actual.summary()["se"], expected.summary()["se"], rtol=0.15)

    actual.save(tmp_path / "trips.nc")
    pd.testing.assert_frame_equal(cz.load(tmp_path / "trips.nc").summary(), actual.summary())


@pytest.mark.parametrize(
    "run_test",
    [
        cz.iia.test,
        cz.iia.rates,
        lambda data: cz.iia.hausman_mcfadden(data, UTILITY),
        lambda data: cz.iia.small_hsiao(data, UTILITY),
        lambda data: cz.iia.learn_tree(data, UTILITY),
    ],
)
@pytest.mark.parametrize("weight", [SURVEY_WEIGHT, np.arange(TASK_COUNT) % 2 * 50])
def test_iia_rejects_survey_weights(run_test, weight):
    with pytest.raises(ValueError, match=r"'weight' holds survey weights.*without weight="):
        run_test(read_weighted_data(weight, weight_type="survey"))


@pytest.mark.filterwarnings("ignore:Segment 2 is a duplicate")
@pytest.mark.parametrize(
    ("model", "weight", "se_kind"),
    [
        (cz.MNL(UTILITY), SURVEY_WEIGHT * 5**FILE_INDEX, None),
        (cz.MNL(UTILITY), np.array([1, 7, 2.5])[FILE_INDEX], "robust"),
        (cz.MNL(UTILITY), np.where(FILE_INDEX < 2, 3, 1 + np.arange(TASK_COUNT) % 2), None),
        (cz.NestedLogit(UTILITY, {"road": ["bus", "car"]}), SURVEY_WEIGHT / 3**FILE_INDEX, None),
        (cz.LatentClass(UTILITY, 2), SURVEY_WEIGHT * 2**FILE_INDEX, None),
    ],
    ids=["scales differ", "last file fractional", "last file frequencies", "nests", "segments"],
)
def test_partitions_estimate_pools_weights_across_files(model, weight, se_kind, tmp_path):
    partitions = write_partitions(weight, tmp_path)
    expected = model.estimate(read_weighted_data(weight), random_seed=0)
    expected = expected.with_se(se_kind or expected.se_kind)

    partitions.estimate(model, se=se_kind).save(tmp_path / "estimate.nc")
    actual = cz.load(tmp_path / "estimate.nc")

    assert actual.se_kind == expected.se_kind
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-3)
    assert actual.loglik == pytest.approx(expected.loglik)
    assert (actual.aic, actual.bic) == pytest.approx((expected.aic, expected.bic), abs=1e-2)
    assert partitions.read(0).tasks.has_survey_weights == expected.data.tasks.has_survey_weights
    pd.testing.assert_frame_equal(
        actual.on(expected.data).wtp("cost", draws=20)[["median"]],
        expected.wtp("cost", draws=20)[["median"]],
        rtol=0.05,
    )


def test_partitions_estimate_rejects_ambiguous_weights(tmp_path):
    weight = 1 + FILE_INDEX
    with pytest.raises(ValueError, match=r"one integer for each person \(from 1 to 3\)"):
        write_partitions(weight, tmp_path).estimate(cz.MNL(UTILITY))

    actual = write_partitions(weight, tmp_path, weight_type="survey").estimate(cz.MNL(UTILITY))

    expected = cz.MNL(UTILITY).estimate(read_weighted_data(weight / 10))
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-3)


def test_aic_uses_kish_design_effect_without_covariance():
    estimate = cz.MNL(UTILITY).estimate(read_weighted_data(SURVEY_WEIGHT))
    point_estimate = replace(estimate._point_estimate, covariance_factor=None, se=None)
    design_effect = TASK_COUNT * np.sum(SURVEY_WEIGHT**2) / SURVEY_WEIGHT.sum() ** 2
    expected = -2 * estimate.loglik / SURVEY_WEIGHT.mean() + 2 * 2 * design_effect

    assert cz.Estimate(estimate._problem, point_estimate).aic == pytest.approx(expected)


def test_estimate_display_reports_sign_violation():
    model = cz.MixedLogit(UTILITY, {"cost": "lognormal"})

    with pytest.warns(cz.ConvergenceWarning):
        estimate = model.estimate(read_weighted_data(np.ones(TASK_COUNT)), random_seed=0, draws=16)

    assert "forbids that sign" in str(estimate)
    assert "forbids that sign" in estimate._repr_html_()
