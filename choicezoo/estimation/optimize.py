"""Maximize a smooth log-likelihood by L-BFGS-B, with standard errors from the observed information.

Callers pass dimensionless parameters, so one step size and one tolerance suit them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import Bounds, minimize

from choicezoo.design.scaling import PRIOR_SD
from choicezoo.estimation.point_estimate import PointEstimate, compute_standard_errors
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.numerics import compute_jacobians
from choicezoo.utils.typing import FloatArray, IntArray

# Returns the value, as a scalar or by person, and the gradient of its sum.
type ObjectiveFunction = Callable[[FloatArray], tuple[Any, FloatArray]]

NOT_CONVERGED = Diagnostic.from_failure(
    "optimizer",
    "The optimizer did not converge to a maximum.",
    "Try another seed or a simpler model.",
)
SINGULAR_HESSIAN = Diagnostic.from_failure(
    "singular_hessian",
    "The likelihood is flat in some direction (a singular Hessian), so the parameters with very "
    "large standard errors are not identified. A term may predict the choices perfectly, or the "
    "model may be larger than the data can support.",
    "Simplify it, or rely on the posterior.",
)
# A standard error this large, in units of utility, means no finite maximum.
MAX_STANDARD_ERROR = 50.0

_FINITE_DIFFERENCE_STEP = 1e-5
_BOUND_TOLERANCE = 1e-10
_MIN_EIGENVALUE = 1e-12
_MAX_NEWTON_STEP_SE = 0.05  # at convergence, in standard errors


@dataclass(frozen=True, eq=False)
class OptimizationResult:
    """Maximizer of an objective, and its asymptotic covariance."""

    theta: FloatArray  # (parameter,)
    value: float  # of the objective
    # F (parameter, direction) with covariance F F', fixing any parameter at a bound.
    covariance_factor: FloatArray
    scores: FloatArray | None  # (person, parameter)
    diagnostics: Diagnostics
    # By parameter: -1 or 1 at its lower or upper bound, else 0.
    active_bounds: IntArray | None = None

    def to_point_estimate(
        self,
        method: str,
        to_params: Callable[[FloatArray], ParameterDict],
        conditional_parameters: LikelihoodParameters,
        diagnostics: Diagnostics,
    ) -> PointEstimate:
        """Return the estimate `to_params(theta)`, with standard errors by the delta method."""
        params = to_params(self.theta)
        jacobians = compute_jacobians(
            lambda theta: to_params(theta).values(), self.theta, _FINITE_DIFFERENCE_STEP
        )
        factor: ParameterDict = {
            name: np.ascontiguousarray(jacobian) @ self.covariance_factor
            for name, jacobian in zip(params, jacobians, strict=True)
        }

        scores = None if self.scores is None else self.scores @ self.covariance_factor
        estimate = PointEstimate(
            method,
            params,
            compute_standard_errors(factor),
            self.value,
            conditional_parameters,
            diagnostics + self.diagnostics,
        )
        estimate = replace(
            estimate, parameter_count=len(self.theta), covariance_factor=factor, scores=scores
        )
        return replace(estimate, active_bounds=self.active_bounds)


def add_gaussian_prior(objective: ObjectiveFunction, parameter_slice: slice) -> ObjectiveFunction:
    """Return `objective` plus the log density of Normal(0, PRIOR_SD) on `parameter_slice`."""

    def compute_log_posterior(theta: FloatArray) -> tuple[float, FloatArray]:
        value, gradient = objective(theta)
        z = np.zeros(len(theta))
        z[parameter_slice] = theta[parameter_slice] / PRIOR_SD
        return float(np.sum(value) - z @ z / 2), gradient - z / PRIOR_SD

    return compute_log_posterior


def run_lbfgs(
    objective: ObjectiveFunction,
    start: FloatArray,
    *,
    bounds: Bounds | None = None,
    preconditioner: FloatArray | None = None,
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
    history_size: int = 30,
) -> tuple[FloatArray, float]:
    """Maximize `objective` by L-BFGS-B, and return the maximizer and the maximum.

    With a `preconditioner` F, where F F' approximates the covariance, the search is over u in
    theta = start + F u. `bounds` and the gradient `tolerance` then apply to u.
    """

    def to_theta(u: FloatArray) -> FloatArray:
        return u if preconditioner is None else start + preconditioner @ u

    def compute_loss(u: FloatArray) -> tuple[float, FloatArray]:
        value, gradient = objective(to_theta(u))
        return -np.sum(value), -(gradient if preconditioner is None else gradient @ preconditioner)

    options = {"ftol": 1e-14, "gtol": tolerance, "maxiter": max_iterations, "maxcor": history_size}
    initial_u = start if preconditioner is None else np.zeros_like(start)
    result = minimize(
        compute_loss, initial_u, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return to_theta(result.x), -float(result.fun)


def _compute_information_and_scores(
    objective: ObjectiveFunction, theta: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the negative Hessian and the scores, by forward differences.

    The scores are (person, parameter) if the objective's value is by person, and else (parameter,).
    """

    def evaluate(point: FloatArray) -> tuple[Any, FloatArray]:
        value, gradient = objective(point)
        return value, -gradient

    scores, information = compute_jacobians(
        evaluate, theta, 0.1 * _FINITE_DIFFERENCE_STEP, central=False
    )
    return (information.T + information) / 2, scores


