"""Specify the random coefficients, and convert between reported parameters and distributions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from choicezoo.parameters.coefficient_transform import CoefficientTransform, replace_columns
from choicezoo.parameters.population import MixingDistribution, compute_correlation_cholesky
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.typing import BoolArray, IntArray


def count_low_rank_correlations(term_count: int, rank: int) -> int:
    """Return the number of free parameters in a correlation matrix with `rank` factors."""
    return min(term_count * rank - rank * (rank - 1) // 2, term_count * (term_count - 1) // 2)


@dataclass(frozen=True, eq=False)
class RandomCoefficientSpec:
    """Which coefficients of one design matrix vary over persons, and how.

    The reported `coef`, `coef_sd` and `coef_shift` are on each term's natural scale. Skewed terms
    also report their latent moments, as `normal_mean` and `normal_sd`.
    """

    transform: CoefficientTransform
    random_indices: IntArray  # the terms that have individual-level coefficients
    # The terms that are correlated, if the model has `coef_corr`.
    correlated_indices: IntArray | None
    covariate_mask: BoolArray  # (term, covariate): which means depend on which person covariates
    component_dims: tuple[str, ...]  # the name of the segment or taste dimension, if there is one
    rank: int | None = None  # the number of factors, if the covariance is diagonal plus low rank

    def compute_moment_params(self, mean: Any, sd: Any, xp: Any = np) -> ParameterDict:
        """Return the reported moments for the latent `mean` and `sd` (..., term)."""
        if not len(self.random_indices):
            return {"coef": mean}

        natural_mean, natural_sd = self.transform.to_natural_moments(mean, sd, xp)
        params = {"coef": natural_mean, "coef_sd": natural_sd}
        indices = self.transform.skewed_indices
        if len(indices):
            params |= {"normal_mean": mean[..., indices], "normal_sd": sd[..., indices]}
        return params

    def to_params(self, distribution: MixingDistribution) -> ParameterDict:
        """Return the reported parameters, with a first axis only for segments or tastes."""
        params = self.compute_moment_params(distribution.mean, distribution.sd)
        if self.correlated_indices is not None:
            assert distribution.correlation_cholesky is not None
            correlation = self.transform.correlation_signs * (
                distribution.correlation_cholesky @ distribution.correlation_cholesky.mT
            )
            params["coef_corr"] = correlation.reshape(-1, *correlation.shape[-2:])
        if distribution.covariate_effects is not None:
            mean_derivative = self.transform.compute_mean_derivative(
                distribution.mean, distribution.sd
            )
            params["coef_shift"] = mean_derivative[..., None] * distribution.covariate_effects
        return params if self.component_dims else {name: value[0] for name, value in params.items()}

    def to_distribution(self, params: ParameterDict, **fields: Any) -> MixingDistribution:
        """Invert `to_params`, reading `normal_mean` and `normal_sd` for the skewed terms.

        `fields` are passed on to `MixingDistribution`.
        """
        mean = params["coef"]
        indices = self.transform.skewed_indices
        if not len(self.random_indices):
            return MixingDistribution(np.atleast_2d(mean), transform=self.transform, **fields)

        sd = params["coef_sd"]
        if len(indices):
            mean = replace_columns(mean, indices, params["normal_mean"])
            sd = replace_columns(sd, indices, params["normal_sd"])

        correlation_cholesky = None
        if self.correlated_indices is not None or "coef_corr" in params:
            correlation_cholesky = compute_correlation_cholesky(
                self.transform.correlation_signs * params["coef_corr"]
            )

        covariate_effects = None
        if self.covariate_mask.any():
            latent_effects = (
                params["coef_shift"] / self.transform.compute_mean_derivative(mean, sd)[..., None]
            )
            covariate_effects = latent_effects.reshape(-1, *self.covariate_mask.shape)

        return MixingDistribution(
            np.atleast_2d(mean),
            sd=np.atleast_2d(sd),
            correlation_cholesky=correlation_cholesky,
            covariate_effects=covariate_effects,
            transform=self.transform,
            **fields,
        )

    def add_latent_moments(self, params: ParameterDict, terms: tuple[str, ...]) -> ParameterDict:
        """Add the skewed terms' latent moments to a user's `params`, in place, and return it.

        If `params` already has them, check that they agree with `coef` and `coef_sd`.
        """
        indices = self.transform.skewed_indices
        if not len(indices):
            return params

        mean = params["coef"]
        sd = params["coef_sd"]
        if "normal_mean" in params or "normal_sd" in params:
            latent_mean = replace_columns(mean, indices, params["normal_mean"])
            latent_sd = replace_columns(sd, indices, params["normal_sd"])
            implied_moments = self.transform.to_natural_moments(latent_mean, latent_sd)
            if not np.allclose(implied_moments, (mean, sd), rtol=1e-4, atol=0):
                raise ValueError(
                    "In params, normal_mean and normal_sd are inconsistent with coef and coef_sd. "
                    "Omit normal_mean and normal_sd to derive them from coef and coef_sd."
                )
            return params

        has_wrong_sign = (np.atleast_2d(mean * self.transform.sign)[:, indices] <= 0).any(axis=0)
        if has_wrong_sign.any():
            index = indices[has_wrong_sign][0]
            raise ValueError(
                f"params['coef'] has the wrong sign for {terms[index]!r}, whose family is "
                f"{self.transform.families[index]!r}. Give the mean of the coefficient, not of its "
                "latent normal."
            )

        latent_mean, latent_sd = self.transform.to_latent_moments(mean, sd)
        params.update(normal_mean=latent_mean[..., indices], normal_sd=latent_sd[..., indices])
        return params
