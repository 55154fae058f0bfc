"""Draws from a built model follow the priors that the user specifies."""

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from scipy import stats

import choicezoo as cz
from choicezoo.serialization.codecs import deserialize_value, serialize_value
from tests.support.model_cases import CASES, NESTS, UTILITY, read_data, simulate_table
from tests.support.prior_draws import assert_distributed_as, draw_from_prior


def test_priors_apply_in_original_units():
    priors = {
        "coef": {"a": pz.Normal(-1, 0.5), "c": pz.Gamma(2, 1)},
        "coef_sd": {"b": pz.Exponential(2)},
        "coef_corr": 3,
    }
    model = cz.MixedLogit(UTILITY, correlated=True, priors=priors)

    coef, coef_sd, coef_corr, person_coef = draw_from_prior(
        model, ["coef", "coef_sd", "coef_corr", "person_coef"]
    )

    assert_distributed_as(coef[:, 0], stats.norm(-1, 0.5))
    assert_distributed_as(coef[:, 2], stats.gamma(2))
    assert_distributed_as(coef_sd[:, 1], stats.expon(scale=0.5))
    # An LKJ marginal is a beta distribution with both parameters eta - 1 + term_count / 2.
    assert_distributed_as((coef_corr[:, 0, 2] + 1) / 2, stats.beta(3.5, 3.5))
    assert_distributed_as((person_coef[:, 0, 2] - coef[:, 2]) / coef_sd[:, 2], stats.norm())


def test_priors_apply_to_dissimilarities_shares_and_memberships():
    model = cz.NestedLogit(UTILITY, NESTS, priors={"dissimilarity": {"even": pz.Uniform(1, 2)}})
    [dissimilarity] = draw_from_prior(model, ["dissimilarity"])
    assert_distributed_as(dissimilarity[:, 0], stats.beta(2, 1))
    assert_distributed_as(dissimilarity[:, 1], stats.uniform(1, 1))

    model = cz.LatentClass(UTILITY, 2, priors={"share": pz.Dirichlet([9, 9])})
    [share] = draw_from_prior(model, ["share"])
    assert_distributed_as(share[:, 0], stats.beta(9, 9))

    model = cz.MultiTaste(UTILITY, 2, priors={"membership": pz.Beta(8, 2)})
    membership, share, coef = draw_from_prior(model, ["membership", "share", "coef"])
    assert_distributed_as(membership[:, 1], stats.beta(8, 2))
    assert np.allclose(share, membership / (1 - np.prod(1 - membership, axis=1, keepdims=True)))
    # A common intercept cancels within a choice set, so the tastes' intercepts sum to 0.
    assert np.allclose(coef[..., 0].sum(axis=1), 0)


@pytest.mark.slow
def test_nuts_samples_prior_without_likelihood():
    """With the likelihood canceled, this tests only the transforms and their Jacobians."""
    data = read_data(simulate_table(CASES["mnl"], 3, 6, seed=0), False)

    with cz.MixedLogit(UTILITY, correlated=True).build(data) as model:
        choice = model["choice"]
        pm.Potential("negative_loglik", -pm.logp(choice, model.rvs_to_values[choice]).sum())
        posterior = pm.sample(2000, chains=2, random_seed=0, progressbar=False)["posterior"]

    for draws, expected in (
        ((posterior["coef_corr"][..., 0, 1] + 1) / 2, stats.beta(1.5, 1.5)),  # LKJ with eta 1
        (posterior["coef_sd_standard"][..., 0], stats.halfnorm(scale=2.5)),
    ):
        assert_distributed_as(draws[:, ::8].to_numpy().ravel(), expected)


@pytest.mark.parametrize("value", [np.int64(2), np.float32(2)])
def test_hyperparameter_accepts_numpy_scalars(value):
    model = cz.MixedLogit(UTILITY, correlated=True, priors={"coef_corr": value})

    assert deserialize_value(serialize_value(model.priors)) == {"coef_corr": 2}


@pytest.mark.parametrize("value", [True, np.True_])
def test_hyperparameter_rejects_booleans(value):
    with pytest.raises(ValueError, match="above 0"):
        cz.MixedLogit(UTILITY, correlated=True, priors={"coef_corr": value})
