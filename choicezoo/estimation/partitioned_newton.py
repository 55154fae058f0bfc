"""Maximum likelihood on partitioned data, by a box-constrained Newton method with backtracking.

The partitions' log-likelihoods, gradients and Hessians are summed. Reading a partition costs far
more than computing its Hessian, so the start comes from a sample, and Newton's method finishes in
a few passes over the data.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, lsq_linear

from choicezoo.estimation.fixed_coefficients import (
    FixedCoefficientObjective,
    find_latent_class_start,
    find_nested_logit_start,
)
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.estimation.optimize import (
    OptimizationResult,
    compute_constrained_covariance_factor,
    compute_observed_information,
    diagnose_maximum,
    find_active_bounds,
)
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.estimation.sandwich import compute_task_scores, sum_score_products
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.parameters.nest_parameters import NO_NESTS, NestParameterization
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.numerics import compute_jacobian
from choicezoo.utils.typing import FloatArray, IntArray

MAX_DATA_PASSES = 60
_CONVERGENCE_TOLERANCE = 1e-8  # on the squared Newton decrement: the step, in standard errors
_LOGLIK_RELATIVE_TOLERANCE = 1e-12  # allows for rounding error
_BOUND_TOLERANCE = 1e-12
_MIN_EIGENVALUE = 1e-12
_FINITE_DIFFERENCE_STEP = 1e-5


class LikelihoodDerivatives(NamedTuple):
    """Log-likelihood and its derivatives in `theta`, for one partition or summed over several."""

    loglik: float
    gradient: FloatArray  # (parameter,)
    information: FloatArray  # (parameter, parameter), the negative Hessian


@dataclass(frozen=True, eq=False)
class PartitionedObjectiveSpec:
    """The structure that a model adds to a multinomial logit: segments or nests."""

    segment_count: int = 1
    start_count: int = 0  # the number of EM starts, which is 0 for a model without segments
    nest_parameterization: NestParameterization = NO_NESTS
    ratio_bounds: FloatArray | None = None  # (ratio, 2): the bounds of the dissimilarity ratios
    # Names the structural parameters.
    to_nest_params: Callable[[FloatArray], ParameterDict] | None = None
    # Reports active bounds.
    mark_active_bounds: Callable[[PointEstimate], PointEstimate] = lambda estimate: estimate
    # Takes the indices of the unidentified free nest parameters.
    raise_unidentified_error: Callable[[IntArray], None] | None = None

    def create_objective(self, likelihood: Likelihood) -> FixedCoefficientObjective:
        """Create one partition's objective.

        All partitions must have the same Gram matrix, because it defines the whitened coordinates.
        """
        return FixedCoefficientObjective(likelihood, self.segment_count, self.nest_parameterization)

    def find_start(
        self, sample_objective: FixedCoefficientObjective, rng: np.random.Generator
    ) -> tuple[FloatArray, Bounds, Diagnostics]:
        """Return `theta` from a penalized fit to a sample, its bounds, and any diagnostic."""
        if self.ratio_bounds is not None:
            theta, bounds, _ = find_nested_logit_start(sample_objective, self.ratio_bounds)
            return theta, bounds, ()
        if self.start_count:
            theta, diagnostics, _ = find_latent_class_start(sample_objective, self.start_count, rng)
            return theta, Bounds(), diagnostics
        return (
            sample_objective.pack_parameters(fit_penalized_mnl(sample_objective.likelihood).mean),
            Bounds(),
            (),
        )


def compute_likelihood_derivatives(
    objective: FixedCoefficientObjective, theta: FloatArray
) -> LikelihoodDerivatives:
    """Evaluate one partition. The Hessian is exact for MNL, and otherwise by finite differences."""
    loglik, gradient = objective(theta)
    if objective.likelihood.is_panel or objective.likelihood.nesting is not None:
        return LikelihoodDerivatives(
            float(np.sum(loglik)), gradient, compute_observed_information(objective, theta)
        )
    parameters = objective.to_likelihood_parameters(theta)
    matrix = objective.likelihood.compute_information(parameters)[0, 0]
    return LikelihoodDerivatives(
        float(loglik),
        gradient,
        objective.unwhitening_matrix.T @ matrix @ objective.unwhitening_matrix,
    )


def sum_derivatives(
    partition_derivatives: Iterable[LikelihoodDerivatives],
) -> LikelihoodDerivatives:
    """Sum in partition order, so that rounding does not depend on which finished first."""
    iterator = iter(partition_derivatives)
    accumulated = next(iterator)
    for derivatives in iterator:
        accumulated = LikelihoodDerivatives(
            accumulated.loglik + derivatives.loglik,
            accumulated.gradient + derivatives.gradient,
            accumulated.information + derivatives.information,
        )
    return accumulated


def compute_score_products(
    objective: FixedCoefficientObjective, theta: FloatArray, clustered: bool
) -> FloatArray:
    """Return one partition's term (parameter, parameter) of the sandwich's middle matrix.

    The scores are central differences, by person in a panel and otherwise by task.
    """
    likelihood = objective.likelihood
    to_parameters = objective.to_likelihood_parameters
    if not likelihood.is_panel:
        scores = compute_task_scores(likelihood, to_parameters, theta, _FINITE_DIFFERENCE_STEP)
        return sum_score_products(likelihood.design, scores, clustered)

    def compute_person_loglik(point: FloatArray) -> FloatArray:
        return likelihood.group_weight * likelihood.compute_group_loglik(to_parameters(point))

    scores = compute_jacobian(compute_person_loglik, theta, _FINITE_DIFFERENCE_STEP)
    return np.asarray(scores.T @ scores)


def _compute_newton_step(
    derivatives: LikelihoodDerivatives, theta: FloatArray, bounds: Bounds
) -> tuple[FloatArray, FloatArray]:
    """Return the Newton step within `bounds`, and the information's ascending eigenvalues.

    Both exclude the parameters at a bound whose gradient points outward.
    """
    min_step = bounds.lb - theta
    max_step = bounds.ub - theta
    step = np.zeros(len(theta))
    is_blocked_below = (min_step > -_BOUND_TOLERANCE) & (derivatives.gradient < 0)
    is_blocked_above = (max_step < _BOUND_TOLERANCE) & (derivatives.gradient > 0)
    is_free = ~(is_blocked_below | is_blocked_above)

    # Solve the quadratic model as bounded least squares. Absolute eigenvalues give an ascent
    # direction near a saddle point too.
    eigenvalues, eigenvectors = np.linalg.eigh(derivatives.information[np.ix_(is_free, is_free)])
    sqrt_eigenvalues = np.sqrt(np.maximum(abs(eigenvalues), _MIN_EIGENVALUE))
    target = derivatives.gradient[is_free] @ eigenvectors / sqrt_eigenvalues
    matrix = (eigenvectors * sqrt_eigenvalues).T
    step[is_free] = lsq_linear(matrix, target, (min_step[is_free], max_step[is_free]), "bvls").x
    return step, eigenvalues


def run_newton(
    evaluate: Callable[[FloatArray], LikelihoodDerivatives], theta: FloatArray, bounds: Bounds
) -> tuple[OptimizationResult, FloatArray, int]:
    """Maximize from `theta`. Return the result, the last step and the number of evaluations."""
    derivatives = evaluate(theta)
    pass_count = 1
    step_length = 1.0
    step, eigenvalues = _compute_newton_step(derivatives, theta, bounds)
    while True:
        converged = derivatives.gradient @ step < _CONVERGENCE_TOLERANCE
        if converged or pass_count >= MAX_DATA_PASSES:
            break

        trial_theta = np.clip(theta + step_length * step, bounds.lb, bounds.ub)
        trial_derivatives = evaluate(trial_theta)
        pass_count += 1
        min_loglik = derivatives.loglik - _LOGLIK_RELATIVE_TOLERANCE * abs(derivatives.loglik)
        if trial_derivatives.loglik > min_loglik:
            theta = trial_theta
            derivatives = trial_derivatives
            step_length = 1.0
            step, eigenvalues = _compute_newton_step(derivatives, theta, bounds)
        else:
            step_length /= 4

    diagnostics = diagnose_maximum(eigenvalues[0], converged=bool(converged))
    if not diagnostics:
        # The last step is too short to change the log-likelihood or the Hessian.
        theta = np.clip(theta + step, bounds.lb, bounds.ub)

    active_bounds = find_active_bounds(theta, bounds)
    factor = compute_constrained_covariance_factor(derivatives.information, active_bounds)
    return (
        OptimizationResult(theta, derivatives.loglik, factor, None, diagnostics, active_bounds),
        step,
        pass_count,
    )
