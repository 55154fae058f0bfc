"""Variational EM for a logit with a weight table and normal random item effects ("qualities").

Most items are chosen too rarely for the mode of their effect to be a useful summary, so each effect
is integrated out separately (mean field). An item then has its *expected* choice probability. Its
*equivalent effect* is the single value that gives this probability: the posterior mean plus up to
half the posterior variance.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.linalg import block_diag
from scipy.special import log_expit, log_softmax, logit, logsumexp

from choicezoo.design.scaling import PRIOR_SD, compute_whitening_matrix
from choicezoo.estimation.optimize import (
    NOT_CONVERGED,
    OptimizationResult,
    compute_covariance_factor,
    run_lbfgs,
)
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.estimation.sandwich import compute_kish_factor, sum_score_products
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.curves import WeightTable
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.numerics import TINY, compute_jacobians
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.threads import get_reduction_chunk_count, map_in_threads
from choicezoo.utils.typing import FloatArray

_INITIAL_SD = 0.7
_MIN_SD = 0.01
_MAX_SD_RATIO = 3  # between consecutive iterations
_MIN_PILOT_SD = 0.05
_MAX_PILOT_SD = 3
_MAX_ITERATIONS = 40
_CONVERGENCE_TOLERANCE_SE = 0.05  # the change per iteration, in standard errors
_MAX_SUBSAMPLE_GROUPS = 500  # of about 128 tasks each, from which the preconditioner is computed
_SUBSAMPLE_CHUNK_COUNT = 16
_MAX_SINGLE_CHUNK_GROUPS = 64
_FINITE_DIFFERENCE_STEP = 1e-6
_SCORE_STEP_SE = 1e-4  # in standard errors
_QUADRATURE_NODE_COUNT = 15
_QUADRATURE_ADAPTATION_COUNT = 4


class _ItemPosterior(NamedTuple):
    """The parts of the item effects' approximate posterior that are fixed within an iteration."""

    sd: float  # of the effects' normal prior
    data_precision: FloatArray  # (item,): what the choices add to the prior precision
    offset: FloatArray  # (item,): the equivalent effect minus the posterior mean

    @property
    def precision(self) -> FloatArray:
        return self.data_precision + self.sd**-2


