"""A PreliZ prior has the same density after conversion to PyMC, or raises `ValueError`."""

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from scipy.stats import laplace_asymmetric

import choicezoo as cz
from choicezoo.pymc_model import priors
from choicezoo.serialization.migrations import _migrate_priors
from tests.support.model_cases import CASES, read_data, simulate_table

EVALUATION_POINTS = np.array([-0.3, 0.1, 0.4])
SKEWED_PRIOR = pz.AsymmetricLaplace(kappa=2, mu=0, b=0.1)


def compute_log_prior(prior):
    """Return the log density at `EVALUATION_POINTS` of a coefficient with the given `prior`."""
    data = read_data(simulate_table(CASES["mnl"], 10, 5, seed=0), False)
    model = cz.MNL("a", priors={"coef": prior}).build(data)
    return pm.logp(model["coef[a]"], EVALUATION_POINTS).eval(mode="FAST_COMPILE")


def test_build_treats_asymmetric_laplace_b_as_scale():
    actual = compute_log_prior(SKEWED_PRIOR)

    np.testing.assert_allclose(actual, laplace_asymmetric.logpdf(EVALUATION_POINTS, 2, scale=0.1))


def test_build_converts_mixture_components():
    symmetric_prior = pz.AsymmetricLaplace(q=0.5, mu=1, b=3)

    actual = compute_log_prior(pz.Mixture([SKEWED_PRIOR, symmetric_prior], [0.3, 0.7]))

    densities = laplace_asymmetric.pdf(
        EVALUATION_POINTS, kappa=[[2], [1]], loc=[[0], [1]], scale=[[0.1], [3]]
    )
    np.testing.assert_allclose(actual, np.log([0.3, 0.7] @ densities), rtol=1e-6)


def test_model_rejects_prior_whose_density_changes(monkeypatch):
    monkeypatch.setattr(priors, "invert_laplace_scales", lambda prior: prior)

    with pytest.raises(ValueError, match="another density"):
        cz.MNL("a", priors={"coef": SKEWED_PRIOR})


@pytest.mark.parametrize(
    "prior", [pz.Censored(pz.Normal(0, 1), -1, 1), pz.Hurdle(pz.Gamma(2, 1), 0.5)]
)
def test_model_rejects_prior_with_point_mass(prior):
    with pytest.raises(ValueError, match=r"point mass.*pz\.Truncated"):
        cz.MNL("a", priors={"coef": prior})


def test_migrate_priors_returns_priors_that_were_sampled():
    censored_prior = pz.Censored(pz.Normal(0, 1), -1, 1)
    saved_priors = {"coef": {"a": SKEWED_PRIOR, "b": censored_prior}, "coef_corr": 2.0}

    actual = _migrate_priors(saved_priors)

    sampled_logp = pm.logp(SKEWED_PRIOR.to_pymc(), EVALUATION_POINTS).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(compute_log_prior(actual["coef"]["a"]), sampled_logp)
    # The constant is the standard normal's probability of the interval (-1, 1).
    truncated_logp = pz.Normal(0, 1).logpdf(EVALUATION_POINTS) - np.log(0.6826894921)
    np.testing.assert_allclose(compute_log_prior(actual["coef"]["b"]), truncated_logp, rtol=1e-6)
    assert actual["coef_corr"] == 2.0
