"""The accuracy of `fit(method="laplace")`, and its warning when the approximation is poor."""

import numpy as np
import preliz as pz
import pytest
from scipy.special import log_softmax, softmax

import choicezoo as cz
from tests.support.model_cases import CASES, simulate_table

pytestmark = pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")


def make_commute_data(task_count):
    """Return the first `task_count` commutes, as choice data and as a long table."""
    table = cz.datasets.commutes(random_seed=0)
    table = table[table.groupby(["person", "trip"]).ngroup() < task_count]
    roles = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
    return cz.ChoiceData.from_long(table, **roles), table


def test_laplace_matches_grid_posterior_with_user_prior():
    data, table = make_commute_data(400)
    prior = pz.Normal(0.1, 0.05)
    grid = np.linspace(-1, 1, 2001)
    log_density = prior.logpdf(grid) + sum(
        log_softmax(np.outer(grid, task["cost"]), axis=1) @ task["chosen"].to_numpy()
        for _, task in table.groupby(["person", "trip"])
    )
    expected_mean = softmax(log_density) @ grid
    expected_sd = np.sqrt(softmax(log_density) @ (grid - expected_mean) ** 2)

    fit = cz.MNL("cost", priors={"coef": prior}).fit(data, method="laplace", random_seed=0)

    actual = fit.summary().iloc[0]
    assert actual["mean"] == pytest.approx(expected_mean, abs=4 * expected_sd / np.sqrt(1000))
    assert actual["sd"] == pytest.approx(expected_sd, rel=4 / np.sqrt(2000))


def test_laplace_warns_when_approximation_is_inadequate():
    case = CASES["nested"]
    data = case.read_data(simulate_table(case, 10, 6, seed=0))

    with pytest.warns(cz.ConvergenceWarning, match="normal approximation.*Leave method= out"):
        fit = case.create_model().fit(data, method="laplace", random_seed=0)

    assert not fit.converged


@pytest.mark.parametrize("name", ["mnl", "nested", "latent"])
def test_laplace_fit_supports_cross_check_loo_and_save(name, tmp_path):
    case = CASES[name]
    data = case.read_data(simulate_table(case, 2000, 15, seed=0))

    fit = case.create_model().fit(data, method="laplace", random_seed=0)

    cross_check = fit.cross_check()
    assert cross_check.passed, cross_check
    assert np.allclose(cross_check.table["sd"], cross_check.table["se"], rtol=0.1), cross_check
    assert fit.loo("person").elpd == pytest.approx(-cross_check.estimate.aic / 2, abs=3)

    fit.save(tmp_path / "fit.nc")
    loaded_fit = cz.load(tmp_path / "fit.nc")
    assert loaded_fit.diagnose().equals(fit.diagnose())
    assert "laplace" in repr(loaded_fit)


def test_fit_rejects_unsupported_method_options():
    data, _ = make_commute_data(400)
    invalid_calls = [
        (cz.MixedLogit("cost"), {"method": "laplace"}, "each person or item"),
        (
            cz.MNL("cost"),
            {"method": "laplace", "target_accept": 0.9},
            "cannot take 'target_accept'",
        ),
        (cz.MNL("cost"), {"method": "advi"}, "Unknown method"),
    ]

    for model, options, message in invalid_calls:
        with pytest.raises(ValueError, match=message):
            model.fit(data, **options)
