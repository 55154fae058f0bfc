"""Detect item popularity that no function of the attributes explains, which needs item effects.

A linear logit is not enough for that test, because tastes and other heterogeneity make popularity
nonlinear in the attributes. So the residuals come from `popularity_regression`. Their variance is
estimated from products of different persons' residuals, which is robust to repeated choices and to
weights.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning as ClusteringWarning

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.matrix_operations import to_dense
from choicezoo.diagnostics import popularity_regression as regression
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.problem.problem import Problem
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

# A finding needs an estimated SD above the first value, and significantly above the second. Both
# are in units of utility, and allow for the regression's approximation error.
_MIN_REPORTED_SD = 0.17
_NULL_SD = 0.1
_MIN_Z_SCORE = 4.5

_MIN_RESIDUAL_ITEMS = 20  # beyond the number of regressors
_MIN_COMPETITOR_COUNT = 20  # with fewer, an item's share depends on which items it meets
_MAX_ITEM_COUNT = 4000
_MAX_CLUSTER_COUNT = 12
_MIN_CLUSTER_PERSONS = 10
_MIN_CHOICES_PER_PERSON = 3  # on average, for clustering
_CLUSTER_DIMENSION_COUNT = 6
# Each nonlinear fit has at most this many parameters per item in its units, and this many units.
_UNIT_LIMITS = (0.5, 5), (0.9, 10)
_MIN_UNIT_COUNT = 4
_MAX_SD_RATIO = 0.7  # a nonlinear fit replaces the linear one if it halves the variance
_MIN_PROBABILITY = 1e-9


class PopularityEstimate(NamedTuple):
    """The standard deviation of the unexplained item utilities, and its z-score for `_NULL_SD`."""

    sd: float
    z_score: float

    @property
    def is_detected(self) -> bool:
        return self.sd > _MIN_REPORTED_SD and self.z_score > _MIN_Z_SCORE


class _PairCounts(NamedTuple):
    """Weighted counts for each pair of a person and an item that the person was offered."""

    person: IntArray
    item: IntArray
    chosen: FloatArray
    offered: FloatArray
    expected: FloatArray  # under a multinomial logit


def format_item_term(problem: Problem) -> str:
    """Return the group term that adds item effects, with the user's item column."""
    column = str(problem.data.tasks.roles.alt)
    return f"(1 | {column})" if column.isidentifier() else f"(1 | `{column}`)"


def has_item_effects(design: DesignMatrix) -> bool:
    """Return whether the utility has a random effect for each item."""
    group_effects = design.group_effects
    return bool(design.lookups or (group_effects and group_effects.has_item_effects))


def can_test_popularity(design: DesignMatrix) -> bool:
    """Return whether the model lacks item effects, and the data have enough items to show them."""
    if (
        design.chosen is None
        or has_item_effects(design)
        or set(design.terms) <= {INTERCEPT}
        or len(design.alts) - len(design.terms) < _MIN_RESIDUAL_ITEMS
    ):
        return False
    if design.is_binary or np.diff(design.task_offsets).mean() > _MIN_COMPETITOR_COUNT:
        return True
    incidence = csr_array((np.ones(len(design.alt)), design.alt, design.task_offsets))
    return bool((incidence.T @ incidence).nnz > _MIN_COMPETITOR_COUNT * len(design.alts))


def detect_item_popularity(problem: Problem) -> Diagnostics:
    """Return a diagnostic if the items differ in popularity beyond their attributes."""
    estimate = estimate_unexplained_popularity(problem.likelihood)
    if estimate is None or not estimate.is_detected:
        return ()
    diagnostic = Diagnostic.from_failure(
        "item_popularity",
        "The items differ in popularity beyond what their attributes explain, with a standard "
        f"deviation of about {estimate.sd:.1f} in utility. Without item effects, the intervals are "
        "too narrow, and segments or tastes fit that noise and often do not converge.",
        f"Add {format_item_term(problem)} to the utility.",
    )
    return (diagnostic,)


