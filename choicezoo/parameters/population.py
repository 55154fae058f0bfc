"""The mixing distribution: the distribution of coefficients and components over persons."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax, ndtri
from scipy.stats import qmc

from choicezoo.design.design_matrix import PersonCovariates
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.coefficient_transform import IDENTITY_TRANSFORM, CoefficientTransform
from choicezoo.utils.typing import FloatArray, IntArray

QMC_DRAW_COUNT = 2048  # quasi-Monte Carlo draws for integrating over the population
_QMC_MARGIN = 1e-9  # from 0 and 1, where quantile functions are infinite
_CORRELATION_TOLERANCE = 1e-8  # on asymmetry and on negative eigenvalues
_CORRELATION_JITTER = 2e-8


class MixingDistribution(NamedTuple):
    """Finite mixture of transformed normal distributions of the coefficients.

    The axis k is a segment or a taste, and a component is a segment or a subset of tastes. The
    moments are those of the latent normals, which `transform` maps to coefficients.
    """

    mean: FloatArray  # (k, term), for a person with average covariates
    log_weight: FloatArray = np.zeros(1)  # (component,), the log shares among the fitted persons
    # Dissimilarities and log allocations, or the temperature, or the lookup values.
    structural_parameters: FloatArray = np.zeros(0)
    sd: FloatArray | None = None  # (k, term), if there are individual-level coefficients
    # (term, term) or (k, term, term), of their correlation matrix.
    correlation_cholesky: FloatArray | None = None
    covariate_effects: FloatArray | None = None  # (k, term, covariate)
    # (component, membership term), if the weights vary by person.
    membership_coefficients: FloatArray | None = None
    # (term,), between a person's latent normals for any two k, unless those are independent.
    component_correlation: FloatArray | None = None
    transform: CoefficientTransform = IDENTITY_TRANSFORM

    def compute_person_means(self, covariates: PersonCovariates) -> FloatArray:
        """Return the latent means (person, k, term), with one row if all persons share them."""
        if self.covariate_effects is None:
            return self.mean[None]
        return np.asarray(self.mean + np.inner(covariates.covariates, self.covariate_effects))

    def compute_log_weights(self, covariates: PersonCovariates) -> FloatArray:
        """Return the log prior weights (person, component), with one row if they are shared."""
        if self.membership_coefficients is None:
            return self.log_weight[None]
        return np.asarray(
            log_softmax(covariates.membership @ self.membership_coefficients.T, axis=1)
        )

    def to_likelihood_parameters(
        self, covariates: PersonCovariates, latent_values: FloatArray
    ) -> LikelihoodParameters:
        """Return the likelihood's parameters for `latent_values` (person, k, term)."""
        coef = latent_values
        if not self.transform.is_identity:
            coef = self.transform.to_coefficients(
                latent_values, self.compute_person_means(covariates), self.sd
            )
        return LikelihoodParameters(
            coef, self.compute_log_weights(covariates), self.structural_parameters
        )

    def transform_noise(
        self, covariates: PersonCovariates, noise: FloatArray | None = None
    ) -> LikelihoodParameters:
        """Return the likelihood's parameters for standard normal `noise` (person, k, term).

        Without `noise`, each person is at their latent mean.
        """
        latent_values = self.compute_person_means(covariates)
        if noise is not None and self.sd is not None:
            if self.correlation_cholesky is not None:
                noise = (noise.swapaxes(0, 1) @ self.correlation_cholesky.mT).swapaxes(0, 1)
            if self.component_correlation is not None:  # apply the symmetric square root
                contrast_scale = np.sqrt(1 - self.component_correlation)
                mean_scale = np.sqrt(1 + (len(self.mean) - 1) * self.component_correlation)
                mean_noise = noise.mean(axis=1, keepdims=True)
                noise = contrast_scale * (noise - mean_noise) + mean_scale * mean_noise
            latent_values = latent_values + self.sd * noise
        return self.to_likelihood_parameters(covariates, latent_values)

    def sample_parameters(
        self, likelihood: Likelihood, rng: np.random.Generator
    ) -> LikelihoodParameters:
        """Draw coefficients for each person in `likelihood`."""
        noise = rng.standard_normal((likelihood.group_count, *self.mean.shape))
        return self.transform_noise(likelihood.design.person_covariates, noise)

    def simulate_responses(self, likelihood: Likelihood, rng: np.random.Generator) -> IntArray:
        """Draw each person's coefficients, and then their responses."""
        return likelihood.simulate_responses(self.sample_parameters(likelihood, rng), rng)

    def compute_utility_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the coefficients' means and standard deviations (k, term), in units of utility.

        In willingness-to-pay space, the conversion ignores the variance of the price coefficient.
        """
        latent_sd = 0 * self.mean if self.sd is None else self.sd
        mean, sd = self.transform.to_natural_moments(self.mean, latent_sd)
        utility_per_unit = self.transform.get_utility_per_unit(mean)
        return mean * utility_per_unit, sd * abs(utility_per_unit)

    def select_segment(self, index: int) -> MixingDistribution:
        """Return the distribution conditional on membership in the segment `index`."""

        def slice_segment(array: Any) -> Any:
            return None if array is None else array[index : index + 1]

        is_correlation_shared = np.ndim(self.correlation_cholesky) < 3  # type: ignore[arg-type]
        return MixingDistribution(
            slice_segment(self.mean),
            structural_parameters=self.structural_parameters,
            sd=slice_segment(self.sd),
            correlation_cholesky=self.correlation_cholesky
            if is_correlation_shared
            else slice_segment(self.correlation_cholesky),
            covariate_effects=slice_segment(self.covariate_effects),
            transform=self.transform,
        )


def draw_qmc_uniform(
    draw_count: int, dimension: int, seed: int | np.random.Generator
) -> FloatArray:
    """Return scrambled Sobol points (draw_count, dimension), strictly between 0 and 1."""
    points = qmc.Sobol(dimension, rng=seed).random_base2((draw_count - 1).bit_length())
    return np.asarray(points[:draw_count].clip(_QMC_MARGIN, 1 - _QMC_MARGIN))


def draw_qmc_normal(
    draw_count: int, shape: tuple[int, ...], seed: int | np.random.Generator
) -> FloatArray:
    """Return standard normal draws (draw_count, *shape) from a scrambled Sobol sequence."""
    uniform = draw_qmc_uniform(draw_count, int(np.prod(shape)), seed)
    return np.asarray(ndtri(uniform).reshape(draw_count, *shape))


def average_distributions(distributions: Sequence[MixingDistribution]) -> MixingDistribution:
    """Average each array field over `distributions`, which must share their transform."""
    *fields, transforms = zip(*distributions, strict=True)
    means: list[Any] = [None if arrays[0] is None else np.mean(arrays, 0) for arrays in fields]
    return MixingDistribution._make([*means, transforms[0]])


def compute_correlation_cholesky(correlation: FloatArray) -> FloatArray:
    """Validate `correlation` (..., term, term), and return its Cholesky factor."""
    if (
        abs(correlation - correlation.mT).max() > _CORRELATION_TOLERANCE
        or np.linalg.eigvalsh(correlation).min() < -_CORRELATION_TOLERANCE
    ):
        raise ValueError("coef_corr must be symmetric and positive definite.")
    return np.linalg.cholesky(correlation + _CORRELATION_JITTER * np.eye(correlation.shape[-1]))
