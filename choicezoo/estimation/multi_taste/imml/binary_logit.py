"""Binary logistic regression on sparse rows for IMML: Numba kernels and a ridge Newton solver.

`label` (row,) is the taste or cluster to which each positive response is assigned. The logit for a
label uses a person's positive responses with that label, and all their negative responses.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import compute_prior_precision
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_NEWTON_ITERATIONS = 30
_MAX_NEWTON_STEP = 2  # root mean square change in utility
_STEP_TOLERANCE = 1e-2  # root mean square change in utility


class SparseResponses(NamedTuple):
    """Distinct binary responses, sorted by person, and the items' terms as a CSR matrix."""

    indptr: IntArray  # (item + 1,)
    indices: IntArray  # (nonzero,)
    values: FloatArray  # (nonzero,)
    item_index: IntArray  # (row,): the item that the response is about
    is_positive: IntArray  # (row,): 1 for a positive response, and 0 for a negative one
    weight: FloatArray  # (row,)
    person_offsets: IntArray  # (person + 1,): each person's first row


class SparseBinaryData:
    """Binary choices with duplicates merged, and the constants that IMML derives from them.

    Attributes
    ----------
    person : (row,), the index of each row's person.
    rows : the responses, weighted by their counts within the person.
    weighted_rows : the same, times the persons' survey weights.
    positive_indices : the rows with a positive response.
    term_range : (term,), the range of each term without outliers, or its scale if that is 0.
    prior_precision : (term, term), of the default normal prior on the coefficients.
    """

    def __init__(self, design: DesignMatrix, taste_count: int) -> None:
        assert design.chosen is not None
        self.design = design
        self.taste_count = taste_count

        distinct_tasks, row_of_task = design.find_distinct_tasks(design.person)
        # A survey weight multiplies the person's log-likelihood, within which a task counts once.
        weight = np.bincount(
            row_of_task, design.weight > 0 if design.has_survey_weights else design.weight
        )
        self.person = design.person[distinct_tasks]
        matrix = csr_array(design.dense_matrix)
        self.rows = SparseResponses(
            matrix.indptr.astype(np.uint32),
            matrix.indices.astype(np.uint32),
            matrix.data,
            design.unique_row_index[distinct_tasks].astype(np.int64),
            (design.chosen[distinct_tasks] == 0).astype(np.int64),
            weight,
            np.searchsorted(self.person, np.arange(len(design.persons) + 1)),
        )
        self.weighted_rows = self.rows._replace(weight=weight * design.person_weight[self.person])
        self.positive_indices = np.flatnonzero(self.rows.is_positive)

        # Scaling by the range leaves 0/1 attributes unchanged.
        term_range = np.minimum(
            np.ptp(design.dense_matrix, axis=0), design.robust_moments.outlier_limits
        )
        self.term_range = np.where(term_range > 0, term_range, design.term_scale)
        self.prior_precision = compute_prior_precision(design)


@numba.njit(cache=True, nogil=True, inline="always")
def _compute_item_utility(rows: SparseResponses, item: int, coef: FloatArray) -> float:
    utility = 0.0
    for entry in range(rows.indptr[item], rows.indptr[item + 1]):
        utility += rows.values[entry] * coef[rows.indices[entry]]
    return utility


@numba.njit(cache=True, nogil=True)
def compute_row_utilities(
    rows: SparseResponses, person: IntArray, row_indices: IntArray, coef: FloatArray
) -> FloatArray:
    """Return the utilities (len(row_indices), taste) for `coef` (person, taste, term)."""
    utility = np.empty((len(row_indices), coef.shape[1]))
    for i, row in enumerate(row_indices):
        for k in range(coef.shape[1]):
            utility[i, k] = _compute_item_utility(rows, rows.item_index[row], coef[person[row], k])
    return utility