def estimate_unexplained_popularity(likelihood: Likelihood) -> PopularityEstimate | None:
    """Estimate the popularity that the attributes leave unexplained. None if it is not testable."""
    if not can_test_popularity(likelihood.design):
        return None
    pairs, features = _aggregate_rows(likelihood)
    if len(features) - features.shape[1] < _MIN_RESIDUAL_ITEMS or not pairs.chosen.any():
        return None

    person_cluster, person_variance = _cluster_persons(pairs, features)
    features = regression.orthogonalize_columns(np.column_stack([features, person_variance]))
    shape = person_cluster.max() + 1, len(features)
    pair_cell = person_cluster[pairs.person] * shape[1] + pairs.item

    def sum_by_cell(values: FloatArray) -> FloatArray:
        return np.bincount(pair_cell, values, shape[0] * shape[1]).reshape(shape)

    chosen, offered, expected = map(sum_by_cell, pairs[2:])
    base_rate = (expected / (offered + TINY)).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    products = np.array(
        [
            sum_by_cell(left * right)
            for left, right in (
                (pairs.chosen, pairs.chosen),
                (pairs.chosen, pairs.expected),
                (pairs.expected, pairs.expected),
            )
        ]
    )

    def sum_squared_residuals(rate: FloatArray) -> FloatArray:
        ratio = rate / base_rate
        return np.asarray((products[0] - 2 * ratio * products[1] + ratio**2 * products[2]).sum(0))

    # Weights and repeated choices make the counts less informative than binomial ones.
    binomial_variance = np.sum(offered * base_rate * (1 - base_rate))
    dispersion = sum_squared_residuals(base_rate).sum() / binomial_variance + TINY
    counts = regression.ClusterCounts(
        chosen / dispersion, offered / dispersion, logit(base_rate), features
    )
    # The share of each item's squared expected count that is due to pairs of different persons.
    cross_share = 1 - products[2].sum(axis=0) / (expected.sum(axis=0) ** 2 + TINY)

    rng = np.random.default_rng(0)

    def estimate_sd(fit: regression.RegressionFit) -> PopularityEstimate:
        rate = regression.refit_without_effects(counts, fit)
        return _estimate_residual_sd(
            np.sum(counts.chosen - counts.offered * rate, axis=0),
            sum_squared_residuals(rate) / dispersion**2,
            np.sum(counts.offered * rate * (1 - rate), axis=0),
            cross_share,
            regression.estimate_retained_fraction(counts, fit, rate, rng),
        )

    linear_fit = regression.fit_regression(counts, regression.create_linear_start(counts))
    estimate = estimate_sd(linear_fit)
    linear_sd = estimate.sd
    items_per_feature = len(features) / features.shape[1]
    for fraction, max_unit_count in _UNIT_LIMITS:
        unit_count = int(np.clip(fraction * items_per_feature, _MIN_UNIT_COUNT, max_unit_count))
        if estimate.is_detected:
            start = regression.create_nonlinear_start(
                counts, linear_fit.parameters, unit_count, rng
            )
            candidate = estimate_sd(regression.fit_regression(counts, start))
            if candidate.sd < min(estimate.sd, _MAX_SD_RATIO * linear_sd):
                estimate = candidate
    return estimate


