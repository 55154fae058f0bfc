"""Laplace EM: expectation-maximization over latent components and individual-level coefficients.

The E-step computes each person's posterior over the components (segments or taste subsets), and
integrates out their coefficients by the Laplace approximation. It applies to every model without
nests: as the pilot for NUTS, as the search for segments, and as the multi-taste `laplace` estimate.
The default normal prior on the coefficients keeps the estimate finite.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.matrix_operations import count_nonzeros_per_row
from choicezoo.design.scaling import compute_prior_precision, compute_whitening_matrix
from choicezoo.estimation.laplace_em.m_step import (
    CovariateRegression,
    backtrack_update,
    compute_laplace_correction,
    compute_prior_penalty,
    update_population_moments,
)
from choicezoo.estimation.local_optima import LocalOptimum
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodGradient, LikelihoodParameters
from choicezoo.utils.typing import BoolArray, FloatArray

# The M-step for the components: from the posterior (person, component) to the log prior weights.
type LogWeightUpdate = Callable[[FloatArray], FloatArray]

_MIN_PRECISION_RATIO = 2.0  # a typical person's data precision over the population precision
_MIN_ROWS_PER_PERSON = 12  # with fewer, a person's log-likelihood is far from quadratic
_MAX_SAMPLED_PERSONS = 200  # from whom the precision ratio is estimated
_MAX_CONVERGED_SD_GROWTH = 1.01  # as a factor per iteration
_MIN_SD = 1e-3  # in units of utility
_REQUIRED_CONVERGED_ITERATIONS = 2  # consecutive


@dataclass(frozen=True, eq=False)
class EMResult:
    """Local optimum of Laplace EM. The axis k is a segment or a taste.

    Near their mode, a person's log-likelihood is approximately h'b - b'Hb / 2 in their
    coefficients b. Without random coefficients, the person axis of H and h has length 1.
    """

    mean: FloatArray  # (k, term)
    sd: FloatArray  # (k, term)
    likelihood_parameters: LikelihoodParameters  # has the persons' modes if any `sd` is above 0
    posterior: FloatArray  # (person, component), times survey weights normalized to a mean of 1
    objective: float  # `loglik` plus the log prior of `mean`
    loglik: float  # with the individual-level coefficients integrated out
    information: FloatArray  # (k, term, term), about `mean`
    negative_hessian: FloatArray  # H (person, k, term, term)
    linear_term: FloatArray  # h (person, k, term)
    converged: bool
    covariate_effects: FloatArray | None  # (k, term, covariate)
    # (group,), weighted, and conditional on any individual-level coefficients.
    group_loglik: FloatArray

    @property
    def optimum(self) -> LocalOptimum:
        """The summary by which local optima are compared."""
        return LocalOptimum(self.objective, self.group_loglik)

    def compute_random_quadratics(self) -> tuple[FloatArray, FloatArray]:
        """Return each person's H and h in the random terms, given the fixed terms' estimates."""
        random_indices = np.flatnonzero(self.sd[0])
        fixed_coef = np.where(self.sd > 0, 0, self.mean)
        linear_term = self.linear_term - np.matvec(self.negative_hessian, fixed_coef)
        negative_hessian = self.negative_hessian[..., random_indices[:, None], random_indices]
        return negative_hessian, linear_term[..., random_indices]

    def compute_informative_quadratics(
        self, design: DesignMatrix
    ) -> tuple[FloatArray, FloatArray] | None:
        """Return `compute_random_quadratics()` if whitening each person is worth its cost.

        That cost grows as the cube of the number of random terms. Otherwise return None.
        """
        rows_per_person = len(design.unique_row_index) / len(design.persons)
        operations_per_row = count_nonzeros_per_row(design.matrix) + 10
        random_count = np.count_nonzero(self.sd[0])
        relative_cost = random_count**3 / (8 * rows_per_person * operations_per_row)
        # The survey-weighted posterior always needs the quadratics.
        if design.has_survey_weights or (
            relative_cost <= 1 and rows_per_person >= _MIN_ROWS_PER_PERSON
        ):
            return self.compute_random_quadratics()

        sampled_hessians = self.negative_hessian[
            :: len(self.negative_hessian) // _MAX_SAMPLED_PERSONS + 1
        ]
        relative_precision = sampled_hessians * self.sd[:, None] * self.sd[..., None]
        max_eigenvalue = np.linalg.eigvalsh(relative_precision)[..., -1]
        precision_ratio = np.quantile(max_eigenvalue.max(axis=1), 0.75)
        is_informative = precision_ratio > _MIN_PRECISION_RATIO * max(relative_cost, 1) ** 2
        return self.compute_random_quadratics() if is_informative else None


def draw_random_starts(
    likelihood: Likelihood, mean: FloatArray, component_count: int, rng: np.random.Generator
) -> FloatArray:
    """Draw coefficients (component, term) about one unit of utility away from `mean` (term,)."""
    noise = rng.standard_normal((len(mean), component_count)) / np.sqrt(len(mean))
    return np.asarray(mean + np.linalg.solve(compute_whitening_matrix(likelihood.design), noise).T)


def run_laplace_em(
    likelihood: Likelihood,
    start: LikelihoodParameters,
    *,
    sd: FloatArray | None = None,
    covariate_mask: BoolArray | None = None,
    update_log_weights: LogWeightUpdate | None = None,
    max_iterations: int = 200,
    tolerance: float = 1e-3,
) -> EMResult:
    """Maximize the Laplace approximation to the penalized marginal likelihood.

    The objective is loglik(modes) + log prior(modes, mean) - sum(log det(I + S H S)) / 2, where
    S = diag(sd) and the sum is over persons.

    Parameters
    ----------
    start
        Initial values, whose coefficients (1, k, term) all persons share.
    sd
        Initial standard deviations (k, term). Without them, the coefficients stay shared.
    covariate_mask
        (term, covariate): which means depend on which person covariates.
    update_log_weights
        The M-step for the component weights. Without it, they stay as in `start`.
    tolerance
        The change in the objective below which an iteration counts as converged.
    """
    prior_precision = compute_prior_precision(likelihood.design)
    mean = start.coef[0]
    parameters = start
    sd = np.zeros_like(mean) if sd is None else sd
    min_sd = np.where(sd > 0, _MIN_SD / likelihood.design.term_scale, 0)

    # Shared coefficients are treated as those of one person, whose quadratic is the weighted sum.
    weight: FloatArray = np.ones(1)
    if sd.any():
        parameters = parameters._replace(
            coef=np.repeat(parameters.coef, likelihood.group_count, axis=0)
        )
        weight = likelihood.group_weight
    mean_weight = likelihood.group_weight.mean()

    regression = None
    covariates = likelihood.design.person_covariates.covariates
    if covariate_mask is not None and covariate_mask.any():
        covariate_sd = likelihood.design.person_covariates.covariate_sd
        regressors = np.column_stack([np.ones(len(covariates)), covariates / covariate_sd])
        regression = CovariateRegression(
            regressors, np.vstack([np.ones(len(covariate_mask), bool), covariate_mask.T])
        )
        # `mean` becomes (regressor, k, term), with all covariate effects at 0.
        mean = np.eye(regressors.shape[1])[0, :, None, None] * mean

    # These closures read `sd` and `parameters` of the current iteration.
    def compute_penalty(coef: FloatArray, mean: FloatArray) -> float:
        assert sd is not None
        return compute_prior_penalty(coef, mean, sd, prior_precision, weight, regression)

    def evaluate_loglik(coef: FloatArray) -> tuple[float, LikelihoodGradient]:
        trial_gradient = likelihood.compute_weighted_gradient(parameters._replace(coef=coef))
        return float(trial_gradient.loglik.sum()), trial_gradient

    gradient = likelihood.compute_weighted_gradient(parameters)
    previous_objective = -np.inf
    converged_iteration_count = 0
    for remaining_iterations in range(max_iterations, -1, -1):
        # Expand each person's log-likelihood to second order, and solve the quadratic model.
        if sd.any():
            negative_hessian = likelihood.compute_information(parameters)
        else:
            negative_hessian = likelihood.compute_weighted_information(parameters)
        unweighted_gradient = gradient.coef / np.where(weight > 0, weight, 1)[:, None, None]
        linear_term = unweighted_gradient + np.matvec(negative_hessian, parameters.coef)
        update = update_population_moments(
            negative_hessian, linear_term, sd, prior_precision, weight, regression
        )

        log_joint = float(gradient.loglik.sum()) - compute_penalty(parameters.coef, mean)
        objective = log_joint - compute_laplace_correction(negative_hessian, sd, weight)

        # A small standard deviation barely moves the objective, even if it has far to grow.
        is_stable = (
            abs(objective - previous_objective) < tolerance
            and (update.sd <= _MAX_CONVERGED_SD_GROWTH * sd).all()
        )
        converged_iteration_count = converged_iteration_count + 1 if is_stable else 0
        previous_objective = objective
        if converged_iteration_count == _REQUIRED_CONVERGED_ITERATIONS or not remaining_iterations:
            break

        if update_log_weights is not None:
            log_weight = update_log_weights(gradient.posterior / mean_weight)
            parameters = parameters._replace(log_weight=log_weight)
        _, (mean, coef, gradient) = backtrack_update(
            evaluate_loglik,
            compute_penalty,
            log_joint,
            mean,
            parameters.coef,
            update,
            likelihood.term_scale,
            regression,
        )
        parameters = parameters._replace(coef=coef)

        # In the first two iterations, the expansion points are too far from the modes.
        if remaining_iterations < max_iterations - 1:
            sd = np.maximum(update.sd, min_sd)

    loglik = objective + float((mean * np.matvec(prior_precision, mean)).sum()) / 2
    covariate_effects = None
    if regression is not None:
        covariate_effects = np.moveaxis(mean[1:], 0, -1) / covariate_sd
        mean = mean[0]
    return EMResult(
        mean,
        sd,
        parameters,
        gradient.posterior / mean_weight,
        objective,
        loglik,
        update.information,
        negative_hessian,
        linear_term,
        converged_iteration_count == _REQUIRED_CONVERGED_ITERATIONS,
        covariate_effects,
        gradient.loglik,
    )


def fit_penalized_mnl(likelihood: Likelihood) -> EMResult:
    """Return the posterior mode of a multinomial logit, ignoring any tastes or nests."""
    if likelihood.taste_count > 1 or likelihood.nesting is not None:
        likelihood = Likelihood.from_design(likelihood.design, is_panel=False)
    start = LikelihoodParameters(np.zeros((1, 1, len(likelihood.design.terms))))
    return run_laplace_em(likelihood, start, tolerance=1e-8)
