"""The prior sensitivity, parameter bound and multimodality checks of `Fit.diagnose`."""

from dataclasses import replace

import numpy as np
import preliz as pz

import choicezoo as cz
from choicezoo.diagnostics.convergence import get_failed_checks
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table
from tests.support.short_fits import fit_two_chains


def test_diagnose_reports_strong_prior_and_dissimilarity_at_bound():
    case = CASES["nested"]
    true_params = case.true_params | {"dissimilarity": np.array([1.5, 0.5])}
    data = read_data(simulate_table(replace(case, true_params=true_params), 100, 20, seed=0), False)
    model = case.create_model(priors={"coef": {"c": pz.Normal(0, 0.05)}})
    fit = fit_two_chains(model, data, target_accept=0.95)  # avoids divergences near the bound

    diagnostics = fit.diagnose()

    assert "for 'coef[c]'" in diagnostics.loc["prior", "finding"]
    assert "'odd' is at its bound of 1" in diagnostics.loc["bound", "finding"]
    assert "even" not in diagnostics.loc["bound", "finding"]
    # Both checks are advisory, since they do not invalidate the draws.
    assert not {"prior", "bound"} & set(get_failed_checks(diagnostics).index)
    assert fit.converged


def test_log_prior_matches_user_prior():
    data = read_data(simulate_table(CASES["mnl"], 20, 5, seed=0), False)
    model = cz.MNL(UTILITY, priors={"coef": {"c": pz.Normal(1, 0.5)}})

    fit = fit_two_chains(model, data, var_names=["coef"])

    expected = pz.Normal(1, 0.5).logpdf(fit.idata["posterior"]["coef"].sel(term="c").to_numpy())
    assert np.allclose(fit.idata["log_prior"]["coef[c]"], expected)


def test_diagnose_reports_chains_in_different_modes():
    data = read_data(simulate_table(CASES["mnl"], 100, 10, seed=0), False)
    fit = fit_two_chains(cz.MNL(UTILITY), data)
    assert fit.diagnose().loc["modes", "passed"]
    fit.idata["posterior"]["coef"][1, :, 1] += 1

    diagnostics = cz.Fit(fit._problem, fit.idata, fit._metadata).diagnose()

    assert "different modes: their means of coef[b]" in diagnostics.loc["modes", "finding"]