def _aggregate_rows(likelihood: Likelihood) -> tuple[_PairCounts, FloatArray]:
    """Return the counts by person and item, and orthogonal regressors (item, feature).

    The items are renumbered. They exclude an outside option, and of a large catalog they are those
    that are expected to be chosen most often.
    """
    design = likelihood.design
    assert design.chosen is not None
    mnl = Likelihood.from_design(design.with_group_effects(None), is_panel=False)
    parameters = fit_penalized_mnl(mnl).likelihood_parameters
    row_task = offsets_to_group_indices(design.task_offsets)
    offered = design.weight[row_task]
    expected = offered * mnl.predict_probabilities([parameters])[0]
    is_chosen = np.arange(len(row_task)) - design.task_offsets[row_task] == design.chosen[row_task]

    item_expected = np.bincount(design.alt, expected, len(design.alts))
    item_expected[: int(design.has_outside_option)] = 0
    items = np.sort(np.argsort(-item_expected, kind="stable")[:_MAX_ITEM_COUNT])
    items = items[item_expected[items] > 0]
    item_index = np.full(len(design.alts), -1)
    item_index[items] = np.arange(len(items))
    rows = np.flatnonzero((item_index[design.alt] >= 0) & (offered > 0))
    row_item = item_index[design.alt[rows]]

    pair_keys = design.person[row_task[rows]] * len(items) + row_item
    values = [array[rows] for array in (offered * is_chosen, offered, expected)]
    if not (np.diff(pair_keys) > 0).all():
        pair_keys, row_pair = np.unique(pair_keys, return_inverse=True)
        values = [np.bincount(row_pair, array) for array in values]
    pairs = _PairCounts(*np.divmod(pair_keys, len(items)), *values)

    row_share = offered[rows] / np.bincount(row_item, offered[rows])[row_item]
    averaging = csr_array(
        (row_share, (row_item, design.unique_row_index[rows])),
        (len(items), design.unique_row_count),
    )
    attributes = to_dense(averaging @ design.matrix)
    columns = [np.ones(len(items)), attributes]
    if design.group_effects:  # the effects that apply to all rows of some item, such as a brand's
        effect_matrix = design.group_effects.matrix
        max_share = (averaging @ (effect_matrix != 0).astype(float)).max(axis=0).toarray()
        effects = np.flatnonzero(np.isclose(max_share, 1))[: len(items)]
        columns.append(to_dense(averaging @ effect_matrix[:, effects]))
    if likelihood.nesting:  # a nest shifts and rescales the utilities of its members
        routes = likelihood.nesting.build_route_table(design.alts[items])
        nests = np.arange(len(likelihood.nesting.names))
        is_member = (routes[: len(routes) // 2, :, None] == nests).any(axis=0)
        columns += [is_member, is_member * (attributes @ parameters.coef[0, 0])[:, None]]
    return pairs, regression.orthogonalize_columns(np.column_stack(columns))


def _cluster_persons(pairs: _PairCounts, features: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return each person's cluster, and regressors (item, 2) for the variance between persons.

    The regressors are the variance of the persons' linear predictions, and its noise component.
    """
    residuals = csr_array((pairs.chosen - pairs.expected, (pairs.person, pairs.item)))
    person_expected = np.bincount(pairs.person, pairs.expected)
    is_active = person_expected > 0
    scores = (residuals @ features)[is_active] / person_expected[is_active, None]
    weight = person_expected[is_active] / person_expected.sum()
    scores -= weight @ scores
    covariance = (scores.T * weight) @ scores
    person_variance = np.column_stack(
        [np.vecdot(features @ covariance, features), np.vecdot(features, features)]
    )

    person_cluster = np.zeros(len(is_active), np.int64)
    cluster_count = min(_MAX_CLUSTER_COUNT, len(scores) // _MIN_CLUSTER_PERSONS)
    has_panel = np.count_nonzero(pairs.chosen) >= _MIN_CHOICES_PER_PERSON * len(scores)
    if cluster_count > 1 and has_panel:
        directions = np.linalg.eigh(covariance)[1][:, -_CLUSTER_DIMENSION_COUNT:]
        with warnings.catch_warnings(action="ignore", category=ClusteringWarning):
            person_cluster[is_active] = KMeans(cluster_count, n_init=1, random_state=0).fit_predict(
                scores @ directions, sample_weight=weight
            )
    return person_cluster, person_variance


def _estimate_residual_sd(
    residual: FloatArray,
    squared_residual_sum: FloatArray,
    information: FloatArray,
    cross_share: FloatArray,
    retained: float,
) -> PopularityEstimate:
    """Estimate the SD of the item effects by the method of moments. All arrays are by item.

    `residual` is the observed minus the expected count, and `squared_residual_sum` is the sum of
    the squares of each person's part of it. The regression leaves the fraction `retained` of any
    variance between items in the residuals.
    """
    weight = cross_share / (1 + regression.EFFECT_SD**2 * information) ** 2
    sensitivity = weight @ (retained * cross_share * information**2) + TINY
    variance = weight @ (residual**2 - retained * squared_residual_sum) / sensitivity

    null_variance = information + _NULL_SD**2 * information**2
    # Half of the error variance is that of the simulation behind `retained`.
    se = np.sqrt(4 * weight**2 @ (retained * cross_share * null_variance**2)) / sensitivity
    z_score = (variance - _NULL_SD**2) / (se + TINY)
    return PopularityEstimate(float(np.sqrt(max(variance, 0))), float(z_score))
