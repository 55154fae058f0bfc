"""Multi-start Laplace EM for the multi-taste model, whose components are subsets of tastes.

A person has each taste independently with its `membership` probability, conditional on having at
least one. A taste's `share` is the resulting fraction of persons who have it.
"""

from typing import Any

import numpy as np
from scipy.optimize import brentq

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.laplace_em.em import (
    EMResult,
    draw_random_starts,
    fit_penalized_mnl,
    run_laplace_em,
)
from choicezoo.estimation.local_optima import has_repeated_optimum, select_distinct_optima
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba.smooth_maximum import (
    build_full_subset_log_weights,
    build_subset_membership,
)
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.executors import map_starts
from choicezoo.utils.typing import BoolArray, FloatArray

UNREPLICATED_TASTE_OPTIMUM = Diagnostic.from_failure(
    "starts",
    "No two of {} starts reached the same optimum, so there may be better tastes than these.",
    "Try another seed, or fit fewer tastes.",
)
# Runs whose log-likelihoods are closer count as reaching the same optimum.
SAME_OPTIMUM_LOGLIK_GAP = 2.0
MIN_MODE_DISTANCE_SE = 10.0  # between distinct optima, which the search locates only approximately

_MAX_WARMUP_TEMPERATURE = 0.25
_MAX_WARMUP_ITERATIONS = 10
_MAX_SEARCH_ITERATIONS = 40
_SEARCH_TOLERANCE = 0.1
_MAX_TRIAL_ITERATIONS = 8
_MAX_TRIAL_COUNT = 4
# A trial is dropped if it trails the best by this gap plus this fraction of the best objective.
_MAX_TRIAL_LOGLIK_GAP = 10
_MAX_TRIAL_RELATIVE_GAP = 0.005
_INITIAL_SD = 0.2  # in units of utility
_MIN_NONEMPTY_PROBABILITY = 1e-6


def compute_subset_weights(membership: Any, xp: Any = np) -> tuple[Any, Any]:
    """Return the log probabilities (subset,) and the shares (taste,), given a nonempty subset.

    `membership` is (taste,), and `xp` is NumPy or `pytensor.tensor`.
    """
    log_included = xp.log(membership)
    log_excluded = xp.log1p(-membership)
    taste_count = membership.type.shape[0] if xp is not np else len(membership)
    indicators = build_subset_membership(taste_count)
    nonempty_probability = -xp.expm1(log_excluded.sum())
    log_probability = xp.where(indicators > 0, log_included, log_excluded).sum(axis=1)
    return log_probability - xp.log(nonempty_probability), membership / nonempty_probability


def convert_share_to_membership(share: FloatArray) -> FloatArray:
    """Solve share = membership / P(nonempty subset) for `membership` (taste,)."""
    share = np.clip(share, 1e-6, 1 - 1e-6)

    def compute_residual(nonempty_probability: float) -> float:
        implied_probability = -np.expm1(np.log1p(-nonempty_probability * share).sum())
        return float(implied_probability / nonempty_probability - 1)

    # If every person has a single taste, the memberships tend to 0.
    lower_bound = _MIN_NONEMPTY_PROBABILITY
    has_solution = compute_residual(lower_bound) > 0
    return share * (brentq(compute_residual, lower_bound, 1) if has_solution else lower_bound)


def count_choices_by_taste(design: DesignMatrix, coef: FloatArray) -> FloatArray:
    """Return the weighted number of choices (taste,) in which each taste has the highest utility.

    `coef` is (taste, term), and the utilities are those of the chosen alternative.
    """
    assert design.chosen is not None
    has_chosen_row = design.chosen >= 0
    chosen_rows = design.unique_row_index[
        (design.task_offsets[:-1] + design.chosen)[has_chosen_row]
    ]
    best_taste = (design.matrix @ coef.T).argmax(axis=1)[chosen_rows]
    return np.bincount(best_taste, design.weight[has_chosen_row], len(coef))


def create_taste_membership_model(likelihood: Likelihood) -> MembershipModel:
    """Create the membership model over the taste subsets of `likelihood`."""
    return MembershipModel(
        likelihood.design.person_covariates, likelihood.subset_membership, exclusive=False
    )


def _run_subset_em(
    likelihood: Likelihood,
    start: LikelihoodParameters,
    max_iterations: int,
    tolerance: float,
    sd: FloatArray | None = None,
    covariate_mask: BoolArray | None = None,
) -> EMResult:
    """Run Laplace EM, updating the subsets' weights only if the data are a panel."""

    def update_shared_log_weights(posterior: FloatArray) -> FloatArray:
        share = posterior.mean(axis=0) @ likelihood.subset_membership
        return np.asarray(compute_subset_weights(convert_share_to_membership(share))[0][None])

    membership = create_taste_membership_model(likelihood)
    update_weights = (
        membership.update_log_weights if membership.has_covariates else update_shared_log_weights
    )
    return run_laplace_em(
        likelihood,
        start,
        sd=sd,
        covariate_mask=covariate_mask,
        update_log_weights=update_weights if likelihood.is_panel else None,
        max_iterations=max_iterations,
        tolerance=tolerance,
    )