class ItemEffectObjective:
    """Penalized log-likelihood in `theta` and the equivalent item effects (item,).

    `theta` has the whitened coefficients, then the weight table's standard normal parameters.
    `prior_precision` is the diagonal precision of its normal prior.
    """

    def __init__(self, likelihood: Likelihood, table: WeightTable) -> None:
        design = likelihood.design
        assert design.lookups is not None
        self.likelihood = likelihood
        self.table = table
        self.item_count = len(design.lookups.axes.items)
        self.unwhitening_matrix = np.linalg.inv(compute_whitening_matrix(design))
        self.term_count = len(design.terms)
        coef_precision = np.full(self.term_count, PRIOR_SD**-2)
        self.prior_precision = np.append(coef_precision, np.ones(table.parameter_count))

    def to_params(self, theta: FloatArray) -> ParameterDict:
        """Return the coefficients and the curves' parameters by name."""
        whitened_coef = theta[: self.term_count]
        coef_params = {"coef": self.unwhitening_matrix @ whitened_coef} if self.term_count else {}
        return coef_params | self.table.to_params(theta[self.term_count :])

    def to_likelihood_parameters(
        self, theta: FloatArray, effects: FloatArray, new_item_effect: float = 0.0
    ) -> LikelihoodParameters:
        """Return the likelihood's parameters. Items not in the data get `new_item_effect`."""
        params = self.to_params(theta)
        lookup_values = np.concatenate(
            [effects, [new_item_effect], self.table.compute_weights(params)]
        )
        return LikelihoodParameters(
            params.get("coef", np.zeros(0))[None, None], structural_parameters=lookup_values
        )

    def make_chunks(self, fraction: float = 1.0) -> list[slice]:
        """Return evenly spaced slices that together cover `fraction` of the groups."""
        group_count = self.likelihood.group_count
        if fraction < 1:
            chunk_count = _SUBSAMPLE_CHUNK_COUNT
        elif group_count > _MAX_SINGLE_CHUNK_GROUPS:
            chunk_count = get_reduction_chunk_count()
        else:
            chunk_count = 1

        offsets = np.linspace(0, group_count, chunk_count + 1).astype(int)
        return [
            slice(start, start + int(np.ceil(fraction * (stop - start))))
            for start, stop in pairwise(offsets)
        ]

    def __call__(
        self, theta: FloatArray, effects: FloatArray, fraction: float = 1.0
    ) -> tuple[float, FloatArray, FloatArray]:
        """Return log-likelihood plus log prior of `theta`, and its gradients in both arguments.

        The log-likelihood is extrapolated from `fraction` of the groups.
        """
        parameters = self.to_likelihood_parameters(theta, effects)
        gradients = map_in_threads(
            lambda chunk: self.likelihood.compute_gradient(parameters, chunk),
            self.make_chunks(fraction),
        )
        loglik = sum(gradient.loglik.sum() for gradient in gradients) / fraction
        coef_gradient = np.sum([gradient.coef for gradient in gradients], axis=0) / fraction
        lookup_gradient = (
            np.sum([gradient.structural_parameters for gradient in gradients], axis=0) / fraction
        )

        table_gradient = self.table.backpropagate_gradient(
            theta[self.term_count :], lookup_gradient[self.item_count + 1 :]
        )
        loglik_gradient = np.append(coef_gradient[0, 0] @ self.unwhitening_matrix, table_gradient)
        theta_gradient = loglik_gradient - self.prior_precision * theta
        value = float(loglik - self.prior_precision @ theta**2 / 2)
        return value, theta_gradient, lookup_gradient[: self.item_count]

    def compute_covariance_factor(
        self,
        theta: FloatArray,
        effects: FloatArray,
        posterior: _ItemPosterior | None,
        fraction: float = 1.0,
    ) -> FloatArray:
        """Return a covariance factor of `theta`, by forward differences of the gradient.

        With a `posterior`, a Schur complement integrates out the effects. Otherwise they are fixed.
        """

        def compute_negative_gradients(point: FloatArray) -> list[FloatArray]:
            return [-gradient for gradient in self(point, effects, fraction)[1:]]

        information, cross_information = compute_jacobians(
            compute_negative_gradients, theta, _FINITE_DIFFERENCE_STEP, central=False
        )
        if posterior is not None and self.item_count:
            information -= (cross_information.T / posterior.precision @ cross_information).T
        return compute_covariance_factor((information + information.T) / 2, PRIOR_SD**-2)

    def compute_item_posterior(
        self, theta: FloatArray, effects: FloatArray, sd: float
    ) -> _ItemPosterior:
        """Run the E-step, from the log-likelihood's second and third derivatives in each effect."""
        design = self.likelihood.design
        assert design.lookups is not None
        parameters = self.to_likelihood_parameters(theta, effects)
        probability = self.likelihood.compute_packed_probabilities(parameters)[
            self.likelihood.packed_index.row
        ]
        row_variance = (
            design.weight[offsets_to_group_indices(design.task_offsets)]
            * probability
            * (1 - probability)
        )

        # The last bin collects the rows that have no item effect.
        item_index = design.lookups.item
        bin_count = self.item_count + 1
        variance = np.bincount(item_index, row_variance, bin_count)[:-1]
        third_cumulant = np.bincount(item_index, row_variance * (1 - 2 * probability), bin_count)
        cumulant_ratio = third_cumulant[:-1] / (variance + TINY)
        return _integrate_item_effects(sd, variance, np.where(variance > 0, cumulant_ratio, 1))


