"""The normal approximation to the posterior of group effects, and the update of their SDs.

H is the information about the effects, and D their diagonal prior covariance. The *conditional*
covariance inv(H + inv(D)) is given the model's parameters. The *marginal* covariance also
integrates out the coefficients, which are confounded with the effects wherever a term is constant
within levels.
"""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from choicezoo.estimation.group_effects.information import EffectInformation
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

MIN_SD = 1e-3  # in units of utility
_MAX_VARIANCE_RATIO = 9.0  # between consecutive iterations
_MIN_RELATIVE_PRECISION = 0.5  # of the posterior to the prior, where a mixture is not concave
_MIN_VARIANCE_INFORMATION = 1e-6  # in units of utility
_MAX_SOLVER_ITERATIONS = 200
_SOLVER_TOLERANCE = 1e-8  # relative to the initial residual


class EffectPosterior:
    """The covariance of the effects.

    Parameters
    ----------
    information
        The information about the effects.
    sd : (block,)
        The prior standard deviation of each block.
    coef_precision : (term, term)
        The prior precision of the coefficients.

    Attributes
    ----------
    factors : F (set, member, member) with conditional covariance F F', by `design.components`.
    covariance : (effect, effect), the conditional covariance within those sets.
    log_determinant : log det(I + D H), over the same sets.
    """

    def __init__(
        self, information: EffectInformation, sd: FloatArray, coef_precision: FloatArray
    ) -> None:
        self.information = information
        self.sd = sd
        self.coef_precision = coef_precision
        self.design = information.logit.design
        self.index = self.design.index
        self.prior_variance = sd[self.index.effect_blocks] ** 2

        self.factors = []
        self.log_determinant = 0.0
        for members, block in zip(self.design.components[0], information.blocks, strict=True):
            scale = np.sqrt(self.prior_variance)[members][..., None]
            eigenvalues, vectors = np.linalg.eigh(scale * block * scale.mT)
            eigenvalues = (1 + eigenvalues).clip(_MIN_RELATIVE_PRECISION)
            self.log_determinant += float(np.log(eigenvalues).sum())
            self.factors.append(scale * vectors / np.sqrt(eigenvalues)[:, None] @ vectors.mT)
        self.covariance = self.design.assemble_blocks(
            [factor @ factor.mT for factor in self.factors]
        )

    def with_sd(self, sd: FloatArray) -> EffectPosterior:
        """Return the posterior under the prior standard deviations `sd`."""
        return EffectPosterior(self.information, sd, self.coef_precision)

    def solve_conditional(self, vectors: FloatArray) -> FloatArray:
        """Return inv(H + inv(D)) @ `vectors` (effect, column).

        Unless `covariance` is that inverse, it preconditions the conjugate gradient method.
        """
        direction = np.asarray(self.covariance @ vectors)
        if self.design.components[1]:
            return direction

        solution = np.zeros_like(vectors)
        residual = vectors.copy()
        norm = initial_norm = np.vecdot(residual.T, direction.T)
        for _ in range(_MAX_SOLVER_ITERATIONS):
            if (norm <= _SOLVER_TOLERANCE**2 * initial_norm).all():
                break
            product = self.information.multiply(direction)
            product += direction / self.prior_variance[:, None]
            length = norm / (np.vecdot(direction.T, product.T) + TINY)
            solution += length * direction
            residual -= length * product
            preconditioned = self.covariance @ residual
            previous_norm, norm = norm, np.vecdot(residual.T, preconditioned.T)
            direction = preconditioned + norm / (previous_norm + TINY) * direction
        return solution

    @cached_property
    def coupling(self) -> FloatArray:
        """The decrease (effect, term) in each effect's conditional mean per unit of coefficient."""
        return self.solve_conditional(self.information.cross)

    @cached_property
    def conditional_coef_covariance(self) -> FloatArray:
        """The covariance (term, term) of the coefficients, given the effects."""
        return np.linalg.inv(self.information.terms + self.coef_precision)

    @cached_property
    def coef_covariance(self) -> FloatArray:
        """The covariance (term, term) of the coefficients, with the effects integrated out."""
        absorbed = self.information.cross.T @ self.coupling
        information = self.information.terms - (absorbed + absorbed.T) / 2
        return np.linalg.inv(information + self.coef_precision)

    def solve_marginal(self, vectors: FloatArray) -> FloatArray:
        """Return the marginal covariance times `vectors` (effect, column)."""
        coef_part = self.coupling @ (self.coef_covariance @ (self.coupling.T @ vectors))
        return np.asarray(self.solve_conditional(vectors) + coef_part)

    @cached_property
    def marginal_variance(self) -> FloatArray:
        """The diagonal (effect,) of the marginal covariance."""
        coef_part = np.vecdot(self.coupling @ self.coef_covariance, self.coupling)
        return np.asarray(self.covariance.diagonal() + coef_part)

    def _sum_by_block(self, values: FloatArray) -> FloatArray:
        return np.bincount(self.index.effect_blocks, values)

    @cached_property
    def _marginal_precision(self) -> FloatArray:
        """The precision (effect,) of each effect's unpooled estimate, around the prior mean."""
        return (1 - self.marginal_variance / self.prior_variance) / self.prior_variance

    @cached_property
    def variance_information(self) -> FloatArray:
        """The expected information (block, block) about the variances, at a constant H."""
        weighted_coupling = self.coupling @ self.coef_covariance
        blocks = []
        for members, factor in zip(self.design.components[0], self.factors, strict=True):
            coef_part = weighted_coupling[members] @ self.coupling[members].mT
            covariance = factor @ factor.mT + coef_part
            precision = 1 / self.prior_variance[members][..., None]
            blocks.append((np.eye(members.shape[1]) - precision * covariance) * precision.mT)
        marginal_precision = self.design.assemble_blocks(blocks)
        is_member = np.eye(len(self.sd))[self.index.effect_blocks]
        information = is_member.T @ (marginal_precision.power(2) @ is_member) / 2
        return np.asarray(
            information + np.diag(_MIN_VARIANCE_INFORMATION * self.index.block_scale**4)
        )

    def compute_sd_standard_errors(self) -> FloatArray:
        """Return the change in each SD when its variance increases by one standard error."""
        information = self.variance_information
        return np.asarray(
            np.sqrt(self.sd**2 + np.linalg.inv(information).diagonal() ** 0.5) - self.sd
        )

    def update_sd(self, mean: FloatArray, prior_scale: float) -> FloatArray:
        """Return the SDs after a step of average-information REML, at the effects' `mean`.

        Each SD has a half-normal prior with the scale `prior_scale`, in units of utility.
        """
        block_scale = self.index.block_scale
        variance = self.sd**2
        weighted_mean = mean / self.prior_variance
        score = self._sum_by_block(weighted_mean**2 - self._marginal_precision) / 2
        score -= (block_scale / prior_scale) ** 2 / 2

        is_member = self.index.effect_blocks[:, None] == np.arange(len(variance))
        working = is_member * weighted_mean[:, None]
        scaled = working / self.prior_variance[:, None]
        information = (working.T @ scaled - scaled.T @ self.solve_marginal(scaled)) / 2
        # The average information vanishes with the effects, so the expected one bounds it below.
        floor = self._sum_by_block(self._marginal_precision**2) / 4 + block_scale**4 / 100
        np.fill_diagonal(information, np.maximum(information.diagonal(), floor))

        min_variance = np.maximum(variance / _MAX_VARIANCE_RATIO, (MIN_SD / block_scale) ** 2)
        step = score / information.diagonal()
        is_free = variance + step > min_variance
        free_information = information[np.ix_(is_free, is_free)]
        free_information += 1e-3 * np.diag(free_information.diagonal())
        step[is_free] = np.linalg.solve(free_information, score[is_free])
        return np.asarray(
            np.sqrt((variance + step).clip(min_variance, _MAX_VARIANCE_RATIO * variance))
        )

    @cached_property
    def _utility_covariance(self) -> csr_array:
        """The covariance of the effects' errors that changes the probabilities.

        Where individual-level coefficients absorb a part of the errors, only the rest counts. Nests
        multiply the curvature by 1 / dissimilarity**2, and the offsets by 1 / dissimilarity.
        """
        scale = np.minimum(self.information.ratio**0.5, self.information.ratio**0.25)
        return (self.covariance * scale[:, None] * scale).tocsr()

    def compute_variance_offsets(self) -> FloatArray:
        """Return the utility (unique row,) that averages the probabilities over the effects."""
        return self.information.logit.compute_variance_offsets(self._utility_covariance)

    def compute_equivalent_offsets(self) -> FloatArray:
        """Return the change in each effect that gives its rows their expected probability."""
        return np.asarray(self._utility_covariance.diagonal() * self.information.logit.skewness / 2)

    def compute_penalty(self, mean: FloatArray) -> float:
        """Return what integrating out the effects subtracts from the log-likelihood at `mean`."""
        return float(mean @ (mean / self.prior_variance) + self.log_determinant) / 2