def run_taste_em(
    likelihood: Likelihood,
    start: LikelihoodParameters,
    max_iterations: int,
    covariate_mask: BoolArray,
) -> EMResult:
    """Run EM from the shared coefficients in `start`, with individual-level ones in a panel."""
    initial_sd = _INITIAL_SD if likelihood.is_panel else 0.0
    sd = np.tile(initial_sd / likelihood.design.term_scale, (likelihood.taste_count, 1))
    return _run_subset_em(
        likelihood, start, max_iterations, tolerance=0.02, sd=sd, covariate_mask=covariate_mask
    )


def resume_taste_em(
    likelihood: Likelihood, mode: EMResult, max_iterations: int, covariate_mask: BoolArray
) -> EMResult:
    """Run EM on `likelihood` from the population parameters of `mode`."""
    start = mode.likelihood_parameters._replace(coef=mode.mean[None])
    return _run_subset_em(
        likelihood, start, max_iterations, tolerance=0.02, sd=mode.sd, covariate_mask=covariate_mask
    )


def search_tastes(
    likelihood: Likelihood, temperature: float, start_count: int, rng: np.random.Generator
) -> tuple[list[EMResult], Diagnostics]:
    """Return the distinct optima with shared coefficients, best first, and any diagnostic."""
    taste_count = likelihood.taste_count
    structural_parameters = np.array([temperature], float)
    if likelihood.is_panel:
        log_prior = compute_subset_weights(np.full(taste_count, 0.5))[0]
    else:
        log_prior = build_full_subset_log_weights(taste_count)

    def run_search(start: tuple[bool, FloatArray]) -> EMResult:
        use_warmup, start_coef = start
        coef = start_coef[None]
        if use_warmup:
            full_subset_log_weight = np.where(
                likelihood.subset_membership.all(axis=1), 0.0, -np.inf
            )[None]
            warmup_temperature = np.minimum(structural_parameters, _MAX_WARMUP_TEMPERATURE)
            warmup_start = LikelihoodParameters(coef, full_subset_log_weight, warmup_temperature)
            coef = run_laplace_em(
                likelihood,
                warmup_start,
                max_iterations=_MAX_WARMUP_ITERATIONS,
                tolerance=_SEARCH_TOLERANCE,
            ).likelihood_parameters.coef
        parameters = LikelihoodParameters(coef, log_prior[None], structural_parameters)
        return _run_subset_em(likelihood, parameters, _MAX_SEARCH_ITERATIONS, _SEARCH_TOLERANCE)

    # If persons are assigned to subsets too early, each ends with one average of their tastes. So
    # half of the starts have a warm-up, at a low temperature, in which everyone has every taste.
    mnl_coef = fit_penalized_mnl(likelihood).mean[0]
    starts = [
        (i % 2 == 0, draw_random_starts(likelihood, mnl_coef, taste_count, rng))
        for i in range(start_count)
    ]
    modes = map_starts(run_search, starts)
    modes.sort(key=lambda mode: -mode.objective)

    # Optima with equal objectives may still be far apart.
    distant_indices = select_distinct_optima([mode.optimum for mode in modes], MIN_MODE_DISTANCE_SE)
    objectives = [mode.objective for mode in modes]
    is_lower = -np.diff(objectives, prepend=np.inf) > SAME_OPTIMUM_LOGLIK_GAP
    distinct_modes = [mode for i, mode in enumerate(modes) if is_lower[i] or i in distant_indices]
    if not has_repeated_optimum(objectives, SAME_OPTIMUM_LOGLIK_GAP):
        return distinct_modes, (UNREPLICATED_TASTE_OPTIMUM.format_finding(start_count),)
    return distinct_modes, ()


def find_taste_modes(
    likelihood: Likelihood,
    temperature: float,
    start_count: int,
    max_iterations: int,
    covariate_mask: BoolArray,
    rng: np.random.Generator,
) -> tuple[list[EMResult], Diagnostics]:
    """Refine the best few optima with individual-level coefficients, and return them, best first.

    Optima that are far below the best after a short trial run are dropped.
    """
    modes, diagnostics = search_tastes(likelihood, temperature, start_count, rng)
    starts = [mode.likelihood_parameters for mode in modes[:_MAX_TRIAL_COUNT]]

    def run_trial(start: LikelihoodParameters) -> float:
        return run_taste_em(likelihood, start, _MAX_TRIAL_ITERATIONS, covariate_mask).objective

    if len(starts) > 1:
        objectives = map_starts(run_trial, starts)
        best_objective = max(objectives)
        min_objective = (
            best_objective - _MAX_TRIAL_LOGLIK_GAP - _MAX_TRIAL_RELATIVE_GAP * abs(best_objective)
        )
        starts = [
            start
            for start, objective in zip(starts, objectives, strict=True)
            if objective > min_objective
        ]

    refined_modes = map_starts(
        lambda start: run_taste_em(likelihood, start, max_iterations, covariate_mask), starts
    )
    return sorted(refined_modes, key=lambda mode: -mode.objective), diagnostics