def _integrate_item_effects(
    sd: float, count_variance: FloatArray, cumulant_ratio: FloatArray
) -> _ItemPosterior:
    """Compute each effect's posterior moments by adaptive Gauss-Hermite quadrature.

    A likelihood from a few choices is far from normal. It is approximated by the binomial one with
    the same second and third derivatives at the equivalent effect: `count_variance` (item,) is
    n p (1 - p), and `cumulant_ratio` (item,) is 1 - 2 p.
    """
    probability = ((1 - cumulant_ratio[:, None]) / 2).clip(1e-9, 1 - 1e-9)
    trial_count = count_variance[:, None] / (probability * (1 - probability))
    nodes, node_weights = hermegauss(_QUADRATURE_NODE_COUNT)
    variance = 1 / (count_variance[:, None] + sd**-2)
    offset = cumulant_ratio[:, None] * variance / 2

    for _ in range(_QUADRATURE_ADAPTATION_COUNT):
        deviation = np.sqrt(variance) * nodes - offset  # (item, node), from the equivalent effect
        log_success = log_expit(logit(probability) + deviation)
        log_failure = log_expit(-logit(probability) - deviation)
        loglik = trial_count * (log_failure + probability * deviation)
        log_density = loglik - (deviation + offset) ** 2 / (2 * sd**2)
        log_mass = log_softmax(np.log(node_weights) + nodes**2 / 2 + log_density, axis=1)
        mass = np.exp(log_mass)

        mean = np.vecdot(mass, deviation)[:, None]
        variance = np.vecdot(mass, (deviation - mean) ** 2)[:, None]
        log_expected_success = logsumexp(log_mass + log_success, axis=1)
        log_odds = log_expected_success - logsumexp(log_mass + log_failure, axis=1)
        offset = log_odds[:, None] - logit(probability) - mean
    return _ItemPosterior(sd, (1 / variance[:, 0] - sd**-2).clip(0), offset[:, 0])


def _maximize_jointly(
    objective: ItemEffectObjective,
    theta: FloatArray,
    effects: FloatArray,
    posterior: _ItemPosterior,
    preconditioner: FloatArray,
    max_iterations: int,
) -> tuple[FloatArray, FloatArray]:
    """Update `theta` and `effects` by L-BFGS, in coordinates u scaled to standard errors."""
    effect_se = posterior.precision**-0.5
    theta_size = len(theta)

    def compute_log_posterior(u: FloatArray) -> tuple[float, FloatArray]:
        trial_effects = effects + effect_se * u[theta_size:]
        trial_theta = theta + preconditioner @ u[:theta_size]
        value, theta_gradient, effect_gradient = objective(trial_theta, trial_effects)
        z = (trial_effects - posterior.offset) / posterior.sd
        gradient = np.append(
            theta_gradient @ preconditioner, effect_se * (effect_gradient - z / posterior.sd)
        )
        return float(value - z @ z / 2), gradient

    parameter_count = theta_size + len(effects)
    if not parameter_count:
        return theta, effects
    start = np.zeros(parameter_count)
    u = run_lbfgs(
        compute_log_posterior, start, tolerance=1e-3, max_iterations=max_iterations, history_size=10
    )[0]
    return theta + preconditioner @ u[:theta_size], effects + effect_se * u[theta_size:]


def _update_sd(posterior: _ItemPosterior, effects: FloatArray) -> float:
    """Return the Fellner-Schall update of the effects' SD, under a HalfNormal(1) prior."""
    effective_dof = (posterior.data_precision / posterior.precision).sum()
    sum_of_squares = ((effects - posterior.offset) ** 2).sum()
    variance = (np.sqrt(effective_dof**2 + 4 * sum_of_squares) - effective_dof) / 2
    min_sd = max(posterior.sd / _MAX_SD_RATIO, _MIN_SD)
    return float(np.clip(np.sqrt(variance), min_sd, _MAX_SD_RATIO * posterior.sd))


def _compute_sd_standard_error(posterior: _ItemPosterior) -> float:
    """Return the change in the SD when the variance increases by one standard error."""
    marginal_precision = posterior.data_precision / (1 + posterior.data_precision * posterior.sd**2)
    fisher_information = (marginal_precision**2).sum() / 2
    variance_se = (fisher_information + 1e-12) ** -0.5
    return float(np.sqrt(posterior.sd**2 + variance_se) - posterior.sd)


