"""The posterior of a mixed logit with a low-rank covariance."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.diagnostics.low_rank import check_factor_convergence
from choicezoo.reporting.report_data import ReportEntry
from choicezoo.results.fit import SamplingMetadata
from choicezoo.sampling.sampler import SamplerConfig
from tests.support.low_rank_data import compute_covariance, simulate_low_rank_picks
from tests.support.short_fits import fit_two_chains


@pytest.mark.slow
def test_posterior_recovers_the_covariance_and_supports_the_workflow(tmp_path):
    study = simulate_low_rank_picks(120, 80, 16, 2)
    model = cz.MixedLogit(study.utility, correlated=True, rank=3)
    fit = fit_two_chains(model, study.data, draws=300)

    covariances = compute_covariance(fit.idata["posterior"])
    z_scores = (covariances.mean((0, 1)) - study.covariance) / covariances.std((0, 1))
    assert abs(z_scores).max() < 4.5 and np.sqrt(np.mean(z_scores**2)) < 1.5
    assert len(fit.summary()) == 2 * 16
    assert fit.diagnose().loc[["factors", "modes", "divergences", "energy"], "passed"].all()
    assert fit.cross_check().passed
    assert fit.loo(refits=0).elpd < fit.score()["loglik"]

    fit.save(tmp_path / "fit.nc")
    loaded = cz.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())

    # An estimate with other correlations is detected, although `summary` omits them.
    estimate = model.estimate(study.data, random_seed=0)
    signs = np.resize([1, -1], 16)
    estimate._point_estimate.params["coef_corr"] *= np.outer(signs, signs)
    assert not fit.cross_check(estimate).table.loc["covariances", "passed"]


def test_summaries_of_many_terms_omit_the_correlations():
    study = simulate_low_rank_picks(3, 100, 45, 1)
    problem = cz.MixedLogit(study.utility, correlated=True)._create_problem(study.data)
    rng = np.random.default_rng(0)
    sample_shape = (4, 100)
    loadings = rng.normal(0.5, 0.05, (*sample_shape, 45, 1))
    dims = ("chain", "draw")
    posterior = {
        "coef": ((*dims, "term"), rng.normal(size=(*sample_shape, 45))),
        "coef_sd": ((*dims, "term"), rng.uniform(size=(*sample_shape, 45))),
        "coef_corr": ((*dims, "term", "term_2"), np.where(np.eye(45), 1, loadings @ loadings.mT)),
    }
    coords = {"chain": range(4), "draw": range(100)} | problem.coords
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset(posterior, coords)})
    fit = cz.Fit(problem, idata, SamplingMetadata(SamplerConfig(), 0, ()))

    assert len(fit.summary()) == 2 * 45
    assert ReportEntry("mixed", fit).parameter_count == 2 * 45 + 5 * 45 - 10
    params = idata["posterior"].to_dataset()
    (check,) = check_factor_convergence(params, problem.parameter_specs)
    assert check.passed

    params["coef_corr"].to_numpy()[0] = np.eye(45)
    (check,) = check_factor_convergence(params, problem.parameter_specs)
    assert not check.passed
