"""The middle matrix of the Huber-White sandwich estimator: sums of outer products of scores."""

from collections.abc import Callable

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.utils.numerics import compute_jacobian
from choicezoo.utils.typing import FloatArray


def count_clusters(design: DesignMatrix) -> int:
    """Return the number of persons who have a task of positive weight."""
    return int(np.count_nonzero(np.bincount(design.person, design.weight)))


def compute_task_scores(
    likelihood: Likelihood,
    to_likelihood_parameters: Callable[[FloatArray], LikelihoodParameters],
    point: FloatArray,
    step_size: float,
) -> FloatArray:
    """Return the unweighted scores (task, direction) at `point`, by central differences."""

    def compute_task_loglik(theta: FloatArray) -> FloatArray:
        packed_loglik = likelihood.compute_conditional_loglik(to_likelihood_parameters(theta))
        return packed_loglik[likelihood.packed_index.task]

    return compute_jacobian(compute_task_loglik, point, step_size)


def sum_score_products(
    design: DesignMatrix, task_scores: FloatArray, clustered: bool
) -> FloatArray:
    """Return sum(s s') (direction, direction), over persons if `clustered` and else over tasks.

    `task_scores` (task, direction) are unweighted. A survey weight multiplies the score of one
    observation, and so enters squared. A frequency weight counts independent observations.
    """
    weight = design.weight if clustered or design.has_survey_weights else np.sqrt(design.weight)
    scores = task_scores * weight[:, None]
    if clustered:
        scores = np.add.reduceat(scores, design.person_offsets[:-1])
    return np.asarray(scores.T @ scores)


def compute_kish_factor(weight: FloatArray) -> float:
    """Return sum(w^2) / sum(w): the variance inflation from weights unrelated to the scores."""
    return float(weight @ weight / weight.sum())