class _VariationalEMResult(NamedTuple):
    """State of variational EM after its last iteration."""

    objective: ItemEffectObjective
    theta: FloatArray
    effects: FloatArray  # (item,), the equivalent effects
    posterior: _ItemPosterior
    covariance_factor: FloatArray  # of `theta`, with the effects integrated out
    diagnostics: Diagnostics


def _run_variational_em(likelihood: Likelihood, table: WeightTable) -> _VariationalEMResult:
    """Alternate the quadrature, the update of `theta` and the effects, and that of their SD."""
    objective = ItemEffectObjective(likelihood, table)
    fraction = min(_MAX_SUBSAMPLE_GROUPS / likelihood.group_count, 1.0)
    theta: FloatArray = np.zeros(len(objective.prior_precision))
    effects: FloatArray = np.zeros(objective.item_count)

    def evaluate_without_effects(theta: FloatArray) -> tuple[float, FloatArray]:
        return objective(theta, np.zeros(objective.item_count), fraction)[:2]

    # Initialize without item effects, on a subsample if the data are large.
    if len(theta):
        for _ in range(2):
            preconditioner = objective.compute_covariance_factor(theta, effects, None, fraction)
            theta = run_lbfgs(
                evaluate_without_effects,
                theta,
                preconditioner=preconditioner,
                tolerance=0.1,
                max_iterations=30,
            )[0]

    preconditioner = objective.compute_covariance_factor(theta, effects, None, fraction)
    sd = _INITIAL_SD
    max_lbfgs_iterations = 12 if objective.item_count else 200
    diagnostics: Diagnostics = (NOT_CONVERGED,)
    for _ in range(_MAX_ITERATIONS):
        posterior = objective.compute_item_posterior(theta, effects, sd)
        previous_theta = theta
        theta, effects = _maximize_jointly(
            objective, theta, effects, posterior, preconditioner, max_lbfgs_iterations
        )

        change = float(abs(np.linalg.solve(preconditioner, theta - previous_theta)).max(initial=0))
        if objective.item_count:
            sd = _update_sd(posterior, effects)
            change = max(change, abs(sd - posterior.sd) / _compute_sd_standard_error(posterior))
        if change < _CONVERGENCE_TOLERANCE_SE:
            diagnostics = ()
            break

    factor = objective.compute_covariance_factor(theta, effects, posterior)
    return _VariationalEMResult(objective, theta, effects, posterior, factor, diagnostics)


def _compute_score_products(em_result: _VariationalEMResult) -> ParameterDict:
    """Return the sandwich's middle matrix (direction, direction) by covariance type.

    The directions are the covariance factor's columns. Along each, the effects follow their
    conditional optimum, so these are profile scores. The priors' information is added, or a
    parameter that only its prior determines would have no variance.
    """
    objective, theta, effects, posterior, factor, _ = em_result
    likelihood = objective.likelihood

    def compute_task_logliks(theta_step: FloatArray, effect_step: FloatArray) -> FloatArray:
        parameters = objective.to_likelihood_parameters(theta + theta_step, effects + effect_step)
        return likelihood.compute_conditional_loglik(parameters)[likelihood.packed_index.task]

    effect_factor = np.zeros((len(effects), len(theta)))
    scores = np.zeros((len(likelihood.design.weight), len(theta)))
    effect_gradient = objective(theta, effects)[2]
    for index, theta_step in enumerate(_SCORE_STEP_SE * factor.T):
        gradient_change = objective(theta + theta_step, effects)[2] - effect_gradient
        effect_step = gradient_change / posterior.precision
        forward_loglik = compute_task_logliks(theta_step, effect_step)
        loglik_change = forward_loglik - compute_task_logliks(-theta_step, -effect_step)
        effect_factor[:, index] = effect_step / _SCORE_STEP_SE
        scores[:, index] = loglik_change / (2 * _SCORE_STEP_SE)

    theta_information = (factor.T * objective.prior_precision) @ factor
    prior_information = theta_information + effect_factor.T @ effect_factor / posterior.sd**2
    return {
        kind: sum_score_products(likelihood.design, scores, kind == "clustered") + prior_information
        for kind in ("robust", "clustered")
    }


