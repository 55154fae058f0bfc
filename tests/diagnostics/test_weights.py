"""Survey weights and missing-value codes in predictive checks and redundant-component checks."""

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.diagnostics.predictive_check import run_predictive_checks
from choicezoo.diagnostics.redundant_components import find_redundant_components
from choicezoo.parameters.population import MixingDistribution
from tests.support.panels import read_panel
from tests.support.strata import simulate_strata


def read_survey(table):
    return read_panel(table, weight="weight", weight_type="survey")


def make_latent_class_problem(table, shares, coefs):
    """Return a latent class problem on `table`, and a list of one mixing distribution."""
    problem = cz.LatentClass("a + b", len(shares))._create_problem(read_survey(table))
    return problem, [MixingDistribution(np.array(coefs, float), np.log(shares))]


def test_ppc_replicates_survey_tasks_once_at_any_scale():
    table = simulate_strata([50, 150], [0.75, 0.25], [[1, -1]] * 2)
    table["weight"] = (table["weight"] * 600).round()  # the integers 9 and 1
    estimate = cz.MNL("a + b").estimate(read_survey(table))

    checks = estimate.ppc(draws=400)

    rows = estimate.predict().query("brand == 0")
    weight = rows["weight"] / rows["weight"].sum()
    expected_sd = np.sqrt(weight**2 @ (rows["probability"] * (1 - rows["probability"])))
    share = checks.loc["share", "0"]
    assert share["upper"] - share["lower"] == pytest.approx(2 * 1.598 * expected_sd, rel=0.2)
    assert not checks["flagged"].any()
    assert "switching" in checks.index

    rescaled_data = read_survey(table.assign(weight=table["weight"] * 1e-7))
    rescaled_checks = cz.MNL("a + b").estimate(rescaled_data).ppc(draws=400)
    pd.testing.assert_frame_equal(rescaled_checks, checks, rtol=1e-4)


def test_ppc_is_calibrated_if_high_weight_stratum_differs():
    shares = [0.9, 0.1]
    coefs = [[3, 0], [-3, 1]]

    z_values = []
    for seed in range(12):
        table = simulate_strata([600, 12], shares, coefs, 2, seed)
        problem, populations = make_latent_class_problem(table, shares, coefs)
        rng = np.random.default_rng(seed)
        checks = run_predictive_checks(problem, populations, None, (), None, 100, rng)
        assert not checks["flagged"].any(), seed
        z_values.append(checks["z"])

    assert 0.6 < np.sqrt((pd.concat(z_values) ** 2).mean()) < 1.1


def test_ppc_flags_misspecified_model_under_survey_weights():
    table = simulate_strata([150, 150], [0.7, 0.3], [[2, 0], [-2, 0]], 10)

    checks = cz.MNL("a + b").estimate(read_survey(table)).ppc(draws=200)

    assert list(checks.loc["spread over persons", "flagged"]) == [True, False]


def test_find_redundant_components_accepts_small_oversampled_segment():
    shares = [0.999, 0.001]
    coefs = [[2, 0], [-1, 2]]
    table = simulate_strata([100, 100], shares, coefs)

    assert not find_redundant_components(*make_latent_class_problem(table, shares, coefs))


def test_find_redundant_components_reports_segment_supported_only_by_large_weights():
    table = simulate_strata([300, 3], [0.5, 0.5], [[1, 0]] * 2, 40)
    stratum_estimate = cz.MNL("a + b").estimate(read_panel(table.query("person >= 300")))
    coefs = [[1, 0], stratum_estimate.params["coef"].to_numpy()]

    [finding] = find_redundant_components(*make_latent_class_problem(table, [0.5, 0.5], coefs))

    assert "is a duplicate" in finding


@pytest.mark.parametrize("missing_code", [999, 99999])
@pytest.mark.parametrize("coef_sd", [0, 1])
def test_ppc_is_robust_to_missing_value_codes_on_unchosen_rows(missing_code, coef_sd):
    table = simulate_strata([150], [1], [[-2, 1]], 12, coef_sd=np.array([coef_sd, 0]))
    is_coded = (table["a"] > 1.9) & ~table["chosen"]
    table.loc[is_coded, "a"] = missing_code

    checks = cz.MNL("a + b").estimate(read_panel(table)).ppc(draws=200)

    assert checks["flagged"].any() == checks.loc[("spread over persons", "a"), "flagged"]
    assert checks["flagged"].any() == bool(coef_sd)
    assert checks.loc[("pairs", "a & b"), "observed"] > 0.05  # coded rows alone would give 0
