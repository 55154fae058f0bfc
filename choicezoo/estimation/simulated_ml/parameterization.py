"""Unconstrained, dimensionless parameterization of a mixture of normal distributions.

The parameter vector `theta` concatenates four blocks, each ordered by segment:

1. the whitened means;
2. the free entries of the Cholesky factor of the standardized covariance;
3. the standardized covariate effects;
4. the membership logits, except those of the first segment, which are 0.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import compute_whitening_matrix
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.typing import FloatArray

_VARIANCE_JITTER = 1e-8  # added to the standardized variances, so that a precision exists at 0
# Exact censoring makes the objective non-differentiable at every draw, which stalls the optimizer
# and hides curvature. This smoothing width moves a mean by at most 0.0003 standard deviations.
_CENSORING_WIDTH_SD = 0.02
_MIN_PRICE_EFFECT = 0.05  # in units of utility; bounds the scaling of monetary coefficients
_MIN_INITIAL_SD = 0.05  # in units of utility


class DistributionGradient(NamedTuple):
    """Gradient of the log-likelihood with respect to the rescaled mixing distribution."""

    mean: FloatArray  # (segment, term)
    covariance: FloatArray  # (segment, random term, random term)
    covariate_effects: FloatArray  # (segment, term, covariate)
    posterior: FloatArray  # (person, segment): the gradient in the log weights


class PopulationParameterization:
    """Map between `theta` and a mixing distribution.

    The *rescaled* distribution is that of (latent normal - offset) / unit. Its variables are about
    as large as untransformed coefficients, so the scales of the design matrix also suit lognormal
    and willingness-to-pay terms.

    Attributes
    ----------
    offset, unit : (term,), the rescaling of the latent normals.
    transform : the coefficient transform, which takes rescaled normals.
    whitening_matrix, unwhitening_matrix : (term, term), for the means.
    random_term_scale : (random term,), the scale of the design matrix's columns.
    cholesky_mask : (random term, random term), the free entries of the Cholesky factor.
    covariate_effect_scale : (free covariate effect,), term scale times covariate SD.
    """

    def __init__(
        self,
        design: DesignMatrix,
        spec: RandomCoefficientSpec,
        segment_count: int,
        mnl_coef: FloatArray,
    ) -> None:
        """Derive the scales from `mnl_coef` (term,), an estimate without heterogeneity."""
        self.spec = spec
        self.segment_count = segment_count
        self.random_indices = spec.random_indices
        transform = spec.transform
        scale = design.term_scale
        random_indices = spec.random_indices

        if transform.price_index is not None:
            mnl_coef = np.maximum(abs(mnl_coef), _MIN_PRICE_EFFECT / scale)
        self.offset = np.zeros(len(scale))
        self.unit = np.ones(len(scale)) / abs(transform.get_utility_per_unit(mnl_coef))
        self.offset[transform.lognormal_indices] = np.log(self.unit / scale)[
            transform.lognormal_indices
        ]
        self.unit[transform.lognormal_indices] = scale[transform.lognormal_indices]
        self.transform = (
            transform
            if transform.is_identity
            else replace(
                transform, rescaling=(self.offset, self.unit), censoring_width=_CENSORING_WIDTH_SD
            )
        )

        self.whitening_matrix = compute_whitening_matrix(design)
        self.unwhitening_matrix = np.linalg.inv(self.whitening_matrix)
        self.random_term_scale = scale[random_indices]

        is_correlated = np.isin(
            random_indices, [] if spec.correlated_indices is None else spec.correlated_indices
        )
        correlated_entries = np.tril(np.outer(is_correlated, is_correlated))
        self.cholesky_mask = correlated_entries | np.eye(len(random_indices), dtype=bool)
        self.covariate_effect_scale = np.outer(scale, design.person_covariates.covariate_sd)[
            spec.covariate_mask
        ]
        self.membership = MembershipModel.from_segments(design.person_covariates, segment_count)
        block_sizes = [len(scale), int(self.cholesky_mask.sum()), len(self.covariate_effect_scale)]
        self._block_offsets = segment_count * np.cumsum(block_sizes)

    def pack_parameters(
        self,
        mean: FloatArray,
        cholesky: FloatArray,
        covariate_effects: FloatArray,
        free_logits: FloatArray,
    ) -> FloatArray:
        """Concatenate the four blocks, keeping only the free entries of `cholesky`."""
        blocks = mean, cholesky[:, self.cholesky_mask], covariate_effects, free_logits
        return np.concatenate([block.ravel() for block in blocks])

    def _unpack_parameters(
        self, theta: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the means, Cholesky factors, covariate effects and logits, each by segment."""
        mean, cholesky_entries, effects, free_logits = np.split(theta, self._block_offsets)
        cholesky = np.zeros((self.segment_count, *self.cholesky_mask.shape))
        cholesky[:, self.cholesky_mask] = cholesky_entries.reshape(self.segment_count, -1)
        reference_logits = np.zeros(self.membership.regressors.shape[1])
        logits = np.append(reference_logits, free_logits).reshape(self.segment_count, -1)
        return (
            mean.reshape(self.segment_count, -1),
            cholesky,
            effects.reshape(self.segment_count, -1),
            logits,
        )

    def get_logits(self, theta: FloatArray) -> FloatArray:
        """Return the membership logits (segment, membership term)."""
        return self._unpack_parameters(theta)[3]

    def to_theta(self, distribution: MixingDistribution, logits: FloatArray) -> FloatArray:
        """Return `theta` for a distribution that is not rescaled, dropping any correlations."""
        assert distribution.sd is not None
        # A standard deviation of 0 is always a stationary point, so start away from it.
        standardized_sd = (distribution.sd / self.unit)[
            :, self.random_indices
        ] * self.random_term_scale
        sd = np.maximum(standardized_sd, _MIN_INITIAL_SD)

        effects = np.zeros((self.segment_count, len(self.covariate_effect_scale)))
        if distribution.covariate_effects is not None:
            effects = (distribution.covariate_effects / self.unit[:, None])[
                :, self.spec.covariate_mask
            ]

        mean = (distribution.mean - self.offset) / self.unit @ self.whitening_matrix.T
        cholesky = sd[:, None] * np.eye(len(self.random_indices))
        return self.pack_parameters(
            mean, cholesky, effects * self.covariate_effect_scale, logits[1:] - logits[0]
        )

    def sort_segments(self, theta: FloatArray) -> FloatArray:
        """Return `theta` with the segments in descending order of share."""
        blocks = self._unpack_parameters(theta)
        order = np.argsort(-self.membership.to_params(blocks[3])["share"])
        mean, cholesky, effects, logits = (block[order] for block in blocks)
        return self.pack_parameters(mean, cholesky, effects, logits[1:] - logits[0])

    def to_rescaled_distribution(self, theta: FloatArray) -> MixingDistribution:
        """Return the rescaled mixing distribution."""
        mean, cholesky, free_effects, logits = self._unpack_parameters(theta)
        random_indices = self.random_indices
        term_count = mean.shape[1]
        covariate_mask = self.spec.covariate_mask

        covariance = cholesky @ cholesky.mT + _VARIANCE_JITTER * np.eye(len(random_indices))
        standardized_sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        sd = np.zeros(mean.shape)
        sd[:, random_indices] = standardized_sd / self.random_term_scale

        correlation_cholesky = None
        if self.spec.correlated_indices is not None:
            correlation_cholesky = np.tile(np.eye(term_count), (self.segment_count, 1, 1))
            random_block = np.linalg.cholesky(covariance) / standardized_sd[..., None]
            correlation_cholesky[:, random_indices[:, None], random_indices] = random_block

        effects = None
        if covariate_mask.any():
            effects = np.zeros((self.segment_count, *covariate_mask.shape))
            effects[:, covariate_mask] = free_effects / self.covariate_effect_scale

        membership_coefficients = logits @ self.membership.unstandardization_matrix.T
        return MixingDistribution(
            mean @ self.unwhitening_matrix.T,
            sd=sd,
            correlation_cholesky=correlation_cholesky,
            covariate_effects=effects,
            membership_coefficients=membership_coefficients,
            transform=self.transform,
        )

    def to_distribution(self, theta: FloatArray) -> MixingDistribution:
        """Return the mixing distribution in the user's units, with exact censoring."""
        rescaled = self.to_rescaled_distribution(theta)
        assert rescaled.sd is not None
        return rescaled._replace(
            mean=self.offset + self.unit * rescaled.mean,
            sd=self.unit * rescaled.sd,
            covariate_effects=None
            if rescaled.covariate_effects is None
            else self.unit[:, None] * rescaled.covariate_effects,
            transform=self.spec.transform,
        )

    def to_params(self, theta: FloatArray) -> ParameterDict:
        """Return the reported population parameters by name."""
        params = self.spec.to_params(self.to_distribution(theta))
        return params | (
            self.membership.to_params(self.get_logits(theta)) if self.spec.component_dims else {}
        )

    def backpropagate_gradient(
        self, theta: FloatArray, gradient: DistributionGradient
    ) -> FloatArray:
        """Convert a gradient in the rescaled distribution to one in `theta`, by the chain rule.

        For a covariance L L' with the symmetric gradient G, the gradient in L is 2 G L.
        """
        _, cholesky, _, logits = self._unpack_parameters(theta)
        return self.pack_parameters(
            gradient.mean @ self.unwhitening_matrix,
            2
            * (gradient.covariance / np.outer(self.random_term_scale, self.random_term_scale))
            @ cholesky,
            gradient.covariate_effects[:, self.spec.covariate_mask] / self.covariate_effect_scale,
            self.membership.compute_gradient(logits, gradient.posterior)[1:],
        )