def estimate_item_effects(likelihood: Likelihood, table: WeightTable) -> PointEstimate:
    """Return the variational EM estimate, or the penalized ML estimate if there are no items.

    With survey weights, the shrinkage of the effects follows Kish's effective sample size.
    """
    design = likelihood.design
    assert design.lookups is not None
    effective_likelihood = likelihood
    if design.has_survey_weights and len(design.lookups.axes.items):
        # Otherwise the extra noise that unequal weights cause would inflate `quality_sd`.
        effective_weight = design.weight / compute_kish_factor(design.weight)
        effective_likelihood = likelihood.with_design(design.with_weights(effective_weight))

    em_result = _run_variational_em(effective_likelihood, table)
    objective, theta, effects, posterior, factor, diagnostics = em_result
    score_products = _compute_score_products(em_result) if design.has_survey_weights else None
    # For a new item, log E[exp(effect)] = sd^2 / 2.
    new_item_effect = posterior.sd**2 / 2 if objective.item_count else 0.0
    conditional = objective.to_likelihood_parameters(theta, effects, new_item_effect)
    loglik = float(likelihood.compute_group_loglik(conditional).sum())

    if not objective.item_count:
        result = OptimizationResult(theta, loglik, factor, None, diagnostics)
        method = "maximum likelihood, with weak priors"
        point_estimate = result.to_point_estimate(method, objective.to_params, conditional, ())
        return replace(point_estimate, score_products=score_products)

    # Append the SD to `theta` as one more independent direction.
    def to_params(values: FloatArray) -> ParameterDict:
        return objective.to_params(values[:-1]) | {"quality_sd": np.array(values[-1])}

    factor = np.pad(factor, (0, 1))
    factor[-1, -1] = _compute_sd_standard_error(posterior)
    result = OptimizationResult(np.append(theta, posterior.sd), loglik, factor, None, diagnostics)
    point_estimate = result.to_point_estimate("variational EM", to_params, conditional, ())
    if score_products is not None:
        # The standard error of `quality_sd` already allows for the weights.
        score_products = {kind: block_diag(matrix, 1.0) for kind, matrix in score_products.items()}
        point_estimate = replace(point_estimate, score_products=score_products)

    effect_params = {"quality": effects - posterior.offset}
    effect_se = {"quality": posterior.precision**-0.5}
    return replace(
        point_estimate,
        params=point_estimate.params | effect_params,
        se=(point_estimate.se or {}) | effect_se,
        parameter_count=None,
        is_conditional=True,
    )


def fit_item_effects_pilot(likelihood: Likelihood, table: WeightTable) -> PilotEstimate:
    """Return the pilot by variational EM. Its quadratics are by item, each of shape (item,)."""
    objective, theta, effects, posterior, factor, _ = _run_variational_em(likelihood, table)
    term_count = objective.term_count
    unwhitening = objective.unwhitening_matrix
    covariance = factor @ factor.T
    coef_covariance = unwhitening @ covariance[:term_count, :term_count] @ unwhitening.T
    sd = max(posterior.sd, _compute_sd_standard_error(posterior) / 2, _MIN_PILOT_SD)
    params = {
        "coef": unwhitening @ theta[:term_count],
        "curves": theta[term_count:],
        "curves_root": np.linalg.cholesky(covariance[term_count:, term_count:]),
        "quality_sd": np.array(sd).clip(max=_MAX_PILOT_SD),
    }
    linear_term = (effects - posterior.offset) * posterior.precision
    return PilotEstimate(
        params, np.linalg.inv(coef_covariance), (posterior.data_precision, linear_term)
    )