def compute_observed_information(objective: ObjectiveFunction, theta: FloatArray) -> FloatArray:
    """Return the negative Hessian at `theta`, by forward differences of the gradient."""
    return _compute_information_and_scores(objective, theta)[0]


def compute_covariance_factor(information_matrix: FloatArray, min_eigenvalue: float) -> FloatArray:
    """Return F with F F' = inv(information_matrix).

    The eigenvalues are first replaced by max(abs(eigenvalue), min_eigenvalue).
    """
    eigenvalues, eigenvectors = np.linalg.eigh(information_matrix)
    return np.asarray(eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), min_eigenvalue)))


def find_active_bounds(theta: FloatArray, bounds: Bounds) -> IntArray:
    """Return -1 for each parameter at its lower bound, 1 at its upper bound, and otherwise 0."""
    is_at_lower = theta <= bounds.lb + _BOUND_TOLERANCE
    is_at_upper = theta >= bounds.ub - _BOUND_TOLERANCE
    return np.select([is_at_lower, is_at_upper], [-1, 1], 0)


def compute_constrained_covariance_factor(
    information_matrix: FloatArray, active_bounds: IntArray
) -> FloatArray:
    """Return a covariance factor (parameter, direction) with the parameters at a bound fixed."""
    is_free = active_bounds == 0
    factor = np.zeros((len(is_free), is_free.sum()))
    factor[is_free] = compute_covariance_factor(
        information_matrix[np.ix_(is_free, is_free)], _MIN_EIGENVALUE
    )
    return factor


def diagnose_maximum(min_eigenvalue: float, *, converged: bool) -> Diagnostics:
    """Diagnose a singular Hessian or else non-convergence.

    `min_eigenvalue` is the lowest eigenvalue of the information in the free parameters.
    """
    if min_eigenvalue < MAX_STANDARD_ERROR**-2:
        return (SINGULAR_HESSIAN,)
    return () if converged else (NOT_CONVERGED,)


def maximize_likelihood(
    objective: ObjectiveFunction,
    start: FloatArray,
    *,
    bounds: Bounds | None = None,
    preconditioner: FloatArray | None = None,
    tolerance: float = 1e-6,
    adjust_hessian_point: Callable[[FloatArray], FloatArray] = lambda theta: theta,
    compute_information: Callable[[FloatArray], FloatArray] | None = None,
) -> OptimizationResult:
    """Run L-BFGS-B, compute the covariance, and diagnose a singular Hessian or non-convergence.

    `adjust_hessian_point` moves the maximizer off any cusp before the Hessian is differenced.
    `compute_information` gives the exact negative Hessian of an objective with a scalar value.
    """
    theta, value = run_lbfgs(
        objective, start, bounds=bounds, preconditioner=preconditioner, tolerance=tolerance
    )
    gradient = objective(theta)[1]
    if compute_information is None:
        information_matrix, scores = _compute_information_and_scores(
            objective, adjust_hessian_point(theta)
        )
    else:
        information_matrix = compute_information(theta)
        scores = gradient

    active_bounds = find_active_bounds(theta, Bounds() if bounds is None else bounds)
    is_free = active_bounds == 0
    factor = compute_constrained_covariance_factor(information_matrix, active_bounds)

    min_eigenvalue = np.linalg.eigvalsh(information_matrix[np.ix_(is_free, is_free)])[0]
    has_long_step = abs(gradient @ factor).max() > _MAX_NEWTON_STEP_SE
    diagnostics = diagnose_maximum(min_eigenvalue, converged=not has_long_step)

    person_scores = scores if scores.ndim > 1 else None
    return OptimizationResult(theta, value, factor, person_scores, diagnostics, active_bounds)
