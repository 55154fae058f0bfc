"""Detect redundant components: segments or tastes that are empty or duplicates of others.

The tests use the population's mean coefficients and the resulting utilities, so they cost a few
passes over the data and do not depend on the units of the attributes. A deviation that a person's
tastes share is profiled out.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import log_softmax

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.diagnostics.profile_likelihood import DeviationProfile
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.problem import Problem
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

type _LoglikFunction = Callable[[LikelihoodParameters], float]

_MIN_EXPECTED_MEMBERS = 0.5
# A taste must have the highest utility in this fraction of its members' choices. The fraction is
# relative to its members, so that a rare taste is not penalized.
_MIN_BEST_TASTE_FRACTION = 0.02
_MAX_SAMPLED_CHOICES = 20_000  # enough to estimate that fraction
_MERGE_CANDIDATE_COUNT = 2  # the nearest larger components that a merge is tried with


def find_redundant_components(
    problem: Problem, populations: list[MixingDistribution]
) -> Diagnostics:
    """Return a diagnostic for each segment or taste that is empty or a duplicate."""
    component_dim = problem.component_dim
    likelihood = problem.likelihood
    if component_dim is None:
        return ()
    labels = problem.component_labels
    if len(labels) == 1:
        return ()

    coef, sd = np.mean([population.compute_utility_moments() for population in populations], axis=0)
    weight = np.mean([np.exp(population.log_weight) for population in populations], axis=0)
    structural = np.mean([population.structural_parameters for population in populations], axis=0)
    draw = LikelihoodParameters(coef[None], np.log(weight + TINY)[None], structural)

    compute_loglik: _LoglikFunction = partial(_compute_total_loglik, likelihood)
    person_draw = draw
    correlation = populations[0].component_correlation
    if correlation is not None:
        profile = DeviationProfile(likelihood, draw, sd[0] * np.sqrt(correlation))
        compute_loglik = profile.compute_loglik
        person_draw = profile.add_deviations(draw)

    incidence = problem.class_incidence
    class_probability = np.broadcast_to(
        np.exp(likelihood.condition_on_choices(person_draw).log_weight),
        (len(problem.design.persons), len(weight)),
    )
    person_weight = problem.design.person_weight
    weighted_sizes = person_weight @ class_probability @ incidence
    unweighted_sizes = class_probability[person_weight > 0].sum(axis=0) @ incidence

    verb = "holds" if problem.has_component_subsets else "belongs to"
    empty_finding = f"is empty: nobody {verb} it"
    findings = {
        int(component): empty_finding
        for component in np.flatnonzero(unweighted_sizes < _MIN_EXPECTED_MEMBERS)
    }
    if problem.has_component_subsets:
        for component in _find_inactive_tastes(likelihood, coef, class_probability):
            findings.setdefault(
                component,
                f"is empty: it is almost never the best {component_dim} for a chosen alternative",
            )

    size_order = [
        int(component)
        for component in np.argsort(-weighted_sizes, kind="stable")
        if component not in findings
    ]
    design_effects = _compute_design_effects(likelihood, class_probability @ incidence)
    penalty = _compute_bic_penalty(likelihood) * design_effects
    if correlation is not None:
        # These coefficients are shrunk toward each other, so BIC would reject real tastes. The
        # penalty is the expected gain from fitting noise with one more free taste.
        penalty[:] = max((coef.shape[1] + 1) / 2, np.log(likelihood.group_count))
    elif sd.any():
        split_gain = _estimate_split_gain(likelihood, draw, sd)
        penalty += split_gain * weighted_sizes / weighted_sizes.sum()

    merge_targets = _find_duplicates(
        likelihood.design, compute_loglik, draw, weighted_sizes, size_order, penalty
    )
    for component, target in merge_targets.items():
        findings[component] = (
            f"is a duplicate of {component_dim} {labels[target]}: merged, they fit about as well"
        )

    if likelihood.is_panel:  # otherwise everybody has every taste, so a merge equals a removal
        unmerged = [
            component
            for component in size_order[1:]
            if component not in merge_targets and component not in merge_targets.values()
        ]
        for component in _find_removable(compute_loglik, draw, incidence, unmerged, penalty):
            findings[component] = (
                f"is a duplicate of the other {component_dim}s: without it, they fit about as well"
            )
    return tuple(
        Diagnostic.from_failure(
            "redundant_components",
            f"{component_dim.capitalize()} {labels[component]} {finding}.",
            f"Fit fewer {component_dim}s.",
        )
        for component, finding in sorted(findings.items())
    )


def compute_best_taste_probabilities(
    utility: FloatArray, subset_probability: FloatArray, incidence: FloatArray
) -> FloatArray:
    """Return the probability (row, taste) that a taste has the highest utility in a person's set.

    `utility` is (row, taste), `subset_probability` is (row, subset), and `incidence`
    (subset, taste) marks the tastes in each subset.
    """
    best_probability = np.empty(utility.shape)
    row_indices = np.arange(len(utility))
    # In decreasing order of utility, a taste is the best in every remaining subset that has it.
    for taste_indices in np.argsort(-utility, axis=1, kind="stable").T:
        assigned = subset_probability * incidence.T[taste_indices]
        best_probability[row_indices, taste_indices] = assigned.sum(axis=1)
        subset_probability = subset_probability - assigned
    return best_probability


def _find_inactive_tastes(
    likelihood: Likelihood, coef: FloatArray, subset_probability: FloatArray
) -> list[int]:
    """Return the tastes that almost never give the highest utility to their members' choices."""
    design = likelihood.design
    incidence = likelihood.subset_membership
    assert design.chosen is not None
    tasks = np.flatnonzero((design.chosen >= 0) & (design.weight > 0))
    tasks = tasks[:: len(tasks) // _MAX_SAMPLED_CHOICES + 1]

    utility = design.get_rows(design.task_offsets[tasks] + design.chosen[tasks]) @ coef.T
    task_probability = subset_probability[design.person[tasks]]
    best_counts = design.weight[tasks] @ compute_best_taste_probabilities(
        utility, task_probability, incidence
    )
    member_counts = design.weight[tasks] @ task_probability @ incidence
    is_inactive = best_counts < _MIN_BEST_TASTE_FRACTION * member_counts
    return [int(taste) for taste in np.flatnonzero(is_inactive)]


def _compute_total_loglik(likelihood: Likelihood, draw: LikelihoodParameters) -> float:
    return float(likelihood.group_weight @ likelihood.compute_gradient(draw).loglik)


def _compute_bic_penalty(likelihood: Likelihood) -> float:
    """Return the gain in log-likelihood that BIC requires of one more component."""
    design = likelihood.design
    if likelihood.is_panel:
        sample_size = float(np.count_nonzero(design.person_weight))
    else:
        sample_size = float(design.weight.sum())
    return float((len(design.terms) + 1) * max(np.log(sample_size) / 2, 1))


def _compute_design_effects(likelihood: Likelihood, membership: FloatArray) -> FloatArray:
    """Return the factor by which survey weights scale each component's log-likelihood gains.

    It is the weighted mean weight of the component's members, so it is below 1 for an oversampled
    segment. `membership` has the shape (person, component).
    """
    design = likelihood.design
    if not design.has_survey_weights:
        return np.ones(membership.shape[1])
    weight = design.person_weight
    if not likelihood.is_panel:  # weights are by task, and every task has every taste
        return np.full(membership.shape[1], design.weight @ design.weight / design.weight.sum())
    return np.asarray(weight**2 @ membership**2 / (weight @ membership**2 + TINY))


def _estimate_split_gain(
    likelihood: Likelihood, draw: LikelihoodParameters, sd: FloatArray
) -> float:
    """Estimate the log-likelihood that splitting each component gains from heterogeneity within it.

    Ignoring the persons' deviations loses about as much log-likelihood as adding random deviations
    does. A split recovers only the fraction of that loss along the first principal direction.
    """
    noise = sd * np.random.default_rng(0).standard_normal((likelihood.group_count, *sd.shape))
    perturbed_logliks = [
        _compute_total_loglik(likelihood, draw._replace(coef=draw.coef + deviation))
        for deviation in (noise, -noise)
    ]
    rms_sd = np.sqrt(np.mean(sd**2, axis=0))
    variances = np.linalg.eigvalsh(likelihood.design.robust_moments.gram * np.outer(rms_sd, rms_sd))
    principal_fraction = variances[-1] / (variances.sum() + TINY)
    loglik_loss = max(_compute_total_loglik(likelihood, draw) - np.mean(perturbed_logliks), 0)
    return float(loglik_loss * principal_fraction)


def _find_duplicates(
    design: DesignMatrix,
    compute_loglik: _LoglikFunction,
    draw: LikelihoodParameters,
    sizes: FloatArray,
    size_order: list[int],
    penalty: FloatArray,
) -> dict[int, int]:
    """Map each component to a larger one that it merges with at a loss below its `penalty`.

    `size_order` lists the components to test, from the largest.
    """
    coef = draw.coef[0]
    unmerged_loglik = compute_loglik(draw)

    def can_merge(pair: list[int]) -> bool:
        merged_coef = coef.copy()
        # A tiny segment's coefficients can be extreme and distort the average, so those of the
        # larger component are tried too.
        for candidate in (np.average(coef[pair], axis=0, weights=sizes[pair]), coef[pair[1]]):
            merged_coef[pair] = candidate
            merged_loglik = compute_loglik(draw._replace(coef=merged_coef[None]))
            if unmerged_loglik - merged_loglik < penalty[pair[0]]:
                return True
        return False

    merge_targets: dict[int, int] = {}
    for rank, component in enumerate(size_order):
        targets = [target for target in size_order[:rank] if target not in merge_targets]
        targets.sort(
            key=lambda target: _compute_utility_distance(design, coef[component] - coef[target])
        )
        for target in targets[:_MERGE_CANDIDATE_COUNT]:
            if can_merge([component, target]):
                merge_targets[component] = target
                break
    return merge_targets


def _find_removable(
    compute_loglik: _LoglikFunction,
    draw: LikelihoodParameters,
    incidence: FloatArray,
    size_order: list[int],
    penalty: FloatArray,
) -> list[int]:
    """Return the components that can be removed in turn, from the smallest, at a small loss."""
    current_loglik = compute_loglik(draw)
    removed = []
    for component in reversed(size_order):
        has_component = incidence[:, component] > 0
        log_weight = log_softmax(np.where(has_component, -np.inf, draw.log_weight), axis=1)
        reduced_draw = draw._replace(log_weight=log_weight)
        reduced_loglik = compute_loglik(reduced_draw)
        if current_loglik - reduced_loglik < penalty[component]:
            draw = reduced_draw
            current_loglik = reduced_loglik
            removed.append(component)
    return removed


def _compute_utility_distance(design: DesignMatrix, coef_difference: FloatArray) -> float:
    """Return the mean squared difference in utility between two coefficient vectors.

    For choice sets, the Gram matrix omits the tastes' utility levels, so they are added here.
    """
    has_level = INTERCEPT in design.terms and not design.has_zero_utility_option
    level_difference = coef_difference @ design.robust_moments.mean if has_level else 0.0
    return float(
        coef_difference @ design.robust_moments.gram @ coef_difference + level_difference**2
    )