@numba.njit(cache=True, nogil=True)
def aggregate_responses(
    rows: SparseResponses, label: IntArray, person_indices: IntArray, taste: int
) -> SparseResponses:
    """Aggregate these persons' responses for `taste` into the rows of a single person.

    The result has at most one negative and one positive row for each item.
    """
    weight = np.zeros(2 * (len(rows.indptr) - 1))
    for person in person_indices:
        for row in range(rows.person_offsets[person], rows.person_offsets[person + 1]):
            if not rows.is_positive[row] or label[row] == taste:
                weight[2 * rows.item_index[row] + rows.is_positive[row]] += rows.weight[row]

    cells = np.flatnonzero(weight)
    offsets = np.array([0, len(cells)])
    return SparseResponses(
        rows.indptr, rows.indices, rows.values, cells // 2, cells % 2, weight[cells], offsets
    )


@numba.njit(cache=True, nogil=True)
def evaluate_binary_logits(
    rows: SparseResponses,
    label: IntArray,
    person: IntArray,
    target_label: IntArray,
    coef: FloatArray,
    with_derivatives: bool,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Evaluate a batch of logits, where logit i has `person[i]`, `target_label[i]` and `coef[i]`.

    Return the log-likelihoods (logit,), gradients (logit, term) and information matrices (logit,
    term, term). The last two are computed only `with_derivatives`.
    """
    logit_count, term_count = coef.shape
    loglik = np.zeros(logit_count)
    gradient = np.zeros((logit_count, term_count))
    information = np.zeros((logit_count if with_derivatives else 0, term_count, term_count))
    for i in range(logit_count):
        for row in range(rows.person_offsets[person[i]], rows.person_offsets[person[i] + 1]):
            if rows.is_positive[row] and label[row] != target_label[i]:
                continue
            item = rows.item_index[row]
            weight = rows.weight[row]
            utility = _compute_item_utility(rows, item, coef[i])
            odds = np.exp(-abs(utility))  # of the less likely response
            row_loglik = rows.is_positive[row] * utility - max(utility, 0.0) - np.log(1.0 + odds)
            loglik[i] += weight * row_loglik

            if with_derivatives:
                probability = (1.0 if utility > 0 else odds) / (1.0 + odds)
                for entry in range(rows.indptr[item], rows.indptr[item + 1]):
                    term = rows.indices[entry]
                    weighted_x = weight * rows.values[entry]
                    gradient[i, term] += weighted_x * (rows.is_positive[row] - probability)
                    for other_entry in range(rows.indptr[item], entry + 1):
                        information[i, term, rows.indices[other_entry]] += (
                            weighted_x
                            * probability
                            * (1.0 - probability)
                            * rows.values[other_entry]
                        )

        # Mirror the lower triangle.
        for j in range(term_count if with_derivatives else 0):
            for k in range(j):
                information[i, k, j] = information[i, j, k]
    return loglik, gradient, information


def fit_ridge_logits(
    rows: SparseResponses,
    label: IntArray,
    person: IntArray,
    target_label: IntArray,
    coef: FloatArray,
    prior_precision: FloatArray,
    gram: FloatArray,
) -> FloatArray:
    """Fit a batch of logits, each under a zero-mean normal prior, by damped Newton steps.

    The arguments are as in `evaluate_binary_logits`, and `coef` (logit, term) is the start. The
    size of a step s is sqrt(s' gram s).
    """
    coef = coef.copy()
    active = np.arange(len(coef))
    for _ in range(_MAX_NEWTON_ITERATIONS):
        _, gradient, information = evaluate_binary_logits(
            rows, label, person[active], target_label[active], coef[active], True
        )
        penalized_gradient = gradient - coef[active] @ prior_precision
        step = np.linalg.solve(information + prior_precision, penalized_gradient[..., None])[..., 0]
        step_size = np.sqrt(np.vecdot(step, step @ gram))
        coef[active] += step / np.maximum(step_size / _MAX_NEWTON_STEP, 1)[:, None]

        active = active[step_size > _STEP_TOLERANCE]
        if not len(active):
            break
    return coef
