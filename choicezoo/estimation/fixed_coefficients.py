"""Maximum likelihood for models with fixed coefficients: MNL, nested, tree and latent class logit.

Each estimate ends with L-BFGS-B on whitened parameters. The start is a penalized fit or, for latent
classes, the best of several runs of EM.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import Bounds

from choicezoo.design.scaling import PRIOR_SD, compute_whitening_matrix
from choicezoo.estimation.group_effects.covariance import ParameterExpansion
from choicezoo.estimation.group_effects.estimator import GroupEffectEstimator
from choicezoo.estimation.group_effects.profile import ModelOptimum, to_model_optimum
from choicezoo.estimation.laplace_em.em import (
    EMResult,
    draw_random_starts,
    fit_penalized_mnl,
    run_laplace_em,
)
from choicezoo.estimation.local_optima import has_repeated_optimum, select_modes
from choicezoo.estimation.optimize import (
    add_gaussian_prior,
    compute_covariance_factor,
    compute_observed_information,
    maximize_likelihood,
    run_lbfgs,
)
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.parameters.coefficient_transform import CoefficientTransform
from choicezoo.parameters.nest_parameters import NO_NESTS, NestParameterization, TreeNestUtilities
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.executors import map_starts
from choicezoo.utils.typing import FloatArray

MIN_DISSIMILARITY = 0.01
UNREPLICATED_SEGMENT_OPTIMUM = Diagnostic.from_failure(
    "starts",
    "Only one of {} starts reached the best optimum, so there may be a better one.",
    "Fit fewer segments, or raise estimate's starts= and give its params to fit as start=.",
)
DEFAULT_BATCH_COUNT = 4  # the maximum number of batches of random starts

_MIN_STICK_FRACTION = 1e-4
_INITIAL_DISSIMILARITIES = (0.9, 0.4)
_UNIFORM_PRECISION = 12  # of a uniform distribution on (0, 1)
_PILOT_BOUND_MARGIN = 0.05  # as a fraction of the width of the bounds
_MIN_DISTANCE_SE = 3.0  # between distinct optima, in standard errors
_MAX_MODE_COUNT = 6
_SEARCH_TOLERANCE = 0.02  # of the EM objective, in the runs from random starts
_REFINED_RUN_COUNT = 4
_SAME_OPTIMUM_LOGLIK_GAP = 0.1


class FixedCoefficientObjective:
    """Log-likelihood and gradient of a model without individual-level coefficients.

    The parameter vector `theta` concatenates the whitened coefficients (segment, term), the
    membership logits of all segments but the first, and the free nest parameters.

    Attributes
    ----------
    whitening_matrix, unwhitening_matrix : (term, term), inverses of each other.
    coefficient_count : the length of the first block of `theta`.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        segment_count: int = 1,
        nest_parameterization: NestParameterization = NO_NESTS,
    ) -> None:
        self.likelihood = likelihood
        self.segment_count = segment_count
        self.nest_parameterization = nest_parameterization
        self.membership = MembershipModel.from_segments(
            likelihood.design.person_covariates, segment_count
        )
        self.whitening_matrix = compute_whitening_matrix(likelihood.design)
        self.unwhitening_matrix = np.linalg.inv(self.whitening_matrix)
        self.coefficient_count = segment_count * len(self.whitening_matrix)

    def pack_parameters(self, coef: FloatArray, other_parameters: Any = ()) -> FloatArray:
        """Return `theta` for `coef` (segment, term), and the logits or free nest parameters."""
        return np.append(coef @ self.whitening_matrix.T, other_parameters)

    def unpack_parameters(self, theta: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the coefficients (segment, term), the logits and the free nest parameters."""
        membership_term_count = self.membership.regressors.shape[1]
        logit_count = (self.segment_count - 1) * membership_term_count
        whitened_coef, free_logits, nest_values = np.split(
            theta, [self.coefficient_count, self.coefficient_count + logit_count]
        )
        flat_logits = np.append(np.zeros(membership_term_count), free_logits)
        logits = flat_logits.reshape(self.segment_count, membership_term_count)
        return (
            whitened_coef.reshape(self.segment_count, -1) @ self.unwhitening_matrix.T,
            logits,
            nest_values,
        )

    def to_likelihood_parameters(self, theta: FloatArray) -> LikelihoodParameters:
        """Return the likelihood's parameters at `theta`."""
        coef, logits, nest_values = self.unpack_parameters(theta)
        return LikelihoodParameters(
            coef[None],
            self.membership.compute_log_weights(logits),
            self.nest_parameterization.to_structural_parameters(nest_values),
        )

    def __call__(self, theta: FloatArray) -> tuple[Any, FloatArray]:
        """Return the weighted log-likelihood, by person in a panel, and the gradient of its sum."""
        gradient = self.likelihood.compute_weighted_gradient(self.to_likelihood_parameters(theta))
        _, logits, nest_values = self.unpack_parameters(theta)
        gradient_blocks = (
            gradient.coef @ self.unwhitening_matrix,
            self.membership.compute_gradient(logits, gradient.posterior)[1:],
            self.nest_parameterization.backpropagate_gradient(
                nest_values, gradient.structural_parameters
            ),
        )
        loglik = gradient.loglik if self.likelihood.is_panel else gradient.loglik.sum()
        return loglik, np.concatenate([block.ravel() for block in gradient_blocks])

    def compute_estimate(
        self,
        effects: GroupEffectEstimator,
        method: str,
        start: FloatArray,
        to_params: Callable[[FloatArray, FloatArray, FloatArray], ParameterDict],
        bounds: Bounds | None = None,
        diagnostics: Diagnostics = (),
        preconditioner: FloatArray | None = None,
        compute_information: Callable[[FloatArray], FloatArray] | None = None,
    ) -> PointEstimate:
        """Maximize the likelihood from `start`, and return the estimate with standard errors.

        `effects` must have supplied the objective's likelihood. `to_params` maps the results of
        `unpack_parameters` to the reported parameters. Without `bounds`, the default
        `preconditioner` comes from the Hessian at `start`.
        """
        if preconditioner is None and not bounds:
            preconditioner = compute_covariance_factor(
                compute_observed_information(self, start), 1.0
            )

        def refit(likelihood: Likelihood) -> ModelOptimum:
            nonlocal start
            self.likelihood = likelihood
            objective = effects.correct_objective(self, start)
            start = run_lbfgs(
                objective, start, bounds=bounds, preconditioner=preconditioner, tolerance=1e-4
            )[0]
            return to_model_optimum(self, start)

        effects.alternate(refit)
        result = maximize_likelihood(
            effects.correct_objective(self, start),
            start,
            bounds=bounds,
            preconditioner=preconditioner,
            compute_information=compute_information,
        )
        conditional = self.likelihood.condition_on_choices(
            self.to_likelihood_parameters(result.theta)
        )
        point = result.to_point_estimate(
            method,
            lambda theta: to_params(*self.unpack_parameters(theta)),
            conditional,
            diagnostics,
        )
        return effects.complete(point, ParameterExpansion.from_objective(self, result))


class _TreeLogitObjective(FixedCoefficientObjective):
    """Objective of a tree logit, in which the nests' utilities depend on the coefficients."""

    def __init__(self, likelihood: Likelihood, nest_utilities: TreeNestUtilities) -> None:
        super().__init__(likelihood)
        self.nest_utilities = nest_utilities
        self.start = self.pack_parameters(fit_penalized_mnl(likelihood).mean)

    def to_likelihood_parameters(self, theta: FloatArray) -> LikelihoodParameters:
        coef = self.unwhitening_matrix @ theta
        return LikelihoodParameters(
            coef[None, None],
            structural_parameters=self.nest_utilities.to_structural_parameters(coef),
        )

    def __call__(self, theta: FloatArray) -> tuple[Any, FloatArray]:
        parameters = self.to_likelihood_parameters(theta)
        gradient = self.likelihood.compute_gradient(parameters)
        indirect_gradient = self.nest_utilities.backpropagate_gradient(
            parameters.coef[0, 0], gradient.structural_parameters
        )
        coef_gradient = gradient.coef[0, 0] + indirect_gradient
        return gradient.loglik.sum(), coef_gradient @ self.unwhitening_matrix


def estimate_tree_logit(likelihood: Likelihood, nest_utilities: TreeNestUtilities) -> PointEstimate:
    """Return the maximum likelihood estimate of a tree logit."""
    effects = GroupEffectEstimator(likelihood)
    objective = _TreeLogitObjective(effects.likelihood, nest_utilities)
    return objective.compute_estimate(
        effects, "maximum likelihood", objective.start, lambda coef, *_: {"coef": coef[0]}
    )


def fit_tree_logit_pilot(
    likelihood: Likelihood, nest_utilities: TreeNestUtilities
) -> PilotEstimate:
    """Return the posterior mode of a tree logit under the default prior, and its information."""
    objective = _TreeLogitObjective(likelihood, nest_utilities)
    log_posterior = add_gaussian_prior(objective, slice(None))
    theta = run_lbfgs(log_posterior, objective.start)[0]
    factor = objective.unwhitening_matrix @ compute_covariance_factor(
        compute_observed_information(log_posterior, theta), PRIOR_SD**-2
    )
    return PilotEstimate(
        {"coef": objective.unwhitening_matrix @ theta}, np.linalg.inv(factor @ factor.T)
    )


def estimate_mnl(likelihood: Likelihood, transform: CoefficientTransform) -> PointEstimate:
    """Return the maximum likelihood estimate of a multinomial logit."""
    effects = GroupEffectEstimator(likelihood)
    objective = FixedCoefficientObjective(effects.likelihood)
    mnl = fit_penalized_mnl(effects.likelihood)
    is_dense = isinstance(likelihood.design.matrix, np.ndarray)

    def compute_information(theta: FloatArray) -> FloatArray:
        """Return the exact negative Hessian. Finite differences would cost a gradient per level."""
        parameters = objective.to_likelihood_parameters(theta)
        matrix = objective.likelihood.compute_information(parameters)[0, 0]
        return np.asarray(objective.unwhitening_matrix.T @ matrix @ objective.unwhitening_matrix)

    return objective.compute_estimate(
        effects,
        "maximum likelihood",
        objective.pack_parameters(mnl.mean),
        lambda coef, *_: {"coef": transform.to_latent_mean(coef[0])},
        preconditioner=compute_covariance_factor(
            objective.unwhitening_matrix.T @ mnl.information[0] @ objective.unwhitening_matrix, 1.0
        ),
        compute_information=None if is_dense else compute_information,
    )


def find_nested_logit_start(
    objective: FixedCoefficientObjective, ratio_bounds: FloatArray
) -> tuple[FloatArray, Bounds, FloatArray]:
    """Return the better penalized fit from a high and a low dissimilarity.

    The results are `theta`, its bounds and its observed information. `ratio_bounds` (ratio, 2)
    holds the lower and upper bound of each dissimilarity ratio.
    """
    min_ratio = np.maximum(ratio_bounds[:, 0], MIN_DISSIMILARITY)
    max_ratio = ratio_bounds[:, 1]
    max_coef = np.full(objective.coefficient_count, np.inf)
    # These fractions give equal allocations.
    equal_fractions = 1 / (1 + objective.nest_parameterization.remaining_allocation_counts)
    min_fraction = np.full(len(equal_fractions), _MIN_STICK_FRACTION)
    bounds = Bounds(
        np.hstack([-max_coef, min_ratio, min_fraction]),
        np.hstack([max_coef, max_ratio, 1 - min_fraction]),
    )

    log_posterior = add_gaussian_prior(objective, slice(objective.coefficient_count))
    mnl_coef = fit_penalized_mnl(objective.likelihood).mean
    starts = [
        objective.pack_parameters(
            mnl_coef * dissimilarity,
            np.append(np.clip(dissimilarity, min_ratio, max_ratio), equal_fractions),
        )
        for dissimilarity in _INITIAL_DISSIMILARITIES
    ]
    results = (run_lbfgs(log_posterior, start, bounds=bounds) for start in starts)
    theta = max(results, key=lambda result: result[1])[0]
    return theta, bounds, compute_observed_information(log_posterior, theta)


def estimate_nested_logit(
    likelihood: Likelihood,
    transform: CoefficientTransform,
    parameterization: NestParameterization,
    ratio_bounds: FloatArray,
    to_nest_params: Callable[[FloatArray], ParameterDict],
) -> PointEstimate:
    """Return the maximum likelihood estimate of a nested or cross-nested logit.

    `ratio_bounds` (ratio, 2) holds the lower and upper bound of each dissimilarity ratio.
    `to_nest_params` maps the structural parameters to the reported ones.
    """
    effects = GroupEffectEstimator(likelihood)
    objective = FixedCoefficientObjective(
        effects.likelihood, nest_parameterization=parameterization
    )
    start, bounds, _ = find_nested_logit_start(objective, ratio_bounds)

    def to_params(coef: FloatArray, _logits: FloatArray, nest_values: FloatArray) -> ParameterDict:
        coef_params = {"coef": transform.to_latent_mean(coef[0])}
        return coef_params | to_nest_params(parameterization.to_structural_parameters(nest_values))

    return objective.compute_estimate(effects, "maximum likelihood", start, to_params, bounds)


def fit_nested_logit_pilot(
    likelihood: Likelihood, parameterization: NestParameterization, ratio_bounds: FloatArray
) -> PilotEstimate:
    """Return a penalized nested logit fit, with the nest parameters moved inside their bounds."""
    objective = FixedCoefficientObjective(likelihood, nest_parameterization=parameterization)
    theta, bounds, precision = find_nested_logit_start(objective, ratio_bounds)
    coef_count = objective.coefficient_count
    precision[coef_count:, coef_count:] += _UNIFORM_PRECISION * np.eye(len(theta) - coef_count)
    factor = (
        objective.unwhitening_matrix
        @ compute_covariance_factor(precision, PRIOR_SD**-2)[:coef_count]
    )

    margin = _PILOT_BOUND_MARGIN * np.minimum(bounds.ub - bounds.lb, 1)[coef_count:]
    nest_values = np.clip(
        theta[coef_count:], bounds.lb[coef_count:] + margin, bounds.ub[coef_count:] - margin
    )
    ratio, fraction = np.split(nest_values, [parameterization.ratio_count])
    params = {
        "coef": objective.unpack_parameters(theta)[0][0],
        "dissimilarity": ratio,
        "fraction": fraction,
    }
    return PilotEstimate(params, np.linalg.inv(factor @ factor.T))


def run_latent_class_em(
    likelihood: Likelihood, start: LikelihoodParameters, tolerance: float = 1e-4
) -> EMResult:
    """Run latent class EM from `start`."""
    membership = MembershipModel.from_segments(
        likelihood.design.person_covariates, start.coef.shape[1]
    )
    update_log_weights = (
        membership.update_log_weights if membership.has_covariates else _compute_log_shares
    )
    return run_laplace_em(
        likelihood, start, update_log_weights=update_log_weights, tolerance=tolerance
    )


def search_segments(
    likelihood: Likelihood, segment_count: int, start_count: int, rng: np.random.Generator
) -> list[EMResult]:
    """Run EM to a loose tolerance from random starts, and return the results, best first."""
    mnl_coef = fit_penalized_mnl(likelihood).mean[0]
    equal_log_weight = np.full((1, segment_count), -np.log(segment_count))
    starts = [
        LikelihoodParameters(
            draw_random_starts(likelihood, mnl_coef, segment_count, rng)[None], equal_log_weight
        )
        for _ in range(start_count)
    ]
    results = map_starts(
        lambda start: run_latent_class_em(likelihood, start, _SEARCH_TOLERANCE), starts
    )
    return sorted(results, key=lambda result: -result.objective)


def _search_until_repeated(
    likelihood: Likelihood,
    segment_count: int,
    batch_size: int,
    rng: np.random.Generator,
    max_batch_count: int,
) -> tuple[EMResult, list[EMResult], Diagnostics]:
    """Run batches of random starts until two runs reach the best optimum.

    Return that optimum, all loosely converged runs with the best first, and a diagnostic if no
    second run reached it within `max_batch_count` batches.
    """
    search_results: list[EMResult] = []
    for _ in range(max_batch_count):
        search_results += search_segments(likelihood, segment_count, batch_size, rng)
        search_results.sort(key=lambda result: -result.objective)
        modes = map_starts(
            lambda result: run_latent_class_em(likelihood, result.likelihood_parameters),
            search_results[:_REFINED_RUN_COUNT],
        )
        modes.sort(key=lambda mode: -mode.objective)
        if has_repeated_optimum([mode.objective for mode in modes[:2]], _SAME_OPTIMUM_LOGLIK_GAP):
            return modes[0], search_results, ()
    return (
        modes[0],
        search_results,
        (UNREPLICATED_SEGMENT_OPTIMUM.format_finding(len(search_results)),),
    )


def find_segment_modes(
    likelihood: Likelihood, segment_count: int, batch_size: int, rng: np.random.Generator
) -> tuple[list[EMResult], Diagnostics]:
    """Return the latent class optima in which chains must start, and any diagnostics."""
    best_mode, search_results, diagnostics = _search_until_repeated(
        likelihood, segment_count, batch_size, rng, DEFAULT_BATCH_COUNT
    )
    search_optima = [result.optimum for result in search_results]
    candidate_indices = select_modes(search_optima, _MIN_DISTANCE_SE, 3 * _MAX_MODE_COUNT)[0]
    other_modes = map_starts(
        lambda index: run_latent_class_em(likelihood, search_results[index].likelihood_parameters),
        candidate_indices[1:],
    )

    modes = [best_mode, *other_modes]
    optima = [mode.optimum for mode in modes]
    indices, excess_diagnostics = select_modes(optima, _MIN_DISTANCE_SE, _MAX_MODE_COUNT)
    return [modes[index] for index in indices], diagnostics + excess_diagnostics


def _compute_log_shares(posterior: FloatArray) -> FloatArray:
    """Return the log of the mean posterior (1, segment): the M-step without membership terms."""
    return np.log(np.maximum(posterior.mean(axis=0, keepdims=True), 1e-10))


def find_latent_class_start(
    objective: FixedCoefficientObjective,
    batch_size: int,
    rng: np.random.Generator,
    max_batch_count: int = 1,
) -> tuple[FloatArray, Diagnostics, int]:
    """Return `theta` at the best EM optimum, any diagnostic, and the number of starts run.

    The segments are in descending order of share.
    """
    mode, search_results, diagnostics = _search_until_repeated(
        objective.likelihood, objective.segment_count, batch_size, rng, max_batch_count
    )
    order = np.argsort(-mode.posterior.sum(axis=0))
    logits = objective.membership.fit_logits(mode.posterior)[order]
    return (
        objective.pack_parameters(mode.mean[order], logits[1:] - logits[0]),
        diagnostics,
        len(search_results),
    )


def estimate_latent_class(
    likelihood: Likelihood,
    transform: CoefficientTransform,
    segment_count: int,
    batch_size: int,
    rng: np.random.Generator,
    max_batch_count: int,
) -> PointEstimate:
    """Estimate a latent class logit by multi-start EM, then L-BFGS-B without the prior."""
    effects = GroupEffectEstimator(likelihood)
    objective = FixedCoefficientObjective(effects.likelihood, segment_count)
    start, diagnostics, start_count = find_latent_class_start(
        objective, batch_size, rng, max_batch_count
    )

    def to_params(coef: FloatArray, logits: FloatArray, _nest_values: FloatArray) -> ParameterDict:
        return {"coef": transform.to_latent_mean(coef)} | objective.membership.to_params(logits)

    return objective.compute_estimate(
        effects, f"EM from {start_count} starts", start, to_params, diagnostics=diagnostics
    )
