"""The tastes' mean coefficients and the group effects, with their priors and joint Newton step.

An item's attributes and its effect explain the same responses, so only the priors separate them.
Alternating between the two would barely move, and one linear system solves for both instead.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, cho_factor, cho_solve
from scipy.sparse.linalg import splu

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.design.scaling import PRIOR_SD
from choicezoo.estimation.multi_taste.imml.extended.responses import Responses
from choicezoo.estimation.multi_taste.imml.extended.variance_components import update_pooled_sds
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, IntArray

_COEF_DEGREES_OF_FREEDOM = 4.0  # of the Student-t prior on the standardized coefficients
_INITIAL_COEF_SCALE = 0.7
_MIN_COEF_SCALE = 0.01
_SCALE_STEP_COUNT = 10
_LEVEL_SD = 0.5  # of the tastes' average utilities around their mean
_INITIAL_GROUP_SD = 0.5  # in units of utility


def compute_damping(second_moment: FloatArray, fourth_moment: FloatArray) -> FloatArray:
    """Return the factor that keeps a Newton step from overshooting an exponential curve.

    The arguments are weighted sums of powers of the change in utility that the full step makes.
    """
    size = np.sqrt(fourth_moment / (second_moment + 1e-12)) + 1e-12
    return np.asarray(np.log1p(size) / size)


class Population:
    """Mutable population parameters. Terms and effect multipliers are divided by their scales.

    Attributes
    ----------
    mean : (taste, term), the mean coefficients.
    effects : (effect,), the group effects, which is empty without group terms.
    group_sd : (block,), their standard deviations.
    """

    def __init__(self, responses: Responses, taste_count: int) -> None:
        design = responses.design
        self._x = design.dense_matrix / responses.term_scale
        self.is_attribute = np.array([term != INTERCEPT for term in design.terms])
        # Maps coefficients to those with priors, which have the average utility for an intercept.
        self.standardization = np.eye(len(design.terms))
        self.standardization[~self.is_attribute] = responses.x_mean
        self.mean = np.zeros((taste_count, len(design.terms)))
        self._coef_scale = _INITIAL_COEF_SCALE
        self._coef_precision = np.full((taste_count, self.is_attribute.sum()), self._coef_scale**-2)
        self.prior_precision = self._build_prior_precision()

        self._multipliers = sparse.csr_array((0, len(self._x)))  # (effect, item)
        self._effect_blocks: IntArray = np.zeros(0, np.int64)
        self._block_scale: FloatArray = np.zeros(0)
        if index := design.group_effects:
            self._effect_blocks = index.effect_blocks
            self._block_scale = index.block_scale
            self._multipliers = sparse.csr_array(
                (index.matrix / index.block_scale[index.effect_blocks]).T
            )
        self._squared_multipliers = self._multipliers**2
        self.effects = np.zeros(len(self._effect_blocks))
        self.group_sd = np.full(len(self._block_scale), _INITIAL_GROUP_SD)
        self._previous_step = np.zeros(self.mean.size + len(self.effects))

    def _build_prior_precision(self) -> FloatArray:
        """Return the precision of the flattened `mean`, given the Student-t's latent scales."""
        attribute_rows = self.standardization[self.is_attribute]
        level_rows = self.standardization[~self.is_attribute]
        count = len(self.mean)
        level_precision = (np.eye(count) - 1 / count) / _LEVEL_SD**2 + (count * PRIOR_SD) ** -2
        blocks = ((attribute_rows.T * row) @ attribute_rows for row in self._coef_precision)
        return np.asarray(block_diag(*blocks) + np.kron(level_precision, level_rows.T @ level_rows))

    def compute_utilities(self) -> FloatArray:
        """Return the utilities (taste, item) of a person without deviations."""
        return np.asarray(self.mean @ self._x.T + self.effects @ self._multipliers)

    def get_group_parameters(self) -> tuple[FloatArray, FloatArray]:
        """Return `group_sd` and `effects` in the user's units."""
        scale = self._block_scale
        return self.group_sd / scale, self.effects / scale[self._effect_blocks]

    def compute_log_prior(self) -> float:
        """Return the log density of the parameters and latent scales, up to a constant."""
        mean = self.mean.ravel()
        effect_sd = self.group_sd[self._effect_blocks]
        squares = mean @ self.prior_precision @ mean + np.sum((self.effects / effect_sd) ** 2)
        normalizer = np.log(self._coef_precision).sum() - 2 * np.log(effect_sd).sum()
        ratio = self._coef_precision * self._coef_scale**2
        scale_density = _COEF_DEGREES_OF_FREEDOM * np.sum(np.log(ratio) - ratio + 1)
        return float(normalizer - squares + scale_density) / 2

    def take_newton_step(
        self, residual: FloatArray, weight: FloatArray, momentum: float, *, updates_priors: bool
    ) -> float:
        """Update `mean` and `effects`, and then the priors' scales if `updates_priors`.

        `residual` and `weight` (taste, item) are the log-likelihood's gradient and curvature in
        the utilities. Return the log determinant of the negative Hessian.
        """
        x, multipliers = self._x, self._multipliers
        weighted_x = [x * taste_weight[:, None] for taste_weight in weight]
        information = block_diag(*(x.T @ part for part in weighted_x)) + self.prior_precision
        gradient = (residual @ x).ravel() - self.prior_precision @ self.mean.ravel()

        # Eliminate the effects. `regression` is their change per unit of each coefficient, negated.
        precision = self.group_sd[self._effect_blocks] ** -2
        item_weight = weight.sum(axis=0)
        diagonal = self._squared_multipliers @ item_weight + precision
        coupling = np.hstack([multipliers @ part for part in weighted_x])
        effect_gradient = multipliers @ residual.sum(axis=0) - precision * self.effects
        if len(self.group_sd) > 1:
            effect_information = (multipliers * item_weight) @ multipliers.T
            effect_information += sparse.diags_array(precision)
            factor = splu(sparse.csc_array(effect_information), "MMD_AT_PLUS_A", 0.0)
            regression, effect_step = factor.solve(coupling), factor.solve(effect_gradient)
            log_determinant = np.log(abs(factor.U.diagonal())).sum()
        else:  # an item has one level in a block, so the effects' information is diagonal
            regression, effect_step = coupling / diagonal[:, None], effect_gradient / diagonal
            log_determinant = np.log(diagonal).sum()
        information -= coupling.T @ regression
        gradient -= effect_step @ coupling

        cholesky = cho_factor(information)
        mean_step = cho_solve(cholesky, gradient)
        effect_step = effect_step - regression @ mean_step
        change = mean_step.reshape(self.mean.shape) @ x.T + effect_step @ multipliers
        squares = weight * change**2
        damping = compute_damping(squares.sum(), np.sum(squares * change**2))
        step = damping * np.append(mean_step, effect_step) + momentum * self._previous_step
        self._previous_step = damping * step
        self.mean = self.mean + step[: self.mean.size].reshape(self.mean.shape)
        self.effects = self.effects + step[self.mean.size :]

        if updates_priors:
            covariance = cho_solve(cholesky, np.eye(len(gradient)))
            # This ignores the posterior correlation between blocks of effects.
            self._update_group_sds(1 / diagonal + np.vecdot(regression @ covariance, regression))
            self._update_coef_scales(covariance)
        return float(log_determinant + 2 * np.log(cholesky[0].diagonal()).sum())

    def _update_group_sds(self, effect_variance: FloatArray) -> None:
        for block, sd in enumerate(self.group_sd):
            is_in_block = self._effect_blocks == block
            reliability = np.clip(1 - effect_variance[is_in_block] / sd**2, TINY, 1)
            score = np.sum((self.effects[is_in_block] / sd) ** 2 - reliability, keepdims=True)
            information = 2 * np.sum(reliability, keepdims=True)
            self.group_sd[block] = update_pooled_sds(np.array([sd]), score, information)[0]

    def _update_coef_scales(self, covariance: FloatArray) -> None:
        """Run EM for the Student-t prior, as a normal with a latent scale for each coefficient."""
        if not self.is_attribute.any():
            return
        rows = self.standardization[self.is_attribute]
        blocks = np.einsum("kdke->kde", covariance.reshape(*self.mean.shape, *self.mean.shape))
        squares = (self.mean @ rows.T) ** 2 + np.vecdot(rows @ blocks, rows)
        degrees = _COEF_DEGREES_OF_FREEDOM
        for _ in range(_SCALE_STEP_COUNT):
            self._coef_precision = (degrees + 1) / (degrees * self._coef_scale**2 + squares)
            growth = np.sqrt(np.mean(self._coef_precision * squares))
            self._coef_scale = max(self._coef_scale * growth, _MIN_COEF_SCALE)
        self.prior_precision = self._build_prior_precision()
