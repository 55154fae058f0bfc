"""Detect (quasi-)complete separation, and signs that contradict a term's mixing distribution.

Separation is detected by divergence of Newton's method on the unpenalized MNL likelihood, and a
contradicting sign by a Wald test.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.identification import find_selector_columns
from choicezoo.design.scaling import compute_prior_precision, compute_whitening_matrix
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.coefficient_transform import CoefficientTransform
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.labels import format_values
from choicezoo.utils.numerics import backtrack_step
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray

# Under separation, every Newton step adds about 1 to some utility, indefinitely. Otherwise the
# steps from the penalized mode vanish within a few iterations.
_MAX_NEWTON_ITERATIONS = 15
_MIN_DIVERGENT_STEP = 0.1  # in units of utility
_MAX_BACKTRACKING_STEPS = 20
_MIN_REPORTED_STEP_FRACTION = 0.05  # of the largest term's step
_MAX_REPORTED_TERMS = 8
_MIN_SIGN_VIOLATION_SE = 3.0  # in standard errors


def _find_divergent_step(likelihood: Likelihood) -> FloatArray | None:
    """Return the last Newton step (term,) if the coefficients diverge, and otherwise None."""

    def evaluate_step(
        start: LikelihoodParameters, step: FloatArray, length: float
    ) -> tuple[float, LikelihoodParameters]:
        trial = start._replace(coef=start.coef + length * step)
        return float(likelihood.compute_group_loglik(trial).sum()), trial

    unwhitening = np.linalg.inv(compute_whitening_matrix(likelihood.design))
    parameters = fit_penalized_mnl(likelihood).likelihood_parameters
    for _ in range(_MAX_NEWTON_ITERATIONS):
        gradient = likelihood.compute_gradient(parameters)
        information = likelihood.compute_information(parameters)[0, 0]
        information = unwhitening.T @ information @ unwhitening + 1e-12 * np.eye(len(unwhitening))
        step = unwhitening @ np.linalg.solve(information, gradient.coef[0, 0] @ unwhitening)
        if abs(step * likelihood.term_scale).max() < _MIN_DIVERGENT_STEP / 100:
            return None

        min_loglik = float(gradient.loglik.sum()) - 1e-9
        evaluate = partial(evaluate_step, parameters, step)
        _, parameters = backtrack_step(evaluate, min_loglik, _MAX_BACKTRACKING_STEPS)
    return step if abs(step * likelihood.term_scale).max() > _MIN_DIVERGENT_STEP else None


def find_rare_tags(encoder: FormulaEncoder, design: DesignMatrix) -> list[str]:
    """Return the rare indicators among the terms that a selector generates."""
    columns = find_selector_columns(encoder.utility, encoder.spec)
    if not columns:
        return []
    selector_terms = {encoder.spec.column_names[column] for column in columns}
    rare_terms = (design.terms[index] for index in design.robust_moments.rare_level_ranges)
    return [term for term in rare_terms if term in selector_terms]


def find_separated_tags(encoder: FormulaEncoder, design: DesignMatrix) -> list[str]:
    """Return those of `find_rare_tags` whose rare value is never or always chosen."""
    rare_tags = find_rare_tags(encoder, design)
    if not rare_tags or design.chosen is None:
        return []
    row_weight = design.weight[offsets_to_group_indices(design.task_offsets)]
    has_choice = design.chosen >= 0
    chosen_rows = (design.task_offsets[:-1] + design.chosen)[has_choice]
    offered, chosen = (
        np.bincount(design.unique_row_index[rows], row_weight[rows] > 0, design.unique_row_count)
        for rows in (slice(None), chosen_rows)
    )

    tags = []
    for index, value_range in design.robust_moments.rare_level_ranges.items():
        is_rare = abs(design.get_columns(index) - design.mean[index]) > value_range / 2
        if design.terms[index] in rare_tags and chosen @ is_rare in (0, offered @ is_rare):
            tags.append(design.terms[index])
    return tags


def detect_separation(likelihood: Likelihood, exempt_terms: Collection[str] = ()) -> Diagnostics:
    """Return a diagnostic if the MNL likelihood of these data has no finite maximum.

    Divergence in only `exempt_terms`, with or without the intercept, is not reported.
    """
    design = likelihood.design
    if not design.terms:
        return ()
    has_effects = design.lookups or design.group_effects
    if likelihood.is_panel or likelihood.nesting or likelihood.taste_count > 1 or has_effects:
        mnl_design = replace(design, lookups=None, group_effects=None) if has_effects else design
        likelihood = Likelihood.from_design(mnl_design, is_panel=False)
    if design.chosen is None:
        return ()
    step = _find_divergent_step(likelihood)
    if step is None:
        return ()

    step_size = abs(step * likelihood.term_scale)
    divergent_terms = [
        design.terms[index]
        for index in np.argsort(-step_size)
        if step_size[index] > _MIN_REPORTED_STEP_FRACTION * step_size.max()
    ]
    if any(term in exempt_terms for term in divergent_terms):
        divergent_terms = [term for term in divergent_terms if term not in exempt_terms]
        if set(divergent_terms) <= {INTERCEPT}:
            return ()
    term_names = format_values(divergent_terms, _MAX_REPORTED_TERMS)

    # A row's probability tends to 0 if its utility falls relative to the chosen row's.
    task_index = offsets_to_group_indices(design.task_offsets)
    utility_step = (design.matrix @ step)[design.unique_row_index]
    has_chosen_row = design.chosen >= 0
    chosen_row = design.task_offsets[:-1] + design.chosen
    chosen_utility_step = np.where(has_chosen_row, utility_step[chosen_row], 0)
    is_vanishing = utility_step < chosen_utility_step[task_index] - _MIN_DIVERGENT_STEP
    row_weights = (design.weight[task_index] * mask for mask in (is_vanishing, ~is_vanishing))
    has_vanishing_row, has_other_row = (
        np.bincount(design.alt, row_weight, len(design.alts)) > 0 for row_weight in row_weights
    )
    is_never_chosen = has_vanishing_row & ~has_other_row

    finding = "Some choices are predicted perfectly"
    remedy = "Remove or merge those terms"
    if is_never_chosen.any() and not design.is_binary:
        finding = f"Nobody ever chooses {format_values(design.alts[is_never_chosen])}"
        remedy = "Remove those alternatives' rows, merge them with others"
    diagnostic = Diagnostic.from_failure(
        "separation",
        f"{finding}, so the likelihood has no finite maximum in the coefficients of {term_names}, "
        "and only the prior bounds them.",
        f"{remedy}, or give them informative priors.",
    )
    return (diagnostic,)


def detect_sign_violations(design: DesignMatrix, transform: CoefficientTransform) -> Diagnostics:
    """Return a diagnostic for each term whose family excludes the sign of its MNL estimate."""
    if not len(transform.skewed_indices) or design.chosen is None:
        return ()

    mnl = fit_penalized_mnl(Likelihood.from_design(design, is_panel=False))
    prior_precision = compute_prior_precision(design)
    covariance = np.linalg.inv(mnl.information[0] + prior_precision)
    z_score = transform.sign * mnl.mean[0] / np.sqrt(np.diag(covariance))

    diagnostics = []
    for index, family in enumerate(transform.families):
        if index in transform.skewed_indices and z_score[index] < -_MIN_SIGN_VIOLATION_SE:
            opposite_family = family[1:] if family[0] == "-" else "-" + family
            diagnostics.append(
                Diagnostic.from_failure(
                    "sign",
                    f"A multinomial logit estimates the coefficient of {design.terms[index]!r} at "
                    f"{mnl.mean[0, index]:.3g}, but its family {family!r} forbids that sign.",
                    f"Give it the family {opposite_family!r} or 'normal' in random=.",
                )
            )
    return tuple(diagnostics)
