"""An L1-penalized binary logit whose penalty is chosen by cross-validation over items."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from choicezoo.utils.typing import FloatArray, IntArray

_PENALTY_RATIO = 0.85  # between consecutive penalties
_MAX_PENALTY_COUNT = 58  # reaches 1e-4 times the smallest penalty that selects no term
_MIN_INITIAL_PENALTY = 1e-9
_MAX_STEPS_WITHOUT_IMPROVEMENT = 5  # small penalties are by far the slowest to fit


class AggregatedBinaryData(NamedTuple):
    """Binary choices, with one row for each group of identical observations.

    Attributes
    ----------
    matrix : (group, term)
        The standardized term values.
    response : (group,)
        1 for a positive response, and 0 for a negative one.
    weight : (group,)
        The total weight of the group's observations.
    fold : (group,)
        The cross-validation fold.
    """

    matrix: sparse.csr_array
    response: IntArray
    weight: FloatArray
    fold: IntArray

    def select_rows(self, rows: IntArray) -> AggregatedBinaryData:
        """Return the groups with the indices `rows`."""
        return AggregatedBinaryData(
            self.matrix[rows], self.response[rows], self.weight[rows], self.fold[rows]
        )


class _LassoPath:
    """A sequence of lasso fits to one data set, each warm-started from the previous one."""

    def __init__(self, data: AggregatedBinaryData) -> None:
        self.matrix = data.matrix.tocsc()
        self.response = data.response
        self.weight = data.weight
        self.model = LogisticRegression(
            l1_ratio=1.0, solver="newton-cd", warm_start=True, tol=1e-6, max_iter=200
        )

    def fit_penalty(self, penalty: float) -> LogisticRegression:
        """Refit `model` in place with `penalty` on the mean log loss, and return it."""
        self.model.set_params(alpha=penalty * self.weight.sum())  # its loss is a sum, not a mean
        return self.model.fit(self.matrix, self.response, sample_weight=self.weight)


def _compute_log_loss(model: LogisticRegression, test_data: AggregatedBinaryData) -> float:
    """Return the weighted sum of the log losses of `model` on `test_data`."""
    negative_margin = model.decision_function(test_data.matrix) * (1 - 2 * test_data.response)
    return float(test_data.weight @ np.logaddexp(0, negative_margin))


def cross_validate_lasso(
    data: AggregatedBinaryData, max_term_count: int | None
) -> tuple[FloatArray, float, pd.DataFrame]:
    """Fit a path of decreasing penalties, and select the one with the lowest held-out loss.

    The objective is the mean log loss plus the penalty times the sum of absolute coefficients. The
    path stops before a fit with more than `max_term_count` nonzero coefficients.

    Return the coefficients at the best penalty, that penalty, and a table indexed by the penalties
    tried, with the columns `loss` and `terms`.
    """
    matrix, response, weight, fold = data
    total_weight = float(weight.sum())
    null_residual = weight * (response - np.average(response, weights=weight))
    max_penalty = float(abs(null_residual @ matrix).max() / total_weight)

    full_path = _LassoPath(data)
    splits = []
    for fold_index in np.unique(fold):
        training_path = _LassoPath(data.select_rows(np.flatnonzero(fold != fold_index)))
        test_data = data.select_rows(np.flatnonzero(fold == fold_index))
        splits.append((training_path, test_data))

    # The first penalty is too high for any term, so that the intercept-only model is a candidate.
    exponents = np.arange(_MAX_PENALTY_COUNT) - 0.5
    penalties = max(max_penalty, _MIN_INITIAL_PENALTY) * _PENALTY_RATIO**exponents

    coefs: list[FloatArray] = []
    losses: list[float] = []
    for penalty in penalties:
        coef = full_path.fit_penalty(penalty).coef_[0].copy()
        if max_term_count is not None and np.count_nonzero(coef) > max_term_count:
            break
        coefs.append(coef)
        total_loss = sum(
            _compute_log_loss(training_path.fit_penalty(penalty), test_data)
            for training_path, test_data in splits
        )
        losses.append(total_loss / total_weight)
        if len(losses) - np.argmin(losses) > _MAX_STEPS_WITHOUT_IMPROVEMENT:
            break

    penalty_index = pd.Index(penalties[: len(losses)], name="penalty")
    table = pd.DataFrame({"loss": losses, "terms": np.count_nonzero(coefs, axis=1)}, penalty_index)
    best_index = int(np.argmin(losses))
    return coefs[best_index], float(penalty_index[best_index]), table
