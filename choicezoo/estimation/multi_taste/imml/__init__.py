"""Iterative multi-taste mixed logit (IMML): Algorithm 1 of Liu and Dzyabura, for binary choices.

Each positive response is assigned to one of the person's tastes, and each negative response to all
of them. Given that assignment, each taste is a separate binary mixed logit. This package has its
own likelihood, with the hard maximum, so that it is an independent check on the model class's.
"""

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.multi_taste.imml.binary_logit import SparseBinaryData
from choicezoo.estimation.multi_taste.imml.initialization import generate_initial_assignments
from choicezoo.estimation.multi_taste.imml.iteration import (
    IMMLCallback,
    IMMLResult,
    run_imml_iterations,
    score_assignment,
)
from choicezoo.utils.executors import map_starts

__all__ = ["IMMLResult", "run_imml"]

_MAX_RUN_COUNT = 2


def run_imml(
    design: DesignMatrix,
    taste_count: int,
    start_count: int,
    rng: np.random.Generator,
    callback: IMMLCallback,
) -> IMMLResult:
    """Run IMML from the two best of `start_count` clusterings, and return the better result."""
    data = SparseBinaryData(design, taste_count)
    if len(np.unique(data.person[data.positive_indices])) < taste_count:
        raise ValueError(f"Fewer than {taste_count} persons have a pick. Fit fewer tastes.")

    starts = generate_initial_assignments(data, start_count, rng)
    if len(starts) > _MAX_RUN_COUNT:
        logliks = map_starts(lambda assignment: score_assignment(data, assignment), starts)
        starts = [starts[index] for index in np.argsort(logliks)[-_MAX_RUN_COUNT:]]

    results = map_starts(lambda assignment: run_imml_iterations(data, assignment, callback), starts)
    return max(results, key=lambda result: result.marginal_loglik)
